"""What a host already has at the shared folder's path: a mount, files, or an export."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

_OUR_EXPORTS = "rdma-launch.exports"


def shared_folder_facts(path: str | None, root: Path = Path("/")) -> dict[str, Any] | None:
    """Read what `shared_folder_problems` judges. A mount at the path is not touched, since its server may be down."""
    if not path:
        return None
    mounts = _mounts(_text(root / "proc/self/mountinfo"))
    folder = root / path.lstrip("/")
    real = str(folder) if path in mounts else os.path.realpath(folder)
    target = str("/" / Path(real).relative_to(root))
    files = [root / "etc/exports", *sorted(root.glob("etc/exports.d/*.exports"))]
    ours = listed_paths(_text(root / "etc/exports.d" / _OUR_EXPORTS))
    sites = {it for file in files if file.name != _OUR_EXPORTS for it in listed_paths(_text(file))}
    # The table of what is exported now has links resolved.
    listed = {*sites, *ours}
    live = set(listed_paths(_text(root / "var/lib/nfs/etab"))) - listed
    unit = path.strip("/").replace("-", "\\x2d").replace("/", "-") + ".mount"
    return {
        "mount": mounts.get(path),
        "link_to": target if target != path else None,
        "holds_files": path not in mounts and _holds_files(folder),
        "has_unit": (root / "etc/systemd/system" / unit).exists(),
        "in_fstab": path in listed_paths(_text(root / "etc/fstab"), column=1),
        "exported_by_us": path in ours,
        "overlapping_exports": sorted(it for it in sites if it == path or _overlap(it, target, mounts)),
        "unlisted_exports": sorted(live - set(map(os.path.realpath, listed)) if live else []),
    }


def listed_paths(text: str, column: int = 0) -> list[str]:
    """Read the paths in one column of an exports file or of fstab."""
    lines = [re.findall(r'(?:"[^"]*"|[^\s"])+', line) for line in text.replace("\\\n", " ").split("\n")]
    words = [it[column] for it in lines if len(it) > column and not it[0].startswith("#")]
    return [os.path.normpath(_unescaped(word.replace('"', ""))) for word in words]


def _text(file: Path) -> str:
    return file.read_text(errors="replace") if file.is_file() else ""


def _unescaped(word: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), word)


def _mounts(mountinfo: str) -> dict[str, dict[str, Any]]:
    """Return the topmost mount at each place."""
    found = {}
    for line in mountinfo.splitlines():
        own, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        mount = {"type": filesystem[0], "source": _unescaped(filesystem[1]), "flags": own[5].split(",")}
        found[_unescaped(own[4])] = mount
    return found


def _holds_files(folder: Path) -> bool:
    if not folder.is_dir():
        return folder.exists()
    with os.scandir(folder) as entries:
        return any(entries)


def _overlap(one: str, other: str, mounts: dict[str, Any]) -> bool:
    """An export reaches everything below its folder, as far as the next file system."""
    outer, inner = sorted([Path(one), Path(other)], key=lambda it: len(it.parts))
    between = [it for it in [inner, *inner.parents] if outer in it.parents]
    return inner.is_relative_to(outer) and not any(str(it) in mounts for it in between)
