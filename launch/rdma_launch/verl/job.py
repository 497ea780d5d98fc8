"""A job in the plain values that the rest of this package takes: its program, its keys and its size."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rdma_launch.findings import Finding
from rdma_launch.plan import PPO_MODULE, STOCK_SFT_MODULE, Program
from rdma_launch.util.files import absolute
from rdma_launch.util.values import Place, Value
from rdma_launch.verl import SAVE_KEY
from rdma_launch.verl.overrides import Overrides, is_true, text_of
from rdma_launch.verl.pools import Pool, pools_of

DATA_KEYS = ("data.train_files", "data.val_files")
_FILE_KEYS = (*DATA_KEYS, "data.custom_cls.path", "reward.custom_reward_function.path", "custom_reward_function.path")
_MODEL_KEYS = (
    "actor_rollout_ref.model.path",
    "critic.model.path",
    "reward.reward_model.model_path",
    "reward_model.model.path",
    "model.path",
)


@dataclass(frozen=True)
class Profiling:
    """Holds the job file's `profile`. None stands for all ranks."""

    tool: str
    steps: list[int]
    ranks: list[int] | None


@dataclass(frozen=True)
class VerlJob:
    """Holds all of a job that bears on VERL."""

    # The job file, for the places of findings, and the folder at which its paths start.
    source: Value
    folder: Path
    program: Program
    # The SFT trainer runs under torchrun, and every other on Ray.
    is_sft: bool
    # The job's `verl` keys, and those that its `config` file writes itself. Only VERL's Python can compose the rest.
    given: Overrides
    in_config: Overrides
    # The job file's keys of these names.
    name: str
    nodes: int
    gpus_per_node: int
    retries: int
    rdma: str
    preflight: bool
    reward_transport: str
    entry: str | None
    profile: Profiling | None

    @functools.cached_property
    def stated(self) -> Overrides:
        """The job's keys, over its config's."""
        # The trainer's counts follow the job, since a config that began as a copy of VERL's has VERL's.
        counts = ("trainer.nnodes", "trainer.n_gpus_per_node")
        return {**{key: it for key, it in self.in_config.items() if key not in counts}, **self.given}

    @functools.cached_property
    def pools(self) -> list[Pool]:
        """The trainer's pool comes first."""
        settings = {key: it.text for key, it in self.stated.items() if it.text is not None}
        return pools_of(settings, self.nodes, self.gpus_per_node, self.on_cpu)

    @property
    def on_cpu(self) -> bool:
        return self.gpus_per_node == 0 or text_of(self.given, "trainer.device") == "cpu"

    @property
    def saves(self) -> bool:
        never = text_of(self.stated, SAVE_KEY) in ("0", "-1") and not self.retries
        return not (never or is_true(self.stated, "trainer.val_only"))

    def problem(self, key: str, message: str, fix: str, severity: str = "error") -> Finding:
        """Return a finding that stands where the job gives this key of VERL's, or else at `verl`."""
        value = self.given[key].value if key in self.given else self.source.find("verl")
        return value.place.problem(message, fix, severity)


def program_of(entry: str | None, config: str | None, is_sft: bool, job_folder: Path) -> Program:
    """Return the Hydra program and the config that a job file's `entry` and `config` name."""
    entry = entry or (STOCK_SFT_MODULE if is_sft else PPO_MODULE)
    module, file = (None, absolute(entry, job_folder)) if entry.endswith(".py") else (entry, None)
    folder, name = None, config
    # VERL's own scripts give names with `.yaml` too, so the ending alone does not make a file.
    if name and name.endswith(".yaml") and ("/" in name or os.path.isfile(absolute(name, job_folder))):
        folder, name = os.path.split(absolute(name, job_folder))
    return Program(module, file, folder, name and name.removesuffix(".yaml"))


def named_files(overrides: Overrides) -> Iterator[tuple[str, str, Place]]:
    """Yield the key, the path and its place, for each file or folder that the job must be able to see."""
    for key in (key for key in (*_FILE_KEYS, *_MODEL_KEYS) if key in overrides):
        for item in overrides[key].value.as_list:
            path = item.content
            if not isinstance(path, str) or item.null or "${" in path or "://" in path:
                continue
            if key in _FILE_KEYS or path.startswith(("/", ".", "~")):  # Otherwise it may be a Hub id.
                yield key, path, item.place
