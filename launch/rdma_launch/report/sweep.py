"""A sweep's points, ranked by their reward or loss."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from rdma_launch.report import words
from rdma_launch.report.plots import COLOURS, GREY
from rdma_launch.report.run import Run
from rdma_launch.report.verdict import Verdict

MOST_CURVES = 100


def ranked(runs: Sequence[Run]) -> list[Run]:
    """The best first, then those that ended early. Those without a final figure keep their order, at the end."""

    def rank(run: Run) -> tuple[bool, bool, float]:
        final = run.steps.final
        if final is None:
            return True, True, 0
        return False, not _competes(run), final if run.steps.goal == "loss" else -final

    return sorted(runs, key=rank)


def _competes(run: Run) -> bool:
    """The last figure of a point that failed or was cancelled is from part of the way."""
    return run.steps.final is not None and run.status["state"] not in ("failed", "cancelled")


def colours_of(runs: Sequence[Run]) -> list[str]:
    """For ranked runs. The eye tells only so many colours apart."""
    return [*COLOURS, *[GREY] * len(runs)][: len(runs)]


def sweep_verdict(runs: Sequence[Run]) -> Verdict:
    """Of ranked runs."""
    states = collections.Counter(run.status["state"] for run in runs)
    others = ", ".join(f"{amount:,} {state}" for state, amount in sorted(states.items()) if state != "completed")
    headline = f"{states['completed']:,} of {words.count(len(runs), 'point')} completed"
    if others:
        headline += f"; {others}"
    best, detail = runs[0], ""
    if _competes(best):
        so_far = "" if all(run.ended for run in runs) else " so far"
        detail = f"The best final {best.steps.goal}{so_far} is {words.number(best.steps.final)}, at {best.label}."
        if not best.ended:
            detail += f" That point is only at step {best.steps.numbers[-1]:,}."
    elif any(run.steps.numbers for run in runs):
        detail = "No point is the best: each that has trained ended early or diverged."
    remarks = []
    transports = [run.transport for run in runs]
    if fell_back := sum(it["used"] == "tcp" and it["requested"] != "off" for it in transports):
        remarks.append(f"{words.count(fell_back, 'point')} ran over TCP, not RDMA.")
    if diverged := sum(bool(run.steps.divergence) for run in runs):
        remarks.append(f"{words.count(diverged, 'point')} diverged.")
    if with_gaps := [run for run in runs if run.steps.gaps and not run.steps.divergence]:
        remarks.append(
            f"{words.count(len(with_gaps), 'point')} had a {with_gaps[0].steps.goal} that is NaN or missing."
        )
    if states["failed"] or remarks:
        return Verdict("bad" if states["failed"] == len(runs) else "warning", headline, detail, remarks=remarks)
    return Verdict("good" if states["completed"] == len(runs) else "neutral", headline, detail)
