"""The commands that read a job file: init, check, render, submit, resume."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rdma_launch.cli import options
from rdma_launch.errors import InputError, LaunchError, Problem

if TYPE_CHECKING:
    from rdma_launch.job.load import LoadedJob
    from rdma_launch.job.resolve import Target
    from rdma_launch.run.folder import RunFolder
    from rdma_launch.run.submission import Submission

run_dir_option = click.option("--run-dir", type=options.PATH, help="The run folder. [default: runs/NAME-TIMESTAMP]")
wait_option = click.option("--wait", is_flag=True, help="Follow the job, and exit with its code.")
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a key of the job file: nodes=2, env.HF_HOME=/hf, verl.data.train_batch_size=64.",
)


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return click.argument("job", type=options.PATH)(set_option(options.site(options.as_json(command))))


@click.command()
@click.option("--recipe", default="quickstart", show_default=True, help="The recipe to start from.")
@click.option("-o", "--output", type=options.PATH, default="job.yaml", show_default=True, help="The file to write.")
@click.option("--list", "list_only", is_flag=True, help="List the recipes.")
@options.as_json
def init(recipe: str, output: Path, list_only: bool, as_json: bool) -> None:
    """Write a commented job file from a recipe."""
    from rdma_launch.recipes import recipes, write_recipe

    if list_only:
        if as_json:
            options.print_json({"recipes": recipes()})
        else:
            click.echo("\n".join(f"{name:18} {summary}" for name, summary in recipes().items()))
        return
    written = write_recipe(recipe, output)
    if as_json:
        options.print_json({"files": list(map(str, written))})
        return
    job = shlex.quote(str(output))
    click.echo(f"Wrote {', '.join(map(str, written))}")
    click.echo(f"Next: rdma-launch submit {job} --local" if recipe == "quickstart" else f"Next: read the top of {job}")


@click.command()
@job_options
@run_dir_option
@click.option("--local", is_flag=True, help="Check for a run on this machine.")
def check(
    job: Path, assignments: Sequence[str], site_file: Path | None, as_json: bool, run_dir: Path | None, local: bool
) -> None:
    """Make every check that needs no allocation."""
    try:
        problems, exit_code = _checked(job, assignments, site_file, local, run_dir)[2], 0
    except LaunchError as error:
        problems, exit_code = list(error.problems), error.exit_code
    show_problems(problems)
    if as_json:
        options.print_json({"ok": not exit_code, "findings": list(map(asdict, problems))})
    elif not exit_code:
        click.echo(f"{job}: ok" + (f", with {len(problems)} warning(s)" if problems else ""))
    sys.exit(exit_code)


@click.command()
@job_options
@run_dir_option
def render(job: Path, assignments: Sequence[str], site_file: Path | None, as_json: bool, run_dir: Path | None) -> None:
    """Print the sbatch script. With --json, also the program's command line."""
    from rdma_launch.job.load import load_job
    from rdma_launch.job.resolve import Target, resolve, run_folder_for

    loaded, target = load_job(job, assignments), Target.find(site_file, local=False)
    resolved = resolve(loaded, run_folder_for(loaded.job.name, run_dir), target)
    if as_json:
        options.print_json({"script": resolved.script, "sbatch": resolved.options, "command": resolved.plan.command})
    else:
        click.echo(resolved.script, nl=False)


@click.command()
@job_options
@run_dir_option
@click.option("--local", is_flag=True, help="Run on this machine, without Slurm, and wait for the end.")
@wait_option
def submit(
    job: Path,
    assignments: Sequence[str],
    site_file: Path | None,
    as_json: bool,
    run_dir: Path | None,
    local: bool,
    wait: bool,
) -> None:
    """Check the job, make its run folder, and queue it."""
    from rdma_launch.job import submit as submitting

    loaded, target, warnings = _checked(job, assignments, site_file, local, run_dir)
    if not local:
        submitting.require_sbatch()
    show_problems(warnings)
    folder, submission = submitting.submit(loaded, target, run_dir)
    _started(folder, submission, loaded, local, wait, as_json)


@click.command()
@click.argument("run")
@set_option
@options.site
@wait_option
@click.option("--all-nodes", is_flag=True, help="Also allow the nodes that earlier attempts blamed.")
@options.as_json
def resume(
    run: str, assignments: Sequence[str], site_file: Path | None, wait: bool, all_nodes: bool, as_json: bool
) -> None:
    """Go on with a run that has ended, from its last checkpoint, as a new job."""
    from rdma_launch.job import resume as resuming
    from rdma_launch.job.submit import require_sbatch
    from rdma_launch.run.index import find_runs

    folder = find_runs(run)[0]
    loaded, target = resuming.load_run(folder, assignments, site_file)
    warnings = checked_warnings(loaded, target, folder.path)
    if not target.local:
        require_sbatch()
    show_problems(warnings)
    submission = resuming.resume(
        folder, loaded, target, all_nodes, lambda text: click.echo(f"warning: {text}", err=True)
    )
    _started(folder, submission, loaded, target.local, wait, as_json)


def _started(
    folder: RunFolder, submission: Submission, loaded: LoadedJob, local: bool, wait: bool, as_json: bool
) -> None:
    from rdma_launch.cli.watch import watch

    following = wait or local
    next_command = f"rdma-launch {'logs -f' if following else 'status'} {submission.label}"
    click.echo(f"Job id:     {submission.label}\nRun folder: {folder.path}\nNext:       {next_command}", err=as_json)
    result: dict[str, Any] = {"job_id": submission.label, "run_dir": str(folder.path), "next": next_command}
    if following:
        # VERL's own output is thousands of lines; its steps show in the job's log.
        result.update(watch(folder, local=local, show_output=loaded.job.verl is None, to_stderr=as_json))
    if as_json:
        options.print_json(result)
    if following:
        sys.exit(1 if result["exit_code"] is None else result["exit_code"])


def _checked(
    job: Path, assignments: Sequence[str], site_file: Path | None, local: bool, run_dir: Path | None
) -> tuple[LoadedJob, Target, list[Problem]]:
    """The job, and its warnings. Raises on any error, with all that was found."""
    from rdma_launch.job.checks import key_problems
    from rdma_launch.job.load import FaultyJob, load_job
    from rdma_launch.job.resolve import Target

    target = Target.find(site_file, local)
    try:
        loaded = load_job(job, assignments)
    except FaultyJob as faulty:
        more = key_problems(faulty.rest, target, sizes=False) if faulty.rest else []
        errors = [problem for problem in more if problem.severity == "error"]
        raise InputError(*_in_order([*faulty.problems, *errors])) from None
    return loaded, target, checked_warnings(loaded, target, run_dir or Path("runs"))


def checked_warnings(loaded: LoadedJob, target: Target, run_dir: Path) -> list[Problem]:
    from rdma_launch.job.checks import check_job
    from rdma_launch.job.resolve import resolve
    from rdma_launch.run.folder import RunFolder

    resolve(loaded, RunFolder(Path("/run-folder")), target)
    problems = _in_order(check_job(loaded, target, run_dir))
    if any(problem.severity == "error" for problem in problems):
        raise LaunchError(*problems)
    return problems


def _in_order(problems: Sequence[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: (problem.line is None, problem.file or "", problem.line or 0))


def show_problems(problems: Sequence[Problem]) -> None:
    for problem in problems:
        click.echo(str(problem), err=True)
