"""A rail's MTU, VLAN, address, source routing and ARP settings, and the way back to what was found."""

from __future__ import annotations

import ipaddress
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import LaunchError
from ..util.files import read
from .policy import Policy, Rail
from .system import Change, attempt, load_state, run, save_state

# Rail N gets this routing table and rule priority, plus N.
_FIRST_TABLE = 4791
# So that rails in one subnet each answer for their own address alone.
_ARP_SETTINGS = {"rp_filter": "2", "arp_ignore": "2", "arp_announce": "1"}
_MADE = "links-made"
FOUND = "links-found"


@dataclass(frozen=True)
class LinkSettings:
    """Holds what the policy wants of one interface: a rail's own, or its VLAN."""

    name: str
    mtu: int | None = None
    address: str | None = None
    gateway: str | None = None
    table: int | None = None
    # Whether the rail has an address, be it here or on the VLAN above.
    addressed: bool = False
    vlan_name: str | None = None
    broadcast: str | None = None


def link_settings(policy: Policy) -> list[LinkSettings]:
    """List the interfaces that the policy sets, each VLAN after its parent."""
    links = []
    for index, rail in enumerate(policy.rails):
        if rail.interface and not policy.leaves_link_alone(rail):
            addressed = bool(rail.address)
            if rail.vlan:
                links.append(LinkSettings(rail.interface, policy.mtu, addressed=addressed, vlan_name=rail.carrier))
            link = LinkSettings(rail.carrier, policy.mtu, rail.address, rail.gateway, _FIRST_TABLE + index, addressed)
            links.append(replace(link, broadcast=_broadcast(rail)))
    return links


def note_what_is_found(policy: Policy) -> None:
    """Record each setting, the first time that a policy covers it. At boot it would be too early to tell."""
    found = load_state(FOUND)
    for link in link_settings(policy):
        if not (shown := _link(link.name)):
            continue
        entry = found.setdefault(link.name, {"up": "UP" in shown["flags"]})
        if link.mtu:
            entry.update(mtu=entry.get("mtu", shown["mtu"]), our_mtu=link.mtu)
        if link.address:
            entry.setdefault("sysctls", {name: read(_sysctl(link.name, name)) for name in _ARP_SETTINGS})
            held = _addresses(link.name, "scope", "global")
            entry.setdefault("addresses", [it for it in held if f"{link.name} address {it}" not in load_state(_MADE)])
            entry["broadcasts"] = {link.address: link.broadcast}
    if found != load_state(FOUND):
        save_state(FOUND, found)


def restoring_changes(keep_mtu: bool) -> Iterator[Change]:
    """Put back what was found. A value that is no longer ours is someone's later choice, and stays."""
    # In reverse, so that a VLAN's MTU is lowered before its parent's.
    for name, found in sorted(load_state(FOUND).items(), reverse=True):
        if not (link := _link(name)):
            continue
        set_link = partial(run, "ip", "link", "set", "dev", name)
        for setting, value in found.get("sysctls", {}).items():
            path = _sysctl(name, setting)
            if value and value != read(path) == _ARP_SETTINGS[setting]:
                yield Change(f"{name} {setting}", _ARP_SETTINGS[setting], value, partial(path.write_text, value), True)
        if not keep_mtu and found.get("our_mtu") == link["mtu"] != found.get("mtu"):
            mtu = str(found["mtu"])
            yield Change(f"{name} MTU", str(link["mtu"]), mtu, partial(set_link, "mtu", mtu), True)
        if not found["up"] and "UP" in link["flags"] and not _used_by_others(link):
            yield Change(f"{name} link", "up", "down", partial(set_link, "down"), True)


def is_up(name: str) -> bool:
    """Say whether the interface is set up, with or without a carrier."""
    return "UP" in _link(name).get("flags", [])


def has_address(rail: Rail) -> bool:
    """Say whether the rail wants an address, and its interface has it now."""
    return bool(rail.address) and str(ipaddress.IPv4Interface(rail.address)) in _addresses(rail.carrier)


def leftovers(policy: Policy) -> Iterator[Change]:
    """Yield the changes that remove what an earlier policy made. What others made stays."""
    wanted = {name for index, rail in enumerate(policy.rails) for name in _removals(rail, index)}
    for name, command in load_state(_MADE).items():
        if name not in wanted:
            yield Change(name, "there", "removed", partial(_remove, name, command), disruptive=True)


def link_changes(rail: Rail, index: int, mtu: int | None) -> Iterator[Change]:
    """Yield the changes that a rail's link needs. Each is read only after the one before it was applied."""
    assert rail.interface
    yield from _link_state(rail.interface, mtu)
    if rail.vlan:
        if not _link(rail.carrier):
            add = ["link", "add", "link", rail.interface, "name", rail.carrier, "type", "vlan", "id", str(rail.vlan)]
            yield _making(rail, index, f"VLAN {rail.carrier}", add)
        yield from _link_state(rail.carrier, mtu)
    if rail.address:
        yield from _addressing(rail, index, ipaddress.IPv4Interface(rail.address))


def _link_state(name: str, mtu: int | None) -> Iterator[Change]:
    link = _link(name)
    set_link = partial(run, "ip", "link", "set", "dev", name)
    if mtu and link.get("mtu") != mtu:
        yield Change(f"{name} MTU", str(link.get("mtu", "unset")), str(mtu), partial(set_link, "mtu", str(mtu)), True)
    if "UP" not in link.get("flags", []):
        yield Change(f"{name} link", "down", "up", partial(set_link, "up"))


