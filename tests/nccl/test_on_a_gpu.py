"""Real NCCL: two ranks on one GPU, which NCCL_HOSTID makes two nodes."""

import os

import pytest

from support.launcher import processes_of, python

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no GPU")]

ALL_REDUCE = """
import os, sys, time
rank = int(os.fork() == 0)
# NCCL is left to choose, and is told to use RDMA as guides do.
os.environ.update(NCCL_HOSTID=f"node{rank}", NCCL_IB_DISABLE="0", NCCL_IB_HCA="absent")
os.environ.pop("NCCL_NET", None)
import torch, torch.distributed as dist
dist.init_process_group("nccl", rank=rank, world_size=2)
total = torch.ones(1, device="cuda")
dist.all_reduce(total)
print("sum", total.item())
time.sleep(float(sys.argv[1]))
dist.destroy_process_group()
rank or os.wait()
"""


def test_prefer_completes_and_the_proof_reads_socket(offline):
    offline.job(gpus_per_node=1, runner="none", command=python(ALL_REDUCE, "0"))
    run = offline.submit("--local")
    (node,) = run.nodes.values()
    assert (run.record["transport"]["used"], node["proof"]["networks"], node["proof"]["ranks"]) == (
        "tcp",
        ["Socket"],
        2,
    )
    assert run.output().count("sum 2.0") == 2 and "NCCL INFO" not in run.output() + run.job_log


def test_require_ends_the_run(offline):
    offline.job(gpus_per_node=1, runner="none", command=python(ALL_REDUCE, "3600"), rdma="require")
    record = offline.submit("--local", expect=1).record
    assert (record["cause"], record["transport"]["used"]) == ("socket-fallback", "tcp")
    assert "Using network Socket" in record["reason"] and not processes_of(offline)
