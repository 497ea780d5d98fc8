import math
import re

import pytest

from benchmarks.made_up import at, logged_steps, made_up_fabric_test, made_up_run, write_steps
from rdma_launch.errors import InputError
from rdma_launch.run.record import new_record
from rdma_launch.run.sweep import Point, Sweep, point_folder
from rdma_launch.util.files import write_json


def cells_of(page, colour):
    """Each one's row, column and tooltip."""
    found = re.findall(rf'x="([0-9.]+)" y="([0-9.]+)" fill="{colour}"><title>(.*?)</title>', page.html)
    return [(float(y), float(x), tooltip) for x, y, tooltip in found]


def test_a_slow_node_is_a_row_and_a_column_of_its_rails_map(tmp_path, report):
    page = report(made_up_fabric_test(tmp_path, 6, shifts=range(1, 6), full=True).path)
    assert (page.verdict["tone"], page.verdict["headline"]) == ("bad", "1 problem among 6 nodes, over RDMA")
    assert "--exclude=gpu0003" in page.verdict["remarks"][0]
    assert page.plots[:2] == ["Rail 0, mlx5_0:1 (RDMA)", "Rail 1, mlx5_1:1 (RDMA)"]
    assert page.plots[2] == "All-reduce over RDMA: bus rate (Gb/s)"
    slow = cells_of(page, "#f5a623")
    assert len(slow) == 10
    assert len({row for row, _, tooltip in slow if tooltip.startswith("gpu0003 to")}) == 1
    assert len({column for _, column, tooltip in slow if "to gpu0003" in tooltip}) == 1


def test_one_dead_link_shows_among_1024_nodes(tmp_path, report, edit):
    made_up_fabric_test(tmp_path, 1024, rails=1)
    dead = {"gbps": None, "latency_us": None, "problem": "link-down"}
    edit(tmp_path / "fabric-test.json", lambda test: test["links"][700].update(dead))
    page = report(tmp_path)
    assert [tooltip.partition(":")[0] for _, _, tooltip in cells_of(page, "#c01818")] == ["gpu0701 to gpu0702"]
    assert "the worst of 16 by 16 nodes" in page.text("heat")
    assert page.text("worst").index("gpu0701") < page.text("worst").index("gpu0003")


def test_soft_roce_and_tcp_figures_are_labelled(tmp_path, report):
    soft = made_up_fabric_test(tmp_path / "soft", 2, rails=1, shifts=[1], soft_roce=True)
    tcp = made_up_fabric_test(tmp_path / "tcp", 2, rails=1, shifts=[1], mode="tcp")
    assert report(soft.path).verdict["headline"] == "No bad link among 2 nodes, over Soft-RoCE"
    page = report(soft.path, "--compare", tcp.path)
    assert page.verdict["headline"] == "A (Soft-RoCE) and B (TCP) are about as fast"
    assert all("Soft-RoCE" in title or "TCP" in title for title in page.plots)
    assert "say nothing about RDMA hardware" in page.text()


def test_a_fabric_with_dead_links_wins_no_comparison(tmp_path, report, edit):
    broken, whole = (made_up_fabric_test(tmp_path / name, 2, rails=2, shifts=[1]) for name in ("broken", "whole"))
    dead = {"gbps": None, "problem": "link-down"}
    edit(broken.path / "fabric-test.json", lambda test: [link.update(dead) for link in test["links"][1:]])
    assert report(broken.path, "--compare", whole.path).verdict["headline"] == "A has 3 failed transfers"


def test_fabric_tests_with_nothing_to_show(tmp_path, report):
    hung = {"nodes": 2, "tool": "any", "bus_gbps": float("nan"), "problem": "it hung"}
    empty = made_up_fabric_test(tmp_path / "empty", 2, links=[], all_reduce=[hung])
    page = report(empty.path)
    assert (page.verdict["tone"], page.plots) == ("warning", [])
    assert "it hung" in page.verdict["remarks"][0]
    with pytest.raises(InputError, match="only one of the two"):
        report(empty.path, "--compare", made_up_run(tmp_path / "run").path)
    for result, message in [({"format": 2}, "newer release"), ({"links": [{}]}, "not the result")]:
        with pytest.raises(InputError, match=message):
            report(made_up_fabric_test(tmp_path / "bad", 2, **result).path)


def test_a_sweep_ranks_its_points(tmp_path, report, edit):
    points = [Point(index, {"verl.optim.lr": f"{index}e-6"}, point_folder(tmp_path, index)) for index in range(4)]
    for point, best in zip(points, (0.3, 0.9, 0.5), strict=False):
        write_steps(made_up_run(point.folder.path), logged_steps(40, best=best))
    edit(points[2].folder.record, lambda record: record.update(state="failed", reason="it broke"))
    write_json(points[3].folder.record, new_record("waiting", "prefer"))
    Sweep(tmp_path, "rates", at(0), points).write()
    page = report(tmp_path)
    assert page.verdict["headline"] == "2 of 4 points completed; 1 failed, 1 pending"
    assert page.verdict["detail"].endswith("at lr=1e-6.")
    assert [it["values"]["verl.optim.lr"] for it in page.json["runs"]] == ["1e-6", "0e-6", "2e-6", "3e-6"]
    assert "failed it broke" in page.text("points")
    assert page.path == tmp_path / "report.html"


@pytest.mark.parametrize(
    ("state", "losses", "order"),
    [
        ("failed", [0.5, 0.1, math.nan, math.nan], [1, 2, 0]),
        ("completed", [0.5, 0.1, math.nan, math.nan], [1, 2, 0]),
        ("failed", [0.5, 0.1], [1, 2, 0]),
        ("cancelled", [0.5, 0.1], [1, 2, 0]),
        ("completed", [0.5, 0.1], [0, 1, 2]),
    ],
)
def test_a_point_that_ended_early_or_diverged_is_not_the_best(tmp_path, report, edit, state, losses, order):
    points = [Point(index, {"verl.optim.lr": str(index)}, point_folder(tmp_path, index)) for index in range(3)]
    for point, own in zip(points, (losses, [1.0] * 4, [2.0] * 4), strict=True):
        write_steps(made_up_run(point.folder.path, steps=0), [{"train/loss": it} for it in own])
    edit(points[0].folder.record, lambda record: record.update(state=state))
    Sweep(tmp_path, "rates", at(0), points).write()
    page = report(tmp_path)
    assert [int(it["values"]["verl.optim.lr"]) for it in page.json["runs"]] == order
    assert page.verdict["detail"] == f"The best final loss is {'1, at lr=1' if order[0] else '0.1, at lr=0'}."
    assert ("1 point diverged." in page.verdict["remarks"]) == math.isnan(losses[-1])

    Sweep(tmp_path, "rates", at(0), points[:1]).write()
    assert report(tmp_path).verdict["detail"].startswith("No point is the best") == bool(order[0])
