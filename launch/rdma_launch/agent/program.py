"""The command line of the job's program on one node, and what torchrun is told."""

from __future__ import annotations

import sys

from rdma_launch.agent.preloading import relay_of
from rdma_launch.agent.profiling import NSYS_PREFIX
from rdma_launch.agent.scratch import Scratch
from rdma_launch.helper_protocol import helper_command
from rdma_launch.preload.relay import PROGRAM
from rdma_launch.run.plan import JOB_PYTHON, Plan


def program_command(plan: Plan, scratch: Scratch) -> list[str]:
    program, *arguments = plan.command
    command = [sys.executable if program == JOB_PYTHON else program, *arguments]
    if plan.preload:
        return [sys.executable, str(relay_of(scratch)), PROGRAM, *arguments]
    if plan.runner != "torchrun":
        return command
    # As with torchrun itself, a script needs no `python` before it.
    python = [sys.executable] * (program.endswith(".py") or program == "-m")
    # Under Ray, VERL starts nsys itself.
    nsys = NSYS_PREFIX * (plan.verl and plan.profiler == "nsys")
    return [*helper_command(sys.executable, scratch.kit, "rdma_launch.agent.torchrun"), *nsys, *python, *command]


def torchrun_variables(plan: Plan, rank: int, address: str, head_address: str, port: int) -> dict[str, str]:
    """Each of torchrun's options has a variable, so the job's `env` can change any of them."""
    options = {
        "NNODES": plan.nodes,
        "NODE_RANK": rank,
        "NPROC_PER_NODE": plan.processes_per_node,
        "MASTER_ADDR": head_address,
        "MASTER_PORT": port,
        # Otherwise it gives out its host name, which may lie on another network.
        "LOCAL_ADDR": address,
    }
    return {f"PET_{name}": str(value) for name, value in options.items()}
