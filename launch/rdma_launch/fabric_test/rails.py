"""Lines the nodes' ports up into rails, and finds what is wrong with a node before it meets another."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rdma_launch.errors import name_some
from rdma_launch.fabric_test.result import FIXES, UNREACHABLE
from rdma_launch.findings import Finding


@dataclass(frozen=True)
class End:
    """Describes a node's port on a rail, or for TCP its interface."""

    name: str
    address: str | None = None
    mtu: int | None = None
    rate_gbps: float | None = None
    soft: bool = False


@dataclass(frozen=True)
class Offer:
    """Describes what a node has, in its job's environment."""

    interface: End
    ports: list[End] = field(default_factory=list)
    # The state of each port that is not active.
    inactive: dict[str, str] = field(default_factory=dict)
    gpus: int = 0
    torch: bool = False

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Offer:
        """Rebuild the offer that a worker sent."""
        ends = {"interface": End(**fields["interface"]), "ports": [End(**port) for port in fields["ports"]]}
        return cls(**{**fields, **ends})


Rail = dict[str, End]


def line_up(offers: Mapping[str, Offer]) -> tuple[list[Rail], list[Finding]]:
    """Return the rails, and the lost ports. Ports go by name, or by position where a node's names are its own."""
    usual = _usual_ports(offers)
    rails: list[Rail] = [{} for _ in usual]
    findings = []
    for node, offer in offers.items():
        active = {port.name: port for port in offer.ports}
        # By name, a lost port shifts no other.
        renamed = len(active) == len(usual) and not offer.inactive.keys() & set(usual)
        for rail, name in zip(rails, active if renamed else usual):
            if name in active:
                rail[node] = active[name]
            else:
                findings.append(_lost_port(node, name, offer.inactive.get(name)))
    return rails, findings


def mtu_findings(rails: Sequence[Rail]) -> Iterator[Finding]:
    """Yield each port whose MTU is not its rail's. perftest agrees on the smaller, and would pass over this."""
    for rail in rails:
        counts = collections.Counter(end.mtu for end in rail.values() if end.mtu)
        usual = max(counts, key=lambda mtu: (counts[mtu], mtu), default=None)
        for node, end in rail.items():
            if end.mtu and end.mtu != usual:
                message = f"{end.name} has an MTU of {end.mtu}, and other nodes have {usual}."
                fix = "Give the whole rail one MTU."
                yield Finding(message, fix, id="mtu-differs", severity="warning", nodes=(node,), port=end.name)


def grouped(findings: Sequence[Finding], node_count: int) -> list[Finding]:
    """Return one finding for the nodes that share a fault. A fault that all have is not theirs, and blames none."""
    same: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        same.setdefault((finding.id, finding.message), []).append(finding)
    result = []
    for first, *others in same.values():
        nodes = tuple(node for finding in (first, *others) for node in finding.nodes)
        blamed = nodes if first.is_error and len(nodes) < node_count else ()
        result.append(replace(first, nodes=nodes, message=f"{name_some(nodes)}: {first.message}", blamed=blamed))
    return result


def _usual_ports(offers: Mapping[str, Offer]) -> tuple[str, ...]:
    counts = collections.Counter(tuple(port.name for port in it.ports) for it in offers.values() if it.ports)
    commonest = max(counts, key=lambda names: (counts[names], len(names)), default=())
    # A port that is down on most nodes is a rail all the same, where two have it in use.
    fuller = [names for names in counts if counts[names] > 1 and set(names) > set(commonest)]
    return max(fuller, key=len, default=commonest)


def _lost_port(node: str, name: str, state: str | None) -> Finding:
    if state:
        return Finding(f"{name} is {state}.", FIXES[UNREACHABLE], id="port-down", nodes=(node,), port=name)
    fix = "Check that the card is seated and its driver loaded, or test nodes of one kind at a time."
    message = f"{name} is missing or not in use; other nodes have it."
    return Finding(message, fix, id="port-missing", nodes=(node,), port=name)
