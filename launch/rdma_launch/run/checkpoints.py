"""A run's checkpoints: which one its next attempt starts from, what that sets aside, and who else saves there."""

from __future__ import annotations

import os
from pathlib import Path

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.index import known_records
from rdma_launch.run.metrics import rewind
from rdma_launch.run.record import ENDED, AttemptRecord, Record, Status, is_final
from rdma_launch.run.status import statuses
from rdma_launch.run.sweep import is_sweep
from rdma_launch.slurm.commands import QUICK_S
from rdma_launch.util.files import entries, make_private_folder
from rdma_launch.verl.checkpoints import Checkpoints


def users_folder(folder: RunFolder, checkpoints: str | Path) -> str | None:
    """Return the real path of a checkpoint folder of the user's own, or None for the one in the run folder."""
    real = os.path.realpath(checkpoints)
    return None if real == os.path.join(os.path.realpath(folder.path), folder.checkpoints.name) else real


def checkpoints_of(folder: RunFolder, noted: Record | AttemptRecord) -> Checkpoints:
    """Return the checkpoints of a run's record, or of one of its attempts."""
    return Checkpoints(Path(noted.get("checkpoint_dir") or folder.checkpoints))


def attempts_that_saved(record: Record) -> list[AttemptRecord]:
    """Return those since the run last went back. What earlier ones saved after that point no longer counts."""
    return [it for it in record["attempts"][record["began_with"] - 1 :] if it.get("checkpoint_step") is not None]


def newest_checkpoint(folder: RunFolder, record: Record) -> Path | None:
    """Return the newest checkpoint that this run saved. The user may have moved it to the job's present folder."""
    saving = attempts_that_saved(record)
    places = [checkpoints_of(folder, saving[-1]), checkpoints_of(folder, record)] if saving else []
    for checkpoints in places or [Checkpoints(folder.checkpoints)]:
        if (step := checkpoints.newest()) is not None:
            return checkpoints.folder(step)
    return None


def clear_the_way(folder: RunFolder, record: Record, attempt: int, of_verl: bool) -> list[str]:
    """Move to `superseded/` what the attempt would write over, and return the names. It is safe to repeat."""
    own, aside, going_back = Checkpoints(folder.checkpoints), folder.superseded(attempt), record["going_back"]
    is_ours = users_folder(folder, own.path) is None
    last_step: int | None
    if going_back:
        last_step, last_checkpoint = going_back["step"], going_back["own_checkpoint"]
    elif of_verl and is_ours:
        last_step = last_checkpoint = own.newest()
    else:
        return []
    if not is_ours:
        later = []
    elif going_back and last_checkpoint is None:
        # A command's checkpoints have any form, a single file too.
        later = [own.path] if os.path.isfile(own.path) else entries(own.path)
    else:
        later = [own.folder(step) for step in own.steps() if last_checkpoint is None or step > last_checkpoint]
    if going_back or (later and not record["checkpoint_dir"]):
        rewind(folder, last_step or 0, aside)
    for entry in reversed(later):
        make_private_folder(aside)
        entry.rename(aside / entry.name)
    if is_ours and last_checkpoint is not None and own.named() != last_checkpoint:
        own.name(last_checkpoint)
    elif is_ours and last_checkpoint is None and own.path.is_dir():
        own.tracker.unlink(missing_ok=True)  # VERL fails on an empty one.
    return [entry.name for entry in later if entry != own.tracker]


def live_runs_using(checkpoints: str) -> list[Status]:
    """Return the status of each of this user's runs that is queued or running, and saves there."""
    return _live(_runs_using(checkpoints))


def rival_for(folder: RunFolder, checkpoints: str) -> RunFolder | None:
    """Return a run that saves there now, or a point of the same sweep that has. Each would load the other's."""
    own = folder.path.resolve()
    others = {it: record for it, record in _runs_using(checkpoints).items() if it.path.resolve() != own}
    for other, record in others.items():
        if other.path.parent == own.parent and is_sweep(own.parent) and attempts_that_saved(record):
            return other
    started = {it: record for it, record in others.items() if record["state"] == "running" and _has_begun(record)}
    return next((it for it in started if _live({it: started[it]})), None)


def _runs_using(checkpoints: str) -> dict[RunFolder, Record]:
    records = known_records()
    return {it: its for it, its in records.items() if os.path.realpath(checkpoints_of(it, its).path) == checkpoints}


def _has_begun(record: Record) -> bool:
    """Of two that start at once, the one that names the folder later gives way."""
    return bool(record["attempts"]) and record["attempts"][-1].get("checkpoint_dir") == record["checkpoint_dir"]


def _live(records: dict[RunFolder, Record]) -> list[Status]:
    unfinished = [folder for folder, record in records.items() if not is_final(record)]
    return [status for status in statuses(unfinished, records, QUICK_S) if status["state"] not in ENDED]
