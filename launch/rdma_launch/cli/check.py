"""`check` and `render`: what would become of a job."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from rdma_launch.cli import options
from rdma_launch.cli.checking import checked, show_problems, warn
from rdma_launch.cli.job_options import here_option, job_options, run_dir_option, sweep_option
from rdma_launch.cli.views.terminal import redacted
from rdma_launch.errors import InputError, LaunchError


@click.command()
@job_options
@sweep_option
@run_dir_option
@click.option("--local", is_flag=True, help="Check for a run on this machine.")
@here_option
def check(
    job: Path,
    assignments: Sequence[str],
    axes: Sequence[str],
    site_file: Path | None,
    as_json: bool,
    run_dir: Path | None,
    local: bool,
    here: bool | None,
) -> None:
    """Make every check that needs no allocation."""
    from rdma_launch.job.resolve import Target

    try:
        problems, exit_code = checked(job, assignments, axes, Target.find(site_file, local), run_dir, here).warnings, 0
    except LaunchError as error:
        problems, exit_code = list(error.problems), error.exit_code
    show_problems(problems)
    if as_json:
        options.print_json({"ok": not exit_code, "findings": redacted([it.to_json() for it in problems])})
    elif not exit_code:
        click.echo(f"{job}: ok" + (f", with {len(problems)} warning(s)" if problems else ""))
    sys.exit(exit_code)


@click.command()
@job_options
@run_dir_option
@click.option("--ray-up", is_flag=True, help="Print a cluster file for `ray up`, for machines with no Slurm.")
@click.option("--hosts", metavar="HEAD,WORKER,...", help="The machines for --ray-up.")
def render(
    job: Path,
    assignments: Sequence[str],
    site_file: Path | None,
    as_json: bool,
    run_dir: Path | None,
    ray_up: bool,
    hosts: str | None,
) -> None:
    """Print the sbatch script. With --json, also the program's command line."""
    from rdma_launch.job.load import load_job
    from rdma_launch.job.resolve import Target, planned_folder, resolve

    if hosts and not ray_up:
        raise InputError.of("--hosts is for --ray-up", "Add that. Under Slurm, write `sbatch: {nodelist: ...}`.")
    loaded, target = load_job(job, assignments), Target.find(site_file, local=False)
    folder = planned_folder(loaded.job.name, run_dir)
    if ray_up:
        from rdma_launch.job.ray_up import cluster_config, cluster_file, secrets_needed

        described = cluster_config(loaded, folder, target, hosts.split(",") if hosts else [])
        text = cluster_file(described)
        if names := secrets_needed(loaded, folder, target):
            warn(f"the file holds no secret. Export {', '.join(names)} in the login shell of each machine.")
        if unheeded := [f"`{key}`" for key in ("time", "retries") if getattr(loaded.job, key)]:
            warn(f"under `ray up` nothing ends or restarts the job, whatever it gives as {' and '.join(unheeded)}.")
        if not hosts:
            warn("the file has placeholders for the machines. Give them with --hosts HEAD,WORKER,...")
    else:
        resolved = resolve(loaded, folder, target)
        text = resolved.script
        described = {"script": text, "sbatch": resolved.options, "command": resolved.plan.command}
    if as_json:
        options.print_json(described)
    else:
        click.echo(text, nl=False)
