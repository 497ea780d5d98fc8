"""The agent: does on one node what the supervisor says, and reports what happens there."""

from __future__ import annotations

import errno
import json
import os
import queue
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from rdma_launch.agent.activity import ActivityMeter
from rdma_launch.agent.children import Child, Children
from rdma_launch.agent.evidence import Evidence, NcclLogs
from rdma_launch.agent.node import Node
from rdma_launch.agent.preflight import Preflight
from rdma_launch.agent.preload.client import Preloading
from rdma_launch.agent.program import lead_ray_reports_to, program_command, wait_for_nsys
from rdma_launch.agent.ray.daemons import RayProcesses, log_tails
from rdma_launch.agent.scratch import Scratch, SharedMemoryWatch
from rdma_launch.channel import Channel, ChannelLost, Message, heartbeat_interval
from rdma_launch.errors import LaunchError
from rdma_launch.plan import AgentConfig
from rdma_launch.run.folder import OUTPUT_LOG, STACKS_LOG
from rdma_launch.util.files import LineFollower
from rdma_launch.util.processes import STOP_SIGNALS, describe_exit, in_background, out_of_memory_kills
from rdma_launch.verl.metrics import ConsoleSteps

_TICK_S = 0.25
_PROGRAM_GRACE_S = 5.0
# Ray has the driver print this when a task's or an actor's process ends without being asked to.
_RAY_WORKER_DIED = b"A worker died or was killed while executing a task"

_CONNECT_TIMEOUT_S = 3.0


