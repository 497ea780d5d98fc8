"""Real NCCL's RDMA transport, through `rdma-launch submit`. The nodes share one GPU, and their cards are made up."""

import os
import re
import sys
from pathlib import Path

import pytest

from rdma_launch.fabric.node import read_node
from soft_verbs.cards import Card
from support.soft_verbs import infiniband, roce

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no GPU")]

PROGRAM = str(Path(__file__).with_name("all_reduce.py"))
JOB = {"gpus_per_node": 1, "runner": "torchrun", "python": sys.executable, "command": [PROGRAM]}


def all_reduce(launcher, used="rdma", gin_type=None, **keys):
    run = launcher.finish(**JOB, **keys)
    assert run.record["transport"]["used"] == used, run.job_log
    assert [run.printed(node) for node in run.nodes] == [
        {"right": [True] * 3, "gin_type": gin_type}
    ] * launcher.node_count
    return run


def of_nccl(launcher, *fields, event="connected"):
    """The values that these fields take among NCCL's queue pairs, as the software verbs saw them."""
    return {tuple(pair[it] for it in fields) for pair in launcher.cluster.queue_pairs(event) if pair["nccl"]}


def cards_that_sent(launcher):
    sent = of_nccl(launcher, "node", "device", "bytes_sent", event="destroyed")
    return {(node, device) for node, device, count in sent if count}


def nccl_log(run, node):
    return "".join(path.read_text() for path in run.path.glob(f"logs/attempt-1/{node}/nccl/*"))


def nccl_version():
    return read_node(Path("/"), os.environ).nccl_version


def crashes_without_mlx5():
    return (2, 28, 7) <= nccl_version() < (2, 29)


def test_infiniband_carries_the_job_on_the_rails_alone_with_the_kits_settings(start_cluster):
    launcher = start_cluster(infiniband(3))
    run = all_reduce(launcher, env={"NCCL_IB_SL": "3"})
    assert {"passed": True, "links": 6}.items() <= run.record["attempts"][0]["preflight"].items()
    assert of_nccl(launcher, "timeout", "retries", "service_level") == {(22, 7, 3)}
    assert cards_that_sent(launcher) == {(node, rail) for node in run.nodes for rail in ("mlx5_0", "mlx5_1")}
    proofs = [(it["proof"]["networks"], it["proof"]["hcas"], it["proof"]["gpudirect"]) for it in run.nodes.values()]
    assert proofs == [(["IB"], ["mlx5_0:1", "mlx5_1:1"], False)] * 3
    if crashes_without_mlx5():
        assert "Assigned GIN plugin GIN_IB_GDAKI" in nccl_log(run, "n1"), "the cure has cost mlx5 cards their own GIN"


def test_on_roce_the_sites_traffic_class_reaches_every_queue_pair(start_cluster):
    launcher = start_cluster(roce(2))
    all_reduce(launcher)
    # Each connection has a receiver, whose queue pairs carry NCCL's FIFO.
    assert of_nccl(launcher, "timeout", "retries", "traffic_class") == {(22, 7, 106)}


@pytest.mark.parametrize(
    ("tables", "indexes"),
    [
        ([["10.1.0.1"], ["10.1.0.2", "10.2.0.2"], [None, "10.1.0.3"], ["fd00::4", "10.1.0.4"]], [3, 3, 5, 5]),
        ([["fd00::1"], ["fd00::2"]], [3, 3]),
    ],
)
def test_the_preflight_tries_the_gid_that_nccl_picks(start_cluster, tables, indexes):
    launcher = start_cluster([[Card("mlx5_0", addresses)] for addresses in tables])
    run = all_reduce(launcher)
    tried = {(pair["node"], pair["gid_index"]) for pair in launcher.cluster.queue_pairs() if not pair["nccl"]}
    assert tried == of_nccl(launcher, "node", "gid_index") == set(zip(sorted(run.nodes), indexes, strict=True))


def test_the_proof_shows_gpudirect(start_cluster):
    launcher = start_cluster(infiniband(2), peer_memory=True)
    # The made-up cards are far from the GPU, and their copies need a hardware queue apart from NCCL's kernel.
    run = all_reduce(launcher, env={"NCCL_NET_GDR_LEVEL": "SYS", "CUDA_DEVICE_MAX_CONNECTIONS": "32"})
    assert [it["proof"]["gpudirect"] for it in run.nodes.values()] == [True, True]


