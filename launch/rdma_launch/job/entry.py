"""The Hydra program that a `verl` job runs, and its config: the job file's `entry` and `config`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from rdma_launch.errors import InputError
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.source import read_file
from rdma_launch.plan import PPO_MODULE, STOCK_SFT_MODULE, Program
from rdma_launch.verl.overrides import Overrides, flatten


def program_of(loaded: LoadedJob) -> Program:
    job = loaded.job

    def whole(path: str) -> str:
        return os.path.abspath(loaded.folder / os.path.expanduser(path))

    entry = job.entry or (STOCK_SFT_MODULE if job.runner == "torchrun" else PPO_MODULE)
    module, file = (None, whole(entry)) if entry.endswith(".py") else (entry, None)
    folder, name = None, job.config
    # VERL's own scripts give names with `.yaml` too, so the ending alone does not make a file.
    if name and name.endswith(".yaml") and ("/" in name or os.path.isfile(whole(name))):
        folder, name = os.path.split(whole(name))
    return Program(module, file, folder, name and name.removesuffix(".yaml"))


def stated_keys(loaded: LoadedJob) -> Overrides:
    """Return the job's `verl` keys, over what its config file itself says. Only VERL's Python can compose the rest."""
    written: Overrides = {}
    if file := program_of(loaded).config_file:
        # Hydra reads more than we do, and `check` asks it.
        with contextlib.suppress(InputError):
            root = read_file(Path(file))
            written = flatten(root) if isinstance(root.content, dict) else {}
    # The trainer's counts follow the job, since a config that began as a copy of VERL's has VERL's.
    counts = ("trainer.nnodes", "trainer.n_gpus_per_node")
    return {**{key: it for key, it in written.items() if key not in counts}, **loaded.verl}
