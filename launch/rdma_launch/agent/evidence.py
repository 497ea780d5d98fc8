"""What the job's processes really do with this node's network: NCCL's logs, queue pairs and traffic."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rdma_launch.fabric.adapters import parse_rate, read_label
from rdma_launch.fabric.counters import port_folder, read_counters, read_interface_traffic, read_traffic
from rdma_launch.fabric.queue_pairs import QueuePair, is_the_kits, read_queue_pairs
from rdma_launch.nccl import RankLog, shows_network
from rdma_launch.protocol import Link, Looked, PortReport, QueuePairs, Rank, RankSummary, RdmaError, Traffic
from rdma_launch.run.folder import OUTPUT_LOG
from rdma_launch.util.files import LineFollower, entries, read, read_count, tail
from rdma_launch.util.processes import descendants, descends_from, in_background

_ROOT = Path("/")
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 2.0
_ENOUGH_QUEUE_PAIRS = 256

_PROCESS_SCAN_S = 1.0
_KEPT_BYTES = 256 * 1024

_SAMPLE_S = 1.0
# Reports grow longer with the run's age, so a week has only some 500 of them.
_REPORTS_PER_AGE = 50


class Evidence:
    """Watches the node's network from the program's start, and reports to the supervisor."""

    def __init__(self, rails: Sequence[str], nccl: NcclLogs, link: Link, interface: str | None = None) -> None:
        """Start to meter the traffic. `interface` carries the job's TCP to other nodes."""
        self.nccl, self._link = nccl, link
        self._counters = {rail: read_counters(_ROOT, rail) for rail in rails}
        self.finished = False
        self._seen: set[QueuePair] = set()
        self._reporting = threading.Lock()
        self._program_ended = threading.Event()
        self._traffic = None
        if rails or interface:
            meter = TrafficMeter(_ROOT, rails, interface, time.monotonic())
            self._traffic = in_background(watch_traffic, meter, link, self._program_ended)

    def watch_queue_pairs(self) -> None:
        """Look for queue pairs: often at first, for short programs, and never for more than a tenth of the time.

        NCCL's word is enough once it names its way to other nodes. Until then, the weight sync may be all that crosses.
        """
        started = time.monotonic()
        while not (self.finished or self.nccl.crosses_nodes or len(self._seen) >= _ENOUGH_QUEUE_PAIRS):
            before = time.monotonic()
            if not self._report_queue_pairs():
                return
            now = time.monotonic()
            time.sleep(max(_SHORTEST_PAUSE_S, min((now - started) / 200, _LONGEST_PAUSE_S), 9 * (now - before)))

    def look(self) -> Looked:
        """Report all the evidence that there is now, and then say which kinds of it this node can see."""
        self.nccl.poll(thoroughly=True)
        sees_queue_pairs = self.nccl.crosses_nodes or self._report_queue_pairs()
        return Looked(self.nccl.visible, sees_queue_pairs)

    def _report_queue_pairs(self) -> bool:
        """Send the program's queue pairs that are new. Return False if the kernel will not list any."""
        with self._reporting:
            pairs = read_queue_pairs()
            if pairs is None:
                return False
            if new := set(leaving_the_node(the_programs(pairs), pairs)) - self._seen:
                self._seen |= new
                self._link.send(QueuePairs([(it.port, it.number, it.peer_number) for it in new]))
        return True

    def end_traffic(self) -> None:
        """Sends the last report."""
        self._program_ended.set()
        if self._traffic:
            self._traffic.join(2)

    def ports(self) -> dict[str, PortReport]:
        """Return each rail's state, and how far its counters moved while the program ran."""
        report: dict[str, PortReport] = {}
        for rail, before in self._counters.items():
            moved = {name: count - before[name] for name, count in read_counters(_ROOT, rail).items() if name in before}
            report[rail] = {"state": read_label(port_folder(_ROOT, rail) / "state") or "gone", "counters": moved}
        return report


