"""`--watch`: a view, again and again."""

from __future__ import annotations

import contextlib
import io
import json
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import click

from rdma_launch.errors import InputError, LaunchError
from rdma_launch.util import strict_json

_Command = TypeVar("_Command", bound=Callable[..., Any])
_SHORTEST_S = 0.1
_HOME_AND_CLEAR = "\x1b[H\x1b[J"
# With wrapping off, the terminal itself cuts a long line, and the rows can be counted.
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


def watch_options(command: _Command) -> _Command:
    seconds = click.FloatRange(_SHORTEST_S, 86400)
    command = click.option("--interval", type=seconds, default=5, help="Seconds between refreshes. [default: 5]")(
        command
    )
    return click.option("-w", "--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")(command)


class _Frame(io.StringIO):
    def __init__(self, terminal: bool) -> None:
        super().__init__()
        self._terminal = terminal

    def isatty(self) -> bool:
        return self._terminal


def show(view: Callable[[], bool], watch: bool, interval_s: float, as_json: bool) -> None:
    """`view` prints, and says whether there is no more to see."""
    if not watch:
        view()
        return
    terminal = sys.stdout.isatty() and not as_json
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            text, finished = _draw(view, terminal)
            if terminal:
                click.echo(_HOME_AND_CLEAR + (text if finished else _fitted(text, interval_s)), nl=False, color=True)
            elif text:
                click.echo(strict_json.dumps(json.loads(text)) if as_json else text)
            if finished:
                return
            time.sleep(max(_SHORTEST_S, interval_s))


def _draw(view: Callable[[], bool], terminal: bool) -> tuple[str, bool]:
    """Aside, so that the last picture stays while Slurm is slow. A controller that is down may be back next time."""
    frame = _Frame(terminal)
    with contextlib.redirect_stdout(frame), contextlib.redirect_stderr(frame if terminal else sys.stderr):
        try:
            finished = view()
        except InputError:
            raise
        except LaunchError as error:
            click.echo(str(error), err=True)
            finished = False
    return frame.getvalue(), finished


def _fitted(text: str, interval_s: float) -> str:
    lines, room = text.splitlines(), max(shutil.get_terminal_size().lines - 2, 1)
    hidden = f" {len(lines) - room} more lines do not fit." if len(lines) > room else ""
    foot = f"{time.strftime('%H:%M:%S')}, every {interval_s:g} s. Ctrl-C ends it.{hidden}"
    return _NO_WRAP + "\n".join([*lines[:room], click.style(foot, dim=True), _WRAP])
