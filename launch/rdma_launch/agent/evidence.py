"""What the job's processes really do with this node's network."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rdma_launch.agent.nccl_logs import NcclLogs
from rdma_launch.agent.traffic import TrafficMeter, watch_traffic
from rdma_launch.channel import Channel
from rdma_launch.fabric.adapters import read_label
from rdma_launch.fabric.counters import port_folder, read_counters
from rdma_launch.fabric.queue_pairs import QueuePair, is_the_kits, read_queue_pairs
from rdma_launch.processes import descends_from, in_background

_ROOT = Path("/")
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 2.0
_ENOUGH_QUEUE_PAIRS = 256


class Evidence:
    def __init__(self, rails: Sequence[str], nccl: NcclLogs, channel: Channel, interface: str | None = None) -> None:
        """`interface` carries the job's TCP to other nodes."""
        self.nccl, self._channel = nccl, channel
        self._counters = {rail: read_counters(_ROOT, rail) for rail in rails}
        self.finished = False
        self._seen: set[QueuePair] = set()
        self._reporting = threading.Lock()
        self._program_ended = threading.Event()
        self._traffic = None
        if rails or interface:
            meter = TrafficMeter(_ROOT, rails, interface, time.monotonic())
            self._traffic = in_background(watch_traffic, meter, channel, self._program_ended)

    def watch_queue_pairs(self) -> None:
        """Often at first, for short programs, and never for more than a tenth of the time.

        NCCL's word is enough once it names its way to other nodes. Until then, the weight sync may be all that crosses.
        """
        started = time.monotonic()
        while not (self.finished or self.nccl.crosses_nodes or len(self._seen) >= _ENOUGH_QUEUE_PAIRS):
            before = time.monotonic()
            if not self._report_queue_pairs():
                return
            now = time.monotonic()
            time.sleep(max(_SHORTEST_PAUSE_S, min((now - started) / 200, _LONGEST_PAUSE_S), 9 * (now - before)))

    def look(self) -> None:
        """Report all the evidence that there is now, and then say which kinds of it this node can see."""
        self.nccl.poll(thoroughly=True)
        sees_queue_pairs = self.nccl.crosses_nodes or self._report_queue_pairs()
        self._channel.send("looked", sees_nccl=self.nccl.visible, sees_queue_pairs=sees_queue_pairs)

    def _report_queue_pairs(self) -> bool:
        """Send the program's queue pairs that are new. Return False if the kernel will not list any."""
        with self._reporting:
            pairs = read_queue_pairs()
            if pairs is None:
                return False
            if new := set(leaving_the_node(the_programs(pairs), pairs)) - self._seen:
                self._seen |= new
                self._channel.send("queue-pairs", pairs=[[it.port, it.number, it.peer_number] for it in new])
        return True

    def end_traffic(self) -> None:
        """Sends the last report."""
        self._program_ended.set()
        if self._traffic:
            self._traffic.join(2)

    def ports(self) -> dict[str, dict[str, Any]]:
        """Each rail's state, and how far its counters moved while the program ran."""
        report = {}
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
    """Without those whose other end is here too."""
    here = {(pair.number, pair.peer_number) for pair in everyones}
    return [it for it in ours if it.number == it.peer_number or (it.peer_number, it.number) not in here]
