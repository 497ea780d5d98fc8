"""Whether, and how, a run goes on after an attempt that did not finish it. Decides, and does nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rdma_launch.run.plan import Plan
from rdma_launch.run.record import ENDED_BY_SLURM
from rdma_launch.supervisor.outcome import Outcome

HERE, REQUEUE, RESUBMIT = "here", "requeue", "resubmit"


@dataclass(frozen=True)
class NextAttempt:
    how: str
    spends_a_retry: bool = True
    tcp_because: str | None = None


def next_attempt(plan: Plan, outcome: Outcome, recovery: Mapping[str, Any], saved: bool) -> NextAttempt | None:
    """`recovery` is that part of run.json. `saved` says whether the attempt left a new checkpoint."""
    if not plan.retries or outcome.state != "failed":
        return None
    left = plan.retries - recovery["used"]
    if outcome.cause == ENDED_BY_SLURM:
        # Otherwise a job that can never save within its limit would go round for ever.
        free = saved or outcome.interrupted
        return NextAttempt(REQUEUE, not free) if (free or left > 0) and not plan.local else None
    if left <= 0 or not outcome.transient:
        return None
    last_chance = left == 1 and not outcome.blamed
    if outcome.rdma_error and plan.rdma == "prefer" and (recovery["rdma_errors"] or last_chance):
        return NextAttempt(HERE, tcp_because=f"an earlier attempt ended so: {outcome.reason}")
    return NextAttempt(RESUBMIT if (outcome.blamed or outcome.interrupted) and not plan.local else HERE)
