"""Writes slurm.conf, gres.conf and cgroup.conf, and says which Slurm releases can work together."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..module_utils.ledger import SLURM_CONF
from ..module_utils.operating_system import numbers
from ..module_utils.rdma_launch.findings import Finding
from .health import health_slurm_keys
from .variables import Settings

Member = Mapping[str, Any]
Options = dict[str, Any]
Gpu = Mapping[str, str | None]
_SHAPE = {"boards", "cpus", "sockets", "socketsperboard", "corespersocket", "threadspercore"}
# What each system's own packages have. RHEL's come from EPEL.
PACKAGED_RELEASES = {
    "ubuntu22.04": "21.08",
    "ubuntu24.04": "23.11",
    "debian12": "22.05",
    "debian13": "24.11",
    "rhel9": "22.05",
}
_RELEASES = [(20, 11), (21, 8), (22, 5), (23, 2), (23, 11), *((year, it) for year in range(24, 40) for it in (5, 11))]


@dataclass(frozen=True)
class SlurmConf:
    """The cluster as Slurm is to know it."""

    members: Mapping[str, Member]
    controller: str
    groups: Mapping[str, Sequence[str]]
    settings: Settings

    @property
    def files(self) -> dict[str, str]:
        lines = ["# Written by rdma-launch. Add to it with `slurm_settings`.", *slurm_pairs(self.options), ""]
        lines += [*(" ".join(slurm_pairs(it)) for it in self.nodes.values()), ""]
        lines += [" ".join(slurm_pairs(it)) for it in self.partitions]
        gres = ["# Written by rdma-launch. Without the flag, Slurm also sets ROCR_VISIBLE_DEVICES, which VERL refuses."]
        gres += [
            line
            for it in self.members.values()
            if "compute" in it["parts"]
            for line in _gres_lines(it["name"], self.gpus(it))
        ]
        cgroup = ["ConstrainCores=yes", "ConstrainRAMSpace=yes", "ConstrainDevices=yes"]
        if not self._confines:
            cgroup = ["# Named so that slurmd does not look for one. No plug-in uses it.", "CgroupPlugin=cgroup/v1"]
        texts = {
            SLURM_CONF: lines,
            "/etc/slurm/gres.conf": gres,
            "/etc/slurm/cgroup.conf": ["# Written by rdma-launch.", *cgroup],
        }
        return {path: "".join(f"{line}\n" for line in text) for path, text in texts.items()}

    @property
    def options(self) -> Options:
        it, head, confines = self.settings, self.members[self.controller], self._confines
        own = {
            "ClusterName": it["slurm_cluster_name"],
            "SlurmctldHost": f"{head['hostname']}({head['address']})",
            "SlurmUser": "slurm",
            "AuthType": "auth/munge",
            "StateSaveLocation": "/var/spool/slurmctld",
            "SlurmdSpoolDir": "/var/spool/slurmd",
            "SlurmctldLogFile": "/var/log/slurm/slurmctld.log",
            "SlurmdLogFile": "/var/log/slurm/slurmd.log",
            "MpiDefault": "none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "GresTypes": "gpu",
            "ProctrackType": "proctrack/cgroup" if confines else "proctrack/linuxproc",
            "TaskPlugin": "task/cgroup,task/affinity" if confines else "task/affinity",
            # Or jobs get the login shell's limit, and cannot register their RDMA buffers.
            "PropagateResourceLimitsExcept": "MEMLOCK",
            "ReturnToService": 2,
            "EnforcePartLimits": "ALL",
        }
        if it["slurm_accounting_enabled"]:
            own["AccountingStorageType"] = "accounting_storage/slurmdbd"
            own["AccountingStorageHost"] = head["address"]
            own["AccountingStorageTRES"] = "gres/gpu"
            own["JobAcctGatherType"] = "jobacct_gather/cgroup" if confines else "jobacct_gather/linux"
        return merged(own, it["slurm_settings"], health_slurm_keys(it))

    @property
    def nodes(self) -> dict[str, Options]:
        """Give each compute host's line."""
        return {host: _node(it, self.gpus(it)) for host, it in self.members.items() if "compute" in it["parts"]}

    @property
    def partitions(self) -> list[Options]:
        lines = []
        for index, partition in enumerate(self.settings["slurm_partitions"]):
            group = set(self.groups[partition["group"]])
            nodes = [it for host, it in self.members.items() if host in group and "compute" in it["parts"]]
            own = {
                "PartitionName": partition["name"],
                "Nodes": ",".join(it["name"] for it in nodes),
                "Default": index == 0,
                "DefMemPerCPU": min((it["hardware"]["memory_per_cpu_mib"] for it in nodes), default=None),
                "State": "UP",
            }
            lines.append(merged(own, partition["options"]))
        return lines

    def gpus(self, member: Member) -> list[Gpu]:
        """Where the inventory states a node's GRES or its sockets, the types or cores that were read need not fit."""
        stated = {key.lower() for key in member["node_options"]}
        other_sockets = stated & _SHAPE or "_as_socket" in str(self.settings["slurm_settings"]).lower()
        cores = member.get("gpu_cores") is not False and not other_sockets
        return [
            {"type": None if "gres" in stated else it["type"], "cores": it["cores"] if cores else None}
            for it in member.get("gpu_layout") or [{"type": None, "cores": None}] * member["gpus"]
        ]

    @property
    def _confines(self) -> bool:
        chosen = self.settings["slurm_cgroups"]
        return all(it["system"] != "ubuntu22.04" for it in self.members.values()) if chosen is None else bool(chosen)


