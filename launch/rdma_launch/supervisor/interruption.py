"""An attempt that must make way, for its time limit or for another job: asking it to save, and when to stop waiting."""

from __future__ import annotations

import time

from rdma_launch.channel import Message
from rdma_launch.run.plan import NSYS_PATIENCE_S, Plan
from rdma_launch.run.record import ENDED_BY_SLURM
from rdma_launch.supervisor.clock import NEVER, Clock
from rdma_launch.supervisor.crew import TEARDOWN_TIMEOUT_S, Crew
from rdma_launch.supervisor.journal import Journal
from rdma_launch.supervisor.outcome import OUT_OF_TIME, PREEMPTED, Outcome
from rdma_launch.supervisor.stop_signal import StopSignal

# EX_TEMPFAIL: with this, a program that was asked to stop says that it has saved and is not done.
PAUSED_EXIT_CODE = 75

# Of the 30 s from Slurm's signal to its SIGKILL.
_SAVE_AFTER_SIGNAL_S = 15.0
_DONE_AFTER_SIGNAL_S = 24.0
# So that the job is requeued while it still runs, and Slurm never calls it timed out.
_BEFORE_THE_LIMIT_S = 5.0
_LONGEST_TEARDOWN_S = 300.0
_SIGNAL_LAG_S = 1.0


class Interruption:
    def __init__(self, plan: Plan, journal: Journal, crew: Crew, clock: Clock, stop: StopSignal) -> None:
        self._plan, self._journal, self._crew, self._clock, self._stop = plan, journal, crew, clock, stop
        self._give_up_at = NEVER
        self.running = False
        # Set once the program has been asked to save.
        self.outcome: Outcome | None = None

    def on_signal(self, event: Message) -> Outcome | None:
        """Slurm signals the batch script when it ends a job, and only the steps when it warns of a preemption."""
        if self.outcome and event["kind"] == "signalled":
            return None
        if self._stop.arrives():
            outcome, self._give_up_at = self._stop.outcome(), (self._stop.received_at or 0) + _SAVE_AFTER_SIGNAL_S
        else:
            if not self._plan.local:
                self._clock.ask_slurm()
            if not self._clock.preempted:
                reason = f"{event['node']}: the agent was told to stop by signal {event['number']}"
                return Outcome.failed(reason, "", cause="killed", transient=True)
            outcome = PREEMPTED
        if not (self._plan.retries and self.running and outcome.cause == ENDED_BY_SLURM):
            return outcome
        self._ask_to_save(outcome)
        return None

    def behind_a_clean_exit(self, exited_at: float) -> Outcome | None:
        """Return what ended the program, if it may have answered a signal by exiting with 0.

        Slurm can signal every process of a job, and the program may be gone before we get ours.
        """
        self.running = False
        if self._stop.received_at and self._stop.received_at < exited_at + _SIGNAL_LAG_S:
            return self._stop.outcome()
        if signalled := next(iter(self._crew.heard["signalled"].values()), None):
            return self.outcome or self.on_signal(signalled)
        return None

    def check(self, time_to_save_s: float) -> Outcome | None:
        clock, now = self._clock, time.monotonic()
        ending = PREEMPTED if clock.preempted else OUT_OF_TIME
        if not self._plan.retries:
            return ending if now >= clock.end else None
        # A short job must have time to train as well.
        if (
            self.running
            and not self.outcome
            and clock.end - now <= min(time_to_save_s, (clock.end - clock.started) / 2) < NEVER
        ):
            self._ask_to_save(ending)
        if now >= min(self._give_up_at, clock.end - _BEFORE_THE_LIMIT_S * (not self._plan.local)):
            return self.outcome or ending
        return None

    def teardown_deadline(self, started: float) -> float:
        """It moves on while logs still arrive, since those of many nodes take long to write."""
        usual = started + TEARDOWN_TIMEOUT_S + NSYS_PATIENCE_S * (self._plan.profiler == "nsys")
        latest = min(started + _LONGEST_TEARDOWN_S, self._clock.end - _BEFORE_THE_LIMIT_S)
        for_logs = min(self._crew.hub.last_output + TEARDOWN_TIMEOUT_S, latest)
        return min(max(usual, for_logs), (self._stop.received_at or NEVER) + _DONE_AFTER_SIGNAL_S)

    def _ask_to_save(self, outcome: Outcome) -> None:
        if not self.outcome:
            why = "the time limit is near" if outcome is OUT_OF_TIME else outcome.reason
            self._journal.say(f"{why}: asking the program to save and stop")
            self._crew.broadcast("pause")
        self.outcome = outcome
