"""Following a run until it ends."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import click

from rdma_launch.diagnose.rules import RULE_OF
from rdma_launch.diagnose.runs import diagnose_run
from rdma_launch.errors import InputError
from rdma_launch.run.cancel import request_cancel
from rdma_launch.run.folder import OpenFolder, RunFolder
from rdma_launch.run.index import log_files
from rdma_launch.run.record import ENDED, Record, is_final, read_record
from rdma_launch.run.status import RESULT_LAG_S, statuses
from rdma_launch.run.submission import Submission
from rdma_launch.util.files import Follower, Lines, tail
from rdma_launch.util.processes import STOP_SIGNALS

_EXIT_LAG_S = 10.0
_LOCAL_POLL_S = 0.1
_SHARED_FILE_POLL_S = 0.5
_SLOWEST_SLURM_POLL_S = 15.0
_LAST_LINES = 25
_LONGEST_LINE = 1 << 20


class Printer:
    """Prints what is new in some files, in whole lines, and labelled when there are several."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._followed: dict[Path, tuple[Follower, Lines]] = {}

    def print_new(self, files: dict[str, Path], final: bool = False, within: RunFolder | None = None) -> None:
        """A file `within` a run folder is the same one after the folder has been renamed."""
        for label, path in files.items():
            name = path.relative_to(within.path) if within else path
            follower, lines = self._followed.setdefault(name, (Follower(path), Lines()))
            follower.path = path
            prefix = f"{label}: ".encode() if len(files) > 1 else b""
            while data := follower.read():
                whole = [*lines.add(data), *lines.rest(longer_than=_LONGEST_LINE)]
                self._stream.write(b"".join(prefix + line + b"\n" for line in whole))
            if final:
                self._stream.write(b"".join(prefix + line + b"\n" for line in lines.rest()))
        self._stream.flush()


def until_ended(folder: RunFolder) -> Iterator[Record]:
    """The run's status, often, and last when it has ended. Slurm is asked ever more rarely."""
    queued = Submission.read(folder).is_for_the_queue
    next_query, pause, stale_since = 0.0, 0.5, None
    with contextlib.closing(OpenFolder(folder)) as held:
        while True:
            now_at = held.locate() or folder
            try:
                if is_final(read_record(now_at)) or time.monotonic() >= next_query:
                    status = statuses([now_at])[0]
                    pause = min(pause * 1.5, _SLOWEST_SLURM_POLL_S) if queued else pause
                    next_query = time.monotonic() + pause
            except InputError:
                if (held.locate() or folder) == now_at:
                    raise
                continue  # It was renamed just then.
            status["run_dir"] = str(now_at.path)
            if status["state"] in ENDED:
                stale_since = stale_since or time.monotonic()
                # Only the record has the exit code of a job that failed by itself.
                awaited = status["stale"] and status["slurm_state"] == "FAILED"
                if not awaited or time.monotonic() - stale_since > RESULT_LAG_S:
                    yield status
                    return
            yield status
            time.sleep(_SHARED_FILE_POLL_S if queued else _LOCAL_POLL_S)


def follow_logs(folder: RunFolder, files: Callable[[RunFolder], dict[str, Path]]) -> RunFolder:
    """Print until the run ends. Return its folder, which may have another name by then."""
    printer = Printer(sys.stdout.buffer)
    for status in until_ended(folder):
        folder = RunFolder(Path(status["run_dir"]))
        with contextlib.suppress(InputError):
            printer.print_new(files(folder), status["state"] in ENDED, folder)
    return folder


def watch(folder: RunFolder, local: bool, show_output: bool, to_stderr: bool) -> Record:
    """Ctrl-C ends a local run, and only stops following a Slurm job."""
    if local:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: request_cancel(folder))
    printer = Printer(sys.stderr.buffer if to_stderr else sys.stdout.buffer)

    def print_new(final: bool) -> None:
        if show_output:
            # Its first lines come after the job log's first, and its last before the job log's last.
            if not final:
                printer.print_new(log_files(folder, "job"), within=folder)
            printer.print_new(log_files(folder, "output"), final, folder)
        if final or not show_output:
            printer.print_new(log_files(folder, "job"), final, folder)

    said = None
    try:
        for status in until_ended(folder):
            waiting = status["state"] == "pending" and status["reason"] and f"pending: {status['reason']}"
            if (news := status["warning"] or waiting) and news != said:
                click.echo(said := news, err=True)
            folder = RunFolder(Path(status["run_dir"]))
            with contextlib.suppress(InputError):  # It was renamed just then.
                print_new(final=status["state"] in ENDED)
    except KeyboardInterrupt:
        click.echo(f"\nThe job goes on. To end it: rdma-launch cancel {Submission.read(folder).label}", err=True)
        sys.exit(130)
    if local:
        _await_exit(Submission.read(folder))
    if status["state"] == "failed":
        _explain_failure(folder, status, output_was_shown=show_output)
    return status


def _await_exit(supervisor: Submission) -> None:
    """It records the end a moment before it exits, and a script's next line must find nothing left."""
    deadline = time.monotonic() + _EXIT_LAG_S
    while supervisor.alive_here() and time.monotonic() < deadline:
        time.sleep(0.01)


def _explain_failure(folder: RunFolder, status: Record, output_was_shown: bool) -> None:
    """The job's log, which was just shown, ends with the diagnosis, unless the supervisor was lost."""
    for finding in diagnose_run(folder, status=status) if status["stale"] else []:
        click.echo("diagnosis: " + "\n".join(finding.lines()), err=True)
    cause_is_shown = any(it["cause"] in RULE_OF and it["fatal"] for it in status["diagnosis"][:1])
    for node, path in ({} if output_was_shown or cause_is_shown else log_files(folder, "output")).items():
        lines = tail(path, 1 << 16).decode(errors="replace").splitlines()[-_LAST_LINES:]
        if lines:
            click.echo("\n".join([f"--- the last output on {node}", *lines, "---"]), err=True)
    click.echo(f"error: {status['reason']}" + (f"\n  fix: {status['fix']}" if status["fix"] else ""), err=True)
