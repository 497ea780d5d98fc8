"""traffic.jsonl: the nodes' reports on their links, written in batches so that many nodes make few writes."""

from __future__ import annotations

import time

from rdma_launch import strict_json
from rdma_launch.channel import Message
from rdma_launch.run.folder import TRAFFIC_LOG
from rdma_launch.run.writing import append
from rdma_launch.supervisor.journal import Journal

_BATCH_S = 5.0


class TrafficLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lines: list[str] = []
        self._written = time.monotonic()

    def add(self, node: str, report: Message) -> None:
        self._lines.append(strict_json.dumps({"node": node, **report}, separators=(",", ":")) + "\n")
        if time.monotonic() - self._written >= _BATCH_S:
            self.flush()

    def flush(self) -> None:
        data, self._lines, self._written = "".join(self._lines).encode(), [], time.monotonic()
        if data:
            path = self._journal.folder.attempt(self._journal.attempt) / TRAFFIC_LOG
            self._journal.disk.write(lambda: append(path, data), len(data))
