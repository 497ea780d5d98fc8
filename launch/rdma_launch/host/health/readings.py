"""One look at the policy's ports, through the probe. What cannot be read is a doubt, and never a fault."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rdma_launch.errors import LaunchError
from rdma_launch.fabric import counters
from rdma_launch.fabric.checks import port_findings
from rdma_launch.fabric.facts import ROCE, NodeFacts, Port
from rdma_launch.fabric.gpus import read_gpus
from rdma_launch.fabric.rails import Rails, compute_ports, is_named
from rdma_launch.host.policy import Policy, Rail, interface_of, port_of
from rdma_launch.host.qos import qos_changes
from rdma_launch.host.system import locked
from rdma_launch.site_file import Site
from rdma_launch.util.files import read_count

_STATES = ("ACTIVE", "DOWN", "INIT", "ARMED", "ACTIVE_DEFER")
_PATIENCE_S = 10


@dataclass
class Reading:
    """By subject: a port's name, or `QoS of` an interface."""

    faults: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)


def rail_names(
    ports: list[Port], site: Site, policy: Policy | None, proven: Mapping[str, float], root: Path
) -> list[str]:
    """Where nobody named the rails, one counts once it has been up: until then it may have no cable, on purpose."""
    if site.hcas:
        return [it for name in site.hcas for it in [p.name for p in ports if is_named(p, [name])] or [name]]
    if policy and policy.rails:
        found = [(port_of(rail, ports, root), rail) for rail in policy.rails]
        candidates = [port.name if port else rail.hca for port, rail in found]
    else:
        chosen = compute_ports(ports, read_gpus(root, {}), site)
        candidates = [*(port.name for port in chosen), *proven]
    active = {port.name for port in ports if port.active}
    return [name for name in dict.fromkeys(candidates) if name and (name in active or name in proven)]


def read_links(names: list[str], rails: list[Port], site: Site, best_rates: Mapping[str, float]) -> Reading:
    present = {port.name for port in rails}
    reading = Reading({name: f"{name} is missing" for name in names if name not in present})
    for port in rails:
        if port.state not in _STATES:
            reading.doubts[port.name] = f"{port.name}: its state cannot be read"
            continue
        # With no rate in the policy, the best that this kind of card has shown here.
        wanted = site.min_rate_gbps or max(best_rates.get(it.name, 0) for it in rails if it.model == port.model)
        alone = replace(site, hcas=[port.name], min_rate_gbps=wanted)
        for finding in port_findings(NodeFacts([port]), Rails([port]), alone):
            if finding.severity == "error":
                message = finding.message.removesuffix(".").removesuffix(", so it is not used")
                reading.faults[port.name] = message.replace(": ", " ", 1)
    return reading


def read_counter(port: Port, name: str, root: Path) -> int | None:
    """The port's own. On RoCE, the cable's errors and downs are its interface's."""
    if (count := counters.read_counter(root, port.name, name)) is not None:
        return count
    interface = interface_of(port, root) if port.kind == ROCE else None
    if not interface:
        return None
    folder = root / "sys/class/net" / interface
    return read_count(folder / name if name.startswith("carrier_") else folder / "statistics" / name)


def qos_subject(rail: Rail) -> str:
    return f"QoS of {rail.interface}"


def read_qos(rail: Rail, port: Port | None, policy: Policy, root: Path) -> Reading:
    assert rail.interface
    subject = qos_subject(rail)
    try:
        # Under the lock, so that what is being set just now is not taken for drift.
        with bounded(), locked("rails"):
            drift = [str(change) for change in qos_changes(rail.interface, port, policy, False, root)]
    except (LaunchError, OSError) as error:
        why = error.problems[0].message if isinstance(error, LaunchError) else error
        return Reading(doubts={subject: f"the {subject} cannot be read: {why}"})
    mtu = read_count(root / "sys/class/net" / rail.interface / "mtu")
    if policy.mtu and mtu not in (None, policy.mtu):
        drift.append(f"{rail.interface} MTU is {mtu}, not {policy.mtu}")
    return Reading({subject: f"QoS drift: {', '.join(drift)}"} if drift else {})


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """A card whose firmware is stuck holds up its tools and its files."""

    def give_up(*_: object) -> None:
        raise LaunchError.of(f"no answer in {_PATIENCE_S} s")

    earlier = signal.signal(signal.SIGALRM, give_up)
    running = signal.setitimer(signal.ITIMER_REAL, _PATIENCE_S)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, earlier)
        signal.setitimer(signal.ITIMER_REAL, *running)
