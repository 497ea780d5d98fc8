"""How Ray is started on one node, and what is kept of it."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rdma_launch.agent.bytecode import bytecode_variables
from rdma_launch.agent.grant import MIB, Grant
from rdma_launch.agent.ports import NODE_SERVICES, PortBlock
from rdma_launch.agent.preloading import relay_of
from rdma_launch.agent.scratch import Scratch
from rdma_launch.files import entries, tail
from rdma_launch.helper_protocol import helper_command
from rdma_launch.run.plan import Plan
from rdma_launch.run.writing import replace

VITAL_PROCESSES = ("raylet", "gcs_server")

_OBJECT_STORE_SHARE = 0.3
_SMALLEST_OBJECT_STORE = 80 * MIB
_LARGEST_OBJECT_STORE = 200 * 10**9
_LOG_TAIL_BYTES = 256 * 1024
_ALL_LOGS_BYTES = 8 * MIB


def ray_cpus(plan: Plan, grant: Grant) -> int:
    """Ray's count is only a label, and VERL waits for ever when its actors' labels do not fit."""
    return max(grant.cpus, plan.ray_min_cpus)


def worker_ports_needed(plan: Plan, grant: Grant) -> int:
    return 200 + 3 * ray_cpus(plan, grant) if plan.runner == "ray" else 0


@dataclass(frozen=True)
class RayNode:
    plan: Plan
    grant: Grant
    scratch: Scratch
    ports: PortBlock
    name: str
    address: str
    head: bool
    gcs_address: str

    def prepare(self, token: str) -> None:
        replace(self.scratch.token, token.encode())
        # Without this file in its home folder, Ray's head asks the clouds' metadata services where it is.
        replace(self.scratch.home / "ray_bootstrap_config.yaml", b"{}\n")

    def environment(self) -> dict[str, str]:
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
        command = helper_command(sys.executable, self.scratch.kit, "rdma_launch.agent.ray_start")
        relay = str(relay_of(self.scratch)) if self.plan.preload else ""
        return [*command, str(self.scratch.home), relay, *role, *flags]

    def _object_store_bytes(self) -> int:
        wanted = min(self.grant.memory_bytes * _OBJECT_STORE_SHARE, _LARGEST_OBJECT_STORE)
        return int(max(min(wanted, shutil.disk_usage("/dev/shm").free * 0.9), _SMALLEST_OBJECT_STORE))


def log_tails(scratch: Scratch) -> Iterator[tuple[str, bytes]]:
    """The end of each of Ray's logs, the most telling first, up to a limit for the node."""

    def order(path: Path) -> tuple[bool, bool]:
        return not path.name.startswith(VITAL_PROCESSES), not path.name.startswith("worker-")

    room = _ALL_LOGS_BYTES
    for path in sorted(entries(scratch.ray_logs), key=order):
        if data := tail(path, min(_LOG_TAIL_BYTES, room)):
            room -= len(data)
            yield path.name, data
