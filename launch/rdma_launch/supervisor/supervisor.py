"""The supervisor: takes a job through its phases, each with a deadline, and decides how it ended."""

from __future__ import annotations

import collections
import contextlib
import os
import queue
import signal
import time
from collections.abc import Iterable
from dataclasses import replace

from rdma_launch.agent.grant import raise_soft_limits
from rdma_launch.channel import Message
from rdma_launch.errors import name_some
from rdma_launch.processes import STOP_SIGNALS, shell_exit_code
from rdma_launch.run.folder import OUTPUT_LOG, tail
from rdma_launch.run.plan import Briefing, Plan
from rdma_launch.run.record import now
from rdma_launch.supervisor.hub import Hub
from rdma_launch.supervisor.journal import Journal
from rdma_launch.supervisor.outcome import CANCELLED, COMPLETED, OUT_OF_TIME, Outcome, why_slurm_ended
from rdma_launch.supervisor.step import Placement, Step
from rdma_launch.supervisor.transport import Transport, decide

NEVER = float("inf")
# Slurm's KillWait is 30 s by default, and run.json must be written before that.
_TEARDOWN_TIMEOUT_S = 20.0
_STRAGGLER_GRACE_S = 5.0
# Slurm's signal may reach a program a moment before it reaches us.
_SIGNAL_LAG_S = 1.0


