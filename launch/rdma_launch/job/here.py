"""Runs that need no queue: on this machine, or in an allocation that the user holds."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import replace

from rdma_launch.errors import LaunchError
from rdma_launch.job.model import Job
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.submission import MARK_VARIABLE, Submission, new_mark
from rdma_launch.run.writing import open_private
from rdma_launch.slurm.allocation import in_borrowed_allocation
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.interactive import Allocation, read_allocation, step_command
from rdma_launch.slurm.units import parse_memory


def allocation_for(jobs: Sequence[Job], wanted: bool | None, tell: Callable[[str], None]) -> Allocation | None:
    """The allocation around this shell, if the jobs are to run in it. Unasked, a batch job's is not taken."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if wanted and not job_id:
        raise LaunchError.of("this shell is in no allocation", "Run `salloc` first, or leave --here out.")
    if not job_id or wanted is False or (not wanted and in_borrowed_allocation()):
        return None
    try:
        allocation = read_allocation(job_id)
    except SlurmError:
        if wanted:
            raise
        return None  # A shell can outlive its allocation.
    if not wanted and (allocation.batch or not allocation.shares):
        return None
    for job in jobs:
        if (fitting := len(nodes_for(job, allocation))) < job.nodes:
            sizes = {"gpus_per_node": job.gpus_per_node, "cpus_per_node": job.cpus_per_node, "memory": job.memory}
            asked = "".join(f", `{key}: {size}`" for key, size in sizes.items() if size)
            message = f"allocation {job_id} has {fitting} node(s) for a job of `nodes: {job.nodes}`{asked}"
            if wanted:
                raise LaunchError.of(message, "Ask `salloc` for more, or for less with --set.")
            tell(f"{message}, so it goes to the queue")
            return None
    return allocation


def nodes_for(job: Job, allocation: Allocation) -> list[str]:
    # Some sites hand out GPUs without Slurm's count of them, and some do not count memory.
    gpus = 0 if "gpus-per-node" in job.sbatch and "gres" not in job.sbatch else job.gpus_per_node
    cpus, memory = job.cpus_per_node or 0, parse_memory(job.memory or "0")
    fitting = [
        it.node
        for it in allocation.shares
        if it.gpus >= gpus and it.cpus >= cpus and (it.memory_mib >= memory or it.memory_mib <= 1)
    ]
    return fitting[: job.nodes]


class Standby:
    """A run's process, which holds its place until `go`. If the launcher dies first, it ends without running."""

    def __init__(self, folder: RunFolder, job: Job | None = None, allocation: Allocation | None = None) -> None:
        script = folder.script
        command = step_command(script, nodes_for(job, allocation)) if job and allocation else ["bash", str(script)]
        mark = new_mark()
        with open_private(folder.job_log) as log:
            self._process = subprocess.Popen(
                ["bash", "-c", 'read -r && exec "$@" </dev/null', "-", *command],
                env={**os.environ, MARK_VARIABLE: mark},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        held = allocation.job_id if allocation else None
        self.submission = replace(Submission.of_local(self._process.pid), allocation=held).taking_over(folder, mark)
        self.submission.write(folder)

    def go(self) -> Submission:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:  # It may have been cancelled.
            pipe.write(b"\n")
        return self.submission