def _addressing(rail: Rail, index: int, address: ipaddress.IPv4Interface) -> Iterator[Change]:
    name, table = rail.carrier, str(_FIRST_TABLE + index)
    for setting, wanted in _ARP_SETTINGS.items():
        path = _sysctl(name, setting)
        if (found := read(path)) != wanted:
            yield Change(f"{name} {setting}", found or "unset", wanted, partial(path.write_text, wanted))
    if not has_address(rail):
        broadcast = ["broadcast", it] if (it := _broadcast(rail)) else []
        add = ["address", "add", str(address), *broadcast, "dev", name]
        yield _making(rail, index, f"{name} address {address}", add)
    routes = {(it["dst"], it.get("dev"), it.get("gateway")) for it in _shown("route", "show", "table", table)}
    if (str(address.network), name, None) not in routes:
        add = ["route", "replace", str(address.network), "dev", name, "src", str(address.ip), "table", table]
        yield _making(rail, index, f"{name} route to {address.network} in table {table}", add)
    if rail.gateway and ("default", name, rail.gateway) not in routes:
        add = ["route", "replace", "default", "via", rail.gateway, "dev", name, "table", table]
        yield _making(rail, index, f"{name} route via {rail.gateway} in table {table}", add)
    if not any(rule["src"] == str(address.ip) for rule in _shown("rule", "show", "table", table)):
        # systemd-networkd, as on Ubuntu, removes every rule that is neither its own nor marked as the kernel's.
        add = ["rule", "add", "from", str(address.ip), "table", table, "priority", table, "protocol", "kernel"]
        yield _making(rail, index, f"rule from {address.ip} to table {table}", add)


def _removals(rail: Rail, index: int) -> dict[str, list[str]]:
    """Name everything that this rail needs made, with the `ip` arguments that remove it."""
    name, table = rail.carrier, str(_FIRST_TABLE + index)
    things = {f"VLAN {name}": ["link", "delete", "dev", name]} if rail.vlan else {}
    if rail.address:
        address = ipaddress.IPv4Interface(rail.address)
        in_table = ["dev", name, "table", table]
        things[f"{name} address {address}"] = ["address", "delete", str(address), "dev", name]
        network = str(address.network)
        things[f"{name} route to {network} in table {table}"] = ["route", "delete", network, *in_table]
        things[f"rule from {address.ip} to table {table}"] = ["rule", "delete", "from", str(address.ip), "table", table]
        if rail.gateway:
            things[f"{name} route via {rail.gateway} in table {table}"] = ["route", "delete", "default", *in_table]
    return things


def _making(rail: Rail, index: int, name: str, arguments: list[str]) -> Change:
    def make() -> None:
        # At boot we may be quicker than the site's manager. An address that was the site's stays the site's.
        found = load_state(FOUND).get(rail.carrier, {}).get("addresses", [])
        if name not in [f"{rail.carrier} address {it}" for it in found]:
            save_state(_MADE, {**load_state(_MADE), name: _removals(rail, index)[name]})
        # A network manager that has our settings may just have done the same.
        result = attempt(["ip", *arguments])
        if result.code and not re.search("File exists|already assigned", result.stderr):
            raise LaunchError.of(f"`ip {' '.join(arguments)}` exited with {result.code}:\n{result.ending}")

    return Change(name, "missing", "there", make)


def _remove(name: str, arguments: list[str]) -> None:
    # It may have gone already, with its interface or with a reboot.
    attempt(["ip", *arguments])
    save_state(_MADE, {key: value for key, value in load_state(_MADE).items() if key != name})


def _used_by_others(link: dict[str, Any]) -> bool:
    name, made = link["ifname"], load_state(_MADE)
    # The two ends of a veth name each other.
    above = [
        it["ifname"] for it in _shown("link", "show") if it.get("link") == name and it["ifname"] != link.get("link")
    ]
    things = [*(f"{name} address {it}" for it in _addresses(name, "scope", "global")), *(f"VLAN {it}" for it in above)]
    return "master" in link or any(it not in made for it in things)


def _sysctl(name: str, setting: str) -> Path:
    return Path("/proc/sys/net/ipv4/conf", name, setting)


def _link(name: str) -> dict[str, Any]:
    return next(iter(_shown("link", "show", "dev", name)), {})


def _broadcast(rail: Rail) -> str | None:
    """Give the broadcast address that the rail's address has, or last had. Those that we make have none."""
    if not rail.address:
        return None
    last: str | None = load_state(FOUND).get(rail.carrier, {}).get("broadcasts", {}).get(rail.address)
    return _addresses(rail.carrier).get(str(ipaddress.IPv4Interface(rail.address)), last)


def _addresses(name: str, *filters: str) -> dict[str, str | None]:
    """Map each of the link's addresses to its broadcast address."""
    held = [entry for link in _shown("address", "show", "dev", name, *filters) for entry in link.get("addr_info", [])]
    return {f"{entry['local']}/{entry['prefixlen']}": entry.get("broadcast") for entry in held if entry}


def _shown(*arguments: str) -> list[dict[str, Any]]:
    """Return what `ip` shows, which is nothing for an interface or a table that does not exist yet."""
    result = attempt(["ip", "-json", "-Numeric", *arguments])
    return [] if result.code else [entry for entry in json.loads(result.stdout or "[]") if entry]