class Ended(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Supervisor:
    _hub: Hub
    _step: Step

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        # For each kind of message, the newest from each node.
        self._heard: dict[str, dict[str, Message]] = collections.defaultdict(dict)
        self._started = time.monotonic()
        self._time_limit = self._started + plan.time_limit_s if plan.local and plan.time_limit_s else NEVER
        self._log_start = journal.folder.job_log.stat().st_size if journal.folder.job_log.exists() else 0
        self._signalled = self._step_ended = self._ended_early = self._maybe_signalled = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)

    def run(self) -> Outcome:
        plan = self._plan
        raise_soft_limits()
        placement = Placement.of(plan)
        secret = os.urandom(32)
        bind = placement.addresses[0] if len(placement.addresses) == 1 else ""
        self._hub = Hub(bind, secret, plan.silence_timeout_s, self._events, self._journal)
        head = placement.nodes[0]
        self._journal.note(head=head)
        self._journal.say(f"attempt {self._journal.attempt} starts on {name_some(placement.nodes)}")
        briefing = Briefing(plan, self._journal.attempt, secret.hex(), head, placement.addresses, self._hub.port)
        self._step = Step(briefing, self._journal, self._events)
        try:
            self._bring_up(placement.nodes)
            self._run_program([head] if plan.runner == "ray" else placement.nodes)
            outcome = COMPLETED
        except Ended as ended:
            outcome = ended.outcome
        self._take_down()
        if self._ended_early:
            outcome = replace(outcome, reason=f"{outcome.reason}: {self._step.complaint()}")
        if self._maybe_signalled and not self._signalled and not plan.local:
            time.sleep(_SIGNAL_LAG_S)
        return self.stopped_from_outside() if self._signalled and outcome is not COMPLETED else outcome

    def stopped_from_outside(self) -> Outcome:
        if self._plan.local:
            return CANCELLED
        log = self._journal.folder.job_log
        written = log.stat().st_size - self._log_start if log.exists() else 0
        return why_slurm_ended(tail(log, min(max(written, 0), 1 << 16)).decode(errors="replace"))

    def _bring_up(self, nodes: list[str]) -> None:
        head, workers = nodes[0], nodes[1:]
        deadline = self._started + self._plan.start_timeout_s
        self._wait_for("offer", nodes, deadline, "did not report")
        self._hub.stop_listening()
        offers = {node: self._heard["offer"][node] for node in nodes}
        transport = self._choose_transport(offers)
        reached = collections.Counter(self._heard["hello"][node]["reached"] for node in workers or nodes)
        decision = {
            "head_address": reached.most_common(1)[0][0],
            "gcs_port": offers[head]["gcs_port"],
            "rendezvous_port": offers[head]["rendezvous_port"],
            "tcp_because": transport.reason if transport.force_tcp else None,
        }
        for rank, node in enumerate(nodes):
            self._hub.send(node, "start", rank=rank, **decision)
        self._wait_for("ready", [head], deadline, "did not start Ray's head")
        self._hub.broadcast("join")
        self._wait_for("ready", workers, deadline, "did not join Ray")
        what = "Ray is ready" if self._plan.runner == "ray" else "the agents are ready"
        self._journal.say(f"{what} on {len(nodes)} node(s) after {time.monotonic() - self._started:.1f} s")

    def _choose_transport(self, offers: dict[str, Message]) -> Transport:
        if len(offers) > 1 and self._plan.rdma != "off":
            self._report_findings(offers)
        transport = decide(self._plan.rdma, offers)
        if transport.fix and self._plan.rdma == "require":
            self._journal.transport(Transport("none", transport.reason))
            raise Ended(Outcome.failed(f"the job requires RDMA, but {transport.reason}", transport.fix))
        if transport.fix:
            self._journal.say(f"warning: this job runs over TCP, not RDMA. {transport.reason}. {transport.fix}")
        self._journal.transport(transport)
        return transport

    def _report_findings(self, offers: dict[str, Message]) -> None:
        nodes_with: dict[str, list[str]] = {}
        for node, offer in offers.items():
            for finding in offer["findings"]:
                if finding["severity"] != "info" and finding["id"] != "no-rdma":
                    nodes_with.setdefault(f"{finding['message']} {finding['fix']}", []).append(node)
        for text, nodes in nodes_with.items():
            self._journal.say(f"warning: {name_some(nodes)}: {text}")

    def _run_program(self, nodes: list[str]) -> None:
        for node in nodes:
            # All logs exist before any has text, so that a reader knows whether there are several.
            self._journal.log(node, OUTPUT_LOG, b"")
        for node in nodes:
            self._hub.send(node, "run")
        self._journal.note(ready_at=now())
        self._wait_for("exited", nodes, NEVER, "")

    def _wait_for(self, kind: str, nodes: Iterable[str], deadline: float, otherwise: str) -> None:
        missing = set(nodes) - set(self._heard[kind])
        while missing:
            event = self._next_event(min(deadline, self._time_limit))
            if event is None and self._time_limit <= deadline:
                raise Ended(OUT_OF_TIME)
            if event is None:
                reason = f"{name_some(sorted(missing))} {otherwise} within {self._plan.start_timeout_s:g} s"
                raise Ended(Outcome.failed(reason, "See `logs --job` and `logs --ray`, or raise `timeouts.start`."))
            if outcome := self._judge(event):
                raise Ended(outcome)
            if event["kind"] == kind:
                missing.discard(event["node"])

    def _next_event(self, deadline: float) -> Message | None:
        """Takes in one event, whatever the phase. None at the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=min(left, 1.0))
                break
        else:
            return None
        kind = event["kind"]
        if "node" in event:
            self._heard[kind][event["node"]] = event
        if kind == "metrics":
            self._journal.metrics(event["line"].encode("latin-1"))
        elif kind == "configured":
            self._journal.node_configured(event["node"], event["summary"], event["probe"])
        elif kind == "done" and event["survivors"]:
            self._journal.say(f"warning: {event['node']}: could not kill {', '.join(event['survivors'])}")
        elif kind == "step-ended":
            self._step_ended = True
        return event

    def _judge(self, event: Message) -> Outcome | None:
        """The outcome, if this event ends the job."""
        kind, node = event["kind"], event.get("node")
        outcome = None
        if kind == "signal":
            outcome = CANCELLED
        elif kind == "exited" and event["code"]:
            outcome = Outcome.failed(f"{node}: {event['why']}", "See `logs`.", shell_exit_code(event["code"]))
        elif kind == "failed":
            outcome = Outcome.failed(f"{node}: {event['reason']}", event["fix"])
        elif kind == "signalled":
            outcome = Outcome.failed(f"{node}: the agent was told to stop by signal {event['number']}", "")
        elif kind == "lost":
            outcome = Outcome.failed(f"lost {node}: {event['why']}", "Check that node and its network link.")
        elif kind in ("agent-ended", "step-ended"):
            where = f"the agent on {event['nodes']}" if kind == "agent-ended" else "the agents"
            outcome = Outcome.failed(f"{where} ended early", "See `logs --job`.")
            self._ended_early = True
        elif kind == "unplaced" and self._plan.verl and not self._heard["metrics"]:
            fix = "Ask for more with `cpus_per_node` or `gpus_per_node`, or give VERL fewer workers."
            outcome = Outcome.failed(event["why"], fix)
        elif kind == "unplaced":
            # Other programs, and the reward functions of a job that trains, queue on purpose.
            self._journal.say(f"warning: {event['why']}. Ask for more with `cpus_per_node` or `gpus_per_node`.")
        if outcome and not (kind == "exited" and 0 < event["code"] < 128 and event["code"] != signal.SIGTERM):
            self._maybe_signalled = True
        return outcome

    def _take_down(self) -> None:
        self._hub.broadcast("stop")
        deadline = time.monotonic() + _TEARDOWN_TIMEOUT_S
        while self._still_connected() or not self._step_ended:
            if not self._still_connected() and (self._heard["lost"] or len(self._heard["hello"]) < self._plan.nodes):
                # srun would wait for ever for a node that we cannot hear.
                deadline = min(deadline, time.monotonic() + _STRAGGLER_GRACE_S)
            event = self._next_event(deadline)
            if event is None:
                self._step.terminate()
                self._next_event(time.monotonic() + 2)
                return
            if event["kind"] == "hello":
                self._hub.send(event["node"], "stop")

    def _still_connected(self) -> bool:
        return len(self._heard["hello"]) > len(self._heard["done"]) + len(self._heard["lost"])

    def _on_signal(self, _number: int, _frame: object) -> None:
        self._signalled = True
        self._events.put({"kind": "signal"})
