"""Tables and lists. Some have thousands of rows, for which rich's tables and JSON's indenting are far too slow."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click

from rdma_launch.cli.views.terminal import painted, plain, shows_colours
from rdma_launch.util import strict_json


def print_listing(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """One line a row. The last column is free text, and is left out when it is empty."""
    colours = shows_colours()
    columns = []
    for index, heading in enumerate(headings):
        values = [heading, *(row[index] for row in rows)]
        texts = [plain(value) for value in values]
        if index < len(headings) - 1:
            widths = [len(text) if text.isascii() else _width(text) for text in texts]
            widest = max(widths)
            texts = [text + " " * (widest - width) for text, width in zip(texts, widths, strict=True)]
        elif not any(texts[1:]):
            break
        if colours:
            texts = [painted(text, value) for text, value in zip(texts, values, strict=True)]
        columns.append(texts)
    click.echo("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)), color=True)


def print_json_listing(key: str, items: Iterable[Any], **beside: Any) -> None:
    """One object, with each item on a line of its own."""
    others = "".join(f"{strict_json.dumps(name)}: {strict_json.dumps(value)}, " for name, value in beside.items())
    lines = ",".join(f"\n  {strict_json.dumps(item)}" for item in items)
    click.echo(f"{{{others}{strict_json.dumps(key)}: [{lines}\n]}}", color=True)


def local_time(stamp: str | None) -> str | None:
    return datetime.fromisoformat(stamp).astimezone().isoformat(" ", "minutes")[:16] if stamp else None


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(it) else 1 + (unicodedata.east_asian_width(it) in "WF") for it in text)
