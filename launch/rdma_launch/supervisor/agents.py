"""An attempt's agents: starting one on each node, hearing and asking them, and taking them down."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import queue
import re
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from rdma_launch.channel import Channel, ChannelLost, Message, heartbeat_interval
from rdma_launch.errors import LaunchError
from rdma_launch.fabric.interfaces import named_interface, ranked, read_interfaces
from rdma_launch.kit import BOOTSTRAP
from rdma_launch.plan import AgentConfig, Plan
from rdma_launch.run.container_entry import entry_of
from rdma_launch.run.secrets import with_secrets
from rdma_launch.slurm.allocation import dead_nodes, failed_nodes, host_names, srun_command
from rdma_launch.slurm.commands import for_srun
from rdma_launch.supervisor.recorder import RunRecorder
from rdma_launch.util.processes import in_background

# Slurm's KillWait is 30 s by default, and run.json must be written before that.
TEARDOWN_TIMEOUT_S = 20.0
_STRAGGLER_GRACE_S = 5.0
# Each node costs the supervisor one of each, and srun needs some as well.
_LIMITS = {"nofile": (resource.RLIMIT_NOFILE, "open files"), "nproc": (resource.RLIMIT_NPROC, "threads")}
_BESIDES_NODES = 64

# pyxis buries the cause of a failure under these.
_FOLLOWS_FROM_AN_ERROR = re.compile(
    r"spank|printing enroot log|by another task|couldn't start container|container start failed|child \d+ failed"
)


class AgentGroup:
    def __init__(self, plan: Plan, journal: RunRecorder, take_in: Callable[[Message], None]) -> None:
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
        self.hub = AgentServer(bind, secret, plan.silence_timeout_s, self.events, journal)
        briefing = AgentConfig(
            plan, journal.attempt, secret.hex(), self.head, placement.addresses, self.hub.port, _wandb_id(journal)
        )
        self.step = SrunStep(briefing, journal, self.events)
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


def _wandb_id(journal: RunRecorder) -> str:
    """The first attempt draws it. So does one that goes back, since W&B drops the steps that a run already has."""
    earlier = (attempt.get("wandb_id") for attempt in journal.record["attempts"][journal.record["began_with"] - 1 :])
    wandb_id = next(filter(None, earlier), os.urandom(6).hex())
    journal.note(wandb_id=wandb_id)
    return wandb_id


class AgentServer:
    def __init__(
        self,
        bind: str,
        secret: bytes,
        silence_timeout_s: float,
        events: queue.SimpleQueue[Message],
        journal: RunRecorder,
    ) -> None:
        self._secret, self._silence_timeout_s, self._events, self._journal = (
            secret,
            silence_timeout_s,
            events,
            journal,
        )
        self._channels: dict[str, Channel] = {}
        self._closed = False
        self.last_output = 0.0
        self._listener = socket.create_server((bind, 0), backlog=4096)
        self.port: int = self._listener.getsockname()[1]
        in_background(self._accept)
        in_background(self._beat)

    def send(self, node: str, kind: str, **fields: Any) -> None:
        self._channels[node].send(kind, **fields)

    def broadcast(self, kind: str, **fields: Any) -> None:
        for channel in list(self._channels.values()):
            channel.send(kind, **fields)

    def silent_for(self, seconds: float) -> list[str]:
        return [node for node, channel in list(self._channels.items()) if time.monotonic() - channel.heard_at > seconds]

    def close(self) -> None:
        """An agent that is still there then stops, and cannot write into the next attempt."""
        self._closed = True
        self.stop_listening()
        for channel in list(self._channels.values()):
            channel.hang_up()

    def stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                in_background(self._serve, self._listener.accept()[0])
            except OSError:
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        try:
            channel = Channel(connection, self._secret, True, self._silence_timeout_s)
            hello = channel.receive()
        except ChannelLost:
            return
        node = hello["node"]
        self._channels[node] = channel
        self._events.put(hello)
        try:
            while (message := channel.receive())["kind"] != "done":
                if message["kind"] == "log":
                    self.last_output = time.monotonic()
                    # Written here, so that a slow disk holds back the program and does not fill our memory.
                    self._journal.log(node, message["name"], message["data"].encode("latin-1"))
                else:
                    self._events.put({**message, "node": node})
        except ChannelLost as error:
            message = {"kind": "lost", "why": str(error)}
        self._events.put({**message, "node": node})
        channel.hang_up()

    def _beat(self) -> None:
        while not self._closed:
            time.sleep(heartbeat_interval(self._silence_timeout_s))
            self.broadcast("heartbeat")


@dataclass(frozen=True)
class Placement:
    nodes: list[str]  # the head first
    addresses: list[str]  # the head's, the likeliest to reach the others first

    @classmethod
    def of(cls, plan: Plan) -> Placement:
        if plan.local:
            return cls([socket.gethostname()], ["127.0.0.1"])
        nodes = sorted(
            host_names(os.environ["SLURM_JOB_NODELIST"]), key=lambda node: node != os.environ.get("SLURMD_NODENAME")
        )
        return cls(nodes, _own_addresses(plan) if len(nodes) > 1 else ["127.0.0.1"])


def _own_addresses(plan: Plan) -> list[str]:
    interfaces = read_interfaces(Path("/"))
    if name := plan.interface or plan.site_of_this_node().interface:
        return [named_interface(interfaces, name).address or ""]
    own: list[str] = []
    with contextlib.suppress(OSError):
        own = socket.gethostbyname_ex(socket.gethostname())[2]
    return [interface.address for interface in ranked(interfaces, own) if interface.address]


class SrunStep:
    def __init__(self, briefing: AgentConfig, journal: RunRecorder, events: queue.SimpleQueue[Message]) -> None:
        self._journal, self._events = journal, events
        self._complaints: list[str] = []
        # Where srun saw an agent fail, and which nodes Slurm itself called dead.
        self.ended_on: list[str] = []
        self.failed_nodes: list[str] = []
        plan = briefing.plan
        entry = entry_of(plan, os.environ)
        srun = [] if plan.local else [*srun_command(plan.nodes, os.environ), *entry.srun_options]
        python = plan.container.python if plan.container else sys.executable
        command = [*srun, *entry.prefix, python, "-X", "utf8", "-c", BOOTSTRAP]
        kit = journal.folder.kit.read_bytes()
        # In a session of its own, since srun would answer Slurm's SIGTERM by killing a program that is saving.
        self._process = subprocess.Popen(
            command,
            env=for_srun(entry.environ) if srun else entry.environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        in_background(_feed, self._process.stdin, json.dumps([len(kit), asdict(briefing)]).encode() + b"\n" + kit)
        in_background(self._watch, self._process.stdout)

    def terminate(self) -> None:
        """srun answers this by killing its tasks on every node that it can reach."""
        self._process.terminate()

    def complaint(self) -> str:
        """The last that the agents or Slurm printed. It can arrive after the news of an agent's end."""
        return " ".join(self._complaints) or "nothing was printed"

    def _watch(self, output: IO[bytes]) -> None:
        aborted = False
        for raw in output:
            line = raw.decode(errors="replace").rstrip()
            self._journal.say(line)
            if nodes := dead_nodes(line):
                self.failed_nodes += host_names(nodes)
            # srun then kills the agents that did start, which is no fault of their nodes.
            aborted |= "Application launch failed" in line
            if not aborted and (nodes := failed_nodes(line)):
                self.ended_on += host_names(nodes)
                self._events.put({"kind": "agent-ended", "nodes": nodes})
            elif ("error" in line or not line.startswith("srun: ")) and not _FOLLOWS_FROM_AN_ERROR.search(line):
                self._complaints = [*self._complaints[-2:], line.strip()]
        self._process.wait()
        self._events.put({"kind": "step-ended"})


def _feed(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(OSError), pipe:
        pipe.write(data)
