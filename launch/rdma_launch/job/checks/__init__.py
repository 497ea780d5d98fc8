"""Checks of a job that need no allocation."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rdma_launch.findings import Finding
from rdma_launch.job.checks.cluster import cluster_problems, offline_problems, run_folder_problems
from rdma_launch.job.checks.environment import Answer, environment_problems, look_at_environment
from rdma_launch.job.checks.job_file import job_file_problems, sweep_problems, variable_problems_of
from rdma_launch.job.checks.room import checkpoint_problems, room_problems
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.resolve import Target


def check_job(
    loaded: LoadedJob,
    target: Target,
    run_dir: Path = Path("runs"),
    queued: bool = True,
    runs: int = 1,
    is_new: bool = True,
) -> list[Finding]:
    with ThreadPoolExecutor(1) as pool:
        # Slurm and the job's Python can each take a second.
        of_cluster = pool.submit(lambda: [] if target.local or not queued else list(cluster_problems(loaded)))
        seen = look_at_environment(loaded, target)
        problems = [*job_file_problems(loaded, target), *key_problems(loaded, target, seen=seen), *of_cluster.result()]
    if loaded.job.is_verl:
        problems += checkpoint_problems(loaded, target.site, seen.found.checkpoints, is_new, runs > 1)
    problems += offline_problems(loaded, target.site)
    if loaded.job.is_verl:
        problems += room_problems(loaded, target.site, run_dir, runs)
    problems += sweep_problems(loaded, target, runs)
    return problems if target.local else [*problems, *run_folder_problems(loaded, run_dir)]


def key_problems(loaded: LoadedJob, target: Target, sizes: bool = True, seen: Answer | None = None) -> list[Finding]:
    """Without `sizes`, these hold also for a job file that has faults elsewhere."""
    seen = seen or look_at_environment(loaded, target)
    return [*variable_problems_of(loaded, target), *environment_problems(loaded, target, seen, sizes)]
