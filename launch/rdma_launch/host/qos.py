"""Compares a rail's QoS with the policy, or with what was there before the policy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import LaunchError
from ..fabric.adapters import read_ports
from ..fabric.facts import Port
from ..fabric.interfaces import members_of
from .policy import Policy, Rail, port_of
from .qos_tools import NONE, ConnectionManager, Dcb, Ecn, ForcedClass, Settings, Store, dscp_map, group_of, nic_tool
from .system import Change, load_state, save_state

ORIGINALS = "qos-found"


def qos_changes(interface: str, port: Port | None, policy: Policy, applying: bool, root: Path) -> Iterator[Change]:
    for member in members_of(interface, root):
        if policy.tool != "none":
            yield from _changes(member, "nic", nic_tool(policy.tool, member), policy, applying)
        yield from _changes(member, "ecn", Ecn(member, root), policy, applying)
    if port:
        yield from _changes(interface, "cm", ConnectionManager(port, root), policy, applying)
        yield from _changes(interface, "tc", ForcedClass(port, root), policy, applying)


def restoring_qos_changes(policy: Policy, applying: bool, root: Path) -> list[Iterator[Change]]:
    """Put back what was found, also on an interface that has left the policy since. Each place has its own changes."""
    ports, changes = read_ports(root), []
    for key in load_state(ORIGINALS):
        interface, kind = key.split()
        stores: dict[str, Store] = {"ecn": Ecn(interface, root)}
        if policy.tool != "none":
            stores["nic"] = nic_tool(policy.tool, interface)
        if port := port_of(Rail(interface), ports, root):
            stores.update(cm=ConnectionManager(port, root), tc=ForcedClass(port, root))
        if kind in stores and (root / "sys/class/net" / interface).exists():
            changes.append(_changes(interface, kind, stores[kind], replace(policy, qos=None), applying))
    return changes


def found_settings(interface: str, tool: str = "auto", root: Path = Path("/")) -> dict[str, Any]:
    """Read an interface's trust, PFC, DSCP map and ToS. What cannot be read is None; a bond shows its first member."""
    found: dict[str, Any] = dict.fromkeys(("trust", "pfc", "dscp_map", "tos"))
    unreadable = contextlib.suppress(LaunchError, OSError, ValueError)
    if tool != "none":
        with unreadable:
            settings = nic_tool(tool, members_of(interface, root)[0]).read()
            found["dscp_map"] = dscp_map(settings)
            found["trust"] = settings.get("trust", "dscp" if found["dscp_map"] else "pcp")
            found["pfc"] = [int(priority) for priority in settings["PFC"].split(",") if priority != NONE]
    with unreadable:
        if port := port_of(Rail(interface), read_ports(root), root):
            forced = ForcedClass(port, root).read().get("forced ToS")
            tos = forced or ConnectionManager(port, root).read().get("RDMA-CM ToS")
            found["tos"] = int(tos) if tos else None
    return found


def _changes(interface: str, kind: str, store: Store, policy: Policy, applying: bool) -> Iterator[Change]:
    key = f"{interface} {kind}"
    # Pairs, since the order matters: settings are put back last first.
    originals: Settings = dict(load_state(ORIGINALS).get(key, []))
    wanted = store.wanted(policy.qos) if policy.qos else {}
    wanted.update({name: originals[name] for name in reversed(originals) if name not in wanted})
    wanted = {name: value for name, value in wanted.items() if group_of(name) not in policy.keep}
    found = store.read() if wanted else {}
    if isinstance(store, Dcb) and "trust" in policy.keep and not dscp_map(found):
        # The first entry would switch the card's trust to DSCP.
        wanted = {name: value for name, value in wanted.items() if group_of(name) != "dscp"}
    for name, value in wanted.items():
        # `dcb` can take DCBX from the firmware, but not give it back. The driver's next start does.
        if name not in found or (isinstance(store, Dcb) and (name, value) == ("DCBX", "firmware")):
            continue
        if applying and name not in originals:
            originals[name] = found[name]
            save_state(ORIGINALS, {**load_state(ORIGINALS), key: list(originals.items())})
        if found[name] != value:
            write = partial(store.write, name, value, found[name])
            yield Change(f"{interface} {name}", found[name], value, write, store.disruptive)
            if applying:
                found = store.read()
