"""How fast the program steps, and what becomes of one whose next step is overdue."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rdma_launch.causes import STALLED
from rdma_launch.errors import name_some
from rdma_launch.plan import Plan
from rdma_launch.protocol import Activity, KeepStacks, Measure, StartMeasuring
from rdma_launch.supervisor.agents import AgentGroup
from rdma_launch.supervisor.outcome import Outcome
from rdma_launch.supervisor.recorder import RunRecorder

# Before its first step, VERL may download a model, compile and validate.
_FIRST_STEP_S = 7200.0
_LEAST_PATIENCE_S = 3600.0
_PATIENCE_IN_STEPS = 5


WORKING, IN_DOUBT, DEAD = "working", "in doubt", "dead"

_LOOK_EVERY_S = 60.0
# A job is ended only once this many looks in a row have found it dead.
_LOOKS_UNTIL_DEAD = 10
_SEE_STACKS = "`logs --stacks` shows where each process stood."


class StepTimer:
    """Times the program's steps, and its other signs of progress."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.progressed_at = time.monotonic()
        self._stepped: float | None = None
        self._longest_step_s = 0.0
        self.expects_steps = plan.verl

    def restart(self) -> None:
        """Count from now, after a sign of progress that is no step."""
        self.progressed_at = time.monotonic()

    def note_step(self) -> None:
        """Count from now, and remember the longest step."""
        self.restart()
        if self._stepped is not None:
            self._longest_step_s = max(self._longest_step_s, self.progressed_at - self._stepped)
        self._stepped = self.progressed_at

    def note_suspension(self, seconds: float) -> None:
        """Leave out the time for which Slurm had the job suspended, which is neither a stall nor a long step."""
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
        """Allow for the step under way, one more in case the request just misses its end, and the saving."""
        return 2 * self._longest_step_s + self._plan.save_timeout_s


@dataclass(frozen=True)
class Assessment:
    """Says whether an overdue job works, is dead or is in doubt, and why."""

    state: str
    evidence: str


def assess(nodes: Sequence[str], activity: Mapping[str, Activity], lost_worker: bool) -> Assessment:
    """Judge a job by each node's report of its activity.

    Idleness alone proves nothing, since a program may sleep or wait for a file. A job is dead when it is idle, waits
    for nobody outside, and has lost a part of itself.
    """
    for node, report in activity.items():
        if report.work:
            return Assessment(WORKING, f"on {node}, {report.work}")
    if silent := [node for node in nodes if node not in activity]:
        return Assessment(IN_DOUBT, f"{name_some(silent)} did not say what the job is doing there")
    inside = {address for report in activity.values() for address in report.addresses}
    for node, report in activity.items():
        if outside := [peer for peer in report.peers if peer not in inside]:
            return Assessment(IN_DOUBT, f"no process is working, but {node} may be waiting for {name_some(outside)}")
    for node, report in activity.items():
        if report.stopped:
            return Assessment(DEAD, f"no process is working, and on {node}, {report.stopped[0]} is stopped")
    if lost_worker:
        return Assessment(DEAD, "no process is working, and one of Ray's workers has died")
    return Assessment(IN_DOUBT, "no process is working, but none has failed")


class StallWatchdog:
    """Decides when an overdue job is ended: by `timeouts.stall` alone, or without that by what the agents see."""

    def __init__(self, plan: Plan, timer: StepTimer, recorder: RunRecorder, agents: AgentGroup) -> None:
        self._plan, self._timer, self._recorder, self._agents = plan, timer, recorder, agents
        self._worker_died_at: float | None = None
        self._begin_afresh()

    def _begin_afresh(self) -> None:
        self._waiting_since = self._timer.progressed_at
        self._next_look, self._looks, self._found_dead = 0.0, 0, 0
        self._activity: dict[str, Activity] = {}
        self._told: set[str] = set()

    def on_worker_died(self) -> None:
        """Note that Ray has lost a worker, for which the program may wait for ever."""
        self._worker_died_at = time.monotonic()

    def check(self, last_output: float) -> Outcome | None:
        """Return the outcome if the attempt must end. It is called at every tick."""
        if self._timer.progressed_at != self._waiting_since:
            if self._told:
                self._recorder.say("the program makes progress again")
                self._recorder.note(late=None)
            self._begin_afresh()
        if (patience_s := self._timer.overdue(last_output)) is None:
            return None
        if self._plan.stall_timeout_s:
            fix = f"{_SEE_STACKS} If it is only slow, raise `timeouts.stall`."
            return Outcome.failed(f"no progress for {patience_s:g} s", fix, cause=STALLED)
        if time.monotonic() < self._next_look:
            return None
        # The first look only starts the count, so the first reports are in by the third.
        outcome = self._judge() if self._looks >= 2 else None
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        if self._looks:
            self._activity = self._agents.ask(Measure())
        else:
            self._agents.broadcast(StartMeasuring())
        self._looks += 1
        return outcome

    def _judge(self) -> Outcome | None:
        lost_worker = self._worker_died_at is not None and self._timer.may_hold_up(self._worker_died_at)
        found = assess(self._agents.workers, self._activity, lost_worker)
        late = f"no progress for {(time.monotonic() - self._waiting_since) / 60:.0f} min"
        self._found_dead = self._found_dead + 1 if found.state == DEAD else 0
        if self._found_dead >= _LOOKS_UNTIL_DEAD:
            return Outcome.failed(f"{late}: {found.evidence}", _SEE_STACKS, cause=STALLED)
        text = f"{late}; {found.evidence}"
        self._recorder.note(late=text)
        if found.state not in self._told:
            self._told.add(found.state)
            # Also of a job that seems to work: a rank that waits in a collective keeps its CPU and its GPU busy.
            self._agents.ask(KeepStacks(may_abort=False))
            following = "It is ended if that lasts" if found.state == DEAD else "It is left running"
            self._recorder.warn(f"{text}. {following}. {_SEE_STACKS}")
        return None
