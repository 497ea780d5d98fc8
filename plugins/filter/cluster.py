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


def own_faults(report: Mapping[str, Any], nodes: Sequence[str]) -> dict[str, list[str]]:
    """Leave out an error that every node has. It is the fabric's or the inventory's, and would drain them all.

    A node that did not answer says nothing either way, and nor does a busy one of the bandwidth.
    """
    errors, measured = report["errors"], set(report["measured"])
    answered = [node for node in nodes if "host-failed" not in errors.get(node, ())]

    def shared(id: str) -> bool:
        judged = [node for node in answered if id != "bandwidth-low" or node in measured]
        return len(judged) > 1 and all(id in errors.get(node, ()) for node in judged)

    common = set(filter(shared, {id for ids in errors.values() for id in ids}))
    return {host: [id for id in ids if id not in common] for host, ids in errors.items()}


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        health = (health_needs_timer, health_settings)
        filters = (mount_unit, stated, with_part, with_templated_address, own_faults, *health)
        return {it.__name__: it for it in filters}
