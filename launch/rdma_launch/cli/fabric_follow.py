"""Following a fabric test until it has a result. Slurm cannot shrink a job, so a dead node costs an attempt."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import click

from rdma_launch.cli.checking import warn
from rdma_launch.cli.follow import Printer, until_ended
from rdma_launch.errors import LaunchError, name_some
from rdma_launch.fabric_test.result import FILE_NAME
from rdma_launch.job import resume as resuming
from rdma_launch.job.own_jobs import FabricJob
from rdma_launch.job.resume_point import Request
from rdma_launch.run.cancel import request_cancel
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.index import log_files
from rdma_launch.run.record import CANCELLED_EXIT_CODE, Record, read_record
from rdma_launch.util.files import write_json

_MOST_ATTEMPTS = 5
_NODE_CHECK_S = 10.0
# NFS may take this long to show a new file.
_RESULT_LAG_S = 65.0


def see_through(job: FabricJob, folder: RunFolder, site_file: Path | None) -> None:
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        tried = job.nodes
        status = _follow(job, folder)
        if _has_result(folder, wait=status["state"] == "completed"):
            return
        if status["state"] == "failed":
            last = status["attempts"][-1] if status["attempts"] else {}
            blamed = last.get("blamed", []) if last.get("job_id") == status["job_id"] else []
            job.leave_out_lost(dict.fromkeys(blamed, f"the test went on without it after this: {status['reason']}"))
        if job.nodes == tried or not attempts_left:
            break
        click.echo(f"Going on without {name_some([node for node in tried if node not in job.nodes])}.", err=True)
        resuming.resume(resuming.plan_resume(folder, job.fixed_keys(), site_file, Request(), warn), True, warn)
    raise LaunchError.of(f"the test gave no result: {status['reason']}", status["fix"] or "See `logs --job`.")


def _has_result(folder: RunFolder, wait: bool) -> bool:
    deadline = time.monotonic() + _RESULT_LAG_S * wait
    while not (found := (folder.path / FILE_NAME).exists()) and time.monotonic() < deadline:
        time.sleep(1)
    return found


def _follow(job: FabricJob, folder: RunFolder) -> Record:
    printer, said, next_check = Printer(sys.stderr.buffer), None, time.monotonic() + _NODE_CHECK_S
    try:
        for status in until_ended(folder):
            printer.print_new({node: it for node, it in log_files(folder, "output").items() if it.stat().st_size})
            if status["state"] == "pending" and status["reason"] and status["reason"] != said:
                click.echo(f"pending: {(said := status['reason'])}", err=True)
            if time.monotonic() > next_check and read_record(folder)["state"] == "pending":
                next_check = time.monotonic() + _NODE_CHECK_S
                if job.leave_out_lost({}):
                    return _given_up(folder)
    except KeyboardInterrupt:
        click.echo(f"\nThe test goes on. Its result: rdma-launch fabric show {folder.path}", err=True)
        sys.exit(130)
    return status


def _given_up(folder: RunFolder) -> Record:
    """A job that waits for a lost node never starts, and one that began on it takes Slurm minutes to end."""
    request_cancel(folder)
    record = read_record(folder)
    record.update(
        {"state": "cancelled", "exit_code": CANCELLED_EXIT_CODE, "reason": "Slurm lost a node before the job began"}
    )
    write_json(folder.record, record)
    return record
