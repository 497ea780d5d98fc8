"""Ray's processes on one node: how they start, whether they live, and whether the program's actors find room."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rdma_launch import protocol
from rdma_launch.agent.children import Child, Children
from rdma_launch.agent.environment import bytecode_variables
from rdma_launch.agent.preload import NOTICE
from rdma_launch.agent.preload.client import relay_of
from rdma_launch.agent.ray.placement import STUCK
from rdma_launch.agent.ray.start import REGISTERED
from rdma_launch.agent.resources import MIB, NODE_SERVICES, Grant, PortBlock
from rdma_launch.agent.scratch import Scratch
from rdma_launch.errors import LaunchError
from rdma_launch.kit import helper_command
from rdma_launch.plan import Plan
from rdma_launch.protocol import Link
from rdma_launch.run.folder import RAY_START_LOG
from rdma_launch.util.files import LineFollower, entries, replace_file, tail
from rdma_launch.util.processes import descendants, describe_exit

VITAL_PROCESSES = ("raylet", "gcs_server")

_OBJECT_STORE_SHARE = 0.3
_SMALLEST_OBJECT_STORE = 80 * MIB
_LARGEST_OBJECT_STORE = 200 * 10**9
_LOG_TAIL_BYTES = 256 * 1024
_ALL_LOGS_BYTES = 8 * MIB

ROUNDS = 3

# The raylet's words, from Ray 2.44 to 2.61. It has others for a worker that is only slow.
_DIED = b"The process is dead, probably it crashed during start"
_TIMEOUT_VARIABLE, _USUAL_TIMEOUT_S = "RAY_worker_register_timeout_seconds", 60
# The raylet's own log, and the frames of Python's and Ray's stack traces.
_SAYS_NO_CAUSE = re.compile(r"\(raylet\)|^\s|^$|^\*\*\*|^PC: |^Extension modules|^Stack \(|\[0x[0-9a-f]+\]|logging\.cc")


def ray_cpus(plan: Plan, grant: Grant) -> int:
    """Return the CPUs to tell Ray of. They are only a label, and VERL waits for ever when its actors' do not fit."""
    return max(grant.cpus, plan.ray_min_cpus)


def worker_ports_needed(plan: Plan, grant: Grant) -> int:
    """Return how many ports Ray's workers may need on this node."""
    return 200 + 3 * ray_cpus(plan, grant) if plan.runner == "ray" else 0


