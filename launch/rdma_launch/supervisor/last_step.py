"""Whether a VERL trainer that exits with 0 has trained what the job asked for."""

from __future__ import annotations

from rdma_launch.channel import Message
from rdma_launch.run.record import PROGRAM_ERROR, RESUME
from rdma_launch.supervisor.outcome import COMPLETED, Outcome

_BAD_CONFIG = "bad-config"


class LastStep:
    """Holds the steps of one attempt against the last step, as far as the head node or the plug-in knows that."""

    NEWS = frozenset(("steps", "reached", "refused"))

    def __init__(self, attempt: int) -> None:
        self._is_first_attempt = attempt == 1
        # The step of the checkpoint that the trainer loads, and the step that it should end with.
        self._after = 0
        self._last: int | None = None
        self._reached = 0
        self._refusal: Message | None = None

    def expect(self, steps: Message | None) -> None:
        """Take the steps from the job's config, or from the trainer, which knows how long an epoch is."""
        if steps:
            self._after, self._last = steps["after"], steps["last"]

    def reached(self, step: int) -> None:
        """Take a step that was logged."""
        self._reached = max(self._reached, step)

    def on_news(self, news: Message) -> None:
        """Take what the plug-in tells. With a refusal, it ends the program before its first step."""
        self.expect(news.get("steps"))
        self.reached(news.get("reached", 0))
        self._refusal = news.get("refused", self._refusal)

    def judge(self, outcome: Outcome) -> Outcome:
        """Return the attempt's outcome, given the one that follows from the program's exit."""
        if self._refusal and (outcome is COMPLETED or outcome.cause == PROGRAM_ERROR):
            return Outcome.failed(self._refusal["reason"], self._refusal["fix"], cause=_BAD_CONFIG)
        last, after = self._last, self._after
        if outcome is not COMPLETED or last is None or self._reached >= max(last, after + 1):
            return outcome
        # An earlier attempt may have saved the last step, and been lost before it could end.
        if after > last or (after == last > 0 and self._is_first_attempt):
            reason = f"nothing was trained: the checkpoint is of step {after}, and the job ends with step {last}"
            fix = f"Set `trainer.total_training_steps` above {after}: it counts the checkpoint's steps too."
            return Outcome.failed(reason, fix, cause=_BAD_CONFIG)
        if after < last:
            reason = f"the trainer exited with code 0 after step {max(after, self._reached)} of {last}"
            fix = f"If its data ran out, raise `trainer.total_epochs`; else see `logs`. {RESUME}"
            return Outcome.failed(reason, fix, cause=PROGRAM_ERROR)
        return outcome
