"""Usage: python -m rdma_launch.reward.bench PLAN_AS_JSON, as a job with `runner: none` or on Ray."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from rdma_launch.kit import print_result
from rdma_launch.reward.bench.leader import Leader
from rdma_launch.reward.bench.sender import serve
from rdma_launch.reward.senders import Address, SenderRegistry


def main() -> None:
    env, plan = os.environ, json.loads(sys.argv[1])
    secret = Path(env["RDMA_LAUNCH_SECRET_FILE"]).read_text()
    host, port = env["RDMA_LAUNCH_HEAD_ADDRESS"], int(env.get("MASTER_PORT", 0))
    if env["RDMA_LAUNCH_NODE_RANK"] != "0":
        serve(Address(host, port, secret))
        return
    roster = SenderRegistry(int(env["RDMA_LAUNCH_NUM_NODES"]) - 1, host, port, secret)
    roster.open()
    if "RAY_ADDRESS" in env:
        _serve_through_ray(roster.address)
    print_result(Leader(roster).run(plan))


def _serve_through_ray(address: Address) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.init(logging_level="ERROR", namespace="bench")
    others = [node["NodeID"] for node in ray.nodes() if node["NodeManagerAddress"] != address.host]
    task = ray.remote(serve).options
    gpus = min(1, int(ray.cluster_resources().get("GPU", 0)))
    for node in others:
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        task(num_cpus=0, num_gpus=gpus, max_retries=0, scheduling_strategy=place).remote(address)


if __name__ == "__main__":
    main()
