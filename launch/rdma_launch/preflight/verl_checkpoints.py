"""What a job's config says about checkpoints, and the overrides that make a later attempt go on from the run's own."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rdma_launch.run.checkpoints import Checkpoints, step_of
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.plan import Plan
from rdma_launch.run.starting_point import FOLDER_KEY, MODE_KEY, PATH_KEY, checkpoint_to_load

_SAVE_KEY = "trainer.save_freq"


def fit_checkpoints(plan: Plan, overrides: Mapping[str, str], value: Callable[[str], Any]) -> dict[str, Any]:
    """Return the overrides to run with, and the settings that the supervisor needs. `value` reads the config."""
    sft = plan.runner == "torchrun"
    folder = os.path.abspath(stated) if isinstance(stated := value(FOLDER_KEY), str) else None
    starts_from = checkpoint_to_load(value(MODE_KEY), value(PATH_KEY), folder, sft)
    added = {}
    # The job's own keys say how the run begins, and one that has a checkpoint has begun.
    if plan.resume_from and value(MODE_KEY) is not None and not _leads_on(starts_from, Path(plan.resume_from), folder):
        starts_from = Path(plan.resume_from)
        added = {MODE_KEY: f"++{MODE_KEY}=resume_path", PATH_KEY: f"++{PATH_KEY}={_quoted(plan.resume_from)}"}
    keep_key = "trainer.max_ckpt_to_keep" if sft else "trainer.max_actor_ckpt_to_keep"
    keep, every = value(keep_key), value(_SAVE_KEY)
    is_ours = _SAVE_KEY in overrides and _SAVE_KEY not in plan.verl_given
    never = isinstance(every, int) and every <= 0 and not plan.retries
    settings = {
        "folder": folder,
        "starts_from": starts_from and str(starts_from),
        "saves": not (never or value("trainer.val_only") is True),
        # Anything but a number, such as SFT's `after_each_epoch`, may ask for any step.
        "users_save_freq": None if is_ours else every if isinstance(every, int) else 1,
        "async_save": value("actor_rollout_ref.actor.checkpoint.async_save") is True,
        "keep": keep if isinstance(keep, int) and keep > 0 else None,
        "keeps_all": keep_key in plan.verl_given and not (isinstance(keep, int) and keep > 0),
    }
    return {"overrides": {**overrides, **added}, "checkpoints": settings}


def value_in_overrides(plan: Plan, key: str) -> Any:
    """Stand in for a config that cannot be read, with the plain values that the job gives."""
    if key not in plan.verl_given:
        return {FOLDER_KEY: str(RunFolder(Path(plan.run_dir)).checkpoints), MODE_KEY: "unknown"}.get(key)
    text = plan.verl_overrides[key].partition("=")[2]
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lstrip("-").isdecimal():
        return int(text)
    return text.strip("'") if text.startswith("'") and "${" not in text and "\\" not in text else None


def _leads_on(loaded: Path | None, newest: Path, folder: str | None) -> bool:
    """Say whether VERL, left to itself, loads the run's newest checkpoint. It may know of a later one than we do."""
    if loaded is None or os.path.realpath(loaded.parent) != os.path.realpath(newest.parent):
        return False
    step, known = step_of(loaded) or 0, step_of(newest) or 0
    return step == known or (step > known and folder is not None and Checkpoints(Path(folder)).named() == step)


def _quoted(path: str) -> str:
    return "'" + path.replace("'", "\\'").replace("${", "\\${") + "'"
