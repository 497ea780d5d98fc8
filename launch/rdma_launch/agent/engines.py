"""What Ray, VERL and the rollout engines need of a node's environment, and would otherwise get wrong."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from rdma_launch.channel import Message
from rdma_launch.run.plan import Plan

# Or it would compile its sampler with g++, and pin every replica on a node to the same cores.
VLLM_ON_THE_CPU = {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

_CUDA, _HIP, _ROCR = (f"{runtime}_VISIBLE_DEVICES" for runtime in ("CUDA", "HIP", "ROCR"))
# enroot's hook for PyTorch images numbers the nodes with these, and each of Ray's actors would take them for its own.
_OF_ONE_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_FIRST_RAY_WITH_TOKENS = (2, 52)


def fit_for_ray(inherited: Mapping[str, str], amd: bool) -> dict[str, str]:
    env = {name: value for name, value in inherited.items() if name not in _OF_ONE_RANK}
    if amd:
        # Ray refuses Slurm's variable for these GPUs, and VERL one for CUDA that differs from Ray's.
        for name in (_ROCR, _CUDA):
            if name in env:
                env.setdefault(_HIP, env.pop(name))
    return env


def ray_problems() -> Iterator[Message]:
    """VERL also takes a Ray that knows no tokens, and such a one ignores ours without a word."""
    from importlib import metadata  # Slow to import, and only the head needs it.

    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        return
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) < _FIRST_RAY_WITH_TOKENS:
        message = f"Ray {version} has no authentication: whoever reaches its ports can run code as you"
        yield {"message": message, "fix": "Install Ray 2.52 or later.", "severity": "warning"}


def engine_defaults(plan: Plan) -> dict[str, str]:
    """Returns the variables that vLLM gets unless the user has set them."""
    return {"VLLM_NO_USAGE_STATS": "1", **(VLLM_ON_THE_CPU if plan.verl_on_cpu and plan.uses_vllm else {})}


def engine_addresses(node_address: str) -> dict[str, str]:
    """Unasked, they take the interface with the default route, or with no such route 0.0.0.0."""
    return dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), node_address)
