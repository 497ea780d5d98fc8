"""Where a job keeps its checkpoints, as far as that can be told without VERL."""

from __future__ import annotations

import os
import re
from pathlib import Path

from rdma_launch.job.entry import stated_keys
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.verl import text_of
from rdma_launch.site_file import Site
from rdma_launch.verl.checkpoints import FOLDER_KEY, MODE_KEY, PATH_KEY, checkpoint_to_load

_INNERMOST = re.compile(r"(?<!\\)\$\{ *([^${}]*?) *\}")
_OF_EACH_JOB = r"SLURM_(JOB_?ID|JOB_NAME|ARRAY_TASK_ID)|RDMA_LAUNCH_(RUN|CHECKPOINT)_DIR"
_DEEPEST = 16


def stated_folder(loaded: LoadedJob, site: Site, name: str | None = None) -> str | None:
    """Return the real path of the job's own `default_local_dir`. What cannot be filled in stays as `${...}`."""
    return _path(loaded, site, FOLDER_KEY, name)


def known_folder(loaded: LoadedJob, site: Site) -> str | None:
    """Return the stated folder of a job that saves, if all of its path is known."""
    folder = stated_folder(loaded, site)
    return folder if folder and "${" not in folder and saves(loaded) else None


def differs_by_job(folder: str) -> bool:
    return bool(re.search(rf"\$\{{ *(now:|oc\.env: *({_OF_EACH_JOB})\b)", folder))


def saves(loaded: LoadedJob) -> bool:
    keys = stated_keys(loaded)
    never = text_of(keys, "trainer.save_freq") in ("0", "-1") and not loaded.job.retries
    return not (never or (text_of(keys, "trainer.val_only") or "").lower() == "true")


def first_checkpoint(loaded: LoadedJob, site: Site) -> Path | None:
    """Return the checkpoint that the job's own keys make VERL load."""
    mode, sft = text_of(stated_keys(loaded), MODE_KEY) or "auto", loaded.job.runner == "torchrun"
    return checkpoint_to_load(mode, _path(loaded, site, PATH_KEY), stated_folder(loaded, site), sft)


def _path(loaded: LoadedJob, site: Site, key: str, name: str | None = None) -> str | None:
    keys = stated_keys(loaded) if loaded.job.verl is not None else {}
    if not (text := text_of(keys, key)):
        return None
    variables = {**os.environ, **site.env, **loaded.job.env}

    def filled_in(found: re.Match[str]) -> str:
        if not found[1].startswith("oc.env:"):
            other = f"trainer{found[1]}" if found[1].startswith(".") else found[1]
            default = name or loaded.job.name if other == "trainer.experiment_name" else found[0]
            return text_of(keys, other) or default
        variable, has_default, default = (it.strip(" '\"") for it in found[1].removeprefix("oc.env:").partition(","))
        if re.fullmatch(_OF_EACH_JOB, variable):
            return found[0]
        return variables.get(variable, default if has_default else found[0])

    for _ in range(_DEEPEST):
        if len(text) > 4096 or (filled := _INNERMOST.sub(filled_in, text)) == text:
            break
        text = filled
    return os.path.realpath(loaded.folder / text.replace("\0", ""))
