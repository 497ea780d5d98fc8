"""The values of a file that a person typed, each with the place where it stands."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..errors import InputError
from ..findings import Finding


@dataclass(frozen=True)
class Place:
    """Says where a value was given: a file and its line, or an option such as `--set nodes`."""

    file: str
    line: int | None = None

    def problem(self, message: str, fix: str, severity: str = "error") -> Finding:
        """Return a finding that stands here."""
        return Finding(message, fix, self.file, self.line, severity)

    def error(self, message: str, fix: str) -> InputError:
        """Return an error that stands here, for the caller to raise."""
        return InputError(self.problem(message, fix))


@dataclass(frozen=True)
class Withheld:
    """Holds a text as it may be stored, with a mark for each secret, and the secrets by their names."""

    text: str
    secrets: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Value:
    """Holds a text, a list or a mapping as it was typed. A mapping's values are placed at their keys."""

    content: str | list[Value] | dict[str, Value]
    place: Place
    quoted: bool = False
    withheld: Withheld | None = None

    @property
    def null(self) -> bool:
        return not self.quoted and self.content in ("", "~", "null", "Null", "NULL")

    @property
    def as_list(self) -> list[Value]:
        """The items of a list. Any other value is a list of one."""
        return self.content if isinstance(self.content, list) else [self]

    @property
    def as_mapping(self) -> dict[str, Value]:
        """The entries of a mapping. Any other value has none."""
        return self.content if isinstance(self.content, dict) else {}

    def find(self, *path: str | int) -> Value:
        """Return the value at that path, or the nearest one above it."""
        if path and isinstance(self.content, dict) and isinstance(path[0], str) and path[0] in self.content:
            return self.content[path[0]].find(*path[1:])
        if path and isinstance(self.content, list) and isinstance(path[0], int) and path[0] < len(self.content):
            return self.content[path[0]].find(*path[1:])
        return self
