"""Finding a run's job in Slurm, and telling it from any other job that has the same id."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from rdma_launch.plan import remains_of_plan
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.submission import MARK, Submission
from rdma_launch.run.sweep import POINT_PREFIX
from rdma_launch.slurm.commands import TIMEOUT_S, SlurmError
from rdma_launch.slurm.formats import file_pattern
from rdma_launch.slurm.queue import QueuedJob, cluster_name, look_up, output_file, own_jobs
from rdma_launch.util.files import read_object


@dataclass(frozen=True)
class Whereabouts:
    """Holds what Slurm says of a run's job. With no `job`, no `unchecked` and no `elsewhere`, it has none."""

    job_id: str | None = None
    cluster: str | None = None
    job: QueuedJob | None = None
    # Why Slurm could not be asked.
    unchecked: str | None = None
    # The name of the job's cluster, when that is out of this host's reach.
    elsewhere: str | None = None


def find_jobs(
    submissions: Mapping[RunFolder, Submission], timeout_s: float = TIMEOUT_S
) -> dict[RunFolder, Whereabouts]:
    """Ask a few times for each cluster, whatever the number of runs."""
    found = _on_clusters({folder: (it, it.cluster) for folder, it in submissions.items()}, timeout_s)
    own_cluster = functools.cache(lambda: cluster_name(timeout_s))
    foreign = {
        folder: (it, it.submitted_from)
        for folder, it in submissions.items()
        if not (it.cluster or found[folder].job or found[folder].unchecked) and _is_foreign(it, own_cluster)
    }
    for folder, there in _on_clusters(foreign, timeout_s).items():
        submission, cluster = foreign[folder]
        found[folder] = Whereabouts(submission.job_id, elsewhere=cluster) if there.unchecked else there
    return found


def jobs_with_marks(
    marks: Collection[str], clusters: str | None, timeout_s: float = TIMEOUT_S
) -> dict[tuple[str, str | None], QueuedJob]:
    """Return this user's jobs that have one of the marks, by id and cluster. sbatch may choose among several."""
    names: list[str | None] = [*clusters.split(",")] if clusters else [None]
    listed = {(job_id, name): job for name in names for job_id, job in own_jobs(name, timeout_s).items()}
    return {key: job for key, job in listed.items() if _mark_of(job) in marks}


def _is_foreign(submission: Submission, own_cluster: Callable[[], str | None]) -> bool:
    return submission.submitted_from is not None and own_cluster() not in (None, submission.submitted_from)


def _on_clusters(
    wanted: Mapping[RunFolder, tuple[Submission, str | None]], timeout_s: float
) -> dict[RunFolder, Whereabouts]:
    groups: dict[tuple[str | None, bool], dict[RunFolder, Submission]] = {}
    for folder, (submission, cluster) in wanted.items():
        groups.setdefault((cluster, submission.job_id is None), {})[folder] = submission
    found: dict[RunFolder, Whereabouts] = {}
    for (cluster, unanswered), submissions in groups.items():
        try:
            found.update((_by_mark if unanswered else _by_id)(submissions, cluster, timeout_s))
        except SlurmError as error:
            why = error.for_a_view().message
            found.update({folder: Whereabouts(it.job_id, cluster, unchecked=why) for folder, it in submissions.items()})
    return found


def _by_id(runs: Mapping[RunFolder, Submission], cluster: str | None, timeout_s: float) -> dict[RunFolder, Whereabouts]:
    jobs = look_up(dict.fromkeys(str(it.job_id) for it in runs.values()), cluster, timeout_s)
    found = {}
    for folder, submission in runs.items():
        job = jobs.get(str(submission.job_id))
        is_ours = job is not None and _belongs_to(job, folder, submission, cluster, timeout_s)
        found[folder] = Whereabouts(submission.job_id, cluster, job if is_ours else None)
    return found


def _by_mark(
    runs: Mapping[RunFolder, Submission], clusters: str | None, timeout_s: float
) -> dict[RunFolder, Whereabouts]:
    jobs = jobs_with_marks({str(it.mark) for it in runs.values()}, clusters, timeout_s)
    marked = {
        (_mark_of(job), job_id.partition("_")[2]): Whereabouts(job_id, cluster, job)
        for (job_id, cluster), job in jobs.items()
    }
    return {
        folder: marked.get((it.mark, "" if it.task is None else str(it.task)), Whereabouts())
        for folder, it in runs.items()
    }


def _belongs_to(
    job: QueuedJob, folder: RunFolder, submission: Submission, cluster: str | None, timeout_s: float
) -> bool:
    if job.script is None:
        # Only accounting knows it, so it has ended. The name of a sweep's point begins with that of its array.
        return bool(job.name) and str(read_object(folder.record).get("name")).startswith(str(job.name)[:150])
    if mark := _mark_of(job):
        return mark == submission.mark
    # A site's wrapper may have handed Slurm a copy of the script, and the jobs of 0.1.0 have no mark.
    run_dir = Path(submission.run_dir or remains_of_plan(folder.plan).run_dir or folder.path)
    log = str(RunFolder(run_dir).job_log)
    of_an_array = str(RunFolder(Path(file_pattern(str(run_dir.parent)), f"{POINT_PREFIX}%a")).job_log)
    return output_file(str(submission.job_id), cluster, timeout_s) in (log, file_pattern(log), of_an_array)


def _mark_of(job: QueuedJob) -> str | None:
    found = MARK.findall(job.script or "")
    return found[-1] if found else None
