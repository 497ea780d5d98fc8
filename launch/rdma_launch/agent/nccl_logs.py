"""Follows the NCCL log of each of the job's processes on this node."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rdma_launch.channel import Channel, Message
from rdma_launch.files import entries, tail
from rdma_launch.nccl.log import RankLog, shows_network
from rdma_launch.processes import descendants
from rdma_launch.run.folder import OUTPUT_LOG
from rdma_launch.run.follow import LineFollower

_PROCESS_SCAN_S = 1.0
_KEPT_BYTES = 256 * 1024


class NcclLogs:
    def __init__(
        self, own_folder: Path, env: Mapping[str, str], workdir: str, echo_all: bool, channel: Channel
    ) -> None:
        self._own_folder, self._echo_all, self._channel = own_folder, echo_all, channel
        self._pattern = os.path.join(workdir, env.get("NCCL_DEBUG_FILE", ""))
        # Whether these settings let NCCL tell us of its network.
        self.visible = shows_network(env)
        self._started, self._next_scan = time.time(), 0.0
        self._logs: dict[Path, tuple[LineFollower, RankLog]] = {}
        self._sent: dict[Path, Message | None] = {}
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
                self._channel.send_log(OUTPUT_LOG, "".join(f"{line}\n" for line in shown).encode())
            self.note_errors([line for line in lines if " NCCL WARN " in line])
            if lines and (summary := log.summary()) != self._sent.get(path):
                self._sent[path] = summary
                self._channel.send("rank", name=path.name, summary=summary)

    def note_errors(self, lines: list[str]) -> None:
        for line in lines:
            from rdma_launch.diagnose.verdict import rdma_cause_of  # Seldom needed, and the agent should stay small.

            if (cause := rdma_cause_of(line)) and cause not in self._errors:
                self._errors.add(cause)
                self._channel.send("rdma-error", cause=cause, line=line.rpartition("NCCL WARN ")[2].strip()[:300])

    @property
    def crosses_nodes(self) -> bool:
        """Whether a log has shown that NCCL reaches other nodes over RDMA, or over TCP."""
        return any(summary and summary["transport"] in ("rdma", "tcp") for summary in list(self._sent.values()))

    def kept(self) -> Iterator[tuple[str, bytes]]:
        """Each log's start, which names the network, and its end. A file that the user named stays where it is."""
        for path in entries(self._own_folder):
            with open(path, "rb") as file:
                start = file.read(_KEPT_BYTES)
                rest = os.fstat(file.fileno()).st_size - len(start)
            yield path.name, start + b"\n[...]\n" * (rest > _KEPT_BYTES) + tail(path, min(rest, _KEPT_BYTES))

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
