"""Lines, tables and live views, drawn by rich. Users' text is never read as markup or as control codes."""

import contextlib
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from rdma_launch.cli.output import print_json
from rdma_launch.errors import InputError, LaunchError
from rdma_launch.findings import Finding
from rdma_launch.util import strict_json

# A line, a cell of a table, or a part of either. A pair is a text and its style. None is shown as a dash.
Part = str | int | None | tuple[str, str] | Text

COLOURS = {"completed": "green", "running": "cyan", "failed": "red", "error": "red", "warning": "yellow"}
# With the marks that turn the direction of writing.
_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class View(NamedTuple):
    """Holds what a command shows, as data for --json and as lines for people."""

    data: object
    lines: Iterable[Part]
    # It will not change again, so --watch ends.
    final: bool = False


def line(*parts: Part) -> Text:
    """Join the parts into one line, with a space in place of each control code."""
    joined = Text()
    for part in parts:
        if isinstance(part, Text):
            joined.append(part)
        else:
            text, style = part if isinstance(part, tuple) else ("-" if part is None else str(part), "")
            joined.append(_CONTROL_CODES.sub(" ", text), style)
    return joined


def table(headings: Sequence[str], rows: Sequence[Sequence[Part]]) -> Iterator[Text]:
    """Yield a line for each row. The last column is free text, and is left out when it is empty."""
    # rich's own Table needs more than three seconds for 5,000 runs.
    columns = [list(map(line, column)) for column in zip(headings, *rows, strict=True)]
    for column in columns[:-1]:
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.pad_right(width + 2 - cell.cell_len)
    for cells in zip(*(columns if any(columns[-1][1:]) else columns[:-1]), strict=True):
        row = line(*cells)
        row.rstrip()
        yield row


def finding_lines(finding: Finding) -> list[Part]:
    """Return a finding about a node or a link as a paragraph."""
    severity = (finding.severity, COLOURS.get(finding.severity, ""))
    return ["", line(severity, f": {finding.message} [{finding.id}]"), f"  fix: {finding.fix}"]


def local_time(stamp: str | None) -> str | None:
    """Return an ISO time in the user's zone, to the minute."""
    return datetime.fromisoformat(stamp).astimezone().isoformat(" ", "minutes")[:16] if stamp else None


def print_lines(lines: Iterable[Part]) -> None:
    """Print the lines whole, in colour if they go to a terminal."""
    _console().print(Text("\n").join(map(line, lines)), soft_wrap=True)


def show(view: View, as_json: bool) -> None:
    """Print a view once, in the form that was asked for."""
    if as_json:
        print_json(view.data)
    else:
        print_lines(view.lines)


def watch(look: Callable[[], View], interval_s: float, as_json: bool) -> None:
    """Show a new view at each interval until one is final, or until Ctrl-C. On a terminal, it replaces the last."""
    console = _console()
    with contextlib.suppress(KeyboardInterrupt):
        if console.is_interactive and not as_json:
            _redraw(console, look, interval_s)
            return
        for view in _views(look, interval_s):
            if view and as_json:
                click.echo(strict_json.dumps(view.data))
            elif view:
                print_lines([*view.lines, ""])


def _redraw(console: Console, look: Callable[[], View], interval_s: float) -> None:
    """Draw each view over the last, below the warnings and errors that came with it."""
    with Live(console=console, auto_refresh=False) as live, contextlib.redirect_stderr(io.StringIO()) as errors:
        for view in _views(look, interval_s):
            lines = [*errors.getvalue().splitlines(), *(view.lines if view else ())]
            errors.truncate(errors.seek(0))
            final, room = bool(view and view.final), max(console.height - 2, 1)
            if not final:
                hidden = f" {len(lines) - room} more lines do not fit." if len(lines) > room else ""
                lines[room:] = [
                    (f"{time.strftime('%H:%M:%S')}, every {interval_s:g} s. Ctrl-C ends it.{hidden}", "dim")
                ]
            live.update(Text("\n", no_wrap=not final).join(map(line, lines)), refresh=not final)


def _views(look: Callable[[], View], interval_s: float) -> Iterator[View | None]:
    """Yield each view, or None after a failure. A controller that is down may be back next time."""
    while True:
        try:
            view = look()
        except InputError:
            raise
        except LaunchError as error:
            click.echo(str(error), err=True)
            view = None
        yield view
        if view and view.final:
            return
        time.sleep(interval_s)


def _console() -> Console:
    terminal = sys.stdout.isatty()
    plain = not terminal or os.environ.get("NO_COLOR")
    return Console(force_terminal=terminal, color_system=None if plain else "standard")
