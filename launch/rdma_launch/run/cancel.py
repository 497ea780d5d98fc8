"""Ending a run."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import replace

from rdma_launch.errors import LaunchError
from rdma_launch.run.folder import RunFolder, require_own, still_beating
from rdma_launch.run.record import CANCELLED_EXIT_CODE, ENDED, Status, is_final, read_record
from rdma_launch.run.status import original_of, statuses
from rdma_launch.run.submission import Submission
from rdma_launch.run.sweep import Sweep
from rdma_launch.run.whereabouts import Whereabouts, find_jobs
from rdma_launch.slurm.allocation import stop_step
from rdma_launch.slurm.queue import scancel
from rdma_launch.util.files import write_json

_WAIT_S = 45
_LONGEST_PAUSE_S = 2
_OTHERS_FIX = "Run this as that user, or use scancel."


def request_cancel(folder: RunFolder) -> None:
    """Tell the run's job or process to stop. Nothing is signalled unless it is known to be this run's."""
    require_own(folder.path, _OTHERS_FIX)
    submission = Submission.read(folder)
    if original_of(folder, submission):
        return
    if submission.is_for_the_queue:
        _cancel_job(folder, submission, find_jobs({folder: submission})[folder])
    elif submission.allocation and submission.pid and stop_step(submission.allocation, submission.pid):
        pass
    elif submission.pid and submission.alive_here():
        with contextlib.suppress(ProcessLookupError):
            # The whole group, since bash runs no trap while a `setup` command is running.
            os.killpg(submission.pid, signal.SIGTERM)
    elif submission == Submission():
        _record_cancel(folder)  # `submit` was cut off before it had started anything.
    elif submission.alive_here() is None:
        raise LaunchError.of(f"this run is on {submission.host or 'an unknown host'}", "Cancel it there.")


def is_cancellable(folder: RunFolder, status: Status) -> bool:
    """Say whether the run is live, or may have a job that came late or was withdrawn from another cluster."""
    submission = Submission.read(folder)
    return status["state"] not in ENDED or submission.asked_at is not None or submission.mark in submission.revoked


def cancel(folder: RunFolder) -> Status:
    """Returns once the run has ended, or has had ample time to."""
    told = {folder: Submission.read(folder).label}
    request_cancel(folder)
    return _await_ends(told)[0]


def cancel_sweep(sweep: Sweep) -> None:
    """Cancel every live point of a sweep, and wait for them as `cancel` does."""
    require_own(sweep.path, _OTHERS_FIX)
    live = [folder for folder, it in zip(sweep.folders, statuses(sweep.folders)) if is_cancellable(folder, it)]
    submissions = {folder: Submission.read(folder) for folder in live}
    jobs = find_jobs({folder: it for folder, it in submissions.items() if it.is_for_the_queue})
    tasks = {folder: it for folder, it in reversed(jobs.items()) if it.job and "_" in str(it.job_id)}
    # Whole arrays, and the last first, so that no point starts in the room that another leaves.
    arrays = dict.fromkeys((str(it.job_id).partition("_")[0], it.cluster) for it in tasks.values())
    for array, cluster in sorted(arrays, key=lambda it: -int(it[0])):
        scancel(array, cluster)
    for folder in reversed(live):
        if folder not in tasks:
            request_cancel(folder)
    _await_ends({folder: it.label for folder, it in submissions.items()})


def _cancel_job(folder: RunFolder, submission: Submission, found: Whereabouts) -> None:
    if found.unchecked:
        raise LaunchError.of(f"nothing was cancelled: {found.unchecked}", "Try again.")
    if found.job and found.job_id:
        if not found.job.over:
            scancel(found.job_id, found.cluster)
    elif still_beating([folder]) or (found.elsewhere and not submission.mark):
        raise LaunchError.of(f"job {submission.job_id} runs on another cluster", "Cancel it there.")
    elif submission.mark and (found.elsewhere or submission.asked_at):
        # The job is out of reach, and does not run. With its mark revoked, it will end as soon as it starts.
        replace(submission, revoked=tuple(dict.fromkeys([*submission.revoked, submission.mark]))).write(folder)
        _record_cancel(folder)


def _await_ends(told: dict[RunFolder, str | None]) -> list[Status]:
    """Wait for the runs to end. `told` has the label of the job that was told to stop, for each run."""
    deadline, pause = time.monotonic() + _WAIT_S, 0.1
    while True:
        found = dict(zip(told, statuses(list(told))))
        live = {folder: status for folder, status in found.items() if status["state"] not in ENDED}
        if not live or time.monotonic() > deadline:
            return [_closed(folder, status) for folder, status in found.items()]
        for folder, status in live.items():
            # A second signal at once would kill a script in `setup` as it starts to put its end on record.
            had_time = pause >= _LONGEST_PAUSE_S or Submission.read(folder).is_for_the_queue
            if status["job_id"] != told[folder] or (status["state"] == "pending" and had_time):
                # The run went back into the queue just then.
                told[folder] = status["job_id"]
                request_cancel(folder)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def _closed(folder: RunFolder, status: Status) -> Status:
    record = read_record(folder)
    if status["stale"] and (record["state"] == "pending" or record["interrupted"]):
        _record_cancel(folder)
        return statuses([folder])[0]
    return status


def _record_cancel(folder: RunFolder) -> None:
    """Close the record ourselves, since no supervisor has the run, and none ever will."""
    if not is_final(record := read_record(folder)):
        record.update(
            {"state": "cancelled", "exit_code": CANCELLED_EXIT_CODE, "reason": "the job was cancelled in the queue"}
        )
        record.update({"fix": None, "cause": None, "interrupted": False})
        write_json(folder.record, record)
