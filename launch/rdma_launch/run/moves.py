"""Following a run folder that is renamed while it is in use."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from rdma_launch.files import entries
from rdma_launch.run.folder import RunFolder


class OpenFolder:
    """Holds a run folder open, and so knows it under any name."""

    def __init__(self, folder: RunFolder) -> None:
        self._descriptor = os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY)
        self._identity = os.fstat(self._descriptor)
        self._last_seen = folder.path

    def is_at(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.stat(path), self._identity)
        return False

    def locate(self) -> RunFolder | None:
        """Return the folder by its present name, or None if it was removed or has left the file system."""
        if not self.is_at(self._last_seen) or self._last_seen.is_symlink():
            # This host's kernel does not learn of a rename that another NFS client has made.
            names = [Path(os.readlink(f"/proc/self/fd/{self._descriptor}")), *entries(self._last_seen.parent)]
            found = next((it for it in names if self.is_at(it) and not it.is_symlink()), None)
            if found is None:
                return None
            self._last_seen = found
        return RunFolder(self._last_seen)

    def close(self) -> None:
        os.close(self._descriptor)
