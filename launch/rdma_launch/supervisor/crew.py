"""An attempt's agents: starting them, hearing them, and taking them down."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import queue
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

from rdma_launch.channel import Message
from rdma_launch.errors import LaunchError
from rdma_launch.run.plan import Briefing, Plan
from rdma_launch.run.secrets import with_secrets
from rdma_launch.supervisor.hub import Hub
from rdma_launch.supervisor.journal import Journal
from rdma_launch.supervisor.step import Placement, Step

# Slurm's KillWait is 30 s by default, and run.json must be written before that.
TEARDOWN_TIMEOUT_S = 20.0
_STRAGGLER_GRACE_S = 5.0
# Each node costs the supervisor one of each, and srun needs some as well.
_LIMITS = {"nofile": (resource.RLIMIT_NOFILE, "open files"), "nproc": (resource.RLIMIT_NPROC, "threads")}
_BESIDES_NODES = 64


class Crew:
    def __init__(self, plan: Plan, journal: Journal, take_in: Callable[[Message], None]) -> None:
        """`take_in` sees every event, whatever the phase."""
        self._plan, self._journal, self._take_in = plan, journal, take_in
        self.events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        # For each kind of message, the newest from each node.
        self.heard: dict[str, dict[str, Message]] = collections.defaultdict(dict)
        plan = with_secrets(plan, os.environ)
        placement = Placement.of(plan)
        self.nodes, self.head = placement.nodes, placement.nodes[0]
        _require_limits(self.head, len(self.nodes))
        # Each node has a thread, and each thread that waits for the interpreter wakes at this interval. At Python's
        # own 5 ms, a thousand of them leave no time for the work.
        sys.setswitchinterval(max(0.005, len(self.nodes) / 1000))
        secret = os.urandom(32)
        bind = placement.addresses[0] if len(placement.addresses) == 1 else ""
        self.hub = Hub(bind, secret, plan.silence_timeout_s, self.events, journal)
        briefing = Briefing(
            plan, journal.attempt, secret.hex(), self.head, placement.addresses, self.hub.port, _wandb_id(journal)
        )
        self.step = Step(briefing, journal, self.events)
        self._step_ended = False

    def broadcast(self, kind: str, **fields: Any) -> None:
        self.hub.broadcast(kind, **fields)

    def next_event(self, deadline: float) -> Message | None:
        """None at the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                event = self.events.get(timeout=min(left, 1.0))
                break
        else:
            return None
        if "node" in event:
            self.heard[event["kind"]][event["node"]] = event
        if event["kind"] == "done" and event["survivors"]:
            self._journal.warn(f"{event['node']}: could not kill {', '.join(event['survivors'])}")
        self._step_ended |= event["kind"] == "step-ended"
        self._take_in(event)
        return event

    def take_down(self, deadline_from: Callable[[float], float], run_is_over: bool) -> None:
        """Stops the agents, which keep their caches unless the run is over.

        The deadline follows from the time at which this began, and may move.
        """
        started, give_up_at = time.monotonic(), math.inf
        self.broadcast("stop", run_is_over=run_is_over)
        while self._still_connected() or not self._step_ended:
            if not self._still_connected() and (self.heard["lost"] or len(self.heard["hello"]) < self._plan.nodes):
                # srun would wait for ever for a node that we cannot hear.
                give_up_at = min(give_up_at, time.monotonic() + _STRAGGLER_GRACE_S)
            deadline = min(deadline_from(started), give_up_at)
            if time.monotonic() >= deadline:
                self.step.terminate()
                self.next_event(time.monotonic() + 2)
                break
            event = self.next_event(deadline)
            if event and event["kind"] == "hello":
                self.hub.send(event["node"], "stop")
        self.hub.close()

    def dead_nodes(self) -> list[str]:
        """After the take-down. A program can notice a dead node, and fail, before the heartbeats tell."""
        unheard = [node for node in self.hub.silent_for(TEARDOWN_TIMEOUT_S / 2) if node not in self.heard["done"]]
        return sorted({*self.heard["lost"], *unheard, *self.step.failed_nodes})

    def _still_connected(self) -> bool:
        return len(self.heard["hello"]) > len(self.heard["done"]) + len(self.heard["lost"])


def _require_limits(head: str, nodes: int) -> None:
    """Otherwise the nodes that come last would seem not to answer, and be blamed."""
    needed = nodes + _BESIDES_NODES
    for name, (limit, what) in _LIMITS.items():
        if 0 <= (allowed := resource.getrlimit(limit)[0]) < needed:
            raise LaunchError.of(
                f"{head} allows {allowed} {what}, and a job on {nodes} node(s) needs {needed}",
                f"Ask the operator to raise slurmd's hard `{name}` limit.",
            )


def _wandb_id(journal: Journal) -> str:
    """The first attempt draws it. So does one that goes back, since W&B drops the steps that a run already has."""
    earlier = (attempt.get("wandb_id") for attempt in journal.record["attempts"][journal.record["began_with"] - 1 :])
    wandb_id = next(filter(None, earlier), os.urandom(6).hex())
    journal.note(wandb_id=wandb_id)
    return wandb_id
