import pytest
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.verdict import Report, judge, partners, render


def ring(count, broken=(), culprit=None):
    """Two rails a host. `broken` has the hosts whose outgoing test of rail 1 fails."""
    names = [f"n{number}" for number in range(count)]
    reports = {}
    for name, partner in partners(names, dict.fromkeys(names, "roce"), []).items():
        fault = {"id": "rail-unreachable", "message": "no answer.", "fix": "Look.", "culprit": culprit}
        links = [{"rail": 0, "ports": ["a", "a"], "gbps": 390.0, "note": "", "fault": {}}]
        links.append({**links[0], "rail": 1, "fault": fault if name in broken else {}})
        summary = {
            "driver": "OFED 24.10",
            "firmware": {"MT4129": ["28.1"]},
            "rates_gbps": [400, 400],
            "gpus": 8,
            "gpu_driver": "580",
        }
        reports[name] = Report([], summary, "roce", partner, links)
    return reports


def failed(reports, ignored=(), only=None):
    judge(reports, ignored, only or {})
    return [name for name, report in reports.items() if report.failed]


@pytest.mark.parametrize(
    ("reports", "blamed"),
    [
        (ring(5), []),
        (ring(5, ["n1", "n2"]), ["n2"]),
        (ring(5, ["n1"]), ["n1", "n2"]),
        (ring(2, ["n0", "n1"]), ["n0", "n1"]),
        (ring(2, ["n0"], culprit="there"), ["n1"]),
    ],
)
def test_a_failed_link_is_blamed_on_the_end_that_no_other_link_clears(reports, blamed):
    assert failed(reports) == blamed


@pytest.mark.parametrize(
    ("change", "id"),
    [
        ({"driver": "OFED 23.10"}, "driver-differs"),
        ({"firmware": {"MT4129": ["28.0"]}}, "firmware-differs"),
        ({"rates_gbps": [400, 200]}, "rails-differ"),
        ({"rates_gbps": [400]}, "rails-differ"),
    ],
)
def test_the_odd_host_out_fails_unless_that_is_waived(change, id):
    def odd():
        reports = ring(3)
        reports["n1"].summary.update(change)
        return reports

    reports = odd()
    assert failed(reports) == ["n1"]
    assert f"on n0, n2. [{id}]\n  fix: " in render(reports)
    assert failed(odd(), ignored=[id]) == failed(odd(), only={"n1": ["qos-drift"]}) == []


@pytest.mark.parametrize(("change", "blamed"), [({"rates_gbps": [400]}, ["n0"]), ({"driver": "other"}, ["n0", "n1"])])
def test_of_two_hosts_the_one_with_less_is_blamed(change, blamed):
    reports = ring(2)
    reports["n0"].summary.update(change)
    assert failed(reports) == blamed


def test_another_model_of_card_has_its_own_firmware():
    reports = ring(3)
    reports["n1"].summary["firmware"] = {"MT4125": ["22.0"]}
    assert failed(reports) == []


def test_partners_share_a_fabric_and_a_lone_host_borrows_one():
    fabrics = {"a": "roce", "b": "infiniband", "c": "roce", "d": "infiniband"}
    assert partners(["a", "b", "c"], fabrics, ["d"]) == {"a": "c", "c": "a", "b": "d"}
    assert partners(["a"], fabrics, ["b"]) == {}
