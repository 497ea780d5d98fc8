"""The verdict on the hooks' reports. tests/lab/test_weight_sync.py has them from the real libraries."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.supervisor.proof import Proof
from rdma_launch.supervisor.transport import Transport

PLANNED = Transport("unknown", "not seen")
SIZE = 1 << 20


def mooncake(node, transport, name=None, forced=False):
    cards = ["mlx5_0"] if transport == "rdma" else []
    return node, {
        "library": "Mooncake",
        "engine": name or node,
        "cards": cards,
        "transport": transport,
        "forced": forced,
    }


def nixl(node, cards=("mlx5_0",), nvlink=False):
    return node, {"library": "NIXL", "engine": node, "cards": cards, "ports": [40000 + int(node[1])], "nvlink": nvlink}


def reads(node, peer, done=True):
    return node, {"library": "Mooncake", "engine": node, "peer": peer, "done": done}


def nixl_reads(*connections):
    return "n1", {"library": "NIXL", "engine": "n1", "peer": "n2", "done": True, "size": SIZE, "tcp": connections}


def proof_of(reports):
    proof = Proof()
    proof.add_rank("n1", "log", {"transport": "rdma", "networks": ["IB"], "hcas": [], "gpudirect": None})
    for report in reports:
        proof.weight_sync.add(*report)
    return proof


CASES = {
    "both on RDMA": ("rdma", "n1, n2", [mooncake("n1", "rdma"), mooncake("n2", "rdma"), reads("n1", "n2")]),
    "both on TCP": ("tcp", "n1, n2 reaches", [mooncake("n1", "tcp"), mooncake("n2", "tcp"), reads("n1", "n2")]),
    "the peer on TCP": (
        "tcp",
        "on n2 reaches",
        [mooncake("n1", "rdma"), mooncake("n2", "tcp"), reads("n1", "n2", False)],
    ),
    "forced": ("tcp", "MC_FORCE_TCP", [mooncake("n1", "tcp", forced=True), mooncake("n2", "tcp"), reads("n1", "n2")]),
    "a failed transfer": ("unknown", "", [mooncake("n1", "rdma"), mooncake("n2", "rdma"), reads("n1", "n2", False)]),
    "idle engines": ("unknown", "no transfer", [mooncake("n1", "tcp"), mooncake("n2", "tcp")]),
    "a store outside the job": ("unknown", "no transfer", [mooncake("n1", "tcp"), reads("n1", "store:15000")]),
    "within a node": ("none", "", [mooncake("n1", "tcp"), mooncake("n1", "tcp", "other"), reads("n1", "other")]),
    "NVLink or TENT": ("unknown", "cannot judge", [mooncake("n1", None), mooncake("n2", None), reads("n1", "n2")]),
    "UCX's set-up on TCP": ("rdma", "mlx5_0", [nixl("n1"), nixl("n2"), nixl_reads((50000, 40002, 900))]),
    "Ray's traffic meanwhile": ("rdma", "", [nixl("n1"), nixl("n2"), nixl_reads((50000, 11020, 9 * SIZE))]),
    "we connected": ("tcp", "passed over", [nixl("n1"), nixl("n2"), nixl_reads((50000, 40002, SIZE))]),
    "the peer connected": ("tcp", "on n2 reaches", [nixl("n1"), nixl("n2", ()), nixl_reads((40001, 50000, SIZE))]),
    "neither cards nor TCP": ("unknown", "cannot judge", [nixl("n1", ()), nixl("n2", ()), nixl_reads()]),
    "NVLink between nodes": ("unknown", "cannot judge", [nixl("n1", nvlink=True), nixl("n2"), nixl_reads()]),
    "another version": ("unknown", "do not fit", [("n1", {"library": "NIXL", "unfit": "AttributeError"})]),
}


@pytest.mark.parametrize("case", CASES)
@given(data=st.data())
def test_only_tcp_between_the_jobs_nodes_breaks_the_requirement(case, data):
    used, words, reports = CASES[case]
    # Each node's reports keep their order, and the nodes' interleave in any way.
    queues = {node: [it for it in reports if it[0] == node] for node, _ in reports}
    proof = proof_of(queues[node].pop(0) for node in data.draw(st.permutations([node for node, _ in reports])))
    [verdict] = proof.weight_sync.summary()
    assert verdict["used"] == used and words in verdict["reason"]
    assert bool(proof.over_sockets()) == (used == "tcp")
    assert proof.transport(PLANNED).used == ("tcp" if used == "tcp" else "rdma")


def test_a_name_that_every_node_has_means_the_nodes_own_engine():
    engines = [mooncake(node, "tcp", name) for node in ("n2", "n1") for name in (node, "127.0.0.1:15001")]
    assert proof_of([*engines, reads("n1", "127.0.0.1:15001")]).over_sockets() is None


def test_the_hooks_word_alone_does_not_make_the_job_rdma():
    proof = Proof()
    for report in CASES["both on RDMA"][2]:
        proof.weight_sync.add(*report)
    assert proof.summary("n2")["weight_sync"] == {"Mooncake": "rdma"} and proof.transport(PLANNED) == PLANNED
    assert proof.shows_a_fast_path()  # So `require` does not end it.
