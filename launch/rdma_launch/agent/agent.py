"""The agent: does on one node what the supervisor says, and reports what happens there."""

from __future__ import annotations

import functools
import os
import queue
import signal
import socket
import sys
import time

from rdma_launch.agent.children import Child, Children
from rdma_launch.agent.link import connect
from rdma_launch.agent.node import Node
from rdma_launch.agent.ray_node import VITAL_PROCESSES, kit_command, log_tails
from rdma_launch.agent.ray_placement import STUCK
from rdma_launch.agent.ray_start import REGISTERED
from rdma_launch.agent.scratch import Scratch
from rdma_launch.channel import Channel, ChannelLost, Message, heartbeat_interval
from rdma_launch.errors import LaunchError
from rdma_launch.processes import STOP_SIGNALS, descendants, describe_exit, in_background
from rdma_launch.run.folder import OUTPUT_LOG, RAY_START_LOG
from rdma_launch.run.follow import Follower
from rdma_launch.run.plan import JOB_PYTHON, Briefing

_TICK_S = 0.25
_PROGRAM_GRACE_S = 5.0


class Agent:
    _channel: Channel
    _node: Node

    def __init__(self, briefing: Briefing, scratch: Scratch) -> None:
        self._briefing, self._plan, self._scratch = briefing, briefing.plan, scratch
        self._name = briefing.head if self._plan.local else os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._children = Children(self._plan.workdir)
        self._metrics = Follower(scratch.verl_metrics)
        self._partial_line = b""
        self._ray_start: Child | None = None
        self._program: Child | None = None
        self._placement_check: Child | None = None
        self._placement_wait_s = self._plan.placement_timeout_s
        self._next_placement_check = float("inf")
        self._ray_daemons: dict[int, str] = {}

    def run(self) -> int:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: self._events.put({"kind": "signal", "number": number}))
        signal.signal(signal.SIGCHLD, lambda *_: self._events.put({"kind": "tick"}))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            self._channel, reached = connect(self._briefing, given_up=lambda: not self._events.empty())
        except LaunchError as error:
            print(f"{self._name}: {error}", file=sys.stderr)
            return 1
        self._channel.send("hello", node=self._name, reached=reached)
        listener = in_background(self._listen)
        in_background(self._beat)
        try:
            self._node = Node(self._briefing, self._scratch, self._name)
            self._channel.send("offer", **self._node.offer())
            self._serve()
        except LaunchError as error:
            self._channel.send("failed", reason=error.problems[0].message, fix=error.problems[0].fix)
        except OSError as error:
            self._channel.send("failed", reason=str(error), fix="Check this node's disks and limits.")
        self._take_down()
        # Closing first could reset the connection, and lose what the supervisor has not yet read.
        listener.join(10)
        return 0

    def _serve(self) -> None:
        while True:
            try:
                event = self._events.get(timeout=_TICK_S)
            except queue.Empty:
                event = {"kind": "tick"}
            kind = event["kind"]
            if kind == "stop":
                return
            if kind == "signal":
                self._channel.send("signalled", number=event["number"])
                return
            if kind == "lost":
                print(f"{self._name}: lost the supervisor ({event['why']}); stopping", file=sys.stderr)
                return
            if kind == "start":
                self._start(event)
            elif kind == "join" and self._ray_start:
                self._ray_start.close_input()
            elif kind == "run":
                self._run_program()
            self._forward_metrics()
            for pid, code in self._children.reap():
                self._on_exit(pid, code)
            self._check_placement()

    def _start(self, decision: Message) -> None:
        self._channel.send("configured", **self._node.configure(decision, self._channel.local_address))
        if self._node.ray:
            self._ray_start = self._children.start(self._node.ray.start_command(), self._node.env, self._on_ray_output)
        else:
            self._channel.send("ready")

    def _run_program(self) -> None:
        program, *arguments = self._plan.command
        try:
            self._program = self._children.start(
                [sys.executable if program == JOB_PYTHON else program, *arguments],
                self._node.env,
                functools.partial(self._send_log, OUTPUT_LOG),
            )
        except OSError as error:
            why = f"cannot run {program}: {error.strerror}"
            self._channel.send("exited", code=127 if isinstance(error, FileNotFoundError) else 126, why=why)
            return
        self._program.close_input()
        if self._node.ray:
            self._next_placement_check = time.monotonic() + self._placement_wait_s

    def _on_exit(self, pid: int, code: int) -> None:
        if self._program and pid == self._program.process.pid:
            self._channel.send("exited", code=code, why=f"the program {describe_exit(code)}")
        elif self._ray_start and pid == self._ray_start.process.pid:
            if code:
                raise LaunchError.of(f"Ray did not start: {self._ray_start.last_line()}", "See `logs --ray`.")
            self._ray_daemons = {p.pid: p.name for p in descendants(os.getpid()) if p.name in VITAL_PROCESSES}
            if "raylet" not in self._ray_daemons.values():
                raise LaunchError.of("Ray's raylet ended as soon as it had started", "See `logs --ray`.")
            self._channel.send("ready")
        elif pid in self._ray_daemons:
            raise LaunchError.of(f"Ray's {self._ray_daemons[pid]} {describe_exit(code)}", "See `logs --ray`.")
        elif self._placement_check and pid == self._placement_check.process.pid and code == STUCK:
            self._channel.send("unplaced", why=self._placement_check.last_line())

    def _check_placement(self) -> None:
        """Ray waits in silence for resources that will never come. Ask it, ever more rarely."""
        if time.monotonic() < self._next_placement_check:
            return
        watch_s = str(self._plan.placement_timeout_s / 4)
        command = [*kit_command(self._scratch, "rdma_launch.agent.ray_placement"), watch_s]
        self._placement_check = self._children.start(command, self._node.env, lambda _: None)
        self._placement_wait_s *= 2
        self._next_placement_check = time.monotonic() + self._placement_wait_s

    def _on_ray_output(self, data: bytes) -> None:
        self._send_log(RAY_START_LOG, data)
        if REGISTERED in data:
            self._channel.send("ready")

    def _send_log(self, name: str, data: bytes) -> None:
        self._channel.send("log", name=name, data=data.decode("latin-1"))

    def _forward_metrics(self) -> None:
        while data := self._metrics.read():
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            for line in lines:
                self._channel.send("metrics", line=line.decode("latin-1"))

    def _take_down(self) -> None:
        if self._program:
            self._children.ask_to_end(self._program, _PROGRAM_GRACE_S)
        survivors = self._children.kill_all()
        self._forward_metrics()
        for name, data in log_tails(self._scratch):
            self._send_log(f"ray/{name}", data)
        self._channel.send("done", survivors=[f"{process.name} ({process.pid})" for process in survivors])

    def _listen(self) -> None:
        try:
            while True:
                self._events.put(self._channel.receive())
        except ChannelLost as error:
            self._events.put({"kind": "lost", "why": str(error)})

    def _beat(self) -> None:
        while True:
            time.sleep(heartbeat_interval(self._plan.silence_timeout_s))
            self._channel.send("heartbeat")
