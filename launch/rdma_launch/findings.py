"""The one shape of everything that the kit finds: in a file, on a node, on a link or in a log."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# The fields that `--json` shows for a finding about a file, and for one about the node that is asked.
OF_A_FILE = ("message", "fix", "file", "line", "severity")
OF_A_NODE = ("id", "severity", "message", "fix")


@dataclass(frozen=True)
class Finding:
    """Says what is wrong, where, and what fixes it."""

    message: str
    fix: str = ""

    # Its subject in what the user typed.
    file: str | None = None
    line: int | None = None

    # info, warning or error
    severity: str = "error"
    # The check's name, or one of `causes.py`.
    id: str = ""

    # Its subject in a job: VERL's keys or the job file's. The first that the job gives is the place to show.
    keys: tuple[str, ...] = ()
    # Its subject in a cluster. A finding about a file names a node if another node may not have the fault.
    nodes: tuple[str, ...] = ()
    port: str | None = None
    # The nodes that jobs should keep off.
    blamed: tuple[str, ...] = ()

    # The lines that show it, and the file and line of each.
    evidence: tuple[str, ...] = ()
    places: tuple[str, ...] = ()
    # False where the evidence fits another explanation too.
    certain: bool = True

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    def __str__(self) -> str:
        place = "".join(f"{part}:" for part in (self.file, self.line) if part)
        text = f"{place} {self.severity}: {self.message}".lstrip()
        return f"{text}\n  fix: {self.fix}" if self.fix else text

    def to_json(self, shown: Sequence[str] = OF_A_FILE) -> dict[str, Any]:
        """Return the fields that a command shows."""
        return {name: getattr(self, name) for name in shown}
