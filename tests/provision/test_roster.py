from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.host import Host
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.roster import cluster_problems, merged_roster
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.variables import read_settings

from support.surveys import facts


def settings(**variables):
    return read_settings({"rdma_fabric": "roce", **variables})[0]


def member(number, found=None, **variables):
    return Host(f"gpu{number:02}", settings(**variables), ["compute"]).member(facts(number, **(found or {})))


def test_a_host_left_out_of_a_run_stays_until_the_inventory_drops_it():
    groups = {"compute": ["a", "b", "c"]}
    first = merged_roster({"a": member(1), "b": member(2)}, [{}], groups, settings())
    assert merged_roster({"a": member(1)}, [first], groups, settings()) == first
    added = merged_roster({"c": member(3)}, [{}, first], groups, settings())
    assert list(added["members"]) == ["a", "b", "c"] and added["generation"] == 2
    assert merged_roster({"a": member(1)}, [first, added], groups, settings()) == added
    assert list(merged_roster({"a": member(1)}, [added], {"compute": ["a", "c"]}, settings())["members"]) == ["a", "c"]


def test_hosts_that_contradict_each_other():
    rails = [{"interface": "ens1", "address": "10.1.0.1/24"}]
    members = {"a": member(1, rdma_rails=rails), "b": member(2, rdma_rails=rails)}
    own = {"a": settings(), "b": settings(roce_dscp=24)}
    assert {problem.message for _, problem in cluster_problems(members, own)} == {
        "more than one host has the address 10.1.0.1",
        "`roce_dscp` differs from that of a",
    }


def test_slurm_is_told_only_of_gpus_that_will_have_a_driver_and_of_steady_memory():
    assert (member(1)["gpus"], member(1, gpu_driver_version="580.95.05")["gpus"]) == (0, 8)
    groups = {"compute": ["a"]}
    first = merged_roster({"a": member(1)}, [], groups, settings())
    for memory_mib, same in [(127990, True), (96000, False)]:
        now = member(1, {"hardware": {**facts()["hardware"], "memory_mib": memory_mib}})
        assert (merged_roster({"a": now}, [first], groups, settings()) == first) == same
