"""`submit` and `resume`: starting a run."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rdma_launch.cli import completion, options, sweeps
from rdma_launch.cli.checking import Checked, checked, checked_warnings, show_problems, warn
from rdma_launch.cli.job_options import here_option, job_options, run_dir_option, set_option, sweep_option, wait_option
from rdma_launch.errors import InputError

if TYPE_CHECKING:
    from rdma_launch.job.load import LoadedJob
    from rdma_launch.run.folder import RunFolder
    from rdma_launch.run.submission import Submission

_POINTS_AT_ONCE = 4


@click.command()
@job_options
@sweep_option
@click.option(
    "--throttle",
    type=click.IntRange(1),
    help=f"The most points of a sweep that run at once. [default: {_POINTS_AT_ONCE}]",
)
@run_dir_option
@click.option("--local", is_flag=True, help="Run on this machine, without Slurm, and wait for the end.")
@here_option
@wait_option
def submit(
    job: Path,
    assignments: Sequence[str],
    axes: Sequence[str],
    throttle: int | None,
    site_file: Path | None,
    as_json: bool,
    run_dir: Path | None,
    local: bool,
    here: bool | None,
    wait: bool,
) -> None:
    """Check the job, make its run folder, and queue it."""
    from rdma_launch.job import submit as submitting
    from rdma_launch.job.resolve import Target

    if throttle and not axes:
        raise InputError.of("--throttle is for a sweep", "Add --sweep KEY=A,B, or leave it out.")
    ready = checked(job, assignments, axes, Target.find(site_file, local), run_dir, here)
    if not local:
        submitting.require_sbatch()
    show_problems(ready.warnings)
    if axes:
        _submit_sweep(ready, run_dir, throttle or _POINTS_AT_ONCE, wait, as_json)
        return
    loaded = ready.points[0][1]
    folder, submission = submitting.submit(loaded, ready.target, run_dir, ready.allocation)
    _started(folder, submission, loaded, wait, as_json)


def _submit_sweep(ready: Checked, run_dir: Path | None, throttle: int, wait: bool, as_json: bool) -> None:
    from rdma_launch.job.sweep import submit_sweep
    from rdma_launch.run.submission import Submission

    sweep, standbys = submit_sweep(ready.points, ready.target, run_dir, throttle, ready.allocation)
    next_command = f"rdma-launch status {shlex.quote(sweep.label)}"
    size = f"{len(sweep.points)}, up to {1 if standbys else throttle} at a time"
    click.echo(f"Sweep id:   {sweep.label}\nPoints:     {size}", err=as_json)
    click.echo(f"Folder:     {sweep.path}\nNext:       {next_command}", err=as_json)
    if wait or standbys:
        sys.exit(int(sweeps.follow(sweep, standbys, as_json)["state"] != "completed"))
    if as_json:
        points = [
            {
                "index": it.index,
                "values": it.values,
                "job_id": Submission.read(it.folder).label,
                "run_dir": str(it.folder.path),
            }
            for it in sweep.points
        ]
        options.print_json({"job_id": sweep.label, "run_dir": str(sweep.path), "next": next_command, "points": points})


@click.command()
@click.argument("run", shell_complete=completion.runs)
@set_option
@options.site
@here_option
@wait_option
@click.option("--from-step", type=click.IntRange(1), metavar="N", help="Go back to the checkpoint of this step.")
@click.option("--from-scratch", is_flag=True, help="Start again, and move what the run has so far to superseded/.")
@click.option("--saved-elsewhere", is_flag=True, help="The program finds its checkpoint where the kit cannot see it.")
@click.option("--all-nodes", is_flag=True, help="Also allow the nodes that earlier attempts blamed.")
@options.as_json
def resume(
    run: str,
    assignments: Sequence[str],
    site_file: Path | None,
    here: bool | None,
    wait: bool,
    from_step: int | None,
    from_scratch: bool,
    saved_elsewhere: bool,
    all_nodes: bool,
    as_json: bool,
) -> None:
    """Go on with a run that has ended, from its last checkpoint, as a new job."""
    from rdma_launch.job import resume as resuming
    from rdma_launch.job.resume_point import Request
    from rdma_launch.job.submit import allocation_for, require_sbatch
    from rdma_launch.run.index import find_runs

    request = Request(from_step, from_scratch, saved_elsewhere)
    ready = resuming.plan_resume(find_runs(run)[0], assignments, site_file, request, warn)
    loaded, target = ready.loaded, ready.target
    allocation = None if target.local else allocation_for([loaded.job], here, warn)
    warnings = checked_warnings(loaded, target, ready.folder.path, queued=not allocation, is_new=False)
    if not target.local:
        require_sbatch()
    show_problems(warnings)
    submission = resuming.resume(ready, all_nodes, warn, allocation)
    if ready.point.checkpoint or ready.point.going_back:
        click.echo(f"From:       {ready.point.checkpoint or 'the beginning'}", err=as_json)
    _started(ready.folder, submission, loaded, wait, as_json)


def _started(folder: RunFolder, submission: Submission, loaded: LoadedJob, wait: bool, as_json: bool) -> None:
    from rdma_launch.cli.follow import watch

    held = submission.job_id is None
    following = wait or held
    next_command = f"rdma-launch {'logs -f' if following else 'status'} {submission.label}"
    click.echo(f"Job id:     {submission.label}\nRun folder: {folder.path}\nNext:       {next_command}", err=as_json)
    if submission.allocation:
        click.echo(f"It runs in your allocation {submission.allocation}. Ctrl-C cancels it.", err=True)
    result: dict[str, Any] = {"job_id": submission.label, "run_dir": str(folder.path), "next": next_command}
    if following:
        # VERL's own output is thousands of lines; its steps show in the job's log.
        result.update(watch(folder, local=held, show_output=loaded.job.verl is None, to_stderr=as_json))
    if as_json:
        options.print_json(result)
    if following:
        sys.exit(1 if result["exit_code"] is None else result["exit_code"])
