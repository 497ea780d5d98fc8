import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.diagnose.ranking import rdma_cause_of
from rdma_launch.nccl import RankLog, shows_network
from support.nccl import RETRIES_USED_UP, rank_log
from support.places import shared


def summary(lines):
    log = RankLog()
    for line in lines:
        log.read(line)
    return log.summary()


def test_rdma_with_the_port_and_gpudirect_that_are_really_used():
    wanted = {"rank": 1, "nodes": 2, "networks": ["IB"], "transport": "rdma", "hcas": ["mlx5_1:1"], "gpudirect": True}
    assert summary(rank_log("IB", suffix="(0)/GDRDMA/Shared")) == wanted
    assert summary(rank_log("IB"))["gpudirect"] is False


@pytest.mark.parametrize(
    ("lines", "transport"),
    [
        (rank_log("Socket"), "tcp"),
        (rank_log("Socket")[:-1], "tcp"),
        (rank_log("FastSocket"), "tcp"),
        (rank_log("Socket", nodes=1), "none"),
        (rank_log("IB", nodes=1), "none"),
        (rank_log("IB")[:2], "none"),
        ([line for line in rank_log("Socket") if "nNodes" not in line], "tcp"),
        (rank_log("IBext_v8"), "rdma"),
        (rank_log("Novel"), "unknown"),
        (
            ["NCCL INFO NET/OFI Selected provider is efa, fabric is efa (found 4 nics)", *rank_log("AWS Libfabric")],
            "rdma",
        ),
        (["NCCL INFO NET/OFI Selected Provider is tcp (found 1 nics)", *rank_log("Libfabric")], "tcp"),
        ([*rank_log("IB"), *rank_log("Socket", nodes=1)], "rdma"),
        ([*rank_log("IB"), *rank_log("Socket")], "tcp"),
    ],
)
def test_how_a_rank_reaches_other_nodes(lines, transport):
    assert summary(lines)["transport"] == transport


@pytest.mark.parametrize(
    ("line", "ports"),
    [
        ("NET/IB : Using [0]={[0] a_0:1/RoCE} [1]={[0] a_1:1/RoCE, [1] a_2:1/RoCE} [RO]; OOB e:1", ["a_1:1", "a_2:1"]),
        ("NET/IB : Made virtual device [1] name=a_1+a_2 speed=400000 ndevs=2", ["a_1", "a_2"]),
        ("NET/IB : Using [0]a_0_dma:1:0/IB [1]a_1_dma:1:1/IB [RO]; OOB e:1", ["a_1:1"]),
    ],
)
def test_merged_ports(line, ports):
    assert summary([f"NCCL INFO {line}", *rank_log("IB")[1:]])["hcas"] == ports


@pytest.mark.parametrize(
    ("sample", "transport"),
    [("socket_2node_rank0", "tcp"), ("socket_2node_rank1", "tcp"), ("ib_forced_no_device", None)],
)
def test_real_logs(sample, transport):
    found = summary(shared(f"samples/nccl_verl_{sample}.log").read_text().splitlines())
    assert (found and found["transport"]) == transport


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (RETRIES_USED_UP, "fabric-loss-or-routing"),
        ("NET/IB : Got completion from peer x with error 12, opcode 0, len 0", "fabric-loss-or-routing"),
        ("NET/IB: Got completion from peer x with status=IBV_WC_LOC_PROT_ERR(4) opcode=", "pcie-acs-iommu"),
        ("NET/IB : mlx5_0:1 Got non-fatal async event: port error(10)", "link-down"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "memlock-limit"),
        ("NET/IB: Got completion from peer x with status=5 opcode=0 len=0 vendor err 249", None),
        ("NET/IB : mlx5_0:1 Got async event : client reregistration", None),
    ],
)
def test_errors_and_their_fallout(line, cause):
    assert rdma_cause_of(line) == cause


@pytest.mark.parametrize(
    ("changes", "shows"),
    [
        ({}, True),
        ({"NCCL_DEBUG": "WARN"}, False),
        ({"NCCL_DEBUG_SUBSYS": "COLL"}, False),
        ({"NCCL_DEBUG_SUBSYS": "^COLL"}, True),
        ({"NCCL_DEBUG_SUBSYS": "all"}, True),
        ({"NCCL_DEBUG_FILE": "one.log"}, False),
    ],
)
def test_settings_that_hide_the_network(changes, shows):
    assert shows_network({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "%p", **changes}) == shows


@given(st.lists(st.tuples(st.sampled_from(rank_log("Socket")), st.integers(0, 100), st.text(max_size=5))))
def test_no_garbled_socket_log_passes_for_rdma(cuts):
    found = summary(line[:length] + noise for line, length, noise in cuts)
    assert found is None or found["transport"] != "rdma"
