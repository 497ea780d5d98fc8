"""The arithmetic behind the plots and the words."""

import json
import random
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma_launch.report import words
from rdma_launch.report.plots import Curve, line_plot, thinned
from rdma_launch.report.steps import read_steps, trend_of
from rdma_launch.report.traffic import read_usage
from rdma_launch.run.folder import RunFolder


def test_thinning_keeps_a_spike_and_a_gap():
    values = [1.0] * 50_000 + [None] * 1000 + [1.0] * 49_000
    values[12_345] = 99.0
    points = thinned(range(100_000), values, 300)
    assert len(points) == 300
    assert [point.high for point in points if point.high not in (1, None)] == [99]
    assert any(point.y is None for point in points)


@settings(max_examples=100)
@given(st.lists(st.none() | st.floats(-1e100, 1e100), min_size=1, max_size=8), st.booleans())
def test_any_figures_are_drawn_inside_the_plot(values, from_zero):
    plot = line_plot("t", [Curve("c", range(len(values)), values)], from_zero=from_zero)
    dots = [] if plot is None else list(ElementTree.fromstring(plot.svg).iter("circle"))
    assert len(dots) == sum(value is not None for value in values)
    assert all(0 <= float(dot.get("cy")) <= 270 and 0 <= float(dot.get("cx")) <= 500 for dot in dots)


@settings(max_examples=30)
@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["step", "reward", "verl", "at_s", "seconds", "node", "tcp"]),
            st.none() | st.integers() | st.floats() | st.text(max_size=2) | st.just({"bytes": 1}),
        ),
        max_size=6,
    )
)
def test_any_lines_are_read_or_left_out(tmp_path, lines):
    folder = RunFolder(tmp_path)
    folder.metrics.write_text("\n".join(map(json.dumps, lines)))
    steps = read_steps(folder)
    assert steps.numbers == sorted(
        {it["step"] for it in lines if type(it.get("step")) is int and 0 <= it["step"] <= 10**15}
    )
    assert all(usage.peak >= 0 for usage in read_usage(folder.metrics))


def test_noise_is_seldom_called_a_trend_and_a_collapse_always_is():
    chance = random.Random(1)

    def trends(curve):
        return [trend_of([curve(step) + chance.gauss(0, 0.1) for step in range(200)]) for _ in range(100)]

    flat, climbing = trends(lambda step: 0), trends(lambda step: step / 500)
    assert sum(it.direction != "flat" or it.lost_best(True) is not None for it in flat) <= 3
    assert {(it.direction, it.lost_best(True)) for it in climbing} == {("rose", None)}
    assert all(it.lost_best(True) > 0.6 for it in trends(lambda step: step / 200 if step < 160 else 0))


def test_utilisation_weighs_reports_by_their_length(tmp_path):
    def line(node, at_s, seconds, gbps, peak_gbps):
        window = {"rate_gbps": 400, "bytes": gbps * seconds * 125_000_000, "peak_gbps": peak_gbps}
        return json.dumps({"node": node, "at_s": at_s, "seconds": seconds, "rdma": window})

    (tmp_path / "t").write_text(
        "\n".join([line("a", 1, 1, 400, 400), line("a", 4, 3, 0, 0), line("b", 4, 4, 200, 320)])
    )
    (usage,) = read_usage(tmp_path / "t")
    assert usage.means == pytest.approx([75, 25, 25, 25])
    assert usage.peaks == [100, 80, 80, 80]
    assert usage.mean_by_node == pytest.approx({"a": 25, "b": 50})


@given(st.sets(st.from_regex(r"(gpu|r[12]n)0?[0-9]{0,2}(-ib)?", fullmatch=True), max_size=30))
def test_a_host_list_names_exactly_its_hosts(names):
    expanded = []
    for prefix, ranges, suffix in re.findall(r"([^,\[]+)(?:\[(.*?)\]([^,]*))?", words.host_list(names)):
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges):
            expanded += [f"{prefix}{it:0{len(first)}}{suffix}" for it in range(int(first), int(last or first) + 1)]
        expanded += [prefix] * (not ranges)
    assert sorted(expanded) == sorted(names)


def test_a_host_list_has_no_text_after_a_range_which_slurm_22_refuses():
    assert words.host_list(["n2-ib", "gpu10", "n1-ib", "gpu9"]) == "gpu[9-10],n1-ib,n2-ib"


def test_durations():
    written = [words.duration(it) for it in (0, 25e-6, 0.0123, 0.9999, 61, 150, 3599.6, 200_000)]
    assert written == ["0 s", "25 µs", "12.3 ms", "1 s", "61 s", "2 min 30 s", "1 h", "2 d 8 h"]
