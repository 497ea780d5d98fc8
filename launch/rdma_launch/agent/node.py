"""One node's part in a job: what it has, and the environment that follows from it."""

from __future__ import annotations

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rdma_launch.agent.environment import job_environment
from rdma_launch.agent.grant import raise_soft_limits, read_grant
from rdma_launch.agent.ports import reserve_ports
from rdma_launch.agent.ray_node import RayNode, worker_ports_needed
from rdma_launch.agent.scratch import Scratch
from rdma_launch.channel import Message, derive
from rdma_launch.errors import LaunchError
from rdma_launch.fabric.assess import Wishes, assess, switched_to_tcp
from rdma_launch.fabric.facts import Interface
from rdma_launch.fabric.interfaces import LOOPBACK, named_interface, ranked
from rdma_launch.fabric.node import read_node
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.plan import Briefing


class Node:
    def __init__(self, briefing: Briefing, scratch: Scratch, name: str) -> None:
        self._briefing, self._scratch, self._name = briefing, scratch, name
        self._plan = plan = briefing.plan
        if not os.path.isdir(plan.workdir):
            raise LaunchError.of(
                f"the job's folder {plan.workdir} does not exist here",
                "Keep the job file on a file system that all nodes share.",
            )
        raise_soft_limits()
        self._site = plan.site_of_this_node()
        self._facts = read_node(Path("/"), os.environ)
        self._wishes = Wishes(env=plan.env, inherited=os.environ)
        self._grant = read_grant(plan, os.environ)
        self._ports = reserve_ports(worker_ports_needed(plan, self._grant))
        self.head = name == briefing.head
        self.ray: RayNode | None = None
        self.env: dict[str, str] = {}

    def offer(self) -> dict[str, Any]:
        """What the supervisor needs in order to take one decision for all nodes."""
        found = assess(self._facts, self._site, self._wishes)
        return {
            "fabric": found.fabric,
            "ports": len(self._facts.ports),
            "switched_to_tcp": switched_to_tcp({**os.environ, **found.env}),
            "site_rdma_off": self._site.rdma == "off",
            "findings": [asdict(finding) for finding in found.findings],
            "gcs_port": self._ports.of("gcs"),
            "rendezvous_port": self._ports.of("rendezvous"),
        }

    def configure(self, decision: Message, link_address: str) -> dict[str, Any]:
        """Settles the environment, and returns the node's report for the run folder."""
        plan, head_address = self._plan, decision["head_address"]
        interface, why = self._interface(head_address if self.head else link_address)
        wishes = replace(
            self._wishes, interface=interface.name, interface_reason=why, tcp_because=decision["tcp_because"]
        )
        found = assess(self._facts, self._site, wishes)
        address = head_address if self.head else interface.address or link_address
        derived = {
            **found.env,
            "RDMA_LAUNCH_RUN_DIR": plan.run_dir,
            "RDMA_LAUNCH_CHECKPOINT_DIR": str(RunFolder(Path(plan.run_dir)).checkpoints),
            "RDMA_LAUNCH_ATTEMPT": str(self._briefing.attempt),
            "RDMA_LAUNCH_NUM_NODES": str(plan.nodes),
            "RDMA_LAUNCH_NODE_RANK": str(decision["rank"]),
            "RDMA_LAUNCH_NODE_ADDRESS": address,
            "RDMA_LAUNCH_HEAD_ADDRESS": head_address,
        }
        if plan.runner == "ray":
            gcs = f"{head_address}:{decision['gcs_port']}"
            self.ray = RayNode(plan, self._grant, self._scratch, self._ports, self._name, address, self.head, gcs)
            self.ray.prepare(derive(bytes.fromhex(self._briefing.secret), b"ray").hex())
            derived.update(self.ray.environment())
        else:
            derived.update(MASTER_ADDR=head_address, MASTER_PORT=str(decision["rendezvous_port"]))
        self.env = job_environment(plan, self._scratch, os.environ, derived, {**self._site.env, **plan.env})
        if self.ray:
            self.env = self.ray.without_proxy(self.env)
        summary = {
            "address": address,
            "interface": interface.name,
            "fabric": found.fabric,
            "rails": found.rails,
            "cpus": self._grant.cpus,
            "memory_bytes": self._grant.memory_bytes,
            "ports": [self._ports.first, self._ports.last],
            "temp_dir": str(self._scratch.path),
        }
        return {"summary": summary, "probe": found.to_json()}

    def _interface(self, address: str) -> tuple[Interface, str]:
        interfaces = self._facts.interfaces
        if self._plan.nodes == 1:
            return LOOPBACK, "the job has one node"
        if name := self._plan.interface or self._site.interface:
            return named_interface(interfaces, name), "named by the job or the site file"
        # A route may prefer a secondary address, which the facts do not list.
        for interface in [*(i for i in interfaces if i.address == address), *ranked(interfaces)]:
            return interface, "the job's nodes reached each other through it"
        raise LaunchError.of("no interface here reaches the other nodes", "Name one with `interface`.")
