"""Which checkpoint a run's next attempt starts from, and setting aside what that leaves behind."""

from __future__ import annotations

import os
from pathlib import Path

from rdma_launch.files import entries
from rdma_launch.run.checkpoints import Checkpoints
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.metrics import rewind
from rdma_launch.run.record import Record
from rdma_launch.run.writing import make_private_folder

FOLDER_KEY, MODE_KEY, PATH_KEY = "trainer.default_local_dir", "trainer.resume_mode", "trainer.resume_from_path"


def checkpoint_to_load(mode: object, path: object, folder: str | None, sft: bool) -> Path | None:
    """Return the checkpoint that VERL loads, given the values of those three keys."""
    if isinstance(path, str) and (mode == "resume_path" or (sft and mode == "auto")):
        return Path(os.path.abspath(path))
    if mode == "auto" and folder and (step := Checkpoints(Path(folder)).named()) is not None:
        return Checkpoints(Path(folder)).folder(step)
    return None


def users_folder(folder: RunFolder, checkpoints: str | Path) -> str | None:
    """Return the real path of a checkpoint folder of the user's own, or None for the one in the run folder."""
    real = os.path.realpath(checkpoints)
    return None if real == os.path.join(os.path.realpath(folder.path), folder.checkpoints.name) else real


def checkpoints_of(folder: RunFolder, noted: Record) -> Checkpoints:
    """Return the checkpoints of a run's record, or of one of its attempts."""
    return Checkpoints(Path(noted.get("checkpoint_dir") or folder.checkpoints))


def attempts_that_saved(record: Record) -> list[Record]:
    """Return those since the run last went back. What earlier ones saved after that point no longer counts."""
    return [it for it in record["attempts"][record["began_with"] - 1 :] if it.get("checkpoint_step") is not None]


def newest_checkpoint(folder: RunFolder, record: Record) -> Path | None:
    """Return the newest checkpoint that this run saved. The user may have moved it to the job's present folder."""
    saving = attempts_that_saved(record)
    for checkpoints in (checkpoints_of(folder, noted) for noted in ([saving[-1], record] if saving else [{}])):
        if (step := checkpoints.newest()) is not None:
            return checkpoints.folder(step)
    return None


def clear_the_way(folder: RunFolder, record: Record, attempt: int, of_verl: bool) -> list[str]:
    """Move to `superseded/` what the attempt would write over, and return the names. It is safe to repeat."""
    own, aside, going_back = Checkpoints(folder.checkpoints), folder.superseded(attempt), record["going_back"]
    is_ours = users_folder(folder, own.path) is None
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
