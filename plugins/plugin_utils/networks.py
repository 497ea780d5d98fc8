"""The members' addresses, and who may therefore reach the cluster's services."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, collapse_addresses
from typing import Any

from ..module_utils.rdma_launch.fabric.interfaces import host_only_name
from ..module_utils.rdma_launch.host.policy import Rail

Members = Mapping[str, Mapping[str, Any]]


def member_addresses(
    facts: Mapping[str, Any], address: str | None, rails: Sequence[Rail], runtime_interface: str | None
) -> dict[str, list[str]]:
    """Return a member's keys `addresses` and `routed_from`, each address with its prefix length.

    The first has all that its traffic can come from: routes and jobs choose among the interfaces, and a rail keeps its
    present address until its batch comes. The second has those from which it reaches other subnets.
    """
    found = {rail.address for rail in rails if rail.address}
    routed_from: set[str] = set()
    named = {runtime_interface, *facts["rail_interfaces"]}
    for name, interface in facts["interfaces"].items():
        own = [it for it in map(IPv4Interface, interface["addresses"]) if not it.ip.is_loopback]
        routes = name in facts["management"] or any(str(it.ip) == address for it in own)
        if routes or named & {name, *interface["lower"]}:
            found.update(map(str, own))
        # Every host has the same addresses on a container bridge, or on the link to its BMC.
        elif name == "lo" or not host_only_name(name):
            found.update(str(it) for it in own if not it.ip.is_link_local)
        routed_from.update(map(str, own if routes else []))
    return {"addresses": sorted(found), "routed_from": sorted(routed_from)}


def networks(members: Members, stated: Sequence[str]) -> list[str]:
    """List the stated networks, and one by one the members' addresses that lie outside them."""
    return _joined([it for member in members.values() for it in _sources(member, member["addresses"], stated)], stated)


def clients_of(members: Members, server: str, stated: Sequence[str]) -> list[str]:
    """List the stated networks, and only those addresses from which the members call this member's cluster address."""
    target, found = IPv4Address(members[server]["address"]), []
    for member in members.values():
        on_its_subnet = [it for it in member["addresses"] if target in IPv4Interface(it).network]
        own = [it for it in member["addresses"] if it.startswith(f"{member['address']}/")]
        found += _sources(member, [*own, *(on_its_subnet or member.get("routed_from", []))], stated)
    return [str(it) for it in collapse_addresses(map(IPv4Network, _joined(found, stated)))]


def cluster_subnets(members: Members) -> list[str]:
    """List the private subnets of the members' cluster addresses. A public subnet holds strangers."""
    addresses = [(IPv4Interface(it), member["address"]) for member in members.values() for it in member["addresses"]]
    found = {it.network for it, own in addresses if str(it.ip) == own and it.is_private}
    return [str(it) for it in collapse_addresses(it for it in found if it.prefixlen < it.max_prefixlen)]


def _sources(member: Mapping[str, Any], addresses: Iterable[str], stated: Sequence[str]) -> list[IPv4Network]:
    # Release 0.1.0 stored only some of a member's addresses. Until a run reads that host again, it keeps what it had.
    subnet_wide = "routed_from" not in member and not stated
    return [it.network if subnet_wide and it.is_private else IPv4Network(it.ip) for it in map(IPv4Interface, addresses)]


def _joined(found: Sequence[IPv4Network], stated: Sequence[str]) -> list[str]:
    """Leave single addresses uncollapsed, so that a new member adds entries and replaces none."""
    every = {*found, *map(IPv4Network, stated)}
    wide = list(collapse_addresses(it for it in every if it.num_addresses > 1))
    single = [it for it in every if it.num_addresses == 1 and not any(it.network_address in each for each in wide)]
    return [str(it) for it in sorted([*wide, *single])]
