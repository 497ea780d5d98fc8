"""A run's record, checked against Slurm or the process table: a killed supervisor leaves it stale."""

from __future__ import annotations

from collections.abc import Sequence

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.metrics import last_step
from rdma_launch.run.record import (
    CANCELLED_EXIT_CODE,
    ENDED_BY_SLURM,
    NODE_FAILURE,
    RESUME,
    Record,
    is_final,
    read_record,
)
from rdma_launch.run.submission import Submission
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.queue import QueuedJob, look_up

_CAUSES = {
    "NODE_FAIL": NODE_FAILURE,
    "TIMEOUT": ENDED_BY_SLURM,
    "PREEMPTED": ENDED_BY_SLURM,
    "OUT_OF_MEMORY": "host-oom",
}


def statuses(folders: Sequence[RunFolder]) -> list[Record]:
    """The records, with `run_dir`, `step`, `reward`, `slurm_state`, and `stale` when we had to infer the end."""
    submissions = [Submission.read(folder) for folder in folders]
    wanted: dict[str | None, set[str]] = {}
    for folder, submission in zip(folders, submissions):
        if submission.job_id and not is_final(read_record(folder)):
            wanted.setdefault(submission.cluster, set()).add(submission.job_id)
    answers: dict[str | None, dict[str, QueuedJob] | str] = {}
    for cluster, job_ids in wanted.items():
        try:
            answers[cluster] = look_up(job_ids, cluster)
        except SlurmError as error:
            answers[cluster] = error.problems[0].message
    return [_status(folder, it, answers.get(it.cluster)) for folder, it in zip(folders, submissions)]


def _status(folder: RunFolder, submission: Submission, answer: dict[str, QueuedJob] | str | None) -> Record:
    gone = submission.alive_here() is False
    # Read after the look-up: the supervisor writes its result, and names any next job, before it exits.
    status = read_record(folder)
    if Submission.read(folder) != submission:
        return statuses([folder])[0]
    step = last_step(folder) or {}
    status.update(job_id=submission.label or status["job_id"], run_dir=str(folder.path))
    status.update(step=step.get("step"), reward=step.get("reward"), slurm_state=None, stale=False, warning=None)
    if is_final(status):
        return status
    if gone:
        _end(status, "failed", "the supervisor ended without a result")
    elif submission.job_id and isinstance(answer, str):
        status["warning"] = f"this state was not checked against Slurm ({answer})"
    elif submission.job_id and isinstance(answer, dict):
        _join(status, answer.get(submission.job_id))
    return status


def _join(status: Record, job: QueuedJob | None) -> None:
    status["slurm_state"] = job.state if job else None
    if job and job.waiting:
        status.update(state="pending", reason=job.reason or None, fix=None, exit_code=None)
    elif job and not job.over:
        status.update(state="running", reason=None, fix=None, exit_code=None)
    elif status["interrupted"] and not (job and job.state == "CANCELLED"):
        pass  # No further attempt came, so the record stands.
    elif job is None:
        _end(status, "failed", "Slurm no longer knows the job, and it left no result")
    elif job.state == "COMPLETED":
        _end(status, "completed", None)
    elif job.state == "CANCELLED":
        _end(status, "cancelled", "the job was cancelled")
    else:
        _end(status, "failed", f"Slurm reports {job.state}" + (f" ({job.reason})" if job.reason else ""))
        status["cause"] = _CAUSES.get(job.state)
        if not status["attempts"]:
            status["fix"] = (
                "See `logs --job`. If that is empty, the nodes cannot see the run folder, or its disk is full."
            )
        elif status["cause"]:
            status["fix"] = RESUME


def _end(status: Record, state: str, reason: str | None) -> None:
    exit_code = {"completed": 0, "cancelled": CANCELLED_EXIT_CODE}.get(state)
    fix = "See `logs --job`." if state == "failed" else None
    status.update(state=state, reason=reason, fix=fix, cause=None, exit_code=exit_code, stale=True)
