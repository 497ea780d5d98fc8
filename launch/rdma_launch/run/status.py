"""A run's record, checked against Slurm or the process table: a killed supervisor leaves it stale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Union

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.progress import progress
from rdma_launch.run.record import (
    CANCELLED_EXIT_CODE,
    ENDED_BY_SLURM,
    NODE_FAILURE,
    RESUME,
    Record,
    is_final,
    read_record,
)
from rdma_launch.run.secrets import fit_to_show
from rdma_launch.run.submission import Submission
from rdma_launch.slurm.commands import TIMEOUT_S, SlurmError
from rdma_launch.slurm.pending import why_pending
from rdma_launch.slurm.queue import QueuedJob, look_up

_CAUSES = {
    "NODE_FAIL": NODE_FAILURE,
    "TIMEOUT": ENDED_BY_SLURM,
    "PREEMPTED": ENDED_BY_SLURM,
    "OUT_OF_MEMORY": "host-oom",
}
_UNKNOWN_SO_FAR = {
    **dict.fromkeys(("slurm_state", "why_pending", "starts_at", "time_left_s", "warning")),
    # True when we had to infer the end.
    "stale": False,
}
# The jobs, or why Slurm could not be asked.
_Answer = Union[dict[str, QueuedJob], str]


def statuses(
    folders: Sequence[RunFolder], records: Mapping[RunFolder, Record] | None = None, timeout_s: float = TIMEOUT_S
) -> list[Record]:
    """The records, joined with Slurm's view and the last step. `records` are those that the caller has just read."""
    runs = [(it, Submission.read(it), records[it] if records else read_record(it)) for it in folders]
    wanted: dict[str | None, dict[str, None]] = {}
    for _, submission, record in runs:
        if submission.job_id and not is_final(record):
            wanted.setdefault(submission.cluster, {})[submission.job_id] = None
    answers: dict[str | None, _Answer] = {}
    for cluster, job_ids in wanted.items():
        try:
            answers[cluster] = look_up(job_ids, cluster, timeout_s)
        except SlurmError as error:
            answers[cluster] = error.for_a_view().message
    found = [_status(folder, it, record, answers.get(it.cluster, {})) for folder, it, record in runs]
    moved = [folder for folder, status in zip(folders, found) if status is None]
    again = iter(statuses(moved, None, timeout_s) if moved else [])
    return [status or next(again) for status in found]


def _status(folder: RunFolder, submission: Submission, record: Record, answer: _Answer) -> Record | None:
    """None when the run has gone on to another job meanwhile."""
    gone = submission.alive_here() is False
    job = answer.get(submission.job_id or "") if isinstance(answer, dict) else None
    if not is_final(record) and (gone or (submission.job_id and (job is None or job.over))):
        # Read after the look-up: the supervisor writes its result, and names any next job, before it exits.
        record = read_record(folder)
        if Submission.read(folder) != submission:
            return None
    step, reward = progress(folder)
    status = {
        **fit_to_show(record, folder),
        **_UNKNOWN_SO_FAR,
        "job_id": submission.label or record["job_id"],
        "run_dir": str(folder.path),
        "attempt": record["attempts"][-1].get("number") if record["attempts"] else None,
        "step": step,
        "reward": reward,
    }
    if is_final(status):
        return status
    if gone:
        _end(status, "failed", "the supervisor ended without a result")
    elif submission.job_id and isinstance(answer, str):
        status["warning"] = f"this state was not checked against Slurm ({answer})"
    elif submission.job_id:
        _join(status, job)
    return status


def _join(status: Record, job: QueuedJob | None) -> None:
    status["slurm_state"] = job.state if job else None
    if job and job.waiting:
        status.update(state="pending", reason=job.reason or None, fix=None, exit_code=None)
        status.update(why_pending=why_pending(job), starts_at=job.starts_at)
    elif job and not job.over:
        status.update(state="running", reason=None, fix=None, exit_code=None, time_left_s=job.time_left_s)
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
