"""Slurm as it is seen from inside a job."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from rdma_launch.slurm.commands import slurm
from rdma_launch.slurm.step_gpus import with_every_gpu
from rdma_launch.slurm.units import parse_time_left_s

# Holds the job's id where a run is in an allocation of the user's, and not in a batch job of its own.
BORROWED_VARIABLE = "RDMA_LAUNCH_ALLOCATION"


def host_names(host_list: str) -> list[str]:
    """From `n[1-3],m7`."""
    return slurm(["scontrol", "show", "hostnames", host_list]).split() if "[" in host_list else host_list.split(",")


def own_job_id() -> str | None:
    """In an array, `7_2`: one task shares the array's plain id, with which a requeue would hit them all."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def in_borrowed_allocation(environ: Mapping[str, str] = os.environ) -> bool:
    return environ.get(BORROWED_VARIABLE, "") == environ.get("SLURM_JOB_ID")


def time_left() -> tuple[int | None, bool]:
    """This job's seconds, where it has a limit; and whether it has been preempted."""
    command = ["squeue", "--noheader", f"--jobs={own_job_id()}", "--Format=TimeLeft:32,PreemptTime:32"]
    return parse_time_left(slurm(command, timeout_s=10))


def parse_time_left(row: str) -> tuple[int | None, bool]:
    left, preempted_at = [*row.split(), "", ""][:2]
    return parse_time_left_s(left), preempted_at[:1].isdigit()


def srun_command(nodes: int, environ: Mapping[str, str]) -> list[str]:
    # srun in 22.05 and 23.02 does not inherit the CPU count. A job that gave none gets all that it was granted.
    cpus = environ.get("SLURM_CPUS_PER_TASK")
    command = [
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        *([f"--nodelist={environ['SLURM_JOB_NODELIST']}"] if in_borrowed_allocation(environ) else []),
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
    # Only a batch job has its GPUs in a variable, which spares most jobs a question to Slurm.
    several_gpus = "," in environ.get("SLURM_JOB_GPUS", "") or in_borrowed_allocation(environ)
    if several_gpus and environ.get("SLURM_JOB_NUM_NODES") == "1" and (job_id := own_job_id()):
        return with_every_gpu(command, job_id, environ)
    return command


def failed_nodes(srun_line: str) -> str | None:
    """The host in `srun: error: n2: task 1: Exited with exit code 2`, or one on which srun could start no task."""
    found = re.match(r"srun: error: (?:(\S+): tasks? [0-9,-]+|Task launch for \S+ failed on node (\S+)): ", srun_line)
    return found[1] or found[2] if found else None


def dead_nodes(srun_line: str) -> str | None:
    found = re.match(r"srun: error: Node failure on (\S+)", srun_line)
    return found[1] if found else None
