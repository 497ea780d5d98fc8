"""A checkpoint folder of the user's own: what it holds already, and who else saves there."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rdma_launch.errors import name_some
from rdma_launch.findings import Finding
from rdma_launch.job.checkpoint_folder import first_checkpoint, saves, stated_folder
from rdma_launch.job.entry import stated_keys
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.verl import text_of
from rdma_launch.protocol import CheckpointSettings
from rdma_launch.run.checkpoints import live_runs_using
from rdma_launch.site_file import Site
from rdma_launch.verl.checkpoints import FOLDER_KEY, MODE_KEY, PATH_KEY, Checkpoints, step_of

_ANOTHER_FOLDER = f"give another `{FOLDER_KEY}`, or leave that key to the launcher"


def checkpoint_problems(
    loaded: LoadedJob, site: Site, composed: CheckpointSettings | None, is_new: bool, in_a_sweep: bool
) -> Iterator[Finding]:
    """`composed` has the settings as the job's own Python read them, where it could be asked."""
    if loaded.job.verl is None:
        return
    keys = stated_keys(loaded)
    if text_of(loaded.verl, PATH_KEY) and loaded.job.runner == "ray" and text_of(keys, MODE_KEY) != "resume_path":
        message = f"VERL ignores `{PATH_KEY}`, since `{MODE_KEY}` is not `resume_path`"
        yield loaded.verl[PATH_KEY].value.place.problem(message, f"Set `{MODE_KEY}: resume_path`, or remove the path.")
    folder, start = stated_folder(loaded, site), first_checkpoint(loaded, site)
    if in_a_sweep and folder != stated_folder(loaded, site, name="another"):
        return  # Each point gets a name of its own later.
    if composed and composed.folder and not composed.folder.startswith("/run-folder/"):
        folder, start = os.path.realpath(composed.folder), composed.starts_from and Path(composed.starts_from)
    if not folder:
        return
    place = keys[FOLDER_KEY].value.place if FOLDER_KEY in keys else loaded.place("verl")
    if saves(loaded) and (live := live_runs_using(folder)):
        message = f"the run {live[0]['run_dir']} is {live[0]['state']}, and keeps its checkpoints in {folder} too"
        # A chain of jobs is meant to hand on its checkpoints. Should the two meet after all, the later one stops.
        severity = "warning" if "dependency" in loaded.job.sbatch else "error"
        yield place.problem(message, f"Wait for its end, or {_ANOTHER_FOLDER}.", severity)
    if not is_new:
        return
    if start and os.path.realpath(start.parent) == folder and text_of(keys, MODE_KEY) != "resume_path":
        message = f"this new run will go on from the checkpoint of step {step_of(start)} in {folder}"
        yield place.problem(message, f"To start afresh, {_ANOTHER_FOLDER}.", "warning")
    if saves(loaded) and (later := later_checkpoints(Path(folder), start)):
        asked = composed.users_save_freq is not None if composed else "trainer.save_freq" in keys
        message = f"this run may write over {name_some(later)} in {folder}"
        yield place.problem(message, f"Move them away, or {_ANOTHER_FOLDER}.", "warning" if asked else "error")


def later_checkpoints(folder: Path, start: Path | None) -> list[str]:
    """Return the names of the whole checkpoints that a run which begins at `start` would reach again."""
    checkpoints, first = Checkpoints(folder), (start and step_of(start)) or 0
    return [
        checkpoints.folder(step).name for step in checkpoints.steps() if step > first and checkpoints.is_whole(step)
    ]
