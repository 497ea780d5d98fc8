"""The far end of a traffic test. It serves one caller, starts only the test tools, and then ends.

The caller is known by its address and by a source port that only root can take, so no secret passes through Ansible.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import time
from dataclasses import asdict
from typing import Any

from ..rdma_launch.fabric.perftest import free_port, listens
from ..rdma_launch.host.policy import Policy
from ..rdma_launch.host.system import environment, locked, steps_run_here
from .endpoints import endpoints
from .packet_watcher import PacketWatcher, send_marker
from .ports import efa_path

PRIVILEGED_PORTS = range(600, 1024)
_SILENCE_S = 900


def start_responder(policy: Policy, address: str, callers: list[str], wait_s: float) -> int:
    """Returns its TCP port."""
    with socket.create_server((address, 0)) as listener:
        if os.fork():
            return int(listener.getsockname()[1])
        try:
            os.setsid()
            os.chdir("/")
            # Or ssh would wait for us.
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            _serve_one(listener, policy, callers, time.monotonic() + wait_s)
        finally:
            os._exit(0)


def _serve_one(listener: socket.socket, policy: Policy, callers: list[str], deadline: float) -> None:
    while True:
        listener.settimeout(deadline - time.monotonic())
        connection, (address, port) = listener.accept()
        if address in callers and port in PRIVILEGED_PORTS:
            break
        connection.close()
    listener.close()
    connection.settimeout(_SILENCE_S)
    # Two tests at once would share the bandwidth.
    with locked("traffic"), connection.makefile("rw") as stream, contextlib.closing(_Responder(policy)) as responder:
        for line in stream:
            try:
                answer = responder.answer(json.loads(line))
            except OSError as error:
                answer = {"error": str(error)}
            print(json.dumps(answer), file=stream, flush=True)


class _Responder:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._endpoints = policy, endpoints(policy)
        self._tool: subprocess.Popen[bytes] | None = None
        self._watcher: PacketWatcher | None = None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        verb = request["verb"]
        if verb == "describe":
            return {"endpoints": [it and asdict(it) for it in self._endpoints], "busy": steps_run_here()}
        end = self._endpoints[request["rail"]]
        assert end
        if verb == "watch":
            self._watcher = PacketWatcher(end.interface or "")
            return {}
        if verb == "saw":
            return {"seen": self._watcher.saw(request["marker"]) if self._watcher else []}
        if verb == "mark":
            return {"sent": send_marker(end.address or "", request["target"], request["marker"])}
        self.close()
        port, seconds = free_port(), int(request["seconds"])
        commands = {
            "rping": ["rping", "-s", "-a", end.address or "", "-p", str(port), "-C", "3"],
            "ibping": ["ibping", "-S", "-C", end.device, "-P", str(end.port)],
            "ib_write_bw": end.perftest(port, self._policy.qos, seconds),
            "fi_pingpong": ["fi_pingpong", "-p", "efa", "-e", "rdm", "-d", f"{end.device}-rdm", "-B", str(port)],
        }
        # Its own limit ends it even if we are killed.
        command = ["timeout", "--kill-after=5", str(int(request["limit_s"])), *commands[verb]]
        self._tool = subprocess.Popen(command, env=environment(efa_path() if verb == "fi_pingpong" else None))
        while verb in ("ib_write_bw", "fi_pingpong") and self._tool.poll() is None and not listens(port):
            time.sleep(0.05)
        return {"port": port} if self._tool.poll() is None else {"error": f"{verb} exited with {self._tool.returncode}"}

    def close(self) -> None:
        if self._tool:
            self._tool.terminate()
            self._tool.wait()
