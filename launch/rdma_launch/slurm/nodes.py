"""Nodes and partitions as the controller sees them, and changing a node's state."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from rdma_launch.slurm.commands import QUICK_S, SlurmError, clusters_for_a_job, on, on_the_shells_clusters, slurm
from rdma_launch.slurm.formats import gpus_in_gres, parse_moment

# All of them are in Slurm 21.08 and later.
_FIELDS = (
    "NodeList",
    "PartitionName",
    "StateLong",
    "StateComplete",
    "CPUsState",
    "Gres",
    "GresUsed",
    "Features",
    "features_act",
    "Reason",
    "User",
    "TimeStamp",
    "Comment",
)
_CLOSED = {"drain", "down", "fail", "future", "invalid_reg"}
_SILENT = {"not_responding", "unknown", "powered_down", "powering_down", "powering_up", "reboot_issued"}

_FORMAT = "%P|%a|%l|%s|%N|%T|%c|%m|%G"
_ROW = re.compile(
    r"^([^|\n]+?)(\*?)\|(\w+)\|([^|\n]*)\|([^|\n]*)\|([^|\n]+)\|([^|\n]*)\|([0-9]{1,9})\+?\|([0-9]{1,12})\+?\|(.*)$",
    re.M,
)


@dataclass
class Node:
    name: str
    state: str = "idle"  # in sinfo's one word
    flags: frozenset[str] = frozenset()  # the base state among them
    partitions: list[str] = field(default_factory=list)
    cpus: int = 0
    idle_cpus: int = 0
    gres: str = ""
    gres_used: str = ""
    features: tuple[str, ...] = ()
    active_features: tuple[str, ...] = ()
    reason: str = ""
    reason_by: str | None = None
    reason_at: str | None = None
    comment: str = ""

    @property
    def closed(self) -> bool:
        """Someone, or Slurm, has taken it out of service."""
        return not _CLOSED.isdisjoint(self.flags)

    @property
    def in_service(self) -> bool:
        return not self.closed and _SILENT.isdisjoint(self.flags)


def read_nodes(names: str | None = None, partitions: str | None = None) -> list[Node]:
    """One call. A node that is in no partition is left out."""
    # A reason or a comment can hold any character, so no fixed one can part the fields.
    mark = f"|{os.urandom(6).hex()}|"
    command = ["sinfo", "--noheader", "--Node", f"--Format={','.join(f'{name}:0{mark}' for name in _FIELDS)}"]
    command += [f"--partition={partitions}" if partitions else "--all", *[f"--nodes={names}"] * bool(names)]
    return parse_nodes(slurm([*command, *on_the_shells_clusters()], timeout_s=QUICK_S), mark)


def parse_nodes(printed: str, mark: str) -> list[Node]:
    *cells, rest = printed.split(mark)
    if len(cells) % len(_FIELDS) or (rest.strip() and not cells and not rest.startswith("CLUSTER:")):
        raise SlurmError.of(f"sinfo printed what cannot be read: {printed[:80]!r}", "Slurm 21.08 or later is needed.")
    nodes: dict[str, Node] = {}
    for start in range(0, len(cells), len(_FIELDS)):
        # Before the name comes the last row's line end, and perhaps the banner of a cluster or of a site's wrapper.
        name = cells[start].rpartition("\n")[2]
        if name not in nodes:
            nodes[name] = _node(name, ["" if it == "(null)" else it for it in cells[start + 2 : start + len(_FIELDS)]])
        nodes[name].partitions.append(cells[start + 1])
    return list(nodes.values())


def _node(name: str, cells: list[str]) -> Node:
    state, flags, cpus, gres, gres_used, features, active, reason, user, stamp, comment = cells
    counts = re.fullmatch(r"[0-9]+/([0-9]{1,9})/[0-9]+/([0-9]{1,9})", cpus)
    moment = parse_moment(stamp)
    states = frozenset(flags.lower().split("+"))
    # Slurm 24.11 goes on printing the reason of a node that was resumed.
    if (reason == "none" and not moment) or states.isdisjoint(_CLOSED | _SILENT | {"reboot_requested"}):
        reason = ""
    return Node(
        name=name,
        state=state.rstrip("*~#!%$@^-+"),
        flags=states,
        cpus=int(counts[2]) if counts else 0,
        idle_cpus=int(counts[1]) if counts else 0,
        gres=gres,
        gres_used=gres_used,
        features=tuple(filter(None, features.split(","))),
        active_features=tuple(filter(None, active.split(","))),
        reason=reason,
        reason_by=user if reason and moment else None,
        reason_at=moment if reason else None,
        comment=comment,
    )


def update_node(name: str, **fields: str) -> None:
    slurm(["scontrol", "update", f"NodeName={name}", *(f"{key}={it}" for key, it in fields.items())], timeout_s=QUICK_S)


@dataclass(frozen=True)
class ListedNode:
    name: str
    working: bool
    cpus: int
    memory_mib: int
    gres: str
    state: str = ""

    @property
    def silent(self) -> bool:
        return self.state.endswith("*")

    def takes_jobs(self, now: bool = False) -> bool:
        """Nodes in maintenance or a reservation take only that reservation's jobs, which the queue will say."""
        return self.working and (not now or self.state == "idle")


