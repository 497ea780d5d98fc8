"""A file that a command is asked to write. It replaces the command's own earlier output, and nothing else."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from rdma_launch.errors import InputError


def write_output(path: Path, data: bytes, is_own: Callable[[Path], bool], what: str, option: str) -> None:
    """Write the file. `is_own` tells `what` the command writes from the user's other files."""
    try:
        # A pipe or a device, such as /dev/stdout, has nothing to lose. Nor has an empty file.
        if os.path.isfile(path) and os.path.getsize(path) and not is_own(path):
            raise InputError.of(f"{path} exists, and is not {what}", f"Give {option} another file, or remove this one.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise InputError.of(f"cannot write {path}: {error.strerror}", f"Give {option} another file.") from None
