"""`fabric test`, which queues a test and follows it to its result, and `fabric show`."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rdma_launch.cli import completion, options
from rdma_launch.cli.output import warn
from rdma_launch.cli.submit import submit_own_job
from rdma_launch.errors import LaunchError, name_some
from rdma_launch.util.files import write_json

if TYPE_CHECKING:
    from rdma_launch.fabric_test.result import Result
    from rdma_launch.job.own_jobs import FabricJob
    from rdma_launch.run.folder import RunFolder
    from rdma_launch.run.record import Record

_MOST_ATTEMPTS = 5
_NODE_CHECK_S = 10.0

_compare_option = click.option(
    "--compare",
    metavar="RUN",
    shell_complete=completion.runs,
    help="An earlier test's run, or its JSON, to compare with.",
)


@click.group()
def fabric() -> None:
    """Test the links between nodes."""


@fabric.command()
@click.option("-w", "--nodes", metavar="LIST", help="Such as gpu[01-32], or a count. [default: the whole partition]")
@click.option("-p", "--partition", help="[default: the first that holds the nodes]")
@click.option("--idle", is_flag=True, help="Leave out nodes that are in use, so that the test starts at once.")
@click.option("--job", "like", type=options.PATH, help="A job file, whose Python, container and variables to use.")
@click.option("--tcp", is_flag=True, help="Measure TCP, not RDMA.")
@click.option("--full", is_flag=True, help="Test every pair, in about as many rounds as there are nodes.")
@click.option("--scale", is_flag=True, help="Run the all-reduce on 4, 8, 16, 32, ... nodes.")
@click.option("--all-reduce/--no-all-reduce", default=True, help="End with an all-reduce. [default: yes]")
@click.option("--min-gbps", type=options.Number(0, 1e6), help="What a link must carry. [default: the site's, or 100]")
@click.option("--seconds", type=options.Number(0.1, 600), default=2, show_default=True, help="For each figure.")
@click.option(
    "--timeout",
    "timeout_s",
    type=options.Number(1, 600),
    default=20,
    show_default=True,
    help="Seconds until a tool counts as hung.",
)
@_compare_option
@options.assignments
@options.site
@options.run_dir
@options.as_json
def test(
    nodes: str | None,
    partition: str | None,
    idle: bool,
    like: Path | None,
    compare: str | None,
    assignments: Sequence[str],
    site_file: Path | None,
    run_dir: Path | None,
    as_json: bool,
    **wishes: Any,
) -> None:
    """Measure the links as a job, and name the bad node, port or link. Exits 1 on an error finding."""
    from rdma_launch.fabric_test.result import Request
    from rdma_launch.job.own_jobs import FabricJob, assignment
    from rdma_launch.job.resolve import Target
    from rdma_launch.job.submit import require_sbatch

    if wishes["scale"] and not wishes["all_reduce"]:
        raise click.UsageError("--scale is about the all-reduce, which --no-all-reduce leaves out.")
    earlier = _stored(compare)[0] if compare else None
    target = Target.find(site_file, local=False)
    given = [*assignments, assignment("partition", partition)] if partition else assignments
    job = FabricJob(Request(site_min_gbps=target.site.min_bandwidth_gbps, **wishes), like, given)
    require_sbatch()
    job.choose_nodes(nodes, only_idle=idle)
    folder = submit_own_job(job.loaded(), target, run_dir)
    _await_result(job, folder, site_file)
    _report(*_stored(str(folder.path)), earlier, as_json)


@fabric.command()
@click.argument("run", default="fabric-test", shell_complete=completion.runs)
@_compare_option
@options.as_json
def show(run: str, compare: str | None, as_json: bool) -> None:
    """Print a test's result again. RUN may also be its JSON; without it, the newest."""
    _report(*_stored(run), _stored(compare)[0] if compare else None, as_json)


def _await_result(job: FabricJob, folder: RunFolder, site_file: Path | None) -> None:
    """Follow the test until it has a result. Slurm cannot shrink a job, so a dead node costs an attempt."""
    from rdma_launch.job import resume as resuming
    from rdma_launch.job.resume_point import Request

    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        tried = job.nodes
        status = _follow(job, folder)
        if _has_result(folder, wait=status["state"] == "completed"):
            return
        if status["state"] == "failed":
            last = status["attempts"][-1] if status["attempts"] else None
            blamed = last.get("blamed", []) if last and last.get("job_id") == status["job_id"] else []
            job.leave_out_lost(dict.fromkeys(blamed, f"the test went on without it after this: {status['reason']}"))
        if job.nodes == tried or not attempts_left:
            break
        click.echo(f"Going on without {name_some([node for node in tried if node not in job.nodes])}.", err=True)
        resuming.resume(resuming.plan_resume(folder, job.fixed_keys(), site_file, Request(), warn), True, warn)
    raise LaunchError.of(f"the test gave no result: {status['reason']}", status["fix"] or "See `logs --job`.")


def _follow(job: FabricJob, folder: RunFolder) -> Record:
    """Print one attempt's output, and return how it ended. It is cancelled if Slurm loses a node before it begins."""
    from rdma_launch.cli.follow import LogPrinter, detach, until_ended
    from rdma_launch.run.index import log_files
    from rdma_launch.run.record import read_record

    printer, next_check = LogPrinter(sys.stderr.buffer), time.monotonic() + _NODE_CHECK_S
    try:
        for status in until_ended(folder):
            record: Record = status
            printer.print_new({node: it for node, it in log_files(folder, "output").items() if it.stat().st_size})
            if time.monotonic() > next_check and read_record(folder)["state"] == "pending":
                next_check = time.monotonic() + _NODE_CHECK_S
                if job.leave_out_lost({}):
                    return _give_up(folder)
    except KeyboardInterrupt:
        detach(f"The test goes on. Its result: rdma-launch fabric show {folder.path}")
    return record


def _give_up(folder: RunFolder) -> Record:
    """Cancel it: a job that waits for a lost node never starts, and one that began on it takes minutes to end."""
    from rdma_launch.run.cancel import request_cancel
    from rdma_launch.run.record import CANCELLED_EXIT_CODE, read_record

    request_cancel(folder)
    record, reason = read_record(folder), "Slurm lost a node before the job began"
    record.update({"state": "cancelled", "exit_code": CANCELLED_EXIT_CODE, "reason": reason})
    write_json(folder.record, record)
    return record


def _has_result(folder: RunFolder, wait: bool) -> bool:
    from rdma_launch.fabric_test.result import FILE_NAME
    from rdma_launch.run.status import RESULT_LAG_S

    deadline = time.monotonic() + RESULT_LAG_S
    while not (found := (folder.path / FILE_NAME).exists()) and wait and time.monotonic() < deadline:
        time.sleep(1)
    return found


def _stored(run: str) -> tuple[Result, Path]:
    from rdma_launch.fabric_test.result import FILE_NAME, read_result
    from rdma_launch.run.index import find_runs

    file = Path(run) if Path(run).is_file() else find_runs(run)[0].path / FILE_NAME
    return read_result(file), file


def _report(result: Result, file: Path, earlier: Result | None, as_json: bool) -> None:
    from rdma_launch.cli.views import terminal
    from rdma_launch.cli.views.fabric import fabric_test_lines
    from rdma_launch.fabric_test.compare import compare

    changes = compare(earlier, result) if earlier else None
    data = {**result.to_json(), "file": str(file), "comparison": changes}
    terminal.show(terminal.View(data, fabric_test_lines(result, changes)), as_json)
    sys.exit(0 if result.ok else 1)
