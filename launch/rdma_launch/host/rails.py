"""Brings every rail in line with the policy, and touches only what differs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..errors import LaunchError, Problem
from ..fabric.adapters import read_ports
from ..fabric.facts import ROCE
from .links import leftovers, link_changes
from .policy import Policy, Rail, port_of
from .qos import ORIGINALS, qos_changes
from .system import Change, locked, run, save_state

POLICY = "rails"


def differences(policy: Policy, root: Path = Path("/")) -> list[Change]:
    return [change for changes in _by_rail(policy, False, root) for change in changes]


def link_differences(policy: Policy, root: Path = Path("/")) -> list[Change]:
    """List the differences in MTU, VLAN, address, route and link state, which need no QoS tool."""
    changes = list(leftovers(policy))
    for index, rail in enumerate(policy.rails):
        if not policy.leaves_link_alone(rail) and _exists(rail, root):
            changes += link_changes(rail, index, policy.mtu)
    return changes


def converge(policy: Policy, root: Path = Path("/")) -> list[Change]:
    """Returns what it changed."""
    made: list[Change] = []
    problems: list[Problem] = []
    with locked("rails"):
        # One dead card must not leave the rails after it unset.
        for changes in _by_rail(policy, True, root):
            try:
                for change in changes:
                    change.apply()
                    made.append(change)
            except LaunchError as error:
                problems += error.problems
            except OSError as error:
                problems.append(Problem(f"cannot change a rail's setting: {error}"))
        if problems:
            raise LaunchError(*problems)
        if made and (left := differences(policy, root)):
            fix = "Something undoes it: stop lldpad, and keep the network manager off the rails."
            raise LaunchError.of(f"a setting did not take: {'; '.join(map(str, left))}", fix)
        if not policy.qos:
            save_state(ORIGINALS, {})
    return made


def _by_rail(policy: Policy, applying: bool, root: Path) -> list[Iterator[Change]]:
    rails = (_rail_changes(rail, index, policy, applying, root) for index, rail in enumerate(policy.rails))
    return [leftovers(policy), *rails]


def _rail_changes(rail: Rail, index: int, policy: Policy, applying: bool, root: Path) -> Iterator[Change]:
    if policy.leaves_link_alone(rail) and not policy.soft:
        return
    if not rail.interface or not _exists(rail, root):
        name = rail.interface or f"the interface of {rail.hca}"
        # After a rollback, jobs do without it.
        if policy.qos or policy.fabric != ROCE:
            yield Change(name, "missing", "there", partial(_give_up, name))
        return
    if not policy.leaves_link_alone(rail):
        yield from link_changes(rail, index, policy.mtu)
    if policy.fabric != ROCE:
        return
    port = port_of(rail, read_ports(root), root)
    if policy.soft and not port:
        add = ["link", "add", rail.hca or f"rxe_{rail.interface}", "type", "rxe", "netdev", rail.interface]
        yield Change(f"{rail.interface} Soft-RoCE device", "missing", "there", partial(run, "rdma", *add))
        port = port_of(rail, read_ports(root), root)
    yield from qos_changes(rail.interface, port, policy, applying, root)


def _exists(rail: Rail, root: Path) -> bool:
    return rail.interface is not None and (root / "sys/class/net" / rail.interface).exists()


def _give_up(name: str) -> None:
    raise LaunchError.of(f"{name} does not exist", "Check that its driver is loaded, or correct `rdma_rails`.")