@dataclass
class Partition:
    name: str
    default: bool
    up: bool
    time_limit: str | None
    most_nodes: int | None
    nodes: list[ListedNode] = field(default_factory=list)


def read_partitions(cluster: str | None = None) -> dict[str, Partition]:
    """Unasked, of the cluster to which the shell's variables would send a job."""
    command = ["sinfo", "--all", "--noheader", "--Node", f"--format={_FORMAT}", *on(cluster or clusters_for_a_job({}))]
    partitions = parse_partitions(slurm(command, timeout_s=QUICK_S))
    if not partitions:
        raise SlurmError.of("sinfo lists no nodes")
    return partitions


def parse_partitions(rows: str) -> dict[str, Partition]:
    partitions: dict[str, Partition] = {}
    for name, star, availability, limit, sizes, node, state, cpus, memory, gres in _ROW.findall(rows):
        time_limit = limit if re.fullmatch(r"([0-9]{1,5}-)?[0-9]{1,4}(:[0-9]{2}){1,2}", limit) else None
        most = re.search(r"(?:^|-)([0-9]{1,9})$", sizes)
        new = Partition(name, bool(star), availability == "up", time_limit, int(most[1]) if most else None)
        working = not re.match(r"down|drain|fail|future|inval|.*\*$", state)
        partitions.setdefault(name, new).nodes.append(ListedNode(node, working, int(cpus), int(memory), gres, state))
    return partitions


@dataclass(frozen=True)
class NodeShape:
    cpus: int
    memory_mib: int
    gpus: int


def node_shapes(
    partition: str | None, gpu_type: str | None, clusters: str | None = None, threads: int | None = None
) -> list[NodeShape]:
    """`threads` is how many of each core's the job may use, if not all."""
    shapes = []
    # scontrol takes one cluster at a time, and unasked leaves hidden partitions out.
    for cluster in (clusters or "").split(","):
        show = ["scontrol", *on(cluster), "--all", "--oneliner", "show"]
        shapes += parse_shapes(slurm([*show, "partition"]), slurm([*show, "node"]), partition, gpu_type, threads)
    return shapes


def parse_shapes(
    partitions: str, nodes: str, wanted: str | None, gpu_type: str | None, threads: int | None = None
) -> list[NodeShape]:
    chosen = {
        fields["PartitionName"]: fields
        for fields in map(_fields, partitions.splitlines())
        if "PartitionName" in fields
        and (fields["PartitionName"] in wanted.split(",") if wanted else fields.get("Default") == "YES")
    }
    shapes = []
    for node in map(_fields, nodes.splitlines()):
        for name in set(node.get("Partitions", "").split(",")) & set(chosen):
            limits = chosen[name]
            cpus = _least(_count(node, "CPUEfctv") or _count(node, "CPUTot"), _count(limits, "MaxCPUsPerNode"))
            memory = _least(
                _count(node, "RealMemory") - _count(node, "MemSpecLimit"),
                _count(limits, "MaxMemPerNode"),
                _count(limits, "MaxMemPerCPU") * cpus,
            )
            gpus = gpus_in_gres(node.get("Gres", ""), gpu_type)
            shapes.append(NodeShape(_usable(cpus, node, threads), memory, gpus))
    return shapes


def _usable(cpus: int, node: dict[str, str], threads: int | None) -> int:
    """Some sites count a core as one CPU, and some each of its threads."""
    in_a_core = _count(node, "CPUTot") // (_count(node, "Sockets") * _count(node, "CoresPerSocket") or 1)
    return cpus // in_a_core * threads if threads and threads < in_a_core <= _count(node, "ThreadsPerCore") else cpus


def _fields(line: str) -> dict[str, str]:
    # Free text, such as a drain reason, comes late in the line: the first of each name counts.
    return dict(reversed(re.findall(r"(?:^| )([A-Za-z]+)=(\S*)", line)))


def _count(fields: dict[str, str], name: str) -> int:
    return int(fields[name]) if re.fullmatch(r"[0-9]{1,12}", fields.get(name, "")) else 0


def _least(*amounts: int) -> int:
    return min((amount for amount in amounts if amount > 0), default=0)
