"""Why each of VERL's keys has the value that a run gave it, as a report shows it.

When the launcher learns to add a key, give it a reason here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from rdma_launch.plan import Plan

_GIVEN = "set by the job file"
# The first pattern that matches a key which the launcher added.
_REASONS = {
    r".*\.(nnodes|n_gpus_per_node)": "follows `nodes` and `gpus_per_node`",
    r"trainer\.logger": "with the logger that the kit reads",
    r".*\.save_freq": "so that the last step is saved, and with `retries` a retry has a checkpoint",
    r"data\.seed": "so that every attempt trains on the same part of the data",
    r"trainer\.total_epochs": "so that `trainer.total_training_steps` ends the run",
    r"trainer\.resume_mode": "the run goes on from its own checkpoint",
    r"trainer\.default_local_dir|hydra\.run\.dir": "in the run folder, so that runs never share it",
    r"trainer\.experiment_name": "follows `name`",
    r"trainer\.checkpoint_callback_class|rdma_launch\..*": "loads and sets up the kit's plug-in",
    r".*\.rollout\.(name|tensor_model_parallel_size)": "the rollout engine for this device",
    r".*\.((param_)?dtype|strategy|use_remove_padding|attn_implementation)|trainer\.device": "for training on the CPU",
    r".*(num_workers|num_data_storage_units)": "fewer helper processes, on the CPU",
    r".*": "added by the launcher",
}


class Setting(NamedTuple):
    """Holds a setting of a run, with the reason for its value."""

    name: str
    value: str
    reason: str


def explain_overrides(plan: Plan, changed: Mapping[str, str | None]) -> list[Setting]:
    """Return the plan's overrides with their reasons, the user's own first.

    `changed` is how the node fitted the overrides to its VERL. None there leaves one out.
    """
    given = set(plan.verl_given) - {"trainer.resume_mode"}.intersection(changed)
    settings = []
    for key, text in {**plan.verl_overrides, **changed}.items():
        if text:
            value = text.partition("=")[2] if "=" in text else "(removed)"
            reason = _GIVEN if key in given else next(why for it, why in _REASONS.items() if re.fullmatch(it, key))
            settings.append(Setting(key, value[1:-1] if re.fullmatch("'[^']*'", value) else value, reason))
    return sorted(settings, key=lambda setting: setting.reason != _GIVEN)
