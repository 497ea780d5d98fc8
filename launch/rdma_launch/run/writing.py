"""How a run's files are written: for their owner alone, and whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any, BinaryIO

from rdma_launch import strict_json


def open_private(path: Path, flags: int = os.O_APPEND) -> BinaryIO:
    """Opens a file that only its owner can read, without touching the umask that the job inherits."""
    make_private_folder(path.parent)
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600), "wb")


def make_private_folder(path: Path) -> None:
    """Make it and those above it, each for its owner alone."""
    for folder in reversed(list(itertools.takewhile(lambda it: not it.exists(), [path, *path.parents]))):
        folder.mkdir(mode=0o700, exist_ok=True)


def append(path: Path, data: bytes) -> None:
    """All of it or none, so that a write can be repeated when a full disk has room again."""
    file = open_private(path)
    size = os.fstat(file.fileno()).st_size
    try:
        with file:
            file.write(data)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


def replace(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open_private(draft, os.O_TRUNC) as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    replace(path, strict_json.dumps(value, indent=2).encode() + b"\n")
