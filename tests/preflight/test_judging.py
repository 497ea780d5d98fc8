import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.fabric.facts import Gid, Port
from rdma_launch.findings import Finding
from rdma_launch.preflight.libraries import verbs_libraries
from rdma_launch.preflight.ring import judge, links_of
from rdma_launch.preflight.routes import ports_for_nccl, route_of, setting_faults
from rdma_launch.protocol import Offer
from rdma_launch.supervisor.transport import combined, compare_rails
from support.sysfs import roce_gids


def verdict(count, passes, rails=("a:1", "b:1")):
    """`passes(sender, receiver)` says what gets from one end to the other."""
    links = links_of({f"n{number}": rails for number in range(count)})
    reports = {}
    for link in links:
        for end, other in (link, link[::-1]):
            done = passes(end, other) == "all" and passes(other, end) != "nothing"
            report = {"error": None if done else "status 12", "received": passes(other, end), "held_back": False}
            reports.setdefault(end.node, {}).setdefault(end.rail, {})[end.side] = report
    return combined(judge(links, reports, "roce"))


@given(st.integers(2, 12))
def test_a_sound_ring_has_no_fault(count):
    assert verdict(count, lambda *_: "all") is None


@given(st.integers(3, 12), st.data(), st.sampled_from([(0,), (1,), (0, 1)]), st.sampled_from(["nothing", "small"]))
def test_the_one_bad_port_is_blamed_and_its_neighbours_are_not(count, data, directions, passes):
    bad = (f"n{data.draw(st.integers(0, count - 1))}", "b:1")
    fault = verdict(count, lambda *ends: passes if bad in [(ends[i].node, ends[i].rail) for i in directions] else "all")
    assert fault.blamed == bad[:1] and " ".join(bad) in fault.message
    assert ("MTU" in fault.fix) == (passes == "small")


def test_of_two_nodes_the_one_that_receives_nothing_is_named():
    fault = verdict(2, lambda _, receiver: "nothing" if receiver.node == "n1" else "all")
    assert fault.blamed == ("n1",) and "UDP 4791" in fault.fix and "switch ACLs" in fault.fix


def test_where_the_evidence_cannot_tell_it_says_so():
    one_rail = verdict(2, lambda sender, _: "nothing" if sender.rail == "a:1" else "all")
    assert one_rail.blamed == ("n0", "n1") and "either may be at fault" in one_rail.message
    everything = verdict(4, lambda *_: "nothing")
    assert everything.blamed == () and "no link works" in everything.message


def test_rails_pair_by_name_and_then_in_order():
    links = links_of({"n1": ["a", "b", "c"], "n2": ["x", "a"]})
    assert [(one.rail, other.rail) for one, other in links] == [("a", "a"), ("b", "x"), ("a", "a"), ("x", "b")]


def offer(usable=None, findings=(), **rails):
    return Offer("", "roce", rails, len(rails), usable or len(rails), findings)


SLOW = Finding("a: link is 100 Gb/s, expected 400.", "Look.", id="port-slow")


@pytest.mark.parametrize(
    ("offers", "message", "blamed"),
    [
        ([offer(a=400, b=400), offer(b=400)], "n1: has 1 working rail(s) where others have 2 (it lacks a)", ("n1",)),
        ([offer(a=400, b=100), offer(a=400, b=400)], "n0: b: link is 100 Gb/s where others have 400", ("n0",)),
        ([offer(findings=[SLOW], a=100)] * 2, "n0, n1: a: link is 100 Gb/s, expected 400", ()),
        ([offer(a=400, b=200), offer(c=200, d=400)], None, None),
        ([offer(8, a=400, b=400), offer(8, c=400)], None, None),
        ([offer(a=None), offer(a=400)], None, None),
    ],
)
def test_rails_are_compared_across_nodes(offers, message, blamed):
    fault = compare_rails({f"n{number}": it for number, it in enumerate(offers)})
    assert (fault and fault.message, fault and fault.blamed) == (message, blamed)


GIDS = tuple(Gid(index, address, kind == "RoCE v2", None) for index, (address, kind) in enumerate(roce_gids(1)))
ROCE, INFINIBAND = Port("mlx5_0", 1, "roce", "ACTIVE", gids=GIDS), Port("mlx5_1", 1, "infiniband", "ACTIVE")


def test_the_exchange_takes_nccls_own_route():
    assert route_of(ROCE, {}).gid_index == 3
    route = route_of(ROCE, {"NCCL_IB_GID_INDEX": "1", "NCCL_IB_TC": "106", "NCCL_IB_SL": "2"})
    assert (route.gid_index, route.traffic_class, route.service_level) == (1, 106, 2)


@pytest.mark.parametrize(
    ("env", "causes"),
    [
        ({"NCCL_IB_HCA": "=mlx5_0"}, []),
        ({"NCCL_IB_HCA": "mlx4"}, ["socket-fallback"]),
        ({"NCCL_IB_HCA": "mlx5"}, ["wrong-hca-selected"]),
        ({"NCCL_IB_HCA": "=mlx5_0", "NCCL_IB_GID_INDEX": "7"}, ["wrong-gid-index"]),
    ],
)
def test_settings_that_would_defeat_rdma(env, causes):
    assert [fault.id for fault in setting_faults(ports_for_nccl([ROCE, INFINIBAND], env), env)] == causes


