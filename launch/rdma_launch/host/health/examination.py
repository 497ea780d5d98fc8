"""Reads this node's rails, takes the readings into their history, and gives the verdict.

What cannot be read is a doubt, and never a fault.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from rdma_launch.errors import LaunchError
from rdma_launch.fabric import counters
from rdma_launch.fabric.adapters import read_ports
from rdma_launch.fabric.assess import port_findings
from rdma_launch.fabric.facts import ROCE, NodeFacts, Port
from rdma_launch.fabric.gpus import read_gpus
from rdma_launch.fabric.rails import Rails, compute_ports, is_named
from rdma_launch.host.health import note
from rdma_launch.host.policy import Policy, Rail, interface_of, port_of
from rdma_launch.host.qos import qos_changes
from rdma_launch.host.system import locked
from rdma_launch.site_file import Site
from rdma_launch.util.files import read_count

SETTINGS = "health"

_STATES = ("ACTIVE", "DOWN", "INIT", "ARMED", "ACTIVE_DEFER")
_PATIENCE_S = 10
# mlnx_qos takes a tenth of a second or so for each rail, so the rails take turns.
_QOS_BUDGET_S = 0.06


@dataclass(frozen=True)
class Settings:
    """Holds the `health_` variables of the inventory, as the role stores them on a node."""

    node: str
    fault_s: float
    recover_s: float
    window_s: float
    max_drained: str
    flap_limit: int
    error_limits: Mapping[str, int]
    environment: Mapping[str, str] = field(default_factory=dict)

    def cap(self, nodes: int) -> int:
        """Return how many of so many nodes may be drained. A share above 0 allows one at least."""
        if not self.max_drained.endswith("%"):
            return int(self.max_drained)
        percent = int(self.max_drained[:-1])
        return max(nodes * percent // 100, 1) if percent else 0


@dataclass(frozen=True)
class Verdict:
    """Holds the outcome of one check: a level of `note`, and the words for it."""

    level: str
    text: str
    # For long enough to undo a drain.
    recovered: bool = False


@dataclass
class Examination:
    """Makes one check of the node's rails, and updates `history` and `best_rates`."""

    settings: Settings
    site: Site
    policy: Policy | None
    history: History
    # Each rail that has ever been up, with its highest rate.
    best_rates: dict[str, float]
    root: Path
    now: float

    def verdict(self) -> Verdict:
        """Read the links, the counters and the QoS, and judge them with what earlier checks saw."""
        with bounded():
            ports = read_ports(self.root, gids=False)
            names = _rail_names(ports, self.site, self.policy, self.best_rates, self.root)
            rails = [port for port in ports if port.name in names]
            self.best_rates = {name: self.best_rates[name] for name in names if name in self.best_rates}
            for port in rails:
                if port.active:
                    self.best_rates[port.name] = max(port.rate_gbps or 0, self.best_rates.get(port.name, 0))
            with_qos = self._rails_with_qos(ports, names)
            subjects = [*names, *map(_qos_subject, with_qos)]
            self.history.keep(subjects)
            self.history.note(names, _read_links(names, rails, self.site, self.best_rates), self.now)
            for port in rails:
                self._count(port)
        self._read_qos(with_qos, ports)
        return self._judge(rails, complete=all(subject in self.history.read_at for subject in subjects))

    def _count(self, port: Port) -> None:
        limit, minutes = self.settings.flap_limit, f"{self.settings.window_s / 60:.3g} min"
        # Not every driver counts downs, and we see only those that meet a check.
        downs = {"seen_down": self.history.count_downs(port.name, port.active) if port.state else None}
        downs.update({it: _read_counter(port, it, self.root) for it in ("link_downed", "carrier_down_count")})
        flaps = [rise for name, count in downs.items() if (rise := self._rising(port, name, count, limit))]
        if flaps:
            times, span = max(size for size, _ in flaps), max(span for _, span in flaps)
            message = f"{port.name} is flapping: down {times} times in {minutes}"
            self.history.faults[f"{port.name} flaps"] = FaultRecord(message, 0, span)
        for name, limit in self.settings.error_limits.items():
            if rise := self._rising(port, name, _read_counter(port, name, self.root), limit):
                message = f"{port.name} {name} is rising: by {rise[0]} in {minutes}"
                self.history.faults[f"{port.name} {name}"] = FaultRecord(message, 0, rise[1])

    def _rising(self, port: Port, name: str, count: int | None, limit: int) -> tuple[int, float] | None:
        if count is None or not limit:
            return None
        return self.history.rising(f"{port.name} {name}", count, limit, self.settings.window_s, self.now)

    def _rails_with_qos(self, ports: list[Port], names: list[str]) -> list[Rail]:
        if not self.policy or self.policy.fabric != ROCE or not self.policy.qos:
            return []
        found = [(rail, port_of(rail, ports, self.root)) for rail in self.policy.rails if rail.interface]
        return [rail for rail, port in found if port and port.name in names]

    def _read_qos(self, rails: list[Rail], ports: list[Port]) -> None:
        """Read QoS while time lasts: first where a drift may now have lasted, then where it has waited longest."""

        def turn(rail: Rail) -> tuple[bool, float]:
            fault = self.history.faults.get(_qos_subject(rail))
            due = fault and fault.certain and fault.last_seen < fault.first_seen + self.settings.fault_s <= self.now
            return not due, self.history.read_at.get(_qos_subject(rail), -1)

        deadline = time.monotonic() + _QOS_BUDGET_S
        for rail in sorted(rails, key=turn):
            assert self.policy
            reading = _qos_reading(rail, port_of(rail, ports, self.root), self.policy, self.root)
            self.history.note([_qos_subject(rail)], reading, self.now)
            if time.monotonic() > deadline:
                break

    def _judge(self, rails: list[Port], complete: bool) -> Verdict:
        history = self.history
        if history.faults:
            history.well_since = None
            if lasting := [it.message for it in history.faults.values() if it.lasts(self.settings.fault_s)]:
                return Verdict(note.FAULTY, "; ".join(lasting))
            return Verdict(note.SUSPECT, "; ".join(it.message for it in history.faults.values()))
        if not rails:
            history.well_since = None
            return Verdict(note.UNKNOWN, "no RDMA port has been up yet")
        history.well_since = self.now if history.well_since is None else history.well_since
        # After a boot the history is new, and a port that cannot be read may be the one that was down.
        sure = complete and not any(port.name in history.doubts for port in rails)
        recovered = sure and self.now - history.well_since >= self.settings.recover_s
        if history.doubts:
            return Verdict(note.UNKNOWN, "; ".join(history.doubts.values()), recovered)
        rates = "/".join(f"{rate:g}" for rate in sorted({port.rate_gbps for port in rails if port.rate_gbps}))
        text = f"{len(rails)} rails" if len(rails) > 1 else "1 rail"
        return Verdict(note.OK, f"{text} at {rates} Gb/s" if rates else text, recovered)


