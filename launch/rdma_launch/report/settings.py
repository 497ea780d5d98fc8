"""The job's own settings and VERL's, each with its reason."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from typing import Any

from rdma_launch.plan import JOB_PYTHON
from rdma_launch.report.nodes import Setting
from rdma_launch.util.secrets import CARRIER_PREFIX, HIDDEN, Redactor, is_secret, mark, named_words

_GIVEN = "set by the job file"
# The first pattern that matches a key which the launcher added.
_VERL_REASONS = {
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


def job_settings(plan: dict[str, Any], queued: bool) -> list[Setting]:
    """Return what runs, and what Slurm was asked for. A run that was not queued asked for nothing."""
    own: dict[str, Any] = {
        name: plan[name] for name in ("nodes", "gpus_per_node", "runner", "rdma", "retries") if name in plan
    }
    if plan.get("command") and not plan.get("verl"):
        words = [_shown(option, word) for option, word in named_words(plan["command"])]
        own["command"] = shlex.join("python" if word == JOB_PYTHON else word for word in words)
    sbatch = plan.get("sbatch", {}) if queued and not plan.get("local") else {}
    asked = {name: value for name, value in sbatch.items() if name not in ("job-name", "nodes", "output", "open-mode")}
    return [
        *(Setting(name, str(value), "from the job file, or its default") for name, value in own.items()),
        *(Setting(f"--{name}", value or "", "asked of Slurm") for name, value in asked.items()),
    ]


def verl_settings(plan: dict[str, Any], changed: dict[str, str | None] | None = None) -> list[Setting]:
    """The user's own first. `changed` is how the node fitted the overrides to its VERL; None leaves one out."""
    given = set(plan.get("verl_given", ())) - {"trainer.resume_mode"}.intersection(changed or ())
    fitted = {**plan.get("verl_overrides", {}), **(changed or {})}
    plan = {"verl_overrides": {key: text for key, text in fitted.items() if text}}

    def reason(key: str) -> str:
        return _GIVEN if key in given else next(why for it, why in _VERL_REASONS.items() if re.fullmatch(it, key))

    settings = [Setting(key, _shown(key, value), reason(key)) for key, value in _verl_values(plan)]
    return sorted(settings, key=lambda setting: setting.reason != _GIVEN)


def _shown(name: str, value: str) -> str:
    """Return the value without a secret that 0.1.0 stored, and with one that is withheld named as in the job."""
    value = re.sub(rf"\$\{{oc\.env:{CARRIER_PREFIX}(\w+)\}}", lambda found: mark(found[1]), value)
    return HIDDEN if is_secret(name, value) else Redactor().text(value)


def _verl_values(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, text in plan.get("verl_overrides", {}).items():
        value = text.partition("=")[2] if "=" in text else "(removed)"
        yield key, value[1:-1] if re.fullmatch("'[^']*'", value) else value
