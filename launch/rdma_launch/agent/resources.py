"""The share of a node that the job may use: CPUs, memory, and a block of TCP ports that no other job will take."""

from __future__ import annotations

import os
import random
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rdma_launch.errors import LaunchError
from rdma_launch.fabric.facts import FIRST_PORT
from rdma_launch.guard.sync_hooks import mooncake_ports
from rdma_launch.plan import Plan
from rdma_launch.util.files import read

MIB = 1 << 20

UNIT = 250
# As `ray start` names them in its --NAME-port options.
NODE_SERVICES = (
    "node-manager",
    "object-manager",
    "runtime-env-agent",
    "dashboard-agent-grpc",
    "dashboard-agent-listen",
    "metrics-export",
)
SERVICES = ("gcs", *NODE_SERVICES, "dashboard", "dashboard-metrics", "autoscaler-metrics", "rendezvous")
_USUAL_FIRST_EPHEMERAL_PORT = 32768


@dataclass(frozen=True)
class Grant:
    """Holds the CPUs and the memory that the job has on this node."""

    cpus: int
    memory_bytes: int


def read_grant(plan: Plan, environ: Mapping[str, str]) -> Grant:
    """Return what Slurm granted, or else what the job asks for, or else all that the node has."""

    def granted(name: str) -> int:
        text = environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdigit() and not plan.local else 0

    cpus = granted("CPUS_ON_NODE") or plan.cpus_per_node or len(os.sched_getaffinity(0))
    memory_mib = (
        granted("MEM_PER_NODE")
        or granted("MEM_PER_CPU") * cpus
        or granted("MEM_PER_GPU") * plan.gpus_per_node
        or plan.memory_mib
    )
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Grant(cpus, min(memory_mib * MIB, installed) if memory_mib else installed)


@dataclass(frozen=True)
class PortBlock:
    """Holds a block of ports. Jobs claim each unit by binding its first port, so a claim dies with its process."""

    first: int
    last: int
    claims: list[socket.socket]

    def of(self, service: str) -> int:
        """Return the port of one of SERVICES."""
        return self.first + 1 + SERVICES.index(service)

    @property
    def workers(self) -> list[int]:
        after_services = self.first + 1 + len(SERVICES)
        return [port for port in range(after_services, self.last + 1) if (port - FIRST_PORT) % UNIT]

    def release(self) -> None:
        """Give the block up."""
        for claim in self.claims:
            claim.close()


def reserve_ports(workers: int, env: Mapping[str, str] | None = None) -> PortBlock:
    """Claim a block with room for so many of Ray's workers. `env` may say where the job's Mooncake listens."""
    units = -(-(workers + len(SERVICES)) // (UNIT - 1))
    end = _first_ephemeral_port()
    starts = list(range(FIRST_PORT, end - units * UNIT + 1, units * UNIT))
    random.shuffle(starts)
    # Mooncake, in this job or another, takes any port of its range that is not yet bound. So those blocks come last.
    theirs = (mooncake_ports({}), mooncake_ports(env or {}))
    starts.sort(key=lambda first: any(first < it.stop and it.start < first + units * UNIT for it in theirs))
    for first in starts:
        block = PortBlock(first, first + units * UNIT - 1, [])
        try:
            for port in range(first, block.last, UNIT):
                block.claims.append(_hold(port))
            for service in SERVICES:
                _hold(block.of(service)).close()
        except OSError:
            block.release()
            continue
        return block
    raise LaunchError.of(
        f"no block of {units * UNIT} ports is free from {FIRST_PORT} to {end}", "Run fewer jobs on this node."
    )


def _hold(port: int) -> socket.socket:
    """Bind a port without listening, so that it accepts nothing."""
    held = socket.socket()
    try:
        held.bind(("", port))
    except OSError:
        held.close()
        raise
    return held


def _first_ephemeral_port() -> int:
    """Above it, any outgoing connection could take a port between our check and Ray's use of it."""
    lowest = int((read(Path("/proc/sys/net/ipv4/ip_local_port_range")) or "0").split()[0])
    return min(lowest, _USUAL_FIRST_EPHEMERAL_PORT) if lowest >= FIRST_PORT + 8 * UNIT else _USUAL_FIRST_EPHEMERAL_PORT
