"""The whole cluster, also when a run is limited to part of it.

Every host stores the roster. A host that a run leaves out keeps its entry, for as long as the inventory lists it.
"""

from __future__ import annotations

import collections
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..module_utils.rdma_launch.errors import name_some
from ..module_utils.rdma_launch.findings import Finding
from .host import GROUPS
from .variables import Settings

Member = dict[str, Any]
_MONITORING = ("monitoring_", "node_exporter_", "prometheus_", "grafana_")
_SHARED = ("slurm_", "rdma_networks", "time_sync_", "shared_folder_", *_MONITORING)
_OWN_TO_A_HOST = ("slurm_node_options", "slurm_replace_existing", "slurm_gpu_cores", "monitoring_textfile_folder")
HOSTS_NAMED = 4


def shared_settings(settings: Settings) -> Settings:
    return {name: it for name, it in settings.items() if name.startswith(_SHARED) and name not in _OWN_TO_A_HOST}


def newest(rosters: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
    return max(rosters, key=lambda roster: roster.get("generation", 0), default={})


def merged_roster(
    fresh: Mapping[str, Member],
    stored: Iterable[Mapping[str, Any]],
    groups: Mapping[str, Sequence[str]],
    settings: Settings,
) -> dict[str, Any]:
    last = newest(stored)
    known = dict(last.get("members", {}))
    known.update({host: _steadied(member, known.get(host, member)) for host, member in fresh.items()})
    members = {
        host: known[host] for host in sorted({it for group in GROUPS for it in groups.get(group, [])}) if host in known
    }
    partitions = {it["name"]: sorted(groups.get(it["group"], [])) for it in settings["slurm_partitions"]}
    digest = hashlib.sha256(
        json.dumps([members, shared_settings(settings), partitions], sort_keys=True).encode()
    ).hexdigest()
    generation = last.get("generation", 0) + (digest != last.get("digest"))
    return {"format": 1, "generation": generation, "digest": digest, "members": members}


def _steadied(member: Member, earlier: Member) -> Member:
    """The kernel's share of the memory moves a little with each boot, which must not restart Slurm everywhere."""
    now, then = member["hardware"], earlier["hardware"]
    # Cores change what a step gets, so a node that 0.1.0 set up stays without them unless the inventory asks.
    if member["gpu_cores"] is None:
        member = {**member, "gpu_cores": earlier.get("gpu_cores", False)}
    # GPUs keep their types and cores while their driver is not loaded.
    if len(layout := earlier.get("gpu_layout", [])) == member["gpus"]:
        gpus = zip(layout, member["gpu_layout"], strict=True)
        member = {**member, "gpu_layout": [{key: new[key] or old[key] for key in new} for old, new in gpus]}
    same_cpus = all(now[key] == then[key] for key in now if not key.startswith("memory"))
    steady = same_cpus and abs(now["memory_mib"] - then["memory_mib"]) < then["memory_mib"] / 100
    return {**member, "hardware": then} if steady else member


def cluster_problems(members: Mapping[str, Member], settings: Mapping[str, Settings]) -> Iterator[tuple[str, Finding]]:
    claims = collections.defaultdict(list)
    for host, member in members.items():
        rails = [
            rail["address"].partition("/")[0] for rail in (member["policy"] or {}).get("rails", []) if rail["address"]
        ]
        claims[f"the host name {member['hostname']}", "Give each its own (hostnamectl)."].append(host)
        claims[f"the Slurm name {member['name']}", "Set `rdma_node_name`."].append(host)
        for address in {member["address"], *rails}:
            claims[f"the address {address}", "Correct `rdma_rails` or `rdma_address`."].append(host)
    for (what, fix), hosts in claims.items():
        yield from ((host, Finding(f"more than one host has {what}", fix)) for host in hosts if len(hosts) > 1)
    first, reference = next(iter(settings.items()))
    for host, own in settings.items():
        same_fabric = own["rdma_fabric"] == reference["rdma_fabric"] == "roce"
        for name in [*shared_settings(own), *(["roce_dscp", "roce_cnp_dscp"] if same_fabric else [])]:
            if own[name] != reference[name]:
                yield host, Finding(f"`{name}` differs from that of {first}", "Set it once, for all hosts.")


def describe(problems: Iterable[tuple[str, Finding]]) -> list[str]:
    """Each problem once, however many hosts have it."""
    hosts_with = collections.defaultdict(list)
    for host, problem in problems:
        hosts_with[problem].append(host)
    lines = []
    for problem, hosts in hosts_with.items():
        message = problem.message if "\n" in problem.message else f"{problem.message}."
        lines.append(f"{name_some(hosts, HOSTS_NAMED)}: {message}\n  fix: {problem.fix}")
    return lines
