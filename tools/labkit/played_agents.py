"""The real supervisor with more nodes than a lab can hold: one process plays the agents of 8-GPU nodes.

They speak over real channels on loopback, and do nothing else. Run as a module, this is the `srun` that starts them.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rdma_launch.channel import Channel, ChannelLost, Message, heartbeat_interval
from rdma_launch.kit import build_kit
from rdma_launch.plan import Plan
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.record import new_record
from rdma_launch.util.files import write_json

_RAILS = [f"mlx5_{number}:1" for number in range(8)]
_SIDES = ("next", "previous")
_QUEUE_PAIRS = 256
_PROBE = {"facts": [{"name": f"fact {number}", "value": number} for number in range(400)]}
_NCCL_LOG = b"NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA\n" * 100


@dataclass(frozen=True)
class Cost:
    """The supervisor's. Heartbeats are not counted."""

    seconds: float
    cpu_s: float
    memory_mib: float
    messages: int
    bytes_sent: int
    bytes_received: int


def supervise(folder: Path, nodes: int, prefix: Sequence[str] = (), **plan_keys: Any) -> Cost | None:
    """Runs a job in the empty `folder`. None if no agent was started."""
    run = RunFolder(folder)
    plan = Plan("played", str(folder), str(folder), ["true"], "none", nodes=nodes, interface="lo", **plan_keys)
    write_json(run.plan, asdict(plan))
    write_json(run.record, new_record(plan.name, plan.rdma))
    run.kit.write_bytes(build_kit())
    # Alone on the PATH, so that no command of a real Slurm can run.
    srun = folder / "bin/srun"
    srun.parent.mkdir()
    srun.write_text(f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -m labkit.played_agents\n")
    srun.chmod(0o700)
    env = {"PATH": str(srun.parent), "PYTHONPATH": str(Path(__file__).parents[1])}
    env["SLURM_JOB_NODELIST"] = ",".join(f"gpu{number:05}" for number in range(nodes))
    started = time.monotonic()
    with open(run.job_log, "wb") as log:
        command = [*prefix, sys.executable, str(run.kit), str(folder)]
        supervisor = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
    with supervisor:
        try:
            os.waitid(os.P_PID, supervisor.pid, os.WEXITED | os.WNOWAIT)
            seconds, cpu_s = time.monotonic() - started, cpu_seconds(supervisor.pid)
        finally:
            supervisor.kill()  # After a Ctrl-C. The played agents end with their channels.
            supervisor.wait()
    counted = folder / "counted.json"
    return Cost(seconds, cpu_s, **json.loads(counted.read_text())) if counted.exists() else None


def cpu_seconds(pid: int) -> float:
    """Without its children's."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_memory_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+([0-9]+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


class _PlayedAgent:
    def __init__(self, briefing: Message, name: str, rank: int) -> None:
        self._name, self._address = name, f"10.0.{rank // 256}.{rank % 256}"
        self.sizes_sent: list[int] = []
        self.sizes_received: list[int] = []
        connection = socket.create_connection(("127.0.0.1", briefing["port"]))
        secret, silence_s = bytes.fromhex(briefing["secret"]), briefing["plan"]["silence_timeout_s"]
        self.channel = Channel(connection, secret, False, silence_s)
        self._send("hello", node=name, reached="127.0.0.1")
        ports = {"ports": 8, "usable_ports": 8, "gcs_port": 11001, "rendezvous_port": 11011}
        rails = {"fabric": "infiniband", "rails": dict.fromkeys(_RAILS, 400), "switched_to_tcp": None}
        self._send("offer", address=self._address, findings=[], has_proxy=False, **ports, **rails)

    def obey_next(self) -> bool:
        """False once the supervisor has hung up."""
        try:
            order = self.channel.receive()
        except ChannelLost:
            return False
        self.sizes_received.append(len(json.dumps(order)))
        self._obey(order["kind"])
        return True

    def _obey(self, kind: str) -> None:
        if kind == "start":
            endpoint = {"gid": "0" * 32, "lid": 1, "number": 1, "key": 1, "address": 1 << 46}
            self._send("opened", fault=None, endpoints=_at_each_end(endpoint))
            self._send("checked", problems=[])
        elif kind == "connect":
            self._send("connected")
        elif kind == "exchange":
            self._send("exchanged", reports=_at_each_end({"error": None, "received": "all", "held_back": False}))
        elif kind == "settle":
            self._send("configured", summary={"address": self._address, "rails": _RAILS}, probe=_PROBE)
            self._send("ready")
        elif kind == "run":
            # Like nodes that boot together, all number their queue pairs alike.
            self._send("queue-pairs", pairs=[[_RAILS[it % 8], it, it ^ 1] for it in range(_QUEUE_PAIRS)])
            for rail in _RAILS:
                summary = {"transport": "rdma", "networks": ["IB"], "hcas": [rail], "gpudirect": True}
                self._send("rank", name=rail, summary=summary)
            self._send("exited", code=0, why="")
        elif kind == "stop":
            self._send("stopping", ports={rail: {"state": "ACTIVE", "counters": {}} for rail in _RAILS})
            for rank in range(len(_RAILS)):
                self._send("log", name=f"nccl/{self._name}.{rank}.log", data=_NCCL_LOG.decode())
            self._send("done", survivors=[])

    def _send(self, kind: str, **fields: Any) -> None:
        self.sizes_sent.append(len(json.dumps({"kind": kind, **fields})))
        self.channel.send(kind, **fields)


def _at_each_end(value: Message) -> Message:
    return {rail: dict.fromkeys(_SIDES, value) for rail in _RAILS}


def _beat(agents: Sequence[_PlayedAgent], pause_s: float) -> None:
    while True:
        time.sleep(pause_s)
        for agent in agents:
            agent.channel.send("heartbeat")


def main() -> None:
    _, briefing = json.loads(sys.stdin.buffer.readline())
    sys.stdin.buffer.read()
    names = os.environ["SLURM_JOB_NODELIST"].split(",")
    agents: list[_PlayedAgent] = []
    pause_s = heartbeat_interval(briefing["plan"]["silence_timeout_s"])
    threading.Thread(target=_beat, args=(agents, pause_s), daemon=True).start()
    for rank, name in enumerate(names):
        agents.append(_PlayedAgent(briefing, name, rank))
    # All get the same kinds of order, so they can take turns.
    connected = agents
    while connected:
        connected = [agent for agent in connected if agent.obey_next()]
    counted = {
        "memory_mib": peak_memory_mib(os.getppid()),
        "messages": sum(len(agent.sizes_sent) + len(agent.sizes_received) for agent in agents),
        "bytes_sent": sum(sum(agent.sizes_received) for agent in agents),
        "bytes_received": sum(sum(agent.sizes_sent) for agent in agents),
    }
    Path("counted.json").write_text(json.dumps(counted))


if __name__ == "__main__":
    main()
