"""The Hydra program that a `verl` job runs, and its config: the job file's `entry` and `config`."""

from __future__ import annotations

import os
from dataclasses import dataclass

from rdma_launch.job.load import LoadedJob

PPO_MODULE = "verl.trainer.main_ppo"
SFT_MODULE = "rdma_launch.verl_plugin.sft"
STOCK_SFT_MODULE = "verl.trainer.sft_trainer"


@dataclass(frozen=True)
class Program:
    """A module or a file, with the config that replaces its own. Paths are absolute."""

    module: str | None = None
    file: str | None = None
    config_folder: str | None = None
    config_name: str | None = None

    @property
    def arguments(self) -> list[str]:
        """What Python is given ahead of the overrides."""
        # Started by its own name, VERL's SFT trainer would turn NCCL's log off.
        module = SFT_MODULE if self.module == STOCK_SFT_MODULE else self.module
        words = ["-m", module] if module else [str(self.file)]
        if self.config_folder:
            words.append(f"--config-path={self.config_folder}")
        if self.config_name:
            words.append(f"--config-name={self.config_name}")
        return words

    @property
    def config_file(self) -> str | None:
        return os.path.join(self.config_folder, f"{self.config_name}.yaml") if self.config_folder else None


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
