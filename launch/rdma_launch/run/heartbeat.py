"""A supervisor's sign of life in the run folder. It shows on hosts whose Slurm does not know the job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable

from rdma_launch.run.folder import RunFolder

INTERVAL_S = 1.0
_WATCH_S = 4 * INTERVAL_S
# Allows for the clock of a file server.
_RECENT_S = 120.0


def last_beat(folder: RunFolder) -> float | None:
    """The file is touched in place, and opened anew here: on NFS, that is what shows another host's change at once."""
    with contextlib.suppress(OSError), open(folder.heartbeat, "rb") as file:
        return os.fstat(file.fileno()).st_mtime
    return None


def still_beating(folders: Iterable[RunFolder]) -> set[RunFolder]:
    """Return the runs whose supervisor is alive. One that has only just died takes a few seconds to tell."""
    beats = {folder: last_beat(folder) for folder in folders}
    recent = {folder: beat for folder, beat in beats.items() if beat and time.time() - beat < _RECENT_S}
    alive: set[RunFolder] = set()
    deadline = time.monotonic() + _WATCH_S
    while len(alive) < len(recent) and time.monotonic() < deadline:
        time.sleep(0.1)
        alive.update(folder for folder, beat in recent.items() if last_beat(folder) != beat)
    return alive
