"""Slurm as it is seen from inside a job."""

from __future__ import annotations

import re
from collections.abc import Mapping

from rdma_launch.slurm.commands import slurm


def node_names(environ: Mapping[str, str]) -> list[str]:
    return slurm(["scontrol", "show", "hostnames", environ["SLURM_JOB_NODELIST"]]).split()


def srun_command(nodes: int, environ: Mapping[str, str]) -> list[str]:
    # srun in 22.05 and 23.02 does not inherit the CPU count. A job that gave none gets all that it was granted.
    cpus = environ.get("SLURM_CPUS_PER_TASK")
    return [
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        *([f"--cpus-per-task={cpus}"] if cpus else ["--whole", "--cpu-bind=none"]),
        "--mpi=none",
        "--export=ALL",
        "--input=all",
        # Lets the user start steps of their own, to look inside the job.
        "--overlap",
        # When one node fails, the others still have logs to hand in and folders to remove.
        "--kill-on-bad-exit=0",
        "--wait=0",
    ]


def failed_nodes(srun_line: str) -> str | None:
    """The host in `srun: error: n2: task 1: Exited with exit code 2`."""
    found = re.match(r"srun: error: (\S+): tasks? [0-9,-]+: ", srun_line)
    return found[1] if found else None
