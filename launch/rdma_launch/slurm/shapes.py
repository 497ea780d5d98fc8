"""What the nodes of a partition have, so that a job can ask for its share of one."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rdma_launch.slurm.commands import slurm


@dataclass(frozen=True)
class NodeShape:
    cpus: int
    memory_mib: int
    gpus: int


def node_shapes(partition: str | None, gpu_type: str | None) -> list[NodeShape]:
    partitions = slurm(["scontrol", "--oneliner", "show", "partition"])
    return parse_shapes(partitions, slurm(["scontrol", "--oneliner", "show", "node"]), partition, gpu_type)


def parse_shapes(partitions: str, nodes: str, wanted: str | None, gpu_type: str | None) -> list[NodeShape]:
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
            shapes.append(NodeShape(cpus, memory, gpus_in_gres(node.get("Gres", ""), gpu_type)))
    return shapes


def _fields(line: str) -> dict[str, str]:
    # Free text, such as a drain reason, comes late in the line: the first of each name counts.
    return dict(reversed(re.findall(r"(?:^| )([A-Za-z]+)=(\S*)", line)))


def _count(fields: dict[str, str], name: str) -> int:
    return int(fields[name]) if re.fullmatch(r"[0-9]{1,12}", fields.get(name, "")) else 0


def _least(*amounts: int) -> int:
    return min((amount for amount in amounts if amount > 0), default=0)


def gpus_in_gres(gres: str, gpu_type: str | None = None) -> int:
    """From `gpu:a100:8(S:0-1),nic:4`."""
    found = re.findall(r"(?:^|,)(?:gres/)?gpu(?::([^:,]+))?:([0-9]{1,6})(?=,|$)", re.sub(r"\([^)]*\)", "", gres))
    return sum(int(count) for kind, count in found if gpu_type in (None, kind))