def the_programs(pairs: Sequence[QueuePair]) -> list[QueuePair]:
    """Keep those of the job's processes, less the kit's own: its preflight's, and those that carry rewards."""
    kits = set(filter(is_the_kits, {thread for pair in pairs for thread in (pair.owner, pair.domain_owner)}))
    # Asked second, so that a thread of the kit's which ends meanwhile is in neither set.
    jobs = {owner for owner in {pair.owner for pair in pairs} if descends_from(owner, os.getpid())}
    return [pair for pair in pairs if pair.owner in jobs and kits.isdisjoint((pair.owner, pair.domain_owner))]


def leaving_the_node(ours: Sequence[QueuePair], everyones: Sequence[QueuePair]) -> list[QueuePair]:
    """Keep the queue pairs whose other end is not on this node too."""
    here = {(pair.number, pair.peer_number) for pair in everyones}
    return [it for it in ours if it.number == it.peer_number or (it.peer_number, it.number) not in here]


class NcclLogs:
    """Follows the NCCL log of each of the job's processes on this node."""

    def __init__(self, own_folder: Path, env: Mapping[str, str], workdir: str, echo_all: bool, link: Link) -> None:
        self._own_folder, self._echo_all, self._link = own_folder, echo_all, link
        self._pattern = os.path.join(workdir, env.get("NCCL_DEBUG_FILE", ""))
        # Whether these settings let NCCL tell us of its network.
        self.visible = shows_network(env)
        self._started, self._next_scan = time.time(), 0.0
        self._logs: dict[Path, tuple[LineFollower, RankLog]] = {}
        self._sent: dict[Path, RankSummary] = {}
        self._errors: set[str] = set()

    def poll(self, thoroughly: bool = False) -> None:
        """Pass on what is new. Files that the user named are searched for once a second, or now if `thoroughly`."""
        if thoroughly:
            self._next_scan = 0.0
        for path in self._files():
            self._logs.setdefault(path, (LineFollower(path), RankLog()))
        for path, (follower, log) in self._logs.items():
            lines = [line.decode(errors="replace") for line in follower.new_lines()]
            for line in lines:
                log.read(line)
            # The file takes NCCL's warnings off the console too, where they belong.
            if shown := [line for line in lines if self._echo_all or " NCCL WARN " in line]:
                self._link.send_log(OUTPUT_LOG, "".join(f"{line}\n" for line in shown).encode())
            self.note_errors([line for line in lines if " NCCL WARN " in line])
            if lines and (summary := log.summary()) and summary != self._sent.get(path):
                self._sent[path] = summary
                self._link.send(Rank(path.name, summary))

    def note_errors(self, lines: list[str]) -> None:
        """Report the first of these lines for each kind of RDMA error."""
        for line in lines:
            from rdma_launch.diagnose.ranking import rdma_cause_of  # Seldom needed, and the agent should stay small.

            if (cause := rdma_cause_of(line)) and cause not in self._errors:
                self._errors.add(cause)
                self._link.send(RdmaError(cause, line.rpartition("NCCL WARN ")[2].strip()[:300]))

    @property
    def crosses_nodes(self) -> bool:
        """Whether a log has shown that NCCL reaches other nodes over RDMA, or over TCP."""
        return any(summary["transport"] in ("rdma", "tcp") for summary in list(self._sent.values()))

    def kept(self) -> Iterator[tuple[str, bytes]]:
        """Yield the start of each log, which names the network, and its end. Files that the user named stay put."""
        for path in entries(self._own_folder):
            with open(path, "rb") as file:
                start = file.read(_KEPT_BYTES)
                rest = os.fstat(file.fileno()).st_size - len(start)
            gap = b"\n[...]\n" if rest > _KEPT_BYTES else b""
            yield path.name, start + gap + tail(path, min(rest, _KEPT_BYTES))

    def _files(self) -> list[Path]:
        if Path(self._pattern).parent == self._own_folder:
            return entries(self._own_folder)
        if "%p" not in self._pattern or time.monotonic() < self._next_scan:
            return []
        # Other jobs may log to the same folder, so only our own processes' files count.
        self._next_scan = time.monotonic() + _PROCESS_SCAN_S
        pattern = self._pattern.replace("%h", socket.gethostname().partition(".")[0])
        paths = [Path(pattern.replace("%p", str(process.pid))) for process in descendants(os.getpid())]
        return [path for path in paths if os.path.isfile(path) and path.stat().st_mtime >= self._started - 1]


