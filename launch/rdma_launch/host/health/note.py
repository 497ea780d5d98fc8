"""A node's verdict, kept in its comment in Slurm: there the other nodes and `nodes` see it, with no daemon of ours."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime, timezone

OK = "ok"
SUSPECT = "suspect"  # a fault that has not lasted yet
FAULTY = "faulty"
CLAIMING = "claiming"  # faulty, and about to take a place under the cap
RECOVERING = "recovering"
UNKNOWN = "unknown"
OFF = "off"

REFRESH_S = 600
_FRESH_S = 3 * REFRESH_S
_LONGEST_TEXT = 200
_NOTE = re.compile(r" ?\[rdma-launch ([0-9]{4}-[0-9-]{5}T[0-9:]{5})Z ([a-z]+): ([^\[\]]*)\]")


@dataclass(frozen=True)
class Note:
    """Holds a verdict as a node's comment shows it, with the time at which it was written."""

    level: str
    text: str
    written: float

    @classmethod
    def find(cls, comment: str) -> Note | None:
        """Return the note in a node's comment, if it has one that can be read."""
        found = _NOTE.search(comment)
        try:
            return cls(found[2], found[3], datetime.fromisoformat(f"{found[1]}+00:00").timestamp()) if found else None
        except ValueError:
            return None

    def fresh(self, now: float) -> bool:
        """Say whether the note is recent enough to show that the node's check still runs."""
        return now - self.written < _FRESH_S


def with_note(comment: str, note: Note | None) -> str:
    """Return the comment with this note in place of any earlier one. Whatever else it says stays."""
    theirs = _NOTE.sub("", comment)
    if not note:
        return theirs
    written = datetime.fromtimestamp(note.written, timezone.utc)
    ours = f"[rdma-launch {written:%Y-%m-%dT%H:%M}Z {note.level}: {one_line(note.text)}]"
    return f"{theirs} {ours}" if theirs else ours


def one_line(text: str) -> str:
    """Shorten the text, and blank whatever scontrol strips, ends a note, or a terminal would obey."""
    plain = " ".join(re.sub(r'[^ -~]|[\[\]"]', " ", text).split())
    return plain if len(plain) <= _LONGEST_TEXT else plain[: _LONGEST_TEXT - 3] + "..."
