"""Filters that the roles use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..plugin_utils.claims import mount_unit
from ..plugin_utils.health import health_needs_timer, health_settings


def stated(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the keys that say nothing."""
    return {key: value for key, value in mapping.items() if value not in (None, "", [], {})}


def with_part(members: Mapping[str, Any], part: str) -> list[str]:
    return [host for host, member in members.items() if part in member["parts"]]


def with_templated_address(hosts: Sequence[str], hostvars: Any) -> list[str]:
    return [host for host in hosts if "{" in str(hostvars.raw_get(host).get("ansible_host", ""))]


def own_faults(errors: Mapping[str, Sequence[str]], nodes: Sequence[str]) -> dict[str, list[str]]:
    """Leave out an error that every node has. It is the fabric's or the inventory's, and would drain them all."""
    shared = set.intersection(*(set(errors.get(node, ())) for node in nodes)) if len(nodes) > 1 else set()
    return {host: [id for id in ids if id not in shared] for host, ids in errors.items()}


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        health = (health_needs_timer, health_settings)
        filters = (mount_unit, stated, with_part, with_templated_address, own_faults, *health)
        return {it.__name__: it for it in filters}