@dataclass
class Reading:
    """Holds the faults and doubts of one look, by subject: a port's name, or `QoS of` an interface."""

    faults: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)


def _rail_names(
    ports: list[Port], site: Site, policy: Policy | None, proven: Mapping[str, float], root: Path
) -> list[str]:
    """Name the rails. Where nobody named them, one counts once it has been up: it may have no cable, on purpose."""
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


def _read_links(names: list[str], rails: list[Port], site: Site, best_rates: Mapping[str, float]) -> Reading:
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


def _read_counter(port: Port, name: str, root: Path) -> int | None:
    """Read the port's own counter, or on RoCE its interface's, which has the cable's errors and downs."""
    if (count := counters.read_counter(root, port.name, name)) is not None:
        return count
    interface = interface_of(port, root) if port.kind == ROCE else None
    if not interface:
        return None
    folder = root / "sys/class/net" / interface
    return read_count(folder / name if name.startswith("carrier_") else folder / "statistics" / name)


def _qos_subject(rail: Rail) -> str:
    return f"QoS of {rail.interface}"


def _qos_reading(rail: Rail, port: Port | None, policy: Policy, root: Path) -> Reading:
    assert rail.interface
    subject = _qos_subject(rail)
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
    """Raise an error if the block takes too long: a card whose firmware is stuck holds up its tools and its files."""

    def give_up(*_: object) -> None:
        raise LaunchError.of(f"no answer in {_PATIENCE_S} s")

    earlier = signal.signal(signal.SIGALRM, give_up)
    running = signal.setitimer(signal.ITIMER_REAL, _PATIENCE_S)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, earlier)
        signal.setitimer(signal.ITIMER_REAL, *running)