def _node(member: Member, gpus: Sequence[Gpu]) -> Options:
    hardware = member["hardware"]
    counts = collections.Counter(it["type"] for it in gpus)
    own = {
        "NodeName": member["name"],
        "NodeHostname": member["hostname"],
        "NodeAddr": member["address"],
        "Sockets": hardware["sockets"],
        "CoresPerSocket": hardware["cores_per_socket"],
        "ThreadsPerCore": hardware["threads_per_core"],
        "RealMemory": hardware["memory_mib"],
        "Gres": ",".join(f"gpu:{kind}:{count}" if kind else f"gpu:{count}" for kind, count in counts.items()) or None,
    }
    return merged(own, with_feature(member["node_options"], member["policy"]["fabric"]))


def _gres_lines(node: str, gpus: Sequence[Gpu]) -> Iterator[str]:
    for gpu, alike in itertools.groupby(enumerate(gpus), lambda numbered: numbered[1]):
        first, *rest = (number for number, _ in alike)
        files = f"/dev/nvidia[{first}-{rest[-1]}]" if rest else f"/dev/nvidia{first}"
        line = {"NodeName": node, "Name": "gpu", "Type": gpu["type"], "File": files, "Cores": gpu["cores"]}
        yield " ".join(slurm_pairs({**line, "Flags": "nvidia_gpu_env"}))


def merged(*layers: Mapping[str, Any] | None) -> Options:
    """Let each layer override those before it. Slurm's keys ignore case, and a null takes a key out."""
    by_key = {key.lower(): (key, value) for each in layers for key, value in (each or {}).items()}
    return {key: value for key, value in by_key.values() if value is not None}


def slurm_pairs(*layers: Mapping[str, Any] | None) -> list[str]:
    return [f"{key}={_slurm_value(value)}" for key, value in merged(*layers).items()]


def _slurm_value(value: object) -> str:
    text = ("YES" if value else "NO") if isinstance(value, bool) else str(value).replace("#", "\\#")
    return f'"{text}"' if not text or re.search(r"\s", text) else text


def with_feature(options: Mapping[str, Any], feature: str) -> Options:
    """Give a node one more feature beside those that the site gives it. Slurm has two names for the key."""
    keys = [key for key in options if key.lower() in ("feature", "features")]
    given = [name.strip() for key in keys for name in str(options[key] or "").split(",")]
    features = ",".join(dict.fromkeys(filter(None, [feature, *given])))
    return {"Features": features, **{key: value for key, value in options.items() if key not in keys}}


def release_problems(found: Mapping[str, str | None], controller: str) -> Iterator[tuple[str, Finding]]:
    """A controller understands its own release and the two before it; from 24.11 on, three. It understands no later."""
    releases = {host: text for host, text in found.items() if text}
    places = {host: _RELEASES.index(it) for host, text in releases.items() if (it := numbers(text)[:2]) in _RELEASES}
    if controller not in places:
        return
    newest = places[controller]
    oldest = newest - (3 if _RELEASES[newest] >= (24, 11) else 2)
    for host, place in places.items():
        if not oldest <= place <= newest:
            message = f"its Slurm, {releases[host]}, cannot talk to the controller's, {releases[controller]}"
            yield host, Finding(message, "Give all hosts one system, or one build of Slurm through `rdma_mirrors`.")
