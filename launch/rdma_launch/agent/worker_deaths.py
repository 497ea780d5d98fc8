"""Ray workers that die before they register. The raylet starts each again a minute later, for ever."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Mapping
from pathlib import Path

from rdma_launch.files import tail
from rdma_launch.run.follow import LineFollower

ROUNDS = 3

# The raylet's words, from Ray 2.44 to 2.61. It has others for a worker that is only slow.
_DIED = b"The process is dead, probably it crashed during start"
_TIMEOUT_VARIABLE, _USUAL_TIMEOUT_S = "RAY_worker_register_timeout_seconds", 60
# The raylet's own log, and the frames of Python's and Ray's stack traces.
_SAYS_NO_CAUSE = re.compile(r"\(raylet\)|^\s|^$|^\*\*\*|^PC: |^Extension modules|^Stack \(|\[0x[0-9a-f]+\]|logging\.cc")


class WorkerDeaths:
    """Counts the rounds in which workers died at their start on this node while none came up."""

    def __init__(self, logs: Path, env: Mapping[str, str]) -> None:
        self._logs = logs
        self._raylet_log = LineFollower(logs / "raylet.out")
        stated = env.get(_TIMEOUT_VARIABLE, "")
        self._timeout_s = int(stated) if stated.isdecimal() else _USUAL_TIMEOUT_S
        self._rounds = self._registered = 0
        self._round_ends = 0.0

    def check(self) -> str | None:
        """Returns the reason after every few rounds in which they have kept dying."""
        died = [line for line in self._raylet_log.new_lines() if _DIED in line]
        if not died or time.monotonic() < self._round_ends:
            return None
        self._round_ends = time.monotonic() + self._timeout_s / 2
        registered = self._count_registered()
        self._rounds = self._rounds + 1 if registered == self._registered else 1
        self._registered = registered
        return None if self._rounds % ROUNDS else f"Ray's workers keep dying as they start: {self._last_words()}"

    @property
    def dying_for_s(self) -> float:
        return self._rounds * self._timeout_s

    def _count_registered(self) -> int:
        """A worker writes its job's id to its log once it has registered."""
        count = 0
        for log in self._logs.glob("worker-*.out"):
            with contextlib.suppress(OSError):
                count += log.stat().st_size > 0
        return count

    def _last_words(self) -> str:
        """Until it has a log of its own, a worker writes to the raylet's."""
        lines = tail(self._logs / "raylet.err", 1 << 16).decode(errors="replace").splitlines()
        checks = [line[line.index("Check failed") :] for line in lines if "Check failed" in line]
        others = [line for line in lines if not _SAYS_NO_CAUSE.search(line)]
        return (checks or others or ["they printed nothing"])[-1].strip()[:300]
