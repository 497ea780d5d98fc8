"""Real Mooncake and NIXL between two nodes, whose stand-in cards pass the preflight and open to neither."""

import re
import shlex
import subprocess

import pytest

from support.nccl import logging_program, rank_log
from support.places import ROOT
from support.stacks import python_with
from support.transfer import MOONCAKE, transfer_command

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize("library", ["Mooncake", "NIXL"])
def test_a_fall_to_tcp_shows_and_fails_require_though_nccl_is_on_rdma(cluster, library):
    def submit(name, *arguments, expect=0, **keys):
        steps = (logging_program(rank_log("IB")), transfer_command(library, f"{name}-meeting", *arguments))
        command = ["sh", "-c", " && ".join(map(shlex.join, steps))]
        cluster.job(nodes=2, runner="none", python=python_with(MOONCAKE, no_deps=True), command=command, **keys)
        return cluster.submit("--wait", name=name, expect=expect)

    on_tcp = f"{library} on n1, n2 reaches other nodes over TCP"
    run = submit("prefer")
    assert run.record["transport"]["used"] == "tcp" and on_tcp in run.record["transport"]["reason"]
    assert [(it["library"], it["used"]) for it in run.record["attempts"][0]["weight_sync"]] == [(library, "tcp")]
    assert run.nodes["n2"]["proof"]["networks"] == ["IB"] and "warning: this job runs over TCP" in run.job_log
    assert f"Weights:    tcp: {on_tcp}" in cluster("status", "prefer").stdout
    cluster("report", "prefer", "-o", "report.html")
    page = (cluster.folder / "report.html").read_text()
    assert f"Weight sync: <code>tcp</code>. {on_tcp}" in page and f"{library} on TCP." in page
    # The rails reach NVSHMEM, and no variable reaches MPI's UCX, even after NIXL has started in the process.
    seen = run.printed("n1")
    assert seen["NVSHMEM_HCA_LIST"] == "mlx5_0:1,mlx5_1:1" and "UCX_NET_DEVICES" not in seen

    # The program would go on for an hour.
    record = submit("require", "stay", rdma="require", expect=1).record
    assert record["reason"].startswith(f"the job requires RDMA, but {library} on n")
    assert record["cause"] == "socket-fallback" and "verbs" in record["fix"]
    assert record["diagnosis"][0]["fix"] == cluster.json("diagnose", "require")["findings"][0]["fix"] == record["fix"]
    cluster.assert_nothing_left()

    record = submit("within", "within", rdma="require").record
    assert record["transport"]["used"] == "rdma" and record["attempts"][0]["weight_sync"][0]["used"] == "none"

    run = submit("off", rdma="off")
    assert run.record["attempts"][0]["weight_sync"][0]["used"] == "tcp" and "runs over TCP" not in run.job_log
    assert "NVSHMEM_HCA_LIST" not in run.printed("n1")


def test_mooncake_on_rdma_takes_only_the_rails_with_nccls_classes_and_passes_require(cluster):
    hollow = cluster.folder / "hollow.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", hollow, ROOT / "tests/support/hollow_verbs.c"], check=True)
    cluster.job(
        nodes=2,
        runner="none",
        rdma="require",
        python=python_with(MOONCAKE, no_deps=True),
        env={"NCCL_IB_HCA": "=mlx5_1", "NCCL_IB_TC": "106", "NCCL_IB_SL": "3"},
        command=["env", f"LD_PRELOAD={hollow}", *transfer_command("Mooncake", "meeting", "hollow")],
    )
    run = cluster.submit("--wait")
    assert set(re.findall("queue pair on (.*)", run.output())) == {"mlx5_1, class 106, level 3"}
    [sync] = run.record["attempts"][0]["weight_sync"]
    assert sync["used"] == "rdma" and sync["reason"].endswith("on n1, n2 reaches other nodes through uverbs1")
