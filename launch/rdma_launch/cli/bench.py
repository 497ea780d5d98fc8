"""`bench reward`: a job that measures reward aggregation on the user's own fabric."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from rdma_launch.cli import options
from rdma_launch.cli.job_options import run_dir_option, set_option
from rdma_launch.errors import InputError, LaunchError, suggest

_NEED_RAY = ("stock", "ray", "ray-call")
_WAYS = ("auto", "tcp", "ucx", "collective", *_NEED_RAY, "bare", "socket")
_SIZES = (4, 8, 16, 32)
_TARGETS = {"aggregation under 1 ms": 1e-3, "over 1 GB/s": 1.0, "small operation under 10 µs": 1e-5}


@click.group()
def bench() -> None:
    """Measure something on this cluster, as a job."""


@bench.command()
@click.option(
    "--nodes",
    "sizes",
    type=click.IntRange(2, 513),
    multiple=True,
    help="How many, with the aggregator's; may be repeated. [default: 4, 8, 16, 32, up to --set nodes]",
)
@click.option(
    "--transports",
    default="auto,tcp,stock",
    show_default=True,
    help=f"Any of {', '.join(_WAYS)}. With ucx, bare or collective, ports open that take any caller.",
)
@click.option("--rounds", type=click.IntRange(3, 100_000), default=300, show_default=True, help="For each figure.")
@set_option
@options.site
@run_dir_option
@options.as_json
def reward(
    sizes: Sequence[int],
    transports: str,
    rounds: int,
    assignments: Sequence[str],
    site_file: Path | None,
    run_dir: Path | None,
    as_json: bool,
) -> None:
    """Time the reward transports, with RDMA on and off. The job's keys, such as python, are given with --set."""
    from rdma_launch.cli.bench_view import show_reward_bench
    from rdma_launch.cli.follow import watch
    from rdma_launch.cli.own_jobs import check_and_queue
    from rdma_launch.job.own_jobs import own_command, own_job
    from rdma_launch.job.resolve import Target
    from rdma_launch.job.submit import require_sbatch
    from rdma_launch.kit import result_in
    from rdma_launch.run.index import log_files

    ways = transports.split(",")
    for way in set(ways) - set(_WAYS):
        raise InputError.of(f"{way!r} is no transport", suggest(way, _WAYS))
    keys = {"name": "bench-reward", "nodes": max(sizes, default=_SIZES[0]), "time": "1:00:00", "command": ["true"]}
    keys["runner"] = "ray" if set(ways) & set(_NEED_RAY) else "none"
    job = own_job(keys, assignments).job
    if not 2 <= max(sizes, default=2) <= job.nodes:
        raise InputError.of(f"the job has {job.nodes} node(s), too few for this", "Leave --set nodes out.")
    sizes = sorted(set(sizes or [*(size for size in _SIZES if size < job.nodes), job.nodes]))
    plan = {"senders": [size - 1 for size in sizes], "transports": ways, "rounds": rounds, "gpus": job.gpus_per_node}
    loaded = own_job(keys, [*assignments, own_command("rdma_launch.reward.bench", plan)])
    target = Target.find(site_file, local=False)
    require_sbatch()
    folder = check_and_queue(loaded, target, run_dir)
    status = watch(folder, local=False, show_output=False, to_stderr=True)
    if status["state"] != "completed":
        sys.exit(1)
    output = "".join(path.read_text(errors="replace") for path in log_files(folder, "output").values())
    if (results := result_in(output)) is None:
        raise LaunchError.of("the job's result cannot be seen from here yet", f"Read `logs {status['job_id']}`.")
    rows = [{**row, "missed": _missed(row)} for row in results]
    if as_json:
        options.print_json({"run_dir": str(folder.path), "transport": status["transport"], "results": rows})
    else:
        show_reward_bench(rows)


def _missed(row: dict[str, Any]) -> list[str]:
    if "skipped" in row:
        return []
    latency, rate, small = _TARGETS.values()
    met = [row["scores"]["p50_s"] < latency, row["gb_per_s"] > rate, (row["small_operation_s"] or 0) < small]
    return [target for target, ok in zip(_TARGETS, met, strict=True) if not ok]
