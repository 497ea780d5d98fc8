"""Writing to a run folder whose disk may fill up."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import shutil
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.writing import replace

_LARGEST_BACKLOG = 64 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class _Write(NamedTuple):
    action: Callable[[], object]
    size: int
    # A later write makes up for it.
    is_repeated: bool


class Disk:
    """Writes wait, in order, while there is no room. Any other failure ends nothing, but is noted as a loss."""

    def __init__(self, folder: RunFolder, reserve_bytes: int, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._lock = threading.RLock()
        self._backlog: collections.deque[_Write] = collections.deque()
        self._backlog_bytes = 0
        self._warned = False
        self._reserve_bytes = reserve_bytes
        self.full_since: float | None = None
        # Why something was never written.
        self.loss: str | None = None
        self.before_writing: Callable[[], None] = lambda: None
        with contextlib.suppress(OSError):
            # Room for saying how the job ended. Random, so that no file system compresses it away.
            replace(folder.reserve, os.urandom(reserve_bytes))

    def write(self, action: Callable[[], object], size: int = 0, is_repeated: bool = False) -> None:
        self.before_writing()
        with self._lock:
            if not size or self._backlog_bytes + size <= _LARGEST_BACKLOG:
                self._backlog.append(_Write(action, size, is_repeated))
                self._backlog_bytes += size
            else:
                self.loss = self.loss or os.strerror(errno.ENOSPC)
            if self.full_since is None:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            while self._backlog:
                if not self._attempt(self._backlog[0]):
                    self.full_since = self.full_since or time.monotonic()
                    return
                self._backlog_bytes -= self._backlog.popleft().size
            self.full_since = None

    def drain(self, patience_s: float, given_up: Callable[[], bool]) -> str | None:
        """Wait for room for all that is left to write. Return why some of it is lost, if any is."""
        if self.full_since is not None:
            with contextlib.suppress(OSError):
                os.truncate(self._folder.reserve, self._reserve_bytes // 2)
            self.flush()
        while self.full_since is not None and time.monotonic() - self.full_since < patience_s and not given_up():
            time.sleep(0.2)
            self.flush()
        return os.strerror(errno.ENOSPC) if self.full_since is not None else self.loss

    def is_full(self) -> bool:
        """Also when the program met it first, as a checkpoint does."""
        with contextlib.suppress(OSError):
            return self.full_since is not None or shutil.disk_usage(self._folder.path).free < self._reserve_bytes
        return False

    def write_last(self, action: Callable[[], object]) -> None:
        """With the reserve, and ahead of the backlog."""
        self.before_writing()
        with self._lock:
            with contextlib.suppress(OSError):
                self._folder.reserve.unlink()
            self._attempt(_Write(action, 0, True))
            self.flush()

    def _attempt(self, write: _Write) -> bool:
        """Return False if the write must wait for room."""
        # A network file system fails now and then, and works at the next try.
        for is_last_try in (False, True):
            try:
                write.action()
                return True
            except OSError as error:
                if error.errno not in _NO_ROOM and not is_last_try:
                    continue
                if not self._warned:
                    self._warn(f"cannot write to the run folder: {error}")
                self._warned = True
                if error.errno in _NO_ROOM:
                    return False
                if not write.is_repeated:
                    self.loss = self.loss or error.strerror or str(error)
        return True
