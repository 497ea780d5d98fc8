"""perftest on one node's ports, set up as NCCL would use them in this environment."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Mapping

from rdma_launch.fabric import perftest
from rdma_launch.fabric.choices import number
from rdma_launch.fabric.facts import ROCE, NodeFacts, Port
from rdma_launch.fabric.rails import distance
from rdma_launch.fabric_test.tool import Ending, Tool
from rdma_launch.preflight.routes import route_of

BANDWIDTH, LATENCY = "ib_write_bw", "ib_write_lat"
# We number the GPUs by their place on the bus.
_ENV = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class VerbsTools:
    def __init__(self, facts: NodeFacts, variables: Mapping[str, str], limit_s: float) -> None:
        self._facts, self._variables, self._limit_s = facts, variables, limit_s
        self._ports = {port.name: port for port in facts.ports}
        self._gpus = [gpu for gpu in facts.gpus if gpu.granted]
        self._server: Tool | None = None

    @functools.cached_property
    def _help(self) -> str:
        return Tool([BANDWIDTH, "--help"], self._limit_s).finish().text

    @property
    def can_use_gpus(self) -> bool:
        """A build lists only the options that it supports. With no peer-memory module, plain CUDA cannot register."""
        option = "--use_cuda_dmabuf" if self._facts.gpudirect == "DMA-BUF" else "--use_cuda"
        return bool(self._gpus and self._facts.gpudirect) and option in self._help

    def listen(self, tool: str, port: str, seconds: float, on_gpu: bool) -> int | Ending:
        """The server's TCP port, or how it failed."""
        tcp_port = perftest.free_port()
        self._server = Tool(self._command(tool, port, tcp_port, seconds, on_gpu), self._limit_s + seconds, _ENV)
        while self._server.running and not perftest.listens(tcp_port):
            time.sleep(0.05)
        return tcp_port if self._server.running else self.stop_listening()

    def stop_listening(self) -> Ending:
        server, self._server = self._server, None
        return server.finish(within_s=1) if server else Ending(0, "")

    def call(self, tool: str, port: str, seconds: float, on_gpu: bool, address: str, tcp_port: int) -> Ending:
        command = [*self._command(tool, port, tcp_port, seconds, on_gpu), address]
        return Tool(command, self._limit_s + seconds, _ENV).finish()

    def try_alone(self, port: str, on_gpu: bool) -> Ending:
        """From a port to itself, so that a failure is this node's own."""
        tcp_port = self.listen(BANDWIDTH, port, 0, on_gpu)
        if isinstance(tcp_port, Ending):
            return tcp_port
        ending = self.call(BANDWIDTH, port, 0, on_gpu, os.environ["RDMA_LAUNCH_NODE_ADDRESS"], tcp_port)
        self.stop_listening()
        return ending

    def _command(self, tool: str, name: str, tcp_port: int, seconds: float, on_gpu: bool) -> list[str]:
        port = self._ports[name]
        route, soft = route_of(port, self._variables), port.soft
        gid_index = route.gid_index if port.kind == ROCE else None
        words = perftest.command(tool, port.device, port.number, tcp_port, gid_index, route.traffic_class)
        words += ["-S", str(route.service_level), f"--pkey_index={route.pkey_index}"]
        if tool == LATENCY:
            return [*words, "-n", "100" if soft else "5000"]
        words += ["-q", str(number(self._variables.get("NCCL_IB_QPS_PER_CONNECTION", "")) or 1)]
        # The usual 128 messages in flight can take Soft-RoCE longer than the whole test.
        words += ["-t", "2"] if soft else []
        words += ["-D", str(math.ceil(seconds))] if seconds else ["-n", "5"]
        return [*words, *self._gpu_options(port)] if on_gpu else words

    def _gpu_options(self, port: Port) -> list[str]:
        nearest = min(self._gpus, key=lambda gpu: distance(port.pci, gpu.pci))
        dmabuf = self._facts.gpudirect == "DMA-BUF"
        return [f"--use_cuda={self._gpus.index(nearest)}", *["--use_cuda_dmabuf"] * dmabuf]
