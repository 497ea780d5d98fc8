"""Text for a terminal. Users' text is never read as control codes, and their secrets stay out of messages."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple, Protocol, TypeVar, cast

import click

_Shown = TypeVar("_Shown")

COLOURS = {"completed": "green", "running": "cyan", "failed": "red", "error": "red", "warning": "yellow"}
BOLD, DIM = "bold", "dim"
# With the marks that turn the direction of writing.
_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Coloured(NamedTuple):
    text: str
    # Or BOLD, or DIM.
    colour: str | None


class Finding(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def severity(self) -> str: ...
    @property
    def message(self) -> str: ...
    @property
    def fix(self) -> str: ...


def print_line(*parts: object) -> None:
    colours = shows_colours()
    click.echo("".join(painted(plain(part), part) if colours else plain(part) for part in parts), color=True)


def print_finding(finding: Finding) -> None:
    print_line()
    print_line(Coloured(finding.severity, COLOURS.get(finding.severity)), f": {finding.message} [{finding.id}]")
    print_line(f"  fix: {finding.fix}")


def redacted(value: _Shown) -> _Shown:
    """Return a message, or JSON's values, without secrets. A message may quote what the user typed."""
    from rdma_launch.util.secrets import Redactor, secrets_among

    return cast(_Shown, Redactor(secrets_among(os.environ.items())).data(value))


def shows_colours() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def plain(value: object) -> str:
    text = "-" if value is None else value.text if isinstance(value, Coloured) else str(value)
    return text if text.isprintable() else _CONTROL_CODES.sub(" ", text)


def painted(text: str, like: object) -> str:
    colour = like.colour if isinstance(like, Coloured) else None
    if colour in (BOLD, DIM):
        return click.style(text, bold=colour == BOLD or None, dim=colour == DIM or None)
    return click.style(text, fg=colour) if colour else text