class Agent:
    _channel: Channel
    _node: Node
    _preflight: Preflight

    def __init__(self, briefing: AgentConfig, scratch: Scratch) -> None:
        self._briefing, self._plan, self._scratch = briefing, briefing.plan, scratch
        self._name = briefing.head if self._plan.local else os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._children = Children(self._plan.workdir)
        self._followers = {"metrics": LineFollower(scratch.verl_metrics), "news": LineFollower(scratch.events)}
        self._console = ConsoleSteps()
        self._ray: RayProcesses | None = None
        self._preloading: Preloading | None = None
        self._program: Child | None = None
        self._evidence: Evidence | None = None
        self._activity = ActivityMeter(self._plan.uses_gpus)
        self._looking: threading.Thread | None = None
        self._signalled = False
        self._run_is_over = False
        self._earlier_kills = out_of_memory_kills()

    def run(self) -> int:
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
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
            self._preflight = Preflight(self._plan, self._node, self._children, self._scratch, self._channel)
            self._channel.send("offer", **self._node.offer(self._channel.local_address))
            while self._handle(self._next_event()):
                self._look_around()
        except LaunchError as error:
            self._channel.send("failed", reason=error.problems[0].message, fix=error.problems[0].fix)
        except OSError as error:
            self._channel.send(
                "failed", reason=str(error), fix="Check this node's disks and limits.", node_at_fault=True
            )
        self._take_down()
        # Closing first could reset the connection, and lose what the supervisor has not yet read.
        listener.join(10)
        return 0

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signalled = True
        self._events.put({"kind": "signal", "number": number})

    def _next_event(self) -> Message:
        try:
            return self._events.get(timeout=_TICK_S)
        except queue.Empty:
            return {"kind": "tick"}

    def _handle(self, event: Message) -> bool:
        """False when it is time to stop."""
        kind = event["kind"]
        if kind == "lost":
            print(f"{self._name}: lost the supervisor ({event['why']}); stopping", file=sys.stderr)
        elif kind == "signal":
            # Slurm warns of a preemption this way, and there may be time to save.
            self._channel.send("signalled", number=event["number"])
        elif kind == "start":
            self._start(event)
        elif kind in ("connect", "exchange"):
            self._preflight.pass_on(event)
        elif kind == "settle":
            self._settle(event["tcp_because"])
        elif kind == "join" and self._ray and not self._node.head:
            self._ray.release(self._node.env)
        elif kind == "run":
            self._run(event["here"])
        elif kind == "pause":
            self._scratch.stop_request.touch()
        elif kind == "measure" and not (self._looking and self._looking.is_alive()):
            # A sick GPU or file system can hold this up for good.
            self._looking = in_background(self._send_activity, event["first"])
        elif kind == "stacks" and event["may_abort"]:
            self._send_stacks(may_abort=True)
            self._channel.send("stacks-kept")
        elif kind == "stacks":
            in_background(self._send_stacks, False)
        elif kind == "look" and self._evidence:
            self._forward()
            self._evidence.look()
        elif kind == "stop":
            self._run_is_over = event.get("run_is_over", False)
        return kind not in ("stop", "lost")

    def _look_around(self) -> None:
        ended = list(self._children.reap())
        # After the reaping, so that all a program wrote is passed on before the news of its end.
        self._forward()
        for pid, code in ended:
            self._preflight.on_exit(pid, code)
            if self._preloading:
                self._preloading.on_exit(pid, code)
            if self._ray:
                self._ray.on_exit(pid, code, out_of_memory_kills() > self._earlier_kills)
            if self._program and pid == self._program.process.pid:
                self._report_exit(self._program, code)
        if self._ray:
            self._ray.check_placement()
            self._ray.check_workers()

    def _start(self, decision: Message) -> None:
        self._node.configure(decision, self._channel.local_address)
        self._preflight.start(decision["exchange"])
        if self._plan.preload:
            self._preloading = Preloading(self._plan, self._scratch, self._node.env, self._children, self._channel)
            if self._node.head:
                self._preloading.begin()  # The program needs it first.
        if self._node.ray:
            self._ray = RayProcesses(self._node.ray, self._node.env, self._children, self._channel)

    def _settle(self, tcp_because: str | None) -> None:
        self._preflight.end_exchange()
        self._channel.send("configured", **self._node.settle(tcp_because))
        if not self._ray:
            self._channel.send("ready")
        elif self._node.head:
            self._ray.release(self._node.env)

    def _run(self, here: bool) -> None:
        plan, node = self._plan, self._node
        if self._preloading:
            self._preloading.begin()
        chatty = plan.env.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE") and "NCCL_DEBUG_FILE" not in plan.env
        nccl = NcclLogs(self._scratch.nccl, node.env, plan.workdir, chatty, self._channel)
        interface = node.env.get("GLOO_SOCKET_IFNAME") if plan.nodes > 1 else None
        self._evidence = Evidence(node.rails, nccl, self._channel, interface)
        if node.rails:
            in_background(self._evidence.watch_queue_pairs)
        if plan.profiler:
            node.profile_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if plan.profiler == "nsys" and self._ray:
            lead_ray_reports_to(node.profile_folder / self._name, self._scratch)
        in_background(SharedMemoryWatch(self._scratch.shared_memory).watch)
        if here:
            self._start_program()

    def _start_program(self) -> None:
        try:
            self._program = self._children.start(
                program_command(self._preflight.fitted_plan, self._scratch),
                self._node.env,
                self._on_output,
            )
        except OSError as error:
            why = f"cannot run {self._plan.command[0]}: {error.strerror}"
            self._channel.send("exited", code=127 if isinstance(error, FileNotFoundError) else 126, why=why)
            return
        self._program.close_input()
        if self._ray:
            self._ray.watch_placement()

    def _on_output(self, data: bytes) -> None:
        self._console.add(data)
        self._channel.send_log(OUTPUT_LOG, data)
        if _RAY_WORKER_DIED in data:
            self._channel.send("worker-died")

    def _report_exit(self, program: Child, code: int) -> None:
        if code and self._evidence:
            # torch repeats NCCL's last error in its exception, also where NCCL's own log is out of our sight.
            self._evidence.nccl.note_errors(program.last_lines())
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        out_of_memory = killed and out_of_memory_kills() > self._earlier_kills
        self._channel.send("exited", code=code, why=f"the program {describe_exit(code)}", out_of_memory=out_of_memory)

    def _recent_output(self) -> bytes:
        return self._program.recent_output if self._program else b""

    def _send_activity(self, first: bool) -> None:
        if first:
            self._activity.start(self._recent_output())
        else:
            self._channel.send("activity", report=self._activity.report(self._recent_output()))

    def _send_stacks(self, may_abort: bool) -> None:
        from rdma_launch.agent.stacks import collect_stacks  # Seldom needed, and the agent should stay small.

        self._channel.send_log(STACKS_LOG, collect_stacks(self._recent_output, may_abort))

    def _forward(self, at_once: bool = False) -> None:
        # Read first and sent last, so that no step overtakes the news from before it.
        steps = list(self._followers["metrics"].new_lines())
        for line in self._followers["news"].new_lines():
            self._channel.send("news", **json.loads(line))
        for line in steps:
            self._channel.send("metrics", line=line.decode("latin-1"))
        for line in self._console.take(at_once):
            self._channel.send("metrics", line=line.decode("latin-1"), printed=True)
        if self._evidence:
            self._evidence.nccl.poll()

    def _take_down(self) -> None:
        self._forward()
        if self._evidence and self._plan.rdma == "require":
            self._evidence.look()
        # What the fabric does from here on follows from our own killing.
        self._channel.send("stopping", ports=self._evidence.ports() if self._evidence else {})
        if self._evidence:
            self._evidence.end_traffic()
        if self._program:
            self._children.ask_to_end(self._program, _PROGRAM_GRACE_S)
        if self._plan.profiler == "nsys":
            wait_for_nsys(given_up=lambda: self._signalled)
        survivors = self._children.kill_all()
        self._forward(at_once=True)
        if self._evidence:
            self._evidence.finished = True
            for name, data in self._evidence.nccl.kept():
                self._channel.send_log(f"nccl/{name}", data)
        for name, data in log_tails(self._scratch):
            self._channel.send_log(f"ray/{name}", data)
        if self._run_is_over:
            shutil.rmtree(self._scratch.cache, ignore_errors=True)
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


def connect(briefing: AgentConfig, given_up: Callable[[], bool]) -> tuple[Channel, str]:
    """The channel, and the head's address that answered."""
    secret = bytes.fromhex(briefing.secret)
    # Short of the supervisor's deadline, so that it can pass on what we found.
    deadline = time.monotonic() + briefing.plan.start_timeout_s / 2
    failures: dict[str, str] = {}
    while True:
        for address in briefing.addresses:
            try:
                connection = socket.create_connection((address, briefing.port), _CONNECT_TIMEOUT_S)
                return Channel(connection, secret, False, briefing.plan.silence_timeout_s), address
            except (OSError, ChannelLost) as error:
                failures[address] = getattr(error, "strerror", None) or str(error)
        # The supervisor listens before any agent starts, so a refusal will not pass.
        refused = set(failures.values()) == {os.strerror(errno.ECONNREFUSED)}
        if refused or given_up() or time.monotonic() > deadline:
            tried = ", ".join(f"{address} ({why})" for address, why in failures.items())
            raise LaunchError.of(
                f"cannot reach {briefing.head} on TCP port {briefing.port}: {tried}",
                "Allow TCP between the job's nodes, or name a shared network with `interface`.",
            )
        time.sleep(0.5)
