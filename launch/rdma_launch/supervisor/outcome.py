"""How an attempt ended."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rdma_launch.run.record import CANCELLED_EXIT_CODE


@dataclass(frozen=True)
class Outcome:
    state: str
    exit_code: int
    reason: str | None = None
    fix: str | None = None
    # Slurm may start the job again, by rules that only it knows.
    interrupted: bool = False

    @classmethod
    def failed(cls, reason: str, fix: str, exit_code: int = 1) -> Outcome:
        return cls("failed", exit_code, reason, fix)


COMPLETED = Outcome("completed", 0)
CANCELLED = Outcome("cancelled", CANCELLED_EXIT_CODE, "the job was cancelled")
OUT_OF_TIME = Outcome.failed("the job reached its time limit", "Ask for more with `time`.", CANCELLED_EXIT_CODE)

_SLURM_CAUSES = {
    "TIME LIMIT": OUT_OF_TIME,
    "JOB REQUEUE": Outcome("pending", CANCELLED_EXIT_CODE, "Slurm requeued the job"),
    "PREEMPTION": Outcome("failed", CANCELLED_EXIT_CODE, "Slurm preempted the job", "Submit it again.", True),
    "NODE FAILURE": Outcome(
        "failed", CANCELLED_EXIT_CODE, "Slurm lost one of the job's nodes", "Submit it again.", True
    ),
}


def why_slurm_ended(job_log: str) -> Outcome:
    """Slurm sends the same signal whatever the cause, but first writes the cause to the job's log."""
    notices = re.findall(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT ([^\n]*)", job_log)
    causes = [outcome for notice in notices for cause, outcome in _SLURM_CAUSES.items() if cause in notice.upper()]
    return causes[-1] if causes else CANCELLED