@dataclass(frozen=True)
class RayNode:
    """Says how Ray is started on this node."""

    plan: Plan
    grant: Grant
    scratch: Scratch
    ports: PortBlock
    name: str
    address: str
    head: bool
    gcs_address: str

    def prepare(self, token: str) -> None:
        """Write the files that Ray reads as it starts."""
        replace_file(self.scratch.token, token.encode())
        # Without this file in its home folder, Ray's head asks the clouds' metadata services where it is.
        replace_file(self.scratch.home / "ray_bootstrap_config.yaml", b"{}\n")

    def environment(self) -> dict[str, str]:
        """Return the variables for Ray's daemons, and for all that connects to them."""
        env = {
            "RAY_ADDRESS": self.gcs_address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.scratch.token),
            "RAY_TMPDIR": str(self.scratch.path),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray reports even that reporting is off. With http://, a proxy would be handed the report.
            "RAY_USAGE_STATS_REPORT_URL": "none://127.0.0.1/",
            # How long a worker's request waits for the runtime_env agent to finish its imports. Ray allows 30 s.
            "RAY_agent_register_timeout_ms": "300000",
            "AUTOSCALER_METRIC_PORT": str(self.ports.of("autoscaler-metrics")),
            "DASHBOARD_METRIC_PORT": str(self.ports.of("dashboard-metrics")),
            **bytecode_variables(self.scratch.cache / "python", {**os.environ, **self.plan.env}),
        }
        # Ray would start a process for each label. VERL can use none of them, since it has a runtime_env.
        if self.plan.verl or ray_cpus(self.plan, self.grant) > self.grant.cpus:
            env["RAY_prestart_worker_first_driver"] = "0"
        if self.plan.nodes == 1:
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Loopback only, and no look-up of a route out.
        return env

    def start_command(self) -> list[str]:
        """Return the `ray start` that keeps Ray within the job's share of the node."""
        object_store = self._object_store_bytes()
        options = {
            "node-ip-address": self.address,
            "node-name": self.name,
            "temp-dir": self.scratch.ray,
            "num-cpus": ray_cpus(self.plan, self.grant),
            "num-gpus": self.plan.ray_gpus,
            "object-store-memory": object_store,
            "memory": max(self.grant.memory_bytes - object_store, _SMALLEST_OBJECT_STORE),
            "worker-port-list": ",".join(map(str, self.ports.workers)),
            **{f"{service}-port": self.ports.of(service) for service in NODE_SERVICES},
        }
        if self.head:
            options.update({"port": self.ports.of("gcs"), "dashboard-port": self.ports.of("dashboard")})
            role = ["--head", "--include-dashboard=false", "--disable-usage-stats"]
        else:
            role = [f"--address={self.gcs_address}"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = helper_command(sys.executable, self.scratch.kit, "rdma_launch.agent.ray.start")
        relay = str(relay_of(self.scratch)) if self.plan.preload else ""
        return [*command, str(self.scratch.home), relay, *role, *flags]

    def _object_store_bytes(self) -> int:
        wanted = min(self.grant.memory_bytes * _OBJECT_STORE_SHARE, _LARGEST_OBJECT_STORE)
        return int(max(min(wanted, shutil.disk_usage("/dev/shm").free * 0.9), _SMALLEST_OBJECT_STORE))


def log_tails(scratch: Scratch) -> Iterator[tuple[str, bytes]]:
    """Yield the end of each of Ray's logs, the most telling first, up to a limit for the node."""

    def order(path: Path) -> tuple[bool, bool]:
        return not path.name.startswith(VITAL_PROCESSES), not path.name.startswith("worker-")

    room = _ALL_LOGS_BYTES
    for path in sorted(entries(scratch.ray_logs), key=order):
        if data := tail(path, min(_LOG_TAIL_BYTES, room)):
            room -= len(data)
            yield path.name, data


class RayProcesses:
    """Starts Ray, which is imported at once and then waits for `release`, and reports what becomes of it."""

    def __init__(self, node: RayNode, env: Mapping[str, str], children: Children, link: Link) -> None:
        self._node, self._env, self._children, self._link = node, env, children, link
        self._registered = False
        self._start = children.start(node.start_command(), env, self._on_output)
        self._daemons: dict[int, str] = {}
        self._deaths = WorkerDeaths(node.scratch.ray_logs, env)
        self._placement_check: Child | None = None
        self._placement_wait_s = node.plan.placement_timeout_s
        self._next_placement_check = float("inf")

    def release(self, env: Mapping[str, str]) -> None:
        """Let Ray start. Every worker inherits this environment, which the preflight may have changed."""
        changes = {name: env.get(name) for name in {*env, *self._env} if env.get(name) != self._env.get(name)}
        self._env = env
        self._start.write(protocol.encode(protocol.Release(changes)))
        self._start.close_input()

    def on_exit(self, pid: int, code: int, memory_ran_out: bool) -> None:
        """Take the end of any of the agent's processes, which may be one of Ray's."""
        if pid == self._start.process.pid:
            if code and not self._registered:
                raise LaunchError.of(f"Ray did not start: {self._start.last_line()}", "See `logs --ray`.")
            self._daemons = {p.pid: p.name for p in descendants(os.getpid()) if p.name in VITAL_PROCESSES}
            # The program may be running by now: `ray start` lingers after the node has registered.
            if "raylet" in self._daemons.values():
                self._link.send(protocol.Ready())
            else:
                self._link.send(protocol.RayDied("Ray's raylet ended as soon as it had started"))
        elif pid in self._daemons:
            why = f"Ray's {self._daemons[pid]} {describe_exit(code)}"
            self._link.send(protocol.RayDied(why, out_of_memory=memory_ran_out and code == -signal.SIGKILL))
        elif self._placement_check and pid == self._placement_check.process.pid and code == STUCK:
            self._link.send(protocol.Unplaced(self._placement_check.last_line()))

    def check_workers(self) -> None:
        """Report workers that keep dying as they start."""
        if why := self._deaths.check():
            self._link.send(protocol.WorkersDying(why, for_s=self._deaths.dying_for_s))

    def watch_placement(self) -> None:
        """Set the time of the next check for actors that find no room."""
        self._next_placement_check = time.monotonic() + self._placement_wait_s

    def check_placement(self) -> None:
        """Ask Ray, ever more rarely, whether it waits for resources that will never come. It would not say."""
        if time.monotonic() < self._next_placement_check:
            return
        command = helper_command(sys.executable, self._node.scratch.kit, "rdma_launch.agent.ray.placement")
        watch_s = str(self._node.plan.placement_timeout_s / 4)
        self._placement_check = self._children.start([*command, watch_s], self._env, lambda _: None)
        self._placement_wait_s *= 2
        self.watch_placement()

    def _on_output(self, data: bytes) -> None:
        self._link.send_log(RAY_START_LOG, data)
        for text in re.findall(f"{NOTICE}(.*)", data.decode(errors="replace")):
            self._link.send(protocol.Notice(text))
        if REGISTERED in data:
            self._registered = True
            self._link.send(protocol.Ready())


class WorkerDeaths:
    """Counts the rounds in which workers died at their start while none came up. The raylet would retry for ever."""

    def __init__(self, logs: Path, env: Mapping[str, str]) -> None:
        self._logs = logs
        self._raylet_log = LineFollower(logs / "raylet.out")
        stated = env.get(_TIMEOUT_VARIABLE, "")
        self._timeout_s = int(stated) if stated.isdecimal() else _USUAL_TIMEOUT_S
        self._rounds = self._registered = 0
        self._round_ends = 0.0

    def check(self) -> str | None:
        """Returns the reason after every few rounds in which they have kept dying."""
        died = [line for line in self._raylet_log.new_lines() if _DIED in line]
        if not died or time.monotonic() < self._round_ends:
            return None
        self._round_ends = time.monotonic() + self._timeout_s / 2
        registered = self._count_registered()
        self._rounds = self._rounds + 1 if registered == self._registered else 1
        self._registered = registered
        return None if self._rounds % ROUNDS else f"Ray's workers keep dying as they start: {self._last_words()}"

    @property
    def dying_for_s(self) -> float:
        return self._rounds * self._timeout_s

    def _count_registered(self) -> int:
        """A worker writes its job's id to its log once it has registered."""
        count = 0
        for log in self._logs.glob("worker-*.out"):
            with contextlib.suppress(OSError):
                count += log.stat().st_size > 0
        return count

    def _last_words(self) -> str:
        """Until it has a log of its own, a worker writes to the raylet's."""
        lines = tail(self._logs / "raylet.err", 1 << 16).decode(errors="replace").splitlines()
        checks = [line[line.index("Check failed") :] for line in lines if "Check failed" in line]
        others = [line for line in lines if not _SAYS_NO_CAUSE.search(line)]
        return (checks or others or ["they printed nothing"])[-1].strip()[:300]