def verdict_on_gids(env_of, reaches):
    """Three nodes, each with the variables of `env_of(node)`. `reaches(nodes)` says whether their link works."""
    links = links_of({node: ["mlx5_0:1"] for node in ("n1", "n2", "n3")})
    reports = {}
    for link in links:
        works = reaches({end.node for end in link})
        for end in link:
            report = {"error": None if works else "status 12", "received": "all" if works else "nothing"}
            report.update(held_back=False, gid_flaw=route_of(ROCE, env_of(end.node)).gid_flaw)
            reports.setdefault(end.node, {}).setdefault(end.rail, {})[end.side] = report
    return combined(judge(links, reports, "roce"))


@pytest.mark.parametrize(
    ("name", "value", "limit"),
    [
        ("NCCL_IB_GID_INDEX", "1", "link-local"),
        ("NCCL_IB_GID_INDEX", "2", "RoCE v1"),
        ("NCCL_IB_ROCE_VERSION_NUM", "1", "RoCE v1"),
        ("NCCL_IB_ADDR_FAMILY", "AF_INET6", "link-local"),
    ],
)
def test_a_gid_that_crosses_no_router_is_blamed_only_where_it_fails(name, value, limit):
    fault = verdict_on_gids(lambda node: {name: value}, lambda nodes: False)
    assert (fault.id, fault.blamed) == ("wrong-gid-index", ())
    assert f"{name}={value} picks a {limit} GID" in fault.message
    assert verdict_on_gids(lambda node: {name: value}, lambda nodes: True) is None
    fault = verdict_on_gids(lambda node: {name: value}, lambda nodes: "n2" not in nodes)
    assert (fault.id, fault.blamed) == ("fabric-loss-or-routing", ("n2",)) and name in fault.fix


def test_one_nodes_gid_is_named_and_a_sound_one_never_is():
    fault = verdict_on_gids(lambda node: {"NCCL_IB_GID_INDEX": "2" if node == "n2" else "3"}, lambda it: "n2" not in it)
    assert (fault.id, fault.message.partition(":")[0]) == ("wrong-gid-index", "n2 mlx5_0")
    fault = verdict_on_gids(lambda node: {"NCCL_IB_GID_INDEX": "3"}, lambda nodes: False)
    assert fault.id == "fabric-loss-or-routing" and "GID" not in fault.fix


@pytest.mark.parametrize(
    ("nccl", "for_nccl", "names"),
    [
        ((2, 29, 7), True, "libibverbs.so libibverbs.so.1"),
        ((2, 30, 3), True, "mine.so libibverbs.so libibverbs.so.1"),
        (None, True, "mine.so libibverbs.so libibverbs.so.1"),
        ((2, 29, 7), False, "mine.so libibverbs.so.1"),
    ],
)
def test_the_exchange_loads_the_libibverbs_that_the_job_will(nccl, for_nccl, names):
    assert verbs_libraries({"NCCL_IBVERBS_LIB": "mine.so"}, nccl, for_nccl) == names.split()


LINK_LOCAL, IPV6 = "fe80:0000:0000:0000:0000:00ff:fe00:0001", "2001:0db8:0000:0000:0000:0000:0000:0001"
IPV4, OTHER_IPV4 = (f"0000:0000:0000:0000:0000:ffff:{it}" for it in ("c000:0201", "c633:6401"))


@pytest.mark.parametrize(
    ("addresses", "env", "index"),
    [
        ([], {}, 0),
        ([IPV6], {}, 0),
        ([IPV6], {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, 3),
        ([IPV6, IPV4], {}, 5),
        ([IPV4, OTHER_IPV4], {}, 3),
        ([IPV4], {"NCCL_IB_ROCE_VERSION_NUM": "1"}, 2),
        ([IPV4, OTHER_IPV4], {"NCCL_IB_ADDR_RANGE": "198.51.100.0/24"}, 5),
        ([IPV4], {"NCCL_IB_ADDR_RANGE": "198.51.100.0/24"}, 0),
        ([IPV4, OTHER_IPV4], {"NCCL_IB_ADDR_RANGE": "198.51.100.1"}, 3),
        ([IPV4], {"NCCL_IB_ADDR_RANGE": "2001:db8::/64"}, 3),
    ],
)
def test_the_gid_is_the_one_that_nccl_picks_even_when_that_is_a_bad_one(addresses, env, index):
    table = [(address, roce_v2) for address in (LINK_LOCAL, *addresses) for roce_v2 in (False, True)]
    gids = tuple(Gid(number, address, roce_v2, None) for number, (address, roce_v2) in enumerate(table))
    assert route_of(Port("mlx5_0", 1, "roce", "ACTIVE", gids=gids), env).gid_index == index
