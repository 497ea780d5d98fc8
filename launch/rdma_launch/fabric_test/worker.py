"""What the leader can have a node do. Arguments and answers travel as JSON, and every tool has a time limit."""

from __future__ import annotations

import importlib.util
import ipaddress
import os
import shlex
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rdma_launch.fabric import perftest
from rdma_launch.fabric.facts import Port
from rdma_launch.fabric.node import read_node
from rdma_launch.fabric.settings import NETWORK_PREFIXES
from rdma_launch.fabric_test import MODULE
from rdma_launch.fabric_test.rails import End, Offer
from rdma_launch.fabric_test.result import Request
from rdma_launch.fabric_test.tool import Ending, TcpSource, Tool, VerbsTools, tcp_bandwidth_gbps, tcp_latency_us
from rdma_launch.nccl import RankLog, with_config_files
from rdma_launch.preflight.routes import ports_for_nccl, route_of
from rdma_launch.util.files import read_count, tail

_PING_HEADER_BYTES = 28


class Worker:
    """Does one node's part of the test. Each public method is a call that the leader can make."""

    def __init__(self, request: Request) -> None:
        self._limit_s = request.timeout_s
        self._facts = read_node(Path("/"), os.environ)
        self._variables = with_config_files(os.environ)
        self._address = os.environ["RDMA_LAUNCH_NODE_ADDRESS"]
        self._verbs = VerbsTools(self._facts, self._variables, self._limit_s)
        self._source = TcpSource(self._address, self._limit_s)

    def offer(self) -> dict[str, Any]:
        """Return this node's interface, ports and GPUs."""
        interface = next((it.name for it in self._facts.interfaces if it.address == self._address), self._address)
        offer = Offer(
            interface=End(interface, self._address, _mtu(interface)),
            ports=[self._end(port) for port in ports_for_nccl(self._facts.ports, self._variables)],
            inactive={port.name: port.state or "unreadable" for port in self._facts.ports if not port.active},
            gpus=sum(gpu.granted for gpu in self._facts.gpus),
            torch=importlib.util.find_spec("torch") is not None,
        )
        return asdict(offer)

    def try_alone(self, port: str) -> dict[str, Any]:
        """Test a port against itself, from `host` memory, and from `gpu` memory where that can be tried."""
        endings = {"host": self._verbs.try_alone(port, on_gpu=False)}
        if endings["host"].code == 0 and self._verbs.can_use_gpus:
            endings["gpu"] = self._verbs.try_alone(port, on_gpu=True)
        return {memory: asdict(ending) for memory, ending in endings.items()}

    def ping(self, own: str, other: str, mtu: int | None) -> bool | None:
        """Say whether a packet of that size, or a small one, comes back whole. Return None where ping cannot run."""
        size = ["-M", "do", "-s", str(mtu - _PING_HEADER_BYTES)] if mtu else []
        command = ["ping", "-n", "-c", "1", "-w", str(max(1, round(self._limit_s / 4))), *size, "-I", own, other]
        ending = Tool(command, self._limit_s).finish()
        return ending.code == 0 if "transmitted" in ending.text else None

    def listen(self, **test: Any) -> dict[str, Any]:
        """Start a perftest server. Return its `tcp_port`, or why it `failed`."""
        answer = self._verbs.listen(**test)
        return {"failed": answer.last_words} if isinstance(answer, Ending) else {"tcp_port": answer}

    def call(self, **test: Any) -> dict[str, Any]:
        """Run a perftest client. Return its figures and its last words."""
        ending = self._verbs.call(**test)
        gbps, latency_us = perftest.bandwidth_gbps(ending.text), perftest.latency_us(ending.text)
        return {"gbps": gbps, "latency_us": latency_us, "said": ending.last_words}

    def stop_listening(self) -> None:
        """End the perftest server."""
        self._verbs.stop_listening()

    def tcp_source(self) -> dict[str, Any]:
        """Return what another node needs to `fetch` from this one."""
        return {"address": self._address, "port": self._source.port, "token": self._source.token.hex()}

    def fetch(self, address: str, port: int, token: str, seconds: float) -> dict[str, Any]:
        """Measure TCP from another node's `tcp_source`. With no seconds, measure only the latency."""
        source, key = (address, port), bytes.fromhex(token)
        figures: dict[str, Any] = {"latency_us": None, "gbps": None}
        try:
            figures["latency_us"] = tcp_latency_us(source, key, self._limit_s)
            figures["gbps"] = tcp_bandwidth_gbps(source, key, seconds, self._limit_s) if seconds else None
        except OSError as error:
            figures["said"] = error.strerror or str(error)
        return figures

    def free_port(self) -> int:
        """Return a TCP port for torch's rendezvous."""
        return perftest.free_port()

    def torch_ranks(self, first: int, gpus: int, env: dict[str, str], within_s: float) -> list[dict[str, Any]]:
        """Run a rank for each GPU, or one on the CPU. When one fails, the others end by their own time limit."""
        command = [sys.executable, "-m", f"{MODULE}.torch_rank", str(within_s / 3)]
        ranks = [{"RANK": str(first + it), "LOCAL_RANK": str(it) if gpus else ""} for it in range(gpus or 1)]
        tools = [Tool(command, within_s, {**env, **rank}) for rank in ranks]
        return [asdict(tool.finish()) for tool in tools]

    def export_environment(self) -> str:
        """Write a file from which a task of another job step can take this node's settings. Return its path."""
        with tempfile.NamedTemporaryFile("w", prefix="network-", suffix=".sh", delete=False) as file:
            for name, value in os.environ.items():
                if name.startswith(NETWORK_PREFIXES) and name.isidentifier():
                    print(f"export {name}={shlex.quote(value)}", file=file)
        return file.name

    def nccl_used_sockets(self, within_s: float) -> bool:
        """Say whether the logs that NCCL has written here in the last seconds show sockets."""
        for path in Path(os.environ.get("NCCL_DEBUG_FILE", "/dev/null/none")).parent.glob("*.log"):
            log = RankLog()
            if path.stat().st_mtime >= time.time() - within_s:
                for line in tail(path, 1 << 24).decode(errors="replace").splitlines():
                    log.read(line)
            if (log.summary() or {}).get("transport") == "tcp":
                return True
        return False

    def _end(self, port: Port) -> End:
        index = route_of(port, self._variables).gid_index
        gid = next((gid for gid in port.gids or () if gid.index == index), None)
        address = str(ipaddress.IPv6Address(gid.address).ipv4_mapped) if gid and gid.ipv4 else None
        mtu = _mtu(gid.netdev) if gid and gid.netdev else None
        return End(port.name, address, mtu, port.rate_gbps, port.soft)


def _mtu(interface: str) -> int | None:
    return read_count(Path("/sys/class/net", interface, "mtu"))
