"""The commands that take a run: status, logs, cancel."""

from __future__ import annotations

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rdma_launch.cli import completion, options, refresh, sweeps
from rdma_launch.errors import InputError, LaunchError
from rdma_launch.findings import Finding

if TYPE_CHECKING:
    from rdma_launch.run.folder import RunFolder
    from rdma_launch.run.record import Record

_NEWEST_ENDED_SHOWN = 20


@click.command()
@click.argument("run", required=False, shell_complete=completion.runs)
@click.option("--all", "show_all", is_flag=True, help=f"List more than the newest {_NEWEST_ENDED_SHOWN} ended runs.")
@refresh.watch_options
@options.as_json
def status(run: str | None, show_all: bool, watch: bool, interval: float, as_json: bool) -> None:
    """Show one run, or list them. RUN is a job id, a name or a run folder."""
    from rdma_launch.run.index import find_runs, find_sweep
    from rdma_launch.run.record import ENDED

    sweep = find_sweep(run)
    folder = None if sweep or run is None else find_runs(run)[0]

    def show() -> bool:
        """Whether there is no more to see."""
        if sweep:
            return sweeps.show(sweep, as_json)["state"] in ENDED
        if folder:
            return _show_run(folder, as_json)["state"] in ENDED
        # Thousands of records hold no cycle, and the collector would look through them again and again.
        gc.disable()
        try:
            _show_runs(show_all, as_json)
        finally:
            gc.enable()
        return False

    refresh.show(show, watch, interval, as_json)


def _show_run(folder: RunFolder, as_json: bool) -> Record:
    (found,) = _checked([folder])
    if as_json:
        options.print_json(found)
    else:
        from rdma_launch.cli.views import runs as run_views

        run_views.show_run(found)
    return found


def _show_runs(show_all: bool, as_json: bool) -> None:
    from rdma_launch.cli.listing import print_json_listing
    from rdma_launch.run.index import known_records
    from rdma_launch.run.record import ENDED, is_final

    unreadable: list[Finding] = []
    records = known_records(unreadable)
    for problem in unreadable:
        click.echo(f"warning: {problem.file} is left out: {problem.message}", err=True)
    if not (show_all or as_json):
        for folder in [folder for folder, record in records.items() if is_final(record)][_NEWEST_ENDED_SHOWN:]:
            del records[folder]
    found = _checked(list(records), records)
    if as_json:
        print_json_listing("runs", found)
    elif found:
        from rdma_launch.cli.views import runs as run_views

        older = (
            set() if show_all else set([it["run_dir"] for it in found if it["state"] in ENDED][_NEWEST_ENDED_SHOWN:])
        )
        run_views.show_runs([it for it in found if it["run_dir"] not in older])
    else:
        click.echo("No runs yet. Start one with: rdma-launch submit job.yaml")


def _checked(folders: list[RunFolder], records: dict[RunFolder, Record] | None = None) -> list[Record]:
    from rdma_launch.run.status import statuses
    from rdma_launch.slurm.commands import QUICK_S

    found = statuses(folders, records, QUICK_S)
    for warning in {it["warning"] for it in found if it["warning"]}:
        click.echo(f"warning: {warning}", err=True)
    return found


@click.command()
@click.argument("run", required=False, shell_complete=completion.runs)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--node", help="Only this node's.")
@click.option("--attempt", type=click.IntRange(1), help="This attempt's. [default: the last]")
@click.option("--job", is_flag=True, help="The job's own log: set-up, Slurm and the supervisor.")
@click.option("--ray", is_flag=True, help="Ray's start and its daemons.")
@click.option("--nccl", is_flag=True, help="NCCL's own log of each process, once the attempt has ended.")
@click.option("--stacks", is_flag=True, help="Where each process stood when the watchdog found the program late.")
@options.as_json
def logs(run: str | None, follow: bool, node: str | None, attempt: int | None, as_json: bool, **kinds: bool) -> None:
    """Print the program's output. Without RUN, the newest run's."""
    from rdma_launch.cli.follow import Printer, follow_logs
    from rdma_launch.run.index import find_runs, log_files

    if sum(kinds.values()) > 1 or (follow and as_json):
        message = "--job, --ray, --nccl and --stacks exclude each other, as do --follow and --json"
        raise InputError.of(message, "Give one of them.")
    folder = find_runs(run)[0]
    kind = next((kind for kind, wanted in kinds.items() if wanted), "output")

    def files(folder: RunFolder) -> dict[str, Path]:
        return log_files(folder, kind, node, attempt)

    found = files(folder)
    if follow and (found := files(folder := follow_logs(folder, files))):
        return
    if not found and not as_json:
        click.echo("There is no such log so far. The job's own log:", err=True)
        found = log_files(folder, "job")
    if as_json:
        texts = {label: path.read_text("utf-8", "replace") for label, path in found.items() if path.exists()}
        options.print_json({"logs": [{"name": k, "path": str(found[k]), "text": text} for k, text in texts.items()]})
    else:
        Printer(sys.stdout.buffer).print_new(found, final=True)


@click.command()
@click.argument("run", shell_complete=completion.runs)
@options.as_json
def cancel(run: str, as_json: bool) -> None:
    """End a run, and wait until its processes are gone."""
    from rdma_launch.run import cancel as cancelling
    from rdma_launch.run.folder import RunFolder
    from rdma_launch.run.index import find_runs, find_sweep
    from rdma_launch.run.record import ENDED
    from rdma_launch.run.status import statuses

    if sweep := find_sweep(run):
        sweeps.cancel(sweep, as_json)
        return
    found = statuses(find_runs(run))
    live = [it for it in found if it["state"] not in ENDED]
    live = live or [it for it in found[:1] if cancelling.is_cancellable(RunFolder(Path(it["run_dir"])), it)]
    if len(live) > 1:
        ids = ", ".join(str(it["job_id"]) for it in live)
        raise InputError.of(f"{len(live)} live runs are named {run!r}", f"Give a job id: {ids}.")
    result: dict[str, Any] = cancelling.cancel(RunFolder(Path(live[0]["run_dir"]))) if live else found[0]
    if result["state"] not in ENDED:
        raise LaunchError.of(f"job {result['job_id']} was told to stop, but has not yet", "Watch `status`.")
    if as_json:
        options.print_json(result)
    else:
        job = f"Job {result['job_id']}" if result["job_id"] else "The run"
        click.echo(f"{job} {'is' if live else 'had already ended as'} {result['state']}.")
