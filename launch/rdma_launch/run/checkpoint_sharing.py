"""Which other runs keep their checkpoints in a folder. Two that share one load and overwrite each other's."""

from __future__ import annotations

import os

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.index import known_records
from rdma_launch.run.record import ENDED, Record, is_final
from rdma_launch.run.starting_point import attempts_that_saved, checkpoints_of
from rdma_launch.run.status import statuses
from rdma_launch.run.sweep import is_sweep
from rdma_launch.slurm.commands import QUICK_S


def live_runs_using(checkpoints: str) -> list[Record]:
    """Return the status of each of this user's runs that is queued or running, and saves there."""
    return _live(_runs_using(checkpoints))


def rival_for(folder: RunFolder, checkpoints: str) -> RunFolder | None:
    """Return a run that saves there now, or another point of the same sweep that has."""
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


def _live(records: dict[RunFolder, Record]) -> list[Record]:
    unfinished = [folder for folder, record in records.items() if not is_final(record)]
    return [status for status in statuses(unfinished, records, QUICK_S) if status["state"] not in ENDED]