def without_mlx5(start_cluster, lacking, nodes):
    if not crashes_without_mlx5():
        pytest.skip("only NCCL 2.28.7 and 2.28.9 crash without mlx5")
    if lacking == "card":
        return start_cluster(roce(nodes, "bnxt_re", "bnxt_en"))
    launcher = start_cluster(infiniband(nodes))
    launcher.cluster.break_libmlx5()
    return launcher


@pytest.mark.parametrize(
    ("lacking", "nodes", "used"), [("card", 2, "rdma"), ("library", 2, "rdma"), ("card", 1, "none")]
)
def test_a_job_without_mlx5_finishes(start_cluster, lacking, nodes, used):
    launcher = without_mlx5(start_cluster, lacking, nodes)
    run = all_reduce(launcher, used, gin_type="2")
    assert "Assigned GIN plugin GIN_IB_PROXY" in nccl_log(run, "n1")
    assert len({node for node, _ in cards_that_sent(launcher)}) == (nodes if used == "rdma" else 0)


@pytest.mark.parametrize(("lacking", "nodes"), [("card", 2), ("library", 2), ("card", 1)])
def test_the_same_job_crashes_with_nccls_own_default(start_cluster, lacking, nodes):
    run = without_mlx5(start_cluster, lacking, nodes).finish("failed", **JOB, env={"NCCL_GIN_TYPE": "-1"})
    assert run.record["exit_code"] == 139 and "Segmentation fault" in run.output()
    assert "Initialized NET plugin IB" in nccl_log(run, "*")


@pytest.mark.parametrize("rdma", ["off", "prefer"])
def test_on_tcp_a_job_without_mlx5_needs_no_cure(start_cluster, rdma):
    launcher = without_mlx5(start_cluster, "card", 2)
    launcher.cluster.card_file("n2", "bnxt_re0", "fault").write_text("cut")
    all_reduce(launcher, "tcp", rdma=rdma, timeouts={"preflight": 1})
    assert not of_nccl(launcher, "node")


def test_a_sites_choices_reach_nccl(start_cluster):
    launcher = start_cluster(infiniband(2))
    (launcher.folder / "site.conf").write_text("NCCL_IB_HCA==mlx5_1\nNCCL_IB_TIMEOUT=19\nNCCL_MAX_NCHANNELS=1\n")
    run = all_reduce(launcher, setup=['export NCCL_CONF_FILE="$PWD/site.conf" NCCL_IB_RETRY_CNT=5'])
    assert of_nccl(launcher, "device", "timeout", "retries") == {("mlx5_1", 19, 5)}
    assert re.findall(r"([0-9]+) coll channels", nccl_log(run, "n1")) == ["1"]


def test_a_minimum_of_channels_would_beat_the_maximum(start_cluster):
    run = all_reduce(start_cluster(infiniband(2)), env={"NCCL_MAX_NCHANNELS": "1", "NCCL_MIN_NCHANNELS": "4"})
    assert re.findall(r"([0-9]+) coll channels", nccl_log(run, "n1")) == ["4"]


def test_the_preflight_passes_over_a_library_that_nccl_ignores(start_cluster):
    if nccl_version() >= (2, 30):
        pytest.skip("this NCCL reads NCCL_IBVERBS_LIB")
    run = all_reduce(start_cluster(infiniband(2)), env={"NCCL_IBVERBS_LIB": "libm.so.6"})
    assert "ignores NCCL_IBVERBS_LIB" in run.job_log


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cut", r"status=\w*\(?12\b"),
        ("fatal", "local catastrophic error"),
        ("protection", r"status=\w*\(?4\b"),
        ("reg_mr", r"ibv_reg_mr\w* failed"),
        ("modify_qp", "ibv_modify_qp failed"),
    ],
)
def test_a_cards_fault_ends_the_job_with_nccls_words_on_the_console(start_cluster, fault, words):
    launcher = start_cluster([[Card("mlx5_0")]] * 2)
    command = [PROGRAM, str(launcher.cluster.card_file("n2", "mlx5_0", "fault")), fault]
    # Otherwise NCCL retries for a minute, and torch then waits for another.
    env = {"NCCL_IB_MQP_RETRY_CNT": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    run = launcher.finish("failed", **{**JOB, "command": command}, env=env)
    assert re.search(f"NCCL WARN .*{words}", run.output()), run.output()
