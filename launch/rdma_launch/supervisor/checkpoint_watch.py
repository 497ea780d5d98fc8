"""Follows the checkpoints of a VERL trainer that does not load the plug-in, by VERL's tracker file."""

from __future__ import annotations

import shutil
from pathlib import Path

from rdma_launch.files import read_count
from rdma_launch.processes import in_background
from rdma_launch.run.checkpoints import Checkpoints

_KEPT = 2


class CheckpointWatch:
    """With `prunes`, only the newest two stay. That is for the checkpoints that the kit itself asked for."""

    def __init__(self, folder: Path, resumes: bool, prunes: bool) -> None:
        self._checkpoints, self._prunes = Checkpoints(folder), prunes
        at_the_start = self._named()
        self._resumed = at_the_start if resumes else None
        # A step that the tracker never named may have been cut off, even where it names a later one now.
        self._whole = [] if at_the_start is None else [at_the_start]

    def take_resumed(self) -> int | None:
        """Return the step that the trainer began from, the first time that this is called."""
        step, self._resumed = self._resumed, None
        return step

    def newly_saved(self) -> int | None:
        """Return the step that was saved since the last call, if one was."""
        step = self._named()
        if step is None or step in self._whole[-1:]:
            return None
        self._whole = [*(it for it in self._whole if it < step), step]
        if self._prunes and len(self._whole) >= _KEPT:
            # Removing a large one takes long, and the supervisor must go on listening.
            in_background(self._remove_before, self._whole[-_KEPT])
        return step

    def _named(self) -> int | None:
        step = read_count(self._checkpoints.tracker)
        return step if step in self._checkpoints.steps() else None

    def _remove_before(self, oldest_kept: int) -> None:
        for step in self._checkpoints.steps():
            if step < oldest_kept:
                shutil.rmtree(self._checkpoints.folder(step), ignore_errors=True)
