"""Slurm as it is seen from inside a job."""

from __future__ import annotations

import re
from collections.abc import Mapping

from rdma_launch.slurm.commands import slurm


def node_names(environ: Mapping[str, str]) -> list[str]:
    return slurm(["scontrol", "show", "hostnames", environ["SLURM_JOB_NODELIST"]]).split()


def srun_command(nodes: int, environ: Mapping[str, str]) -> list[str]:
    # "16(x2),8": srun in 22.05 and 23.02 does not inherit the CPU count.
    cpus = min(int(group.partition("(")[0]) for group in environ["SLURM_JOB_CPUS_PER_NODE"].split(","))
    return [
        "srun",
        "--job-name=rdma-launch-agent",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={cpus}",
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
        "--input=all",
        # Lets the user start steps of their own, to look inside the job.
        "--overlap",
        # When one node fails, the others still have logs to hand in and folders to remove.
        "--kill-on-bad-exit=0",
        "--wait=0",
    ]


def srun_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """From 23.11, srun refuses a CPU count that these contradict."""
    stale = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_GPU")
    return {name: value for name, value in environ.items() if name not in stale}


def failed_nodes(srun_line: str) -> str | None:
    """The host in `srun: error: n2: task 1: Exited with exit code 2`."""
    found = re.match(r"srun: error: (\S+): tasks? [0-9,-]+: ", srun_line)
    return found[1] if found else None
