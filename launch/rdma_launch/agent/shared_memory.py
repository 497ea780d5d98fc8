"""The files in /dev/shm that the job's libraries would have removed, had their processes not been killed."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from rdma_launch.files import read
from rdma_launch.processes import descendants
from rdma_launch.run.writing import append

SHARED_MEMORY = Path("/dev/shm")

# Names that Python, torch, NCCL and VERL draw at random. A file that the user has named may be meant to stay.
_DRAWN = re.compile(r"psm_[0-9a-f]{8}|sem\.mp-\w{8}|torch_\d+_\d+_\d+|nccl-\w{6}|verl_weights_[0-9a-f]{32}", re.ASCII)
_PAUSE_S = 0.5


class SharedMemoryWatch:
    """Notes each such file that is new and mapped by one of our descendants. When the job ends, they have gone."""

    def __init__(self, record: Path, folder: Path = SHARED_MEMORY) -> None:
        self._record, self._folder = record, folder
        self._settled = _drawn_files(folder)
        self._seen_once: set[tuple[str, int]] = set()

    def watch(self) -> None:
        """Runs in a thread, since a process that is stuck in a driver can hold up whoever reads its maps."""
        while True:
            began = time.monotonic()
            with contextlib.suppress(OSError):
                self.look()
            time.sleep(max(_PAUSE_S, 50 * (time.monotonic() - began)))

    def look(self) -> None:
        """Reads the processes' maps only when there is a new file, and twice for one that proves another job's."""
        present = _drawn_files(self._folder)
        new = present - self._settled
        mapped = _mapped_inodes(self._folder, (it.pid for it in descendants(os.getpid()))) if new else set()
        if ours := {(name, inode) for name, inode in new if inode in mapped}:
            append(self._record, "".join(f"{name} {inode}\n" for name, inode in ours).encode())
        self._settled, self._seen_once = present & (self._settled | self._seen_once | ours), new


def remove_noted(record: Path, folder: Path = SHARED_MEMORY) -> None:
    """Removes the noted files that are still there and that no process maps. Call it once the job's are dead."""
    noted = set((read(record) or "").splitlines())
    if left := [(name, inode) for name, inode in _drawn_files(folder) if f"{name} {inode}" in noted]:
        in_use = _mapped_inodes(folder, (int(entry) for entry in os.listdir("/proc") if entry.isdigit()))
        for name, inode in left:
            if inode not in in_use:
                (folder / name).unlink(missing_ok=True)


def _drawn_files(folder: Path) -> set[tuple[str, int]]:
    found = set()
    with contextlib.suppress(OSError):
        for name in filter(_DRAWN.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                if (status := (folder / name).lstat()).st_uid == os.getuid():
                    found.add((name, status.st_ino))
    return found


def _mapped_inodes(folder: Path, pids: Iterable[int]) -> set[int]:
    """Goes by inode, since a semaphore is mapped under a name that it has no longer."""
    mapping = re.compile(rb" (\d+) +" + re.escape(os.fsencode(folder.resolve())) + b"/")
    inodes: set[int] = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            inodes.update(map(int, mapping.findall(Path(f"/proc/{pid}/maps").read_bytes())))
    return inodes
