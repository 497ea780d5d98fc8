"""Node generations: what the inventory declares of each host, and which hosts therefore test each other."""

from __future__ import annotations

import collections
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .variables import Settings

Policy = Mapping[str, Any]


class Rails(NamedTuple):
    """A host's rails as declared. The count is 0 where they are left to discovery."""

    fabric: str = ""
    count_declared: int = 0
    min_rate_gbps: float | None = None


@dataclass(frozen=True)
class Generation:
    """What the inventory declares of a host. Two hosts are compared in a matter only if they agree on it here."""

    rails: Rails = field(default_factory=Rails)
    driver: tuple[str, str | None] = ("", None)
    gpus: int | None = None
    gpu_driver: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Generation:
        return cls(
            Rails(settings["rdma_fabric"], len(settings["rdma_rails"]), settings["rdma_min_rate_gbps"]),
            (settings["rdma_driver_kind"], settings["rdma_driver_version"]),
            settings["rdma_gpus_per_node"],
            settings["gpu_driver_version"],
        )


def partners(hosts: Sequence[str], rails: Mapping[str, Rails], spare: Sequence[str]) -> dict[str, str]:
    """Make a ring of each generation, so that each host is tested with two others.

    A host that is alone in its generation borrows a like one from `spare`, or else tests any on its fabric.
    """
    rings = collections.defaultdict(list)
    for host in hosts:
        rings[rails[host]].append(host)
    chosen: dict[str, str] = {}
    for number, (own, ring) in enumerate(rings.items()):
        if len(ring) > 1:
            chosen.update(zip(ring, [*ring[1:], ring[0]], strict=True))
            continue
        others = [it for it in dict.fromkeys([*hosts, *spare]) if it != ring[0] and rails[it].fabric == own.fabric]
        # Best is one that can test every rail; then one that a ring clears, so that a fault is blamed on one end.
        ranks = {
            it: (rails[it] != own, rails[it].count_declared < own.count_declared, len(rings.get(rails[it], ())) < 2)
            for it in others
        }
        top = min(ranks.values(), default=None)
        if best := [it for it in others if ranks[it] == top]:
            # A far end serves one caller at a time.
            chosen[ring[0]] = best[number % len(best)]
    return chosen


def common_rails(near: Policy, far: Policy, found: Sequence[Mapping[str, Any]]) -> tuple[Policy, Policy]:
    """Cut two generations' policies down to the rails that share a subnet. If none does, rails pair in their order.

    `found` holds each end's surveyed interfaces, for the rails whose addresses are the site's.
    """
    near_subnets, far_subnets = (
        [_subnet(rail, interfaces) for rail in policy["rails"]]
        for policy, interfaces in zip((near, far), found, strict=True)
    )
    pairs = []
    for rail, subnet in zip(near["rails"], near_subnets, strict=True):
        if subnet and subnet in far_subnets:
            index = far_subnets.index(subnet)
            far_subnets[index] = None
            pairs.append((rail, far["rails"][index]))
    if not pairs:
        return near, far
    return {**near, "rails": [it for it, _ in pairs]}, {**far, "rails": [it for _, it in pairs]}


def _subnet(rail: Mapping[str, Any], interfaces: Mapping[str, Any]) -> ipaddress.IPv4Network | None:
    addresses = [rail["address"]] if rail["address"] else interfaces.get(rail["interface"], {}).get("addresses")
    return ipaddress.IPv4Interface(addresses[0]).network if addresses else None
