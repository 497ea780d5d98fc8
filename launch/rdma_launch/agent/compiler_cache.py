"""The folder in which a run's compiled kernels wait on a node for its next attempt."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# By default these lie in the home folder, where ranks on many nodes corrupt each other's files.
FOLDER_OF = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "CUDA_CACHE_PATH": "cuda",
    "VLLM_CACHE_ROOT": "vllm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}

_PREFIX = "rl-cache-"
_KEPT_S = 3 * 86400


@dataclass(frozen=True)
class CompilerCache:
    """A folder that this process has to itself while it lives. Compiled code holds its path, so that never changes."""

    path: Path

    @classmethod
    def claim(cls, base: Path, run: str) -> CompilerCache | None:
        """Returns the run's folder in `base`, unless that is memory, or the folder is in use or another user's."""
        if base == Path("/dev/shm"):
            return None
        # Kernels that were built for one Python's torch do not load in another's.
        key = os.fsencode(f"{os.getuid()} {os.uname().nodename} {sys.executable} {run}")
        path = base / (_PREFIX + hashlib.sha256(key).hexdigest()[:16])
        with contextlib.suppress(OSError):
            path.mkdir(mode=0o700)
        if _lock(path) is None:
            return None
        # torch waits for ever on the lock of a build that was killed.
        for lock in path.glob(f"{FOLDER_OF['TORCH_EXTENSIONS_DIR']}/**/lock"):
            lock.unlink(missing_ok=True)
        return cls(path)

    def release(self) -> None:
        """Leaves the folder for the next attempt, if it holds anything."""
        if any(files for _, _, files in os.walk(self.path)):
            os.utime(self.path)
        else:
            shutil.rmtree(self.path, ignore_errors=True)


def remove_abandoned_caches(base: Path) -> None:
    """Removes this user's folders that no attempt has come back to for days."""
    for path in base.glob(_PREFIX + "[0-9a-f]" * 16):
        if (held := _lock(path)) is not None:
            if time.time() - os.fstat(held).st_mtime > _KEPT_S:
                shutil.rmtree(path, ignore_errors=True)
            os.close(held)


def _lock(path: Path) -> int | None:
    """Code is loaded from the folder, so it must be no link, and closed to everyone else."""
    try:
        held = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if (found := os.fstat(held)).st_uid == os.getuid() and not stat.S_IMODE(found.st_mode) & 0o077:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return held
    os.close(held)
    return None
