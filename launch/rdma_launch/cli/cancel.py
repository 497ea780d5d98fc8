"""`cancel`: ending a run, or every point of a sweep."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from rdma_launch.cli import completion, options
from rdma_launch.cli.output import print_result
from rdma_launch.cli.status import current_statuses
from rdma_launch.errors import InputError, LaunchError

if TYPE_CHECKING:
    from rdma_launch.run.sweep import Sweep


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
        cancelling.cancel_sweep(sweep)
        _report_sweep(sweep, as_json)
        return
    found = statuses(find_runs(run))
    live = [it for it in found if it["state"] not in ENDED]
    live = live or [it for it in found[:1] if cancelling.is_cancellable(RunFolder(Path(it["run_dir"])), it)]
    if len(live) > 1:
        ids = ", ".join(str(it["job_id"]) for it in live)
        raise InputError.of(f"{len(live)} live runs are named {run!r}", f"Give a job id: {ids}.")
    result = cancelling.cancel(RunFolder(Path(live[0]["run_dir"]))) if live else found[0]
    if result["state"] not in ENDED:
        raise LaunchError.of(f"job {result['job_id']} was told to stop, but has not yet", "Watch `status`.")
    job = f"Job {result['job_id']}" if result["job_id"] else "The run"
    print_result(result, f"{job} {'is' if live else 'had already ended as'} {result['state']}.", as_json)


def _report_sweep(sweep: Sweep, as_json: bool) -> None:
    from rdma_launch.cli.views.runs import counts_text
    from rdma_launch.run.record import ENDED
    from rdma_launch.run.sweep import summary

    whole = summary(sweep, current_statuses(sweep.folders))
    counts = counts_text(whole["counts"])
    if whole["state"] not in ENDED:
        raise LaunchError.of(f"sweep {sweep.label} was told to stop, but has {counts}", "Watch `status`.")
    print_result(whole, f"Sweep {sweep.label} has ended: {counts}.", as_json)
