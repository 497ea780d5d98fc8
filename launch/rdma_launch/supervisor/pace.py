"""How fast the program goes: whether a step is overdue, and how early it must be asked to save."""

from __future__ import annotations

import time

from rdma_launch.run.plan import Plan

# Before its first step, VERL may download a model, compile and validate.
_FIRST_STEP_S = 7200.0
_LEAST_PATIENCE_S = 3600.0
_PATIENCE_IN_STEPS = 5


class Pace:
    """The times of the program's steps, and of its other signs of progress."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.progressed_at = time.monotonic()
        self._stepped: float | None = None
        self._longest_step_s = 0.0
        self.expects_steps = plan.verl

    def restart(self) -> None:
        self.progressed_at = time.monotonic()

    def note_step(self) -> None:
        self.restart()
        if self._stepped is not None:
            self._longest_step_s = max(self._longest_step_s, self.progressed_at - self._stepped)
        self._stepped = self.progressed_at

    def note_suspension(self, seconds: float) -> None:
        """It is neither a stall nor a long step."""
        self.restart()
        if self._stepped is not None:
            self._stepped += seconds

    def overdue(self, last_output: float) -> float | None:
        """Return the seconds that were allowed, once they have passed without progress.

        Output is progress only for a program that logs no steps: a VERL that is stuck goes on printing.
        """
        logs_steps = self.expects_steps or self._stepped is not None
        patience = self._plan.stall_timeout_s
        if patience is None and logs_steps:
            patience = (
                max(_LEAST_PATIENCE_S, _PATIENCE_IN_STEPS * self._longest_step_s) if self._stepped else _FIRST_STEP_S
            )
        since = self.progressed_at if logs_steps else max(self.progressed_at, last_output)
        return patience if patience and time.monotonic() - since > patience else None

    def may_hold_up(self, moment: float) -> bool:
        """Say whether a fault at this moment may be why no step comes. The step under way can still have ended."""
        return self._stepped is None or moment >= self._stepped - self._longest_step_s

    def still_steps(self, trouble_s: float) -> bool:
        """Says whether a step has come since some trouble began, or the next is not yet overdue."""
        patience = max(trouble_s, _PATIENCE_IN_STEPS * self._longest_step_s)
        return self._stepped is not None and time.monotonic() - self._stepped < patience

    def time_to_save(self) -> float:
        """The step under way, one more in case the request just misses its end, and the saving."""
        return 2 * self._longest_step_s + self._plan.save_timeout_s