class FaultRecord(NamedTuple):
    """Records when a fault was first and last seen. Nodes store it as a list of these fields."""

    message: str
    first_seen: float
    last_seen: float
    certain: bool = True

    def lasts(self, seconds: float) -> bool:
        """Say whether the fault has been there, beyond doubt, for this long."""
        return self.certain and self.last_seen - self.first_seen >= seconds


@dataclass
class History:
    """Holds what a node remembers between checks, until it boots: how long faults lasted, and how counters rose.

    Times are the monotonic clock's, which no clock step moves. It is kept as JSON, so tuples return as lists.
    """

    faults: dict[str, FaultRecord] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    read_at: dict[str, float] = field(default_factory=dict)
    counts: dict[str, tuple[float, int]] = field(default_factory=dict)
    rises: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    # Each port's state at the last check, and how often we ourselves saw it go down.
    downs: dict[str, tuple[bool, int]] = field(default_factory=dict)
    well_since: float | None = None

    def __post_init__(self) -> None:
        self.faults = {subject: FaultRecord(*fault) for subject, fault in self.faults.items()}

    def clear(self) -> None:
        """Forget everything, so that a fault has to last anew."""
        vars(self).update(vars(History()))

    def note(self, subjects: Collection[str], reading: Reading, now: float) -> None:
        """Take in a reading of these subjects. A fault that goes on keeps the time when it was first seen."""
        for subject in subjects:
            earlier = self.faults.pop(subject, None)
            self.doubts.pop(subject, None)
            self.read_at[subject] = now
            if subject in reading.faults:
                since = earlier.first_seen if earlier and earlier.certain else now
                self.faults[subject] = FaultRecord(reading.faults[subject], since, now)
            elif subject in reading.doubts and earlier:
                # Not known to be mended, nor known to last.
                self.faults[subject] = FaultRecord(reading.doubts[subject], now, now, certain=False)
            elif subject in reading.doubts:
                self.doubts[subject] = reading.doubts[subject]

    def keep(self, subjects: Collection[str]) -> None:
        """Forget what the policy no longer has, and the counters' faults, which `rising` finds anew each time."""
        self.faults = {subject: it for subject, it in self.faults.items() if subject in subjects}
        self.doubts = {subject: it for subject, it in self.doubts.items() if subject in subjects}

    def count_downs(self, port: str, active: bool) -> int:
        """Record the port's state, and return how often the checks have seen it go down."""
        was_active, downs = self.downs.get(port, (False, 0))
        self.downs[port] = (active, downs + (was_active and not active))
        return self.downs[port][1]

    def rising(self, counter: str, count: int, limit: int, window_s: float, now: float) -> tuple[int, float] | None:
        """Return a counter's rise and its span if it reached `limit` within the window. One burst is never enough."""
        then, before = self.counts.get(counter, (now, count))
        self.counts[counter] = (now, count)
        # The last check counts even where checks are further apart than the window is long.
        rises = [(at, size) for at, size in self.rises.get(counter, []) if at >= min(now - window_s, then)]
        # A counter that fell was reset, and counts from there.
        if count > before:
            rises.append((now, (count - before) * window_s / max(now - then, window_s)))
        self.rises[counter] = rises
        if len(rises) < 2 or sum(min(size, math.ceil(limit / 2)) for _, size in rises) < limit:
            return None
        return round(sum(size for _, size in rises)), rises[-1][0] - rises[0][0]
