"""The supervisor: takes one attempt through its phases, each with a deadline, and decides how it ended."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from dataclasses import replace

from rdma_launch.channel import Message
from rdma_launch.errors import name_some
from rdma_launch.plan import Plan
from rdma_launch.run.folder import OUTPUT_LOG
from rdma_launch.run.record import NODE_FAILURE, PROGRAM_ERROR, RAY_DIED, RESUME, START_FAILED, now
from rdma_launch.supervisor import failure
from rdma_launch.supervisor.agents import AgentGroup
from rdma_launch.supervisor.deadline import NEVER, PAUSED_EXIT_CODE, Clock, Interruption, StopSignal
from rdma_launch.supervisor.events import EventRecorder
from rdma_launch.supervisor.failure import Diagnosis
from rdma_launch.supervisor.outcome import CANCELLED, COMPLETED, OUT_OF_TIME, PREEMPTED, Ended, Outcome
from rdma_launch.supervisor.proof import Requirement
from rdma_launch.supervisor.recorder import RunRecorder
from rdma_launch.supervisor.startup import Startup
from rdma_launch.supervisor.watchdog import STALLED, StallWatchdog, StepTimer

_TICK_S = 0.5
_STACKS_TIMEOUT_S = 120.0
_WORKERS_DIE = "ray-workers-die"
_MORE_ROOM = "Ask for more with `cpus_per_node` or `gpus_per_node`"


class Attempt:
    def __init__(
        self, plan: Plan, journal: RunRecorder, clock: Clock, stop: StopSignal, diagnosis: Diagnosis | None = None
    ) -> None:
        self._plan, self._journal, self._clock, self._stop = plan, journal, clock, stop
        self._diagnosis = diagnosis or Diagnosis(plan, journal, stop)
        self._pace = StepTimer(plan)
        self.findings = EventRecorder(journal, self._pace, plan)
        self._crew = crew = AgentGroup(plan, journal, self._take_in)
        self._requirement = Requirement(plan.rdma, crew.nodes, self.findings.proof, lambda: crew.broadcast("look"))
        self._interruption = Interruption(plan, journal, crew, clock, stop)
        self._watchdog = StallWatchdog(plan, self._pace, journal, crew.nodes, crew.broadcast)
        self._next_tick = self._exited_at = 0.0
        self._last_event: Message = {"kind": "tick"}
        stop.on_arrival = lambda: crew.events.put({"kind": "signal"})
        if stop.received_at:
            stop.on_arrival()

    def run(self) -> Outcome:
        crew = self._crew
        self._journal.note(head=crew.head)
        self._journal.say(f"attempt {self._journal.attempt} starts on {name_some(crew.nodes)}")
        try:
            self.findings.planned = Startup(self._plan, self._journal, crew, self._wait).run()
            self._run_program([crew.head] if self._plan.runner == "ray" else crew.nodes)
            outcome = COMPLETED
        except Ended as ended:
            outcome = ended.outcome
        if outcome.cause == STALLED:
            self._keep_stacks()
        run_is_over = outcome is CANCELLED or (outcome is COMPLETED and not self.findings.paused)
        crew.take_down(self._interruption.teardown_deadline, run_is_over)
        self.findings.write_proof(crew.nodes)
        configured, planned = crew.heard["configured"], self.findings.planned
        self._diagnosis.addresses = {
            node: configured.get(node, {}).get("summary", {}).get("address") for node in crew.nodes
        }
        self._diagnosis.transport = vars(self.findings.proof.transport(planned)) if planned else {}
        self._diagnosis.weight_sync = self.findings.proof.weight_sync.summary()
        return self.findings.last_step.judge(self._explained(self._in_hindsight(outcome)))

    def _take_in(self, event: Message) -> None:
        self.findings.take_in(event)
        self._requirement.take_in(event)

    def _run_program(self, nodes: list[str]) -> None:
        for node in nodes:
            # All logs exist before any has text, so that a reader knows whether there are several.
            self._journal.log(node, OUTPUT_LOG, b"")
        running = set(nodes)
        for node in self._crew.nodes:
            self._crew.hub.send(node, "run", here=node in running)
        self._journal.note(ready_at=now())
        self._pace.restart()
        self._interruption.running = True
        self._wait(["exited"], nodes, NEVER)
        self._exited_at = time.monotonic()

    def _wait(self, kinds: Sequence[str], nodes: Sequence[str], deadline: float) -> list[str]:
        missing = set(nodes).difference(*(self._crew.heard[kind] for kind in kinds))
        while missing and time.monotonic() < deadline:
            event = self._last_event = self._crew.next_event(min(deadline, self._next_tick)) or {"kind": "tick"}
            if outcome := self._tick() if event["kind"] == "tick" else self._judge(event):
                raise Ended(outcome)
            if event["kind"] in kinds:
                missing.discard(event["node"])
        return sorted(missing)

    def _tick(self) -> Outcome | None:
        late = time.monotonic() - self._next_tick
        if self._interruption.running and late > self._plan.silence_timeout_s:  # Slurm had the job suspended.
            self._pace.note_suspension(late)
            self._clock.note_suspension(late)
        self._next_tick = time.monotonic() + _TICK_S
        disk = self._journal.disk
        # Only then do writes wait. Otherwise each tick would queue behind every node's log, and leave no turn for news.
        if disk.full_since:
            disk.flush()
        if disk.full_since and time.monotonic() - disk.full_since > self._plan.silence_timeout_s:
            return failure.disk_full()
        if self._interruption.running and (stalled := self._watchdog.check(self._crew.hub.last_output)):
            return stalled
        return self._interruption.check(self._pace.time_to_save())

    def _judge(self, event: Message) -> Outcome | None:
        """The outcome, if this event ends the attempt."""
        kind = event["kind"]
        self._watchdog.take_in(event)
        if kind in ("signal", "signalled"):
            return self._interruption.on_signal(event)
        if kind == "rank" or "weight_sync" in event:
            return self._requirement.over_tcp()
        if kind == "news" and "fitted" in event:
            return self.findings.checkpoints.refusal
        if kind == "looked":
            return self._requirement.unproven()
        if kind == "exited" and event["code"] == PAUSED_EXIT_CODE and self._interruption.outcome:
            self.findings.paused = True
            return None
        if kind == "unplaced" and self._plan.verl and not self._crew.heard["metrics"]:
            return Outcome.failed(event["why"], f"{_MORE_ROOM}, or give VERL fewer workers.", cause="ray-too-few-gpus")
        if kind == "unplaced":
            # Other programs, and the reward functions of a job that trains, queue on purpose.
            self._journal.warn(f"{event['why']}. {_MORE_ROOM}.")
        if kind == "workers-dying":
            return self._on_dying_workers(event)
        return failure.ending_of(event, self._crew.nodes)

    def _on_dying_workers(self, event: Message) -> Outcome | None:
        reason = f"{event['node']}: {event['why']}"
        fix = "Check the `runtime_env` and the node's Python. `logs --ray` has raylet.err, with all that they printed."
        if self._pace.still_steps(event["for_s"]):  # It can do without them.
            self._journal.warn(f"{reason}. {fix}")
            return None
        return Outcome.failed(reason, fix, cause=_WORKERS_DIE)

    def _keep_stacks(self) -> None:
        crew, deadline = self._crew, time.monotonic() + _STACKS_TIMEOUT_S
        self._journal.say("the program has stalled: keeping its stacks")
        crew.broadcast("stacks", may_abort=True)
        answers = ("stacks-kept", "lost", "done")
        missing = set(crew.nodes).difference(*(crew.heard[kind] for kind in answers))
        while missing and not self._stop.received_at and (event := crew.next_event(deadline)):
            if event["kind"] in answers:
                missing.discard(event["node"])

    def _in_hindsight(self, outcome: Outcome) -> Outcome:
        """The first news of a failure is often only its symptom."""
        crew, findings, asked = self._crew, self.findings, self._interruption.outcome
        if outcome is COMPLETED and (cut_short := self._interruption.behind_a_clean_exit(self._exited_at)):
            return cut_short
        if outcome is COMPLETED and not findings.paused:
            if doubt := self._requirement.doubt():
                self._journal.warn(doubt)
            return self._requirement.over_tcp() or self._requirement.unproven() or outcome
        dead = crew.dead_nodes()
        if self._stop.received_at or (self._could_be_slurms_doing() and not findings.paused and self._stop.arrives()):
            ended = self._stop.outcome()
            if ended.cause == NODE_FAILURE and dead:
                return replace(ended, reason=f"Slurm lost {name_some(dead)}", blamed=tuple(dead), fix=RESUME)
            return ended
        if broken := self._requirement.over_tcp():
            return broken
        if self._journal.disk.is_full():
            return failure.disk_full(outcome.exit_code or 1)
        if dead:
            lost = [crew.heard["lost"][node]["why"] for node in dead if node in crew.heard["lost"]]
            return failure.lost(dead, lost[0] if lost else f"it fell silent, and {outcome.reason}", crew.nodes)
        if asked and (findings.paused or asked is PREEMPTED):
            return asked
        if self._last_event["kind"] in ("agent-ended", "step-ended"):
            ended_unheard = set(crew.step.ended_on).difference(crew.heard["hello"])
            absent = tuple(node for node in crew.nodes if node in ended_unheard)
            blamed = absent if len(absent) < len(crew.nodes) else ()
            return Outcome.failed(f"{outcome.reason}: {crew.step.complaint()}", "See `logs --job`.", blamed=blamed)
        return outcome

    def _explained(self, outcome: Outcome) -> Outcome:
        """Where all that we saw is that something ended, or stood still, the logs may say why."""
        findings = self.findings
        stuck = outcome is OUT_OF_TIME and self._plan.verl and not (findings.checkpoints.saved or findings.paused)
        if not stuck and outcome.cause not in (PROGRAM_ERROR, START_FAILED, STALLED, RAY_DIED):
            return outcome
        heard = (findings.rdma_errors, findings.ports) if outcome.cause in (PROGRAM_ERROR, STALLED) else ({}, {})
        return failure.explained(outcome, self._diagnosis.of_logs(outcome), *heard, self._crew.nodes)

    def _could_be_slurms_doing(self) -> bool:
        event = self._last_event
        if event["kind"] == "exited":
            return not 0 < event["code"] < 128 or event["code"] == signal.SIGTERM
        return event["kind"] in ("failed", "ray-died", "lost", "agent-ended", "step-ended")
