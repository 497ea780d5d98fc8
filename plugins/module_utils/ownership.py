"""Finds the files that the roles may not overwrite: the site's own, and ours that someone has edited."""

from __future__ import annotations

import difflib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .ledger import BACKUPS, OUR_NAMES, SLURM_FILES, Ledger, checksum, copy_of, our_part
from .packages.manager import package_manager
from .packages.sources import Sources
from .rdma_launch.findings import Finding

_LINES_SHOWN = 40


@dataclass(frozen=True)
class Conflict:
    path: str
    # Ours, and changed since. Otherwise it is the site's.
    edited: bool
    checksum: str
    # What it holds, and what we last wrote. A file that not everyone may read is never shown.
    found: str | None
    written: str | None

    def problem(self, wanted: str | None = None) -> Finding:
        """Show the edit, or else what would be lost, and name the ways forward."""
        if self.edited:
            message = f"{self.path} has been changed since these roles wrote it"
            shown = _difference(self.written, self.found, "as written", "now")
            first_way = "Undo the edit, and state it in the inventory"
        else:
            message = f"{self.path} is there already, and these roles did not write it"
            shown = _difference(self.found, wanted or "", "the site's", "the kit's" if wanted else "what would be lost")
            first_way = "Move it away"
        keep = "keep it by listing it in `rdma_keep`"
        if self.path in SLURM_FILES:
            keep = "keep Slurm as it is with `slurm_enabled: false`"
        replace = f"have it backed up in {BACKUPS} and replaced, with `-e rdma_replace_files={self.path}`"
        ways = f"{first_way}; or {keep}" if self.edited or self.path not in SLURM_FILES else f"Either {keep}"
        return Finding(f"{message}:\n{shown}" if shown else message, f"{ways}; or {replace}.")


def conflict_at(path: str, ledger: Ledger) -> Conflict | None:
    """A file that is missing, or still as its package shipped it, holds nobody's work."""
    entry = ledger.files.get(path)
    found = our_part(path, bool(entry and entry.block))
    if found is None or (entry and (not entry.checksums or checksum(found) in entry.checksums)):
        return None
    if not entry and package_manager(Sources()).as_shipped(Path(path)):
        return None
    public = os.stat(path).st_mode & stat.S_IROTH
    text, written = (
        it.decode(errors="replace") if public and it is not None else None
        for it in (found, our_part(str(copy_of(path)), False))
    )
    return Conflict(path, entry is not None, checksum(found), text, written)


def conflicts(claims: Mapping[str, bool], ledger: Ledger) -> Iterator[Conflict]:
    """Look at all that is ours or has our name. `claims` says of further paths whether this inventory writes them."""
    for path in sorted({*ledger.files, *OUR_NAMES, *claims}):
        if claims.get(path, True) and (conflict := conflict_at(path, ledger)):
            yield conflict


def _difference(before: str | None, after: str | None, old: str, new: str) -> str:
    if before is None or after is None:
        return ""
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), old, new, n=0, lineterm=""))
    lines = [line for line in lines if not line.startswith("@@")]
    more = [f"and {len(lines) - _LINES_SHOWN} more lines"] if len(lines) > _LINES_SHOWN else []
    return "\n".join(f"    {line}" for line in [*lines[:_LINES_SHOWN], *more])
