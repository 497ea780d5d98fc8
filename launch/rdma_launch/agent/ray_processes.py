"""Ray's processes on one node: their start, their death, and whether the program's actors find room."""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from collections.abc import Mapping

from rdma_launch.agent.children import Child, Children
from rdma_launch.agent.ray_node import VITAL_PROCESSES, RayNode
from rdma_launch.agent.ray_placement import STUCK
from rdma_launch.agent.ray_start import REGISTERED
from rdma_launch.agent.worker_deaths import WorkerDeaths
from rdma_launch.channel import Channel
from rdma_launch.errors import LaunchError
from rdma_launch.helper_protocol import encode_order, helper_command
from rdma_launch.preload import NOTICE
from rdma_launch.processes import descendants, describe_exit
from rdma_launch.run.folder import RAY_START_LOG


class RayProcesses:
    def __init__(self, node: RayNode, env: Mapping[str, str], children: Children, channel: Channel) -> None:
        """Ray is imported at once, and then waits for `release`."""
        self._node, self._env, self._children, self._channel = node, env, children, channel
        self._registered = False
        self._start = children.start(node.start_command(), env, self._on_output)
        self._daemons: dict[int, str] = {}
        self._deaths = WorkerDeaths(node.scratch.ray_logs, env)
        self._placement_check: Child | None = None
        self._placement_wait_s = node.plan.placement_timeout_s
        self._next_placement_check = float("inf")

    def release(self, env: Mapping[str, str]) -> None:
        """Every worker inherits this environment, which the preflight may have changed."""
        changes = {name: env.get(name) for name in {*env, *self._env} if env.get(name) != self._env.get(name)}
        self._env = env
        self._start.write(encode_order("go", env=changes))
        self._start.close_input()

    def on_exit(self, pid: int, code: int, memory_ran_out: bool) -> None:
        if pid == self._start.process.pid:
            if code and not self._registered:
                raise LaunchError.of(f"Ray did not start: {self._start.last_line()}", "See `logs --ray`.")
            self._daemons = {p.pid: p.name for p in descendants(os.getpid()) if p.name in VITAL_PROCESSES}
            # The program may be running by now: `ray start` lingers after the node has registered.
            if "raylet" in self._daemons.values():
                self._channel.send("ready")
            else:
                self._channel.send("ray-died", why="Ray's raylet ended as soon as it had started")
        elif pid in self._daemons:
            why = f"Ray's {self._daemons[pid]} {describe_exit(code)}"
            self._channel.send("ray-died", why=why, out_of_memory=memory_ran_out and code == -signal.SIGKILL)
        elif self._placement_check and pid == self._placement_check.process.pid and code == STUCK:
            self._channel.send("unplaced", why=self._placement_check.last_line())

    def check_workers(self) -> None:
        if why := self._deaths.check():
            self._channel.send("workers-dying", why=why, for_s=self._deaths.dying_for_s)

    def watch_placement(self) -> None:
        self._next_placement_check = time.monotonic() + self._placement_wait_s

    def check_placement(self) -> None:
        """Ray waits in silence for resources that will never come. Ask it, ever more rarely."""
        if time.monotonic() < self._next_placement_check:
            return
        command = helper_command(sys.executable, self._node.scratch.kit, "rdma_launch.agent.ray_placement")
        watch_s = str(self._node.plan.placement_timeout_s / 4)
        self._placement_check = self._children.start([*command, watch_s], self._env, lambda _: None)
        self._placement_wait_s *= 2
        self.watch_placement()

    def _on_output(self, data: bytes) -> None:
        self._channel.send_log(RAY_START_LOG, data)
        for text in re.findall(f"{NOTICE}(.*)", data.decode(errors="replace")):
            self._channel.send("notice", text=text)
        if REGISTERED in data:
            self._registered = True
            self._channel.send("ready")
