"""Files: reading those that may be missing, writing them whole and private, following them, and their mounts."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import InputError
from . import strict_json

ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u3000]")
PLAIN_SPACES = "Replace the non-breaking spaces here with plain ones."
_LEFT_BEHIND = {
    r"(?m)^\s*```": "Remove the lines with ```, which came with the copied text.",
    r"(?m)^\s*//": "Remove the comment, or start it with `#`.",
    ODD_SPACE.pattern: PLAIN_SPACES,
    r"(?m)^ *\t": "Indent with spaces, not tabs.",
}

_CHUNK_BYTES = 1 << 20


_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "fuse.", "dvs")


def read(path: Path) -> str | None:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(1 << 20).strip() or None
    except OSError:
        return None


def read_count(path: Path) -> int | None:
    """A number that is not negative: the kernel writes -1 for unknown."""
    text = read(path) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object; an empty one where the file is missing or holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def entries(folder: Path) -> list[Path]:
    """A folder's entries, with mlx5_2 before mlx5_10."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [folder / name for name in sorted(names, key=natural_order)]


def absolute(path: str, folder: Path) -> str:
    """Return where a path leads that a user typed in this folder. Links are not followed."""
    return os.path.abspath(folder / os.path.expanduser(path))


def natural_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(10), name)


def tail(path: Path, most_bytes: int) -> bytes:
    """The end of a file; nothing when it cannot be read."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
            return file.read(most_bytes)
    except OSError:
        return b""


def read_text(path: Path, what: str, if_absent: str, most_kib: int) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(most_kib * 1024 + 1)
    except OSError as error:
        raise InputError.of(f"cannot read {what}: {error.strerror}", if_absent, str(path)) from None
    if len(data) > most_kib * 1024:
        size = f"{most_kib} KiB" if most_kib % 1024 else f"{most_kib // 1024} MiB"
        raise InputError.of(f"this file is larger than {size}", "Check that this is the right file.", str(path))
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError.of("this is not UTF-8 text", "Save the file as UTF-8.", str(path), line) from None


def left_behind(text: str, line: int | None) -> str | None:
    """The fix for a syntax error on that line. A parser often notices one only a line or two later."""
    near = "\n".join(text.splitlines()[max(0, line - 3) : line]) if line else ""
    return next((fix for pattern, fix in _LEFT_BEHIND.items() if re.search(pattern, near)), None)


def open_private(path: Path, flags: int = os.O_APPEND) -> BinaryIO:
    """Opens a file that only its owner can read, without touching the umask that the job inherits."""
    make_private_folder(path.parent)
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600), "wb")


def make_private_folder(path: Path) -> None:
    """Make it and those above it, each for its owner alone."""
    for folder in reversed(list(itertools.takewhile(lambda it: not it.exists(), [path, *path.parents]))):
        folder.mkdir(mode=0o700, exist_ok=True)


def append_file(path: Path, data: bytes) -> None:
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


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open_private(draft, os.O_TRUNC) as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    replace_file(path, strict_json.dumps(value, indent=2).encode() + b"\n")


class Follower:
    """Opens the file anew for each read: on NFS, that is what shows another host's writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read(self) -> bytes:
        try:
            with open(self.path, "rb") as file:
                if os.fstat(file.fileno()).st_size < self._offset:
                    self._offset = 0
                file.seek(self._offset)
                data = file.read(_CHUNK_BYTES)
        except OSError:
            return b""
        self._offset += len(data)
        return data


class Lines:
    """Whole lines, from data that arrives in pieces."""

    def __init__(self) -> None:
        self._partial = b""

    def add(self, data: bytes) -> list[bytes]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        return lines

    def rest(self, longer_than: int = 0) -> list[bytes]:
        """Takes the line that has no end yet."""
        if len(self._partial) <= longer_than:
            return []
        line, self._partial = self._partial, b""
        return [line]


class LineFollower:
    def __init__(self, path: Path) -> None:
        self._follower, self._lines = Follower(path), Lines()

    def new_lines(self) -> Iterator[bytes]:
        while data := self._follower.read():
            yield from self._lines.add(data)


@dataclass(frozen=True)
class Mount:
    point: str
    kind: str
    options: list[str]

    @property
    def on_network(self) -> bool:
        return self.kind.startswith(_NETWORK_FILE_SYSTEMS)


def read_mounts() -> str:
    return read(Path("/proc/self/mounts")) or ""


def mount_of(path: Path, mounts: str) -> Mount | None:
    rows = [row for row in map(str.split, mounts.splitlines()) if len(row) > 3]
    found = [Mount(unescape(row[1]), row[2], row[3].split(",")) for row in rows]
    above = [mount for mount in found if path.is_relative_to(mount.point)]
    # Of equally deep mounts, the last one covers the others.
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)


def unescape(field: str) -> str:
    """The kernel writes a space in a path as \\040."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
