"""Hands a run back to Slurm for its next attempt."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from typing import TypeVar

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.plan import SHELL_STATE_VARIABLE, Plan
from rdma_launch.run.queueing import queue_again
from rdma_launch.slurm.allocation import in_borrowed_allocation, own_job_id
from rdma_launch.slurm.commands import SlurmError, slurm

_Result = TypeVar("_Result")
# Long enough for a controller to restart, or for its backup to take over.
_PATIENCE_S = 180
_OF_THIS_ALLOCATION = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


class Handover:
    def __init__(self, plan: Plan, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._plan, self._folder, self._warn = plan, folder, warn
        self._job_id = own_job_id() or ""
        self._shell_state = b""
        if descriptor := os.environ.pop(SHELL_STATE_VARIABLE, None):
            with contextlib.suppress(OSError), open(int(descriptor), "rb") as file:
                self._shell_state = file.read()

    def requeue(self) -> None:
        if in_borrowed_allocation():  # That is the user's, and no batch job.
            self._warn(f"the run goes on as job {self.resubmit([])}")
            return
        try:
            _patiently(lambda: slurm(["scontrol", "requeue", self._job_id]))
        except SlurmError as error:
            if "pending" not in str(error):  # Slurm has done it already.
                raise

    def slurm_requeues(self) -> bool:
        """After a node failure that Slurm itself noticed."""
        asking = ["squeue", "--noheader", f"--jobs={self._job_id}", "--Format=Requeue"]
        return not in_borrowed_allocation() and slurm(asking).strip() == "1"

    def resubmit(self, avoid: list[str]) -> str:
        environ = self._submitted_environment()
        return _patiently(lambda: queue_again(self._folder, self._plan.sbatch, avoid, environ, self._warn))

    def _submitted_environment(self) -> dict[str, str]:
        """As it was before `setup`, which will run again."""
        environ = dict(os.environ)
        if self._shell_state:
            restore = ["/bin/bash", "-c", 'eval "$(</dev/stdin)"; exec /usr/bin/env -0']
            listed = subprocess.run(restore, input=self._shell_state, env={}, capture_output=True).stdout
            environ = dict(os.fsdecode(it).partition("=")[::2] for it in listed.split(b"\0") if it) or environ
        if os.environ.get("SLURM_JOB_ID", "") in environ.get("TMPDIR", ""):
            del environ["TMPDIR"]
        return {name: value for name, value in environ.items() if name not in _OF_THIS_ALLOCATION}


def _patiently(call: Callable[[], _Result]) -> _Result:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            return call()
        except SlurmError as error:
            if not error.unreachable or time.monotonic() > deadline:
                raise
        time.sleep(2)