@dataclass
class _Window:
    """Counts one kind of link between two reports. A link carries both ways at once, so its busier way counts."""

    rate_gbps: float | None
    bytes: int | None = None
    packets: int | None = None
    peak_gbps: float | None = None


class TrafficMeter:
    """Measures how busy the node's links are. The counters count every user of a link."""

    def __init__(self, root: Path, rails: Sequence[str], interface: str | None, now: float) -> None:
        self._root, self._rails, self._interface = root, rails, interface
        self._rates = {"rdma": self._rate_of_rails()} if rails else {}
        if interface:
            self._rates["tcp"] = (read_count(root / "sys/class/net" / interface / "speed") or 0) / 1000 or None
        self._started = self._opened = self._sampled = now
        self._counts = self._read()
        self._windows = self._new_windows()

    def sample(self, now: float) -> None:
        """Read the counters, and add what has moved to the next report."""
        counts, seconds = self._read(), now - self._sampled
        for kind, window in self._windows.items():
            links = list(zip(self._counts[kind], counts[kind]))
            if (moved := _moved(links, "bytes")) is not None:
                window.bytes = (window.bytes or 0) + moved
                # Some drivers refresh their counters only now and then, so a shorter sample would overstate.
                window.peak_gbps = max(window.peak_gbps or 0, round(moved * 8e-9 / max(seconds, _SAMPLE_S), 6))
            elif (moved := _moved(links, "packets")) is not None:
                window.packets = (window.packets or 0) + moved
        self._counts, self._sampled = counts, now

    def due(self) -> bool:
        """Say whether it is time for a report."""
        return self._sampled - self._opened >= (self._sampled - self._started) / _REPORTS_PER_AGE

    def report(self) -> dict[str, Any]:
        """Return all traffic since the last report, for the node's links of each kind together."""
        times = {"at_s": round(self._sampled - self._started, 3), "seconds": round(self._sampled - self._opened, 3)}
        kinds = {
            kind: {name: value for name, value in asdict(window).items() if value is not None}
            for kind, window in self._windows.items()
        }
        self._opened, self._windows = self._sampled, self._new_windows()
        return {**times, **kinds}

    def _new_windows(self) -> dict[str, _Window]:
        return {kind: _Window(rate) for kind, rate in self._rates.items()}

    def _rate_of_rails(self) -> float | None:
        rates = [parse_rate(read(port_folder(self._root, rail) / "rate"))[0] or 0 for rail in self._rails]
        return sum(rates) if all(rates) else None

    def _read(self) -> dict[str, list[dict[str, int]]]:
        return {
            "rdma": [read_traffic(self._root, rail) for rail in self._rails],
            "tcp": [read_interface_traffic(self._root, self._interface)] if self._interface else [],
        }


def watch_traffic(meter: TrafficMeter, link: Link, stop: threading.Event) -> None:
    """Sample and report until `stop` is set, and then once more."""
    stopping, pause_s = False, _SAMPLE_S
    while not stopping:
        stopping = stop.wait(pause_s)
        before = time.monotonic()
        meter.sample(before)
        # A card's counters can be slow to read: never spend more than a fiftieth of the time on them.
        pause_s = max(_SAMPLE_S, 50 * (time.monotonic() - before))
        if stopping or meter.due():
            link.send(Traffic(meter.report()))


def _moved(links: Sequence[tuple[dict[str, int], dict[str, int]]], unit: str) -> int | None:
    """Return how much moved, or None where nothing counts in this unit. A counter that was reset has not moved."""
    names = (f"sent_{unit}", f"received_{unit}")
    moves = [[now[name] - then[name] for name in names if name in now and name in then] for then, now in links]
    return sum(max([0, *move]) for move in moves) if any(moves) else None
