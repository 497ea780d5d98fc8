"""What `status`, `cancel` and `submit --wait` do with a whole sweep."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from rdma_launch.cli import options
from rdma_launch.cli.checking import warn
from rdma_launch.errors import LaunchError

if TYPE_CHECKING:
    from rdma_launch.job.submit import Standby
    from rdma_launch.run.record import Record
    from rdma_launch.run.sweep import Sweep

_SLOWEST_POLL_S = 15.0


def show(sweep: Sweep, as_json: bool) -> Record:
    from rdma_launch.cli.views import runs as run_views

    whole = _summary(sweep)
    if as_json:
        options.print_json(whole)
        return whole
    click.echo(f"Sweep {sweep.label} is {whole['state']}: {_counts(whole)}\nFolder: {sweep.path}\n")
    run_views.show_runs([{**it, "name": point.label} for point, it in zip(sweep.points, whole["points"], strict=True)])
    for point in whole["points"]:
        if point["state"] == "failed":
            click.echo(f"{point['job_id']}: {point['reason']}")
    return whole


def follow(sweep: Sweep, standbys: Sequence[Standby], as_json: bool) -> Record:
    """Tells of each change until all have ended. Points that stand by here are started one after another."""
    from rdma_launch.run.cancel import cancel_sweep
    from rdma_launch.run.record import ENDED
    from rdma_launch.run.status import statuses

    told: dict[int, str] = {}
    waiting, pause = dict(enumerate(standbys)), 0.2
    for number in (signal.SIGTERM, signal.SIGHUP) if standbys else ():
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        while True:
            found = statuses(sweep.folders)
            for point, status in zip(sweep.points, found, strict=True):
                if told.get(point.index, "pending") != (state := status["state"]):
                    told[point.index] = state
                    click.echo(f"{status['job_id']} {point.label}: {state}", err=as_json)
            live = [index for index, status in enumerate(found) if status["state"] not in ENDED]
            if not live:
                break
            if live[0] in waiting:
                waiting.pop(live[0]).go()
            time.sleep(pause := pause if standbys else min(1.3 * pause, _SLOWEST_POLL_S))
    except KeyboardInterrupt:
        if not standbys:
            click.echo(f"\nThe sweep goes on. To end it: rdma-launch cancel {sweep.label}", err=True)
            sys.exit(130)
        cancel_sweep(sweep)
    return show(sweep, as_json)


def cancel(sweep: Sweep, as_json: bool) -> None:
    from rdma_launch.run.cancel import cancel_sweep
    from rdma_launch.run.record import ENDED

    cancel_sweep(sweep)
    whole = _summary(sweep)
    if whole["state"] not in ENDED:
        raise LaunchError.of(f"sweep {sweep.label} was told to stop, but has {_counts(whole)}", "Watch `status`.")
    if as_json:
        options.print_json(whole)
    else:
        click.echo(f"Sweep {sweep.label} has ended: {_counts(whole)}.")


def _summary(sweep: Sweep) -> Record:
    from rdma_launch.run.status import statuses
    from rdma_launch.run.sweep import summary
    from rdma_launch.slurm.commands import QUICK_S

    found = statuses(sweep.folders, timeout_s=QUICK_S)
    for warning in {it["warning"] for it in found if it["warning"]}:
        warn(warning)
    return summary(sweep, found)


def _counts(whole: Record) -> str:
    return ", ".join(f"{count} {state}" for state, count in whole["counts"].items())
