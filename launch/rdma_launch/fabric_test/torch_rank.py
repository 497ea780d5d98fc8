"""One rank of an all-reduce by torch. It takes torchrun's variables, and a time-out in seconds as its argument."""

from __future__ import annotations

import os
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as distributed

from rdma_launch.fabric_test.all_reduce import CPU_LARGE_BYTES, GPU_LARGE_BYTES, LARGE_ROUNDS, SMALL_BYTES, SMALL_ROUNDS
from rdma_launch.kit import print_result


def main() -> None:
    """Time small and large all-reduces, and print the figures for the worker."""
    gpu = os.environ["LOCAL_RANK"]
    device = torch.device(f"cuda:{gpu}" if gpu else "cpu")
    if gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if gpu else "gloo", timeout=timedelta(seconds=float(sys.argv[1])))
    ranks = distributed.get_world_size()
    large_bytes = GPU_LARGE_BYTES if gpu else CPU_LARGE_BYTES
    small = _times_s(SMALL_BYTES, SMALL_ROUNDS, device)
    large = _times_s(large_bytes, LARGE_ROUNDS, device)
    # As nccl-tests has it: what each rank's link carries in a ring.
    bus_gbps = large_bytes * 8 / 1e9 / statistics.median(large) * 2 * (ranks - 1) / ranks
    print_result({"bus_gbps": bus_gbps, "times_us": [seconds * 1e6 for seconds in small]})
    distributed.destroy_process_group()


def _times_s(size: int, rounds: int, device: torch.device) -> list[float]:
    values = torch.ones(size // 4, device=device)
    distributed.all_reduce(values)
    if not bool((values == distributed.get_world_size()).all()):
        sys.exit("the sums are wrong")
    values.zero_()
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        distributed.all_reduce(values)
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return times


if __name__ == "__main__":
    main()
