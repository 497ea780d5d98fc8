import json
import os

import pytest

from rdma_launch.verl.metrics import NCCL_TIME, parse_step
from rdma_launch.verl_plugin.nccl_time import Stopwatch

# Two ranks on one GPU, with VERL's kind of process group. torch's profiler gives the kernels' own time.
TRAIN = """
import json, os, time
rank = int(os.fork() == 0)
os.environ["NCCL_HOSTID"] = f"node{rank}"
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from rdma_launch.verl_plugin.nccl_time import lap_of_worker

dist.init_process_group("cpu:gloo,cuda:nccl", rank=rank, world_size=2)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(20))).cuda()
for part in [*model, model]:
    fully_shard(part)

def step(batches):
    started = time.monotonic()
    for _ in range(batches):
        model(torch.ones(8, 256, device="cuda")).sum().backward()
    torch.cuda.synchronize()
    seconds = time.monotonic() - started
    time.sleep(0.3)
    return seconds

def one_by_one(count):
    for _ in range(count):
        dist.all_reduce(torch.ones(1 << 16, device="cuda"))
    torch.cuda.synchronize()
    time.sleep(0.3)

def with_the_kernels_time(work, count):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work(count)
    kernels = sum(it.device_time_total for it in profile.key_averages() if "ncclDev" in it.key) / 1e6
    return rank or lap_of_worker()[1], kernels

step(2)
result = {"untimed": step(10), "first": rank or lap_of_worker(), "timed": step(10)}
rank or lap_of_worker()
result["idle"] = rank or lap_of_worker()
# Each has more collectives than the recorder holds.
result.update(one_by_one=with_the_kernels_time(one_by_one, 2500), fsdp=with_the_kernels_time(step, 40))
rank or print("RESULT", json.dumps(result))
dist.destroy_process_group()
rank or os.wait()
"""


class Recorder:
    """A ring of four."""

    def __init__(self):
        self.entries = []

    def add(self, *durations):
        for duration in durations:
            self.entries.append({"record_id": len(self.entries), **({"duration_ms": duration} if duration else {})})

    def read(self):
        return self.entries[-4:]


def test_each_collective_counts_once_in_the_lap_in_which_it_ended():
    recorder = Recorder()
    recorder.add(*[None] * 9)
    stopwatch = Stopwatch(recorder.read)
    assert stopwatch.lap() is None
    recorder.add(100, None, 200)
    assert stopwatch.lap() == 0.3
    recorder.entries[-2]["duration_ms"] = 50
    recorder.add(400)
    stopwatch.read()
    recorder.add(None, 1000, 1000, 1000)
    assert stopwatch.lap() == 3.45


def test_a_lap_that_lost_collectives_has_no_figure_and_the_next_has():
    recorder = Recorder()
    stopwatch = Stopwatch(recorder.read)
    recorder.add(*[100] * 5)
    assert stopwatch.lap() is None
    recorder.add(100)
    assert stopwatch.lap() == 0.1


def test_the_field_in_metrics_jsonl():
    def fields(logged):
        step = parse_step(json.dumps({"step": 1, "data": {"critic/score/mean": 1, **logged}}).encode(), 1)
        return step["nccl_comm_time"], step["gather_time_s"]

    assert fields({}) == (None, None)
    for gather in ({"reward_transport/gather_time_s": 0.001}, {"reward_transport/nccl_comm_time": 0.001}):
        assert [fields(gather), fields({**gather, NCCL_TIME: 2})] == [(None, 0.001), (2, 0.001)]


@pytest.mark.soak
@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no GPU")
def test_on_a_gpu_it_agrees_with_the_profiler(offline):
    offline.job(gpus_per_node=1, runner="none", command=["python", "-c", TRAIN])
    result = offline.submit("--local").printed()
    print(result)
    assert result["first"] == result["idle"] == [True, None]
    assert result["one_by_one"][0] == pytest.approx(result["one_by_one"][1], rel=0.1)
    # FSDP's two streams wait for each other.
    assert 1 <= result["fsdp"][0] / result["fsdp"][1] <= 2
