import pytest
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.generations import (
    Generation,
    Rails,
    common_rails,
    partners,
)
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.variables import read_settings
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.verify_report import Report, coverage, judge, render

NEW, OLD, OLDER = Rails("roce", 8, 400), Rails("roce", 4, 200), Rails("roce", 2, 100)


def ring(count, broken=(), culprit=None):
    """Two rails a host. `broken` has the hosts whose outgoing test of rail 1 fails."""
    names = [f"n{number}" for number in range(count)]
    reports = {}
    for name, partner in partners(names, dict.fromkeys(names, NEW), []).items():
        fault = {"id": "rail-unreachable", "message": "no answer.", "fix": "Look.", "culprit": culprit}
        links = [{"rail": 0, "ports": ["a", "a"], "gbps": 390.0, "note": "", "fault": {}}]
        links.append({**links[0], "rail": 1, "ports": ["b", "b"], "fault": fault if name in broken else {}})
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
    fabrics = {"a": NEW, "b": Rails("infiniband"), "c": NEW, "d": Rails("infiniband")}
    assert partners(["a", "b", "c"], fabrics, ["d"]) == {"a": "c", "c": "a", "b": "d"}
    assert partners(["a"], fabrics, ["b"]) == {}


def declare(reports, hosts, found, **variables):
    for host, report in reports.items():
        report.generation = Generation.of(read_settings(variables if host in hosts else {})[0])
        if host in hosts:
            report.summary.update(found)
    return reports


@pytest.mark.parametrize(
    ("found", "variables"),
    [
        ({"rates_gbps": [200, 200], "firmware": {"MT4129": ["22.0"]}}, {"rdma_min_rate_gbps": 200}),
        ({"rates_gbps": [400]}, {"rdma_rails": ["eth1"]}),
        ({"gpus": 4}, {"rdma_gpus_per_node": 4}),
        ({"driver": "OFED 23.10", "firmware": {"MT4129": ["28.0"]}}, {"rdma_driver_version": "23.10"}),
        ({"driver": "DOCA 3.2"}, {"rdma_driver_kind": "existing"}),
        ({"gpu_driver": "570"}, {"gpu_driver_version": "570.1.1"}),
    ],
)
def test_a_difference_counts_only_if_it_is_not_declared(found, variables):
    for given, noticed in [(variables, []), ({}, ["n0", "n1"])]:
        reports = declare(ring(5), ["n0", "n1"], found, **given)
        judge(reports, (), {})
        assert [host for host, report in reports.items() if report.findings] == noticed


def test_a_slow_node_fails_within_its_generation_and_whatever_else_it_declares():
    reports = declare(ring(6), ["n0", "n1", "n2"], {"rates_gbps": [200, 200]}, rdma_min_rate_gbps=100)
    reports["n2"].summary["rates_gbps"] = [200, 100]
    assert failed(reports) == ["n2"]
    assert failed(declare(ring(3), ["n1"], {"rates_gbps": [200, 200]}, gpu_driver_version="570.1.1")) == ["n1"]


def test_each_generation_has_its_ring_and_a_lone_host_takes_the_nearest_match():
    rails = {"a": NEW, "b": OLD, "c": NEW, "d": OLD, "e": OLDER, "f": OLDER}
    assert partners("abcd", rails, "ef") == {"a": "c", "c": "a", "b": "d", "d": "b"}
    assert partners("abc", rails, "ed")["b"] == "d"
    assert partners("abc", rails, "e")["b"] in "ac"
    assert partners("abef", rails, [])["b"] == "a"
    assert partners("ab", rails, []) == {"a": "b", "b": "a"}


def test_two_generations_use_the_rails_that_share_a_subnet():
    def policy(*addresses):
        return {"rails": [{"interface": f"eth{number}", "address": it} for number, it in enumerate(addresses)]}

    def paired(near, far, found=({}, {})):
        return [[rail["interface"] for rail in end["rails"]] for end in common_rails(near, far, found)]

    new = policy("10.0.0.1/24", "10.1.0.1/24", "10.2.0.1/24")
    assert paired(new, policy("10.2.0.2/24", "10.0.0.2/24")) == [["eth0", "eth2"], ["eth1", "eth0"]]
    assert paired(new, policy(None), ({}, {"eth0": {"addresses": ["10.1.0.2/24"]}})) == [["eth1"], ["eth0"]]
    assert paired(policy("10.0.0.1/24", "10.0.0.2/24"), policy("10.0.0.3/24")) == [["eth0"], ["eth0"]]
    assert paired(new, policy("10.9.0.0/31")) == [["eth0", "eth1", "eth2"], ["eth0"]]


def test_a_port_is_cleared_by_its_own_link_whatever_its_number_in_the_pair():
    reports = ring(3)
    broken = {"id": "rail-unreachable", "message": "no answer.", "fix": "Look.", "culprit": None}
    reports["n0"].links[0].update(fault=broken)
    reports["n1"].links = [{**reports["n1"].links[1], "rail": 0}]
    assert failed(reports) == ["n1"]


@pytest.mark.parametrize(
    ("change", "stranded", "unsent", "warning"),
    [
        ({}, False, False, None),
        ({"partner": None, "links": []}, False, False, None),
        ({"partner": None, "links": []}, True, True, "no other node"),
        ({"links": []}, False, True, "n1 could not be reached"),
        ({"links": [{"rail": -1}]}, False, True, "n1 could not be reached"),
        ({"links": [{"rail": 0}]}, False, False, "on 1 of 2 rails"),
    ],
)
def test_traffic_that_was_due_and_not_sent_is_told_from_traffic_that_was_not_due(change, stranded, unsent, warning):
    report = ring(2)["n0"]
    vars(report).update(change)
    found = coverage(report, stranded)
    assert found[0] == unsent
    assert warning in found[1]["message"] if warning else found[1] is None
