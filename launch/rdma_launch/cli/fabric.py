"""`fabric test` and `fabric show`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rdma_launch.cli import completion, options
from rdma_launch.cli.job_options import run_dir_option, set_option

if TYPE_CHECKING:
    from rdma_launch.fabric_test.result import Result

compare_option = click.option(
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
@compare_option
@set_option
@options.site
@run_dir_option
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
    from rdma_launch.cli.fabric_follow import see_through
    from rdma_launch.cli.own_jobs import check_and_queue
    from rdma_launch.fabric_test.result import Request
    from rdma_launch.job.own_jobs import FabricJob, assignment
    from rdma_launch.job.resolve import Target
    from rdma_launch.job.submit import require_sbatch

    if wishes["scale"] and not wishes["all_reduce"]:
        raise click.UsageError("--scale is about the all-reduce, which --no-all-reduce leaves out.")
    earlier = _stored(compare)[0] if compare else None
    target = Target.find(site_file, local=False)
    given = [*assignments, *([assignment("partition", partition)] if partition else [])]
    job = FabricJob(Request(site_min_gbps=target.site.min_bandwidth_gbps, **wishes), like, given)
    require_sbatch()
    job.choose_nodes(nodes, only_idle=idle)
    folder = check_and_queue(job.loaded(), target, run_dir)
    see_through(job, folder, site_file)
    _report(*_stored(str(folder.path)), earlier, as_json)


@fabric.command()
@click.argument("run", default="fabric-test", shell_complete=completion.runs)
@compare_option
@options.as_json
def show(run: str, compare: str | None, as_json: bool) -> None:
    """Print a test's result again. RUN may also be its JSON; without it, the newest."""
    _report(*_stored(run), _stored(compare)[0] if compare else None, as_json)


def _stored(run: str) -> tuple[Result, Path]:
    from rdma_launch.fabric_test.result import FILE_NAME, read_result
    from rdma_launch.run.index import find_runs

    file = Path(run) if Path(run).is_file() else find_runs(run)[0].path / FILE_NAME
    return read_result(file), file


def _report(result: Result, file: Path, earlier: Result | None, as_json: bool) -> None:
    from rdma_launch.cli.views.fabric import show_result
    from rdma_launch.fabric_test.compare import compare

    changes = compare(earlier, result) if earlier else None
    if as_json:
        options.print_json({**result.to_json(), "file": str(file), "comparison": changes})
    else:
        show_result(result, changes)
    sys.exit(0 if result.ok else 1)
