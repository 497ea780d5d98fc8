"""Brings every rail in line with the policy, and touches only what differs; or undoes all that."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import LaunchError
from ..fabric.adapters import read_ports
from ..fabric.facts import ROCE
from ..findings import Finding
from .links import FOUND, has_address, leftovers, link_changes, restoring_changes
from .managers import awaits_profile
from .policy import Policy, Rail, port_of
from .qos import ORIGINALS, qos_changes, restoring_qos_changes
from .system import Change, load_state, locked, run, save_state

POLICY = "rails"
# The policy's place while it is being undone, where nothing that applies or checks a policy looks.
_LEAVING = "rails-leaving"
_SOFT_DEVICES = "soft-roce-made"
_SETTLE_S = 1


def differences(policy: Policy, root: Path = Path("/")) -> list[Change]:
    """List what `converge` would change."""
    return [change for changes in _by_rail(policy, False, root) for change in changes]


def link_differences(policy: Policy, root: Path = Path("/")) -> list[Change]:
    """List the differences in MTU, VLAN, address, route and link state, which need no QoS tool."""
    changes = list(leftovers(policy))
    for index, rail in enumerate(policy.rails):
        if not policy.leaves_link_alone(rail) and _exists(rail, root):
            changes += link_changes(rail, index, policy.mtu)
    return changes


def converge(policy: Policy, root: Path = Path("/")) -> list[Change]:
    """Apply the policy, check that it took, and return what changed."""
    with locked("rails"):
        made = _apply_each(_by_rail(policy, True, root))
        if made and differences(policy, root):
            # A network manager clears a link that it sees for the first time.
            time.sleep(_SETTLE_S)
            _apply_each(_by_rail(policy, True, root))
            if left := differences(policy, root):
                fix = "Something undoes it, such as lldpad. Stop that, or list the setting in `rdma_keep`."
                raise LaunchError.of(f"a setting did not take: {'; '.join(map(str, left))}", fix)
        if not policy.qos:
            save_state(ORIGINALS, {})
        save_state(_LEAVING, {})
    return made


def settable_link_changes(rail: Rail, index: int, policy: Policy) -> Iterator[Change]:
    """Yield a rail's link changes, but for those that would keep NetworkManager from activating the site's profile."""
    if not policy.leaves_link_alone(rail):
        yield from link_changes(replace(rail, address=None, vlan=None) if _waits(rail) else rail, index, policy.mtu)


def withdrawal() -> Iterator[Change]:
    """Yield the first step of a removal, after which nothing sets the rails again."""

    def withdraw() -> None:
        with locked("rails"):
            save_state(_LEAVING, load_state(POLICY))
            save_state(POLICY, {})

    if load_state(POLICY):
        yield Change("the rails' settings at boot", "there", "removed", withdraw)


def undoing_changes(root: Path = Path("/")) -> list[Change]:
    """List what `undo` would change."""
    return [*(change for changes in _undoing(False, root) for change in changes), *_forgetting()]


def undo(root: Path = Path("/")) -> list[Change]:
    """Put back what was found, and remove what we made. Return the changes."""
    with locked("rails"):
        # The records stay until everything is undone.
        return [*_apply_each(_undoing(True, root)), *_apply_each([_forgetting()])]


def _undoing(applying: bool, root: Path) -> list[Iterator[Change]]:
    policy = Policy.from_json(load_state(POLICY) or load_state(_LEAVING) or {"fabric": ROCE})
    soft = (
        Change(f"Soft-RoCE device {name}", "there", "removed", partial(run, "rdma", "link", "delete", name), True)
        for name in load_state(_SOFT_DEVICES)
        if (root / "sys/class/infiniband" / name).exists()
    )
    # No job should see its class or its congestion control change either.
    qos = [(replace(it, disruptive=True) for it in each) for each in restoring_qos_changes(policy, applying, root)]
    return [*qos, soft, leftovers(Policy(ROCE)), restoring_changes("mtu" in policy.keep)]


def _forgetting() -> Iterator[Change]:
    for name in (ORIGINALS, FOUND, _SOFT_DEVICES, _LEAVING):
        if load_state(name):
            yield Change(f"the record {name}", "there", "removed", partial(save_state, name, {}))


def _apply_each(groups: Iterable[Iterator[Change]]) -> list[Change]:
    made: list[Change] = []
    problems: list[Finding] = []
    # One dead card must not leave the rails after it unset.
    for changes in groups:
        try:
            for change in changes:
                change.apply()
                made.append(change)
        except LaunchError as error:
            problems += error.problems
        except OSError as error:
            problems.append(Finding(f"cannot change a rail's setting: {error}"))
    if problems:
        raise LaunchError(*problems)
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
            fix = "Check that its driver is loaded, or correct `rdma_rails`."
            yield Change(name, "missing", "there", partial(_fail, f"{name} does not exist", fix))
        return
    yield from settable_link_changes(rail, index, policy)
    if policy.fabric == ROCE:
        port = port_of(rail, read_ports(root), root)
        if policy.soft and not port:
            add = partial(_add_soft_device, rail.hca or f"rxe_{rail.interface}", rail.interface)
            yield Change(f"{rail.interface} Soft-RoCE device", "missing", "there", add)
            port = port_of(rail, read_ports(root), root)
        yield from qos_changes(rail.interface, port, policy, applying, root)
    if _waits(rail):
        fix = "Check its cable and its DHCP server. The address follows as soon as the profile is up."
        wait = partial(_fail, f"NetworkManager has not activated the site's profile on {rail.carrier}", fix)
        yield Change(f"{rail.carrier} address {rail.address}", "waiting for NetworkManager", "there", wait)


def _waits(rail: Rail) -> bool:
    return bool(rail.address) and not has_address(rail) and awaits_profile(rail.carrier)


def _add_soft_device(name: str, interface: str) -> None:
    save_state(_SOFT_DEVICES, {**load_state(_SOFT_DEVICES), name: interface})
    run("rdma", "link", "add", name, "type", "rxe", "netdev", interface)


def _exists(rail: Rail, root: Path) -> bool:
    return rail.interface is not None and (root / "sys/class/net" / rail.interface).exists()


def _fail(message: str, fix: str) -> None:
    """Stand in as the action of a change that we cannot make."""
    raise LaunchError.of(message, fix)
