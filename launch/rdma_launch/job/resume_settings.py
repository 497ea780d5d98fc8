"""Finds the settings with which a run saved its checkpoint, for `verl/resume_rules.py` to compare a resume with."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from rdma_launch.errors import InputError
from rdma_launch.job.load import LoadedJob, load_job
from rdma_launch.job.source import read_file
from rdma_launch.run.checkpoints import users_folder
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.metrics import last_step
from rdma_launch.run.record import Record
from rdma_launch.verl.checkpoints import step_of
from rdma_launch.verl.overrides import EPOCHS_KEY, STEPS_KEY, Overrides, flatten, text_of
from rdma_launch.verl.resume_rules import advice_to_train_on, checked_changes


def settled_for(folder: RunFolder, record: Record, loaded: LoadedJob, checkpoint: Path | None) -> LoadedJob:
    """Return the job with its changes since `checkpoint` noted, or refuse one that would not take effect."""
    if not loaded.job.is_verl:
        return loaded
    loaded = with_the_steps_deciding(loaded)
    if checkpoint is None:
        return loaded
    step, logged = step_of(checkpoint) or 0, last_step(folder)
    saver = _attempt_that_saved(folder, record, checkpoint)
    # Each `resume` leaves the job so far with the last attempt.
    kept = (folder.attempt(it["number"]) / folder.job.name for it in record["attempts"][saver - 1 :] if saver)
    old = replace(load_job(next(filter(Path.exists, kept), folder.job), defaults=False), folder=loaded.folder)
    is_own = bool(saver) or users_folder(folder, checkpoint.parent) is None
    finished = is_own and record["state"] == "completed" and (not logged or logged["step"] <= step)
    before = {**old.verl_job.stated, **_last_config(folder, loaded), **old.verl}
    changed = checked_changes(before, loaded.verl_job, checkpoint, is_own, finished)
    return replace(loaded, changed_since_checkpoint=changed)


def advice_for(folder: RunFolder) -> str:
    """Return how to get more out of a run that has completed."""
    loaded, logged = load_job(folder.job, defaults=False), last_step(folder)
    if not loaded.job.is_verl:
        return "To run it again with a change, add --set KEY=VALUE."
    return advice_to_train_on(loaded.verl_job, logged["step"] if logged else None)


def with_the_steps_deciding(loaded: LoadedJob) -> LoadedJob:
    """Drop the job's `total_epochs` if `--set` gives a last step, since they could end the run before it."""

    def is_set_now(key: str) -> bool:
        return text_of(loaded.verl, key) is not None and loaded.verl[key].value.place.file.startswith("--set")

    if not is_set_now(STEPS_KEY) or is_set_now(EPOCHS_KEY) or EPOCHS_KEY not in loaded.verl:
        return loaded
    section = loaded.source.find("verl")
    # `--set` has made every key under `verl` a dotted one.
    rest = {key: value for key, value in section.as_mapping.items() if key.lstrip("+~") != EPOCHS_KEY}
    source = replace(loaded.source, content={**loaded.source.as_mapping, "verl": replace(section, content=rest)})
    return replace(loaded, source=source, verl={key: it for key, it in loaded.verl.items() if key != EPOCHS_KEY})


def _attempt_that_saved(folder: RunFolder, record: Record, checkpoint: Path) -> int:
    """Return its number, or 0 where none is known to have."""
    step, place = step_of(checkpoint) or 0, users_folder(folder, checkpoint.parent)
    for attempt in reversed(record["attempts"]):
        in_its_span = (attempt.get("resumed_step") or 0) < step <= (attempt.get("checkpoint_step") or 0)
        if in_its_span and attempt.get("checkpoint_dir") == place:
            return attempt["number"]
    return 0


def _last_config(folder: RunFolder, loaded: LoadedJob) -> Overrides:
    """Return what Hydra last composed, less its overrides: VERL's defaults, and a `config` file as that was then."""
    composed, own = folder.path / "hydra/.hydra/config.yaml", loaded.verl_job.program.config_file
    with contextlib.suppress(InputError, OSError):
        config, overrides = read_file(composed), read_file(composed.with_name("overrides.yaml"))
        if isinstance(config.content, dict) and isinstance(overrides.content, list):
            given = {str(it.content).lstrip("+~").partition("=")[0] for it in overrides.content}
            # A file that was not edited speaks for itself, whatever Hydra made of it.
            edited = own and os.path.getmtime(own) > os.path.getmtime(composed)
            keys = flatten(config).items()
            return {key: it for key, it in keys if key not in given and (edited or key in loaded.verl)}
    return {}
