"""One host of the inventory: its parts in the cluster, and what the roles derive from its variables."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..module_utils.operating_system import System
from ..module_utils.rdma_launch.fabric.facts import ROCE_PORT
from ..module_utils.rdma_launch.host.policy import KEEPABLE, Policy, Qos, Rail
from .networks import member_addresses
from .slurm_conf import PACKAGED_RELEASES
from .variables import Settings

GROUPS = ("controller", "login", "compute", "subnet_manager")
# What `rdma_keep` takes, besides paths. `qos` stands for all of a rail's settings but its MTU.
KEEPABLE_SETTINGS = (*KEEPABLE, "qos", "memlock")
Facts = dict[str, Any]
_MEMORY_FOR_JOBS = 0.95


def is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Host:
    name: str
    settings: Settings
    groups: Sequence[str]
    site_has_login_hosts: bool = True

    @property
    def parts(self) -> list[str]:
        login = ["login"] if "controller" in self.groups and not self.site_has_login_hosts else []
        fabric = ["fabric"] if {"compute", "subnet_manager"} & set(self.groups) else []
        return [*(group for group in GROUPS if group in self.groups), *login, *fabric]

    @property
    def rails(self) -> list[Rail]:
        key = "interface" if self.settings["rdma_fabric"] == "roce" else "hca"
        entries = [{key: it} if isinstance(it, str) else dict(it) for it in self.settings["rdma_rails"]]
        return [Rail(**{**it, "vlan": int(it["vlan"]) if it.get("vlan") else None}) for it in entries]

    @property
    def policy(self) -> dict[str, Any] | None:
        it = self.settings
        if "fabric" not in self.parts:
            return None
        if it["rdma_fabric"] != "roce":
            return asdict(Policy(it["rdma_fabric"], tuple(self.rails)))
        qos = Qos(it["roce_priority"], it["roce_dscp"], it["roce_cnp_priority"], it["roce_cnp_dscp"], it["roce_pfc"])
        keep = tuple(
            name for name in KEEPABLE if name in it["rdma_keep"] or (name != "mtu" and "qos" in it["rdma_keep"])
        )
        mtu = None if "mtu" in keep else it["roce_mtu"]
        return asdict(Policy("roce", tuple(self.rails), mtu, qos, it["roce_tool"], it["roce_soft"], keep))

    @property
    def accounts(self) -> list[dict[str, Any]]:
        slurm = [{"name": "slurm", "uid": self.settings["slurm_uid"]}] if self.settings["slurm_enabled"] else []
        return [*slurm, *self.settings["accounts_users"]]

    @property
    def ports(self) -> list[str]:
        it, controller = self.settings, "controller" in self.parts
        wanted = {
            f"udp/{ROCE_PORT}": "fabric" in self.parts and it["rdma_fabric"] == "roce",
            "tcp/6817-6819": True,
            "tcp/jobs": True,
            "udp/123": controller and it["time_sync_enabled"],
            "tcp/2049": controller and it["shared_folder_path"] and not it["shared_folder_source"],
        }
        return [*(port for port, needed in wanted.items() if needed), *it["firewall_extra_ports"]]

    def installs_gpu_driver(self, facts: Facts) -> bool:
        return bool("compute" in self.parts and self.settings["gpu_driver_version"] and facts["gpus"])

    def member(self, facts: Facts) -> dict[str, Any]:
        """What the other hosts need to know of this one, also in a run that leaves it out."""
        it, system = self.settings, System(**facts["system"])
        name = it["rdma_node_name"] or (facts["names"][0] if is_address(self.name) else self.name.partition(".")[0])
        address = it["rdma_address"] or facts["address"]
        hardware = dict(facts["hardware"])
        hardware["memory_mib"] = int(hardware["memory_mib"] * _MEMORY_FOR_JOBS)
        cpus = hardware["sockets"] * hardware["cores_per_socket"] * hardware["threads_per_core"]
        hardware["memory_per_cpu_mib"] = hardware["memory_mib"] // cpus
        # slurmd does not start without the device files.
        gpus = facts["gpus"] if facts["gpu_driver"] or self.installs_gpu_driver(facts) else 0
        names = dict.fromkeys([*facts["names"], name, *([] if is_address(self.name) else [self.name])])
        return {
            "name": name,
            "hostname": facts["names"][0],
            # A qualified name first: that is what `hostname -f` gives.
            "names": sorted(names, key=lambda each: "." not in each),
            "address": address,
            **member_addresses(facts, address, self.rails if "fabric" in self.parts else [], it["runtime_interface"]),
            "parts": self.parts,
            "system": system.name,
            "family": system.family,
            "hardware": hardware,
            "gpus": gpus,
            "gpu_layout": facts["gpu_layout"] if gpus else [],
            "gpu_cores": it["slurm_gpu_cores"],
            "keep": [entry for entry in it["rdma_keep"] if entry.startswith("/")],
            "node_options": it["slurm_node_options"],
            "policy": self.policy,
            "management": facts["management"],
            "ports": self.ports if it["firewall_enabled"] else [],
            "hosts_file": it["hosts_file_enabled"],
        }

    def slurm_release(self, facts: Facts) -> str | None:
        """Give the one that is installed, or else the one that will be. A mirror's or a bundle's is not known."""
        own_sources = self.settings["rdma_mirrors"] or self.settings["bundle_file"]
        return facts["slurm"]["release"] or (
            None if own_sources else PACKAGED_RELEASES.get(System(**facts["system"]).name)
        )
