"""The verbs libraries that NCCL will load on this node, and which cards it will take for mlx5 ones."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rdma_launch.fabric.facts import NodeFacts
from rdma_launch.fabric.settings import may_crash_without_mlx5
from rdma_launch.kit import helper_command
from rdma_launch.preflight.verbs import Library, load_first
from rdma_launch.protocol import Claimed, answer, ask_helper

LIBRARY_VARIABLE = "NCCL_IBVERBS_LIB"

# In NCCL's order. Programs that are linked with libibverbs know only the last name.
_VERBS = ("libibverbs.so", "libibverbs.so.1")
_MLX5 = ("libmlx5.so", "libmlx5.so.1")
_FIRST_NCCL_WITH_THE_VARIABLE = (2, 30)
_PATIENCE_S = 20


def reads_library_variable(nccl: tuple[int, ...] | None) -> bool:
    """Say whether this NCCL reads NCCL_IBVERBS_LIB. An unknown one is taken to, since someone has set it."""
    return nccl is None or nccl >= _FIRST_NCCL_WITH_THE_VARIABLE


def verbs_libraries(env: Mapping[str, str], nccl: tuple[int, ...] | None, for_nccl: bool) -> list[str]:
    """List the names under which the job looks for libibverbs. It takes the first that loads."""
    names = list(_VERBS if for_nccl else _VERBS[-1:])
    if env.get(LIBRARY_VARIABLE) and (not for_nccl or reads_library_variable(nccl)):
        names.insert(0, env[LIBRARY_VARIABLE])
    return names


def with_libmlx5s_answer(facts: NodeFacts, env: Mapping[str, str], kit: Path) -> NodeFacts:
    """Ask the job's own libraries where it matters: to NCCL, no card is mlx5 without a libmlx5 that claims it."""
    if not may_crash_without_mlx5(facts.nccl_version) or not any(port.active for port in facts.ports):
        return facts
    command = helper_command(sys.executable, kit, __name__, bare=True)
    try:
        claimed, _ = ask_helper(command, None, Claimed, env=env, timeout=_PATIENCE_S)
    except (OSError, subprocess.TimeoutExpired):
        return facts
    return replace(facts, claimed_by_libmlx5=claimed.devices) if claimed else facts


def main() -> None:
    """Load what NCCL 2.28 does, in its order. This is a process of its own, as the job's library path may differ."""
    verbs = Library(_VERBS)
    claims = _mlx5_test()
    devices = verbs.devices()
    answer(Claimed({name: claims is not None and claims(device) for name, device in devices.items()}))


def _mlx5_test() -> ctypes._NamedFuncPointer | None:
    try:
        function = load_first(_MLX5).mlx5dv_is_supported
    except (OSError, AttributeError):
        return None
    function.restype, function.argtypes = ctypes.c_bool, [ctypes.c_void_p]
    return function
