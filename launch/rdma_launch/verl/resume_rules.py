"""Which changes a resumed job can make to VERL's keys, given the checkpoint that it goes on from.

The plug-in applies the optimizer's settings and the order of the data. The rest is refused here.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rdma_launch.errors import LaunchError
from rdma_launch.findings import Finding
from rdma_launch.util.values import Value
from rdma_launch.verl import EPOCHS_KEY, STEPS_KEY
from rdma_launch.verl.checkpoints import step_of
from rdma_launch.verl.job import VerlJob
from rdma_launch.verl.overrides import Overrides, count_of, is_true, render, text_of

# VERL's fully asynchronous program counts these in place of steps.
_SAMPLES_KEY = "rollout.total_rollout_steps"
_BATCH_KEY = "data.train_batch_size"
_NEW_RUN = "Leave it as it was, or add --from-scratch. To keep what was learned, export the model for a new run."
_MOVED = " If it has only moved, leave a link at its old path."
_ROLE = r"(actor_rollout_ref\.actor\.|critic\.)?"
_ENGINE = r"(actor_rollout_ref\.actor\.|critic\.(model\.)?)?(fsdp_config|fsdp|megatron|veomni|engine)\."
_MODEL = r"(actor_rollout_ref\.|critic\.)?model\."
_OPTIMIZER = rf"{_ROLE}optim\."


@dataclass(frozen=True)
class _Held:
    """Names keys that a checkpoint decides, what it holds that does so, and which of its `load_contents` that is."""

    keys: str
    what: str
    part: str | None = None
    only_for_sft: bool = False


_HELD = (
    _Held(rf"{_MODEL}(path|lora_adapter_path|lora\.adapter_path)|{_ENGINE}dist_checkpointing_path", "weights", "model"),
    _Held(
        rf"{_MODEL}(lora_rank|target_parameters|lora\.(type|rank)|(lora\.)?(target|exclude)_modules)",
        "weights in their old shapes",
        "model",
    ),
    _Held(rf"model_engine|engine|{_ROLE}strategy|{_ENGINE}(strategy|fsdp_size)", "shards in their old layout"),
    _Held(
        rf"{_OPTIMIZER}(optimizer(_impl)?|override_optimizer_config\.(amsgrad|fused|capturable|differentiable))",
        "the old optimizer's state",
        "optimizer",
    ),
    _Held(rf"{_ENGINE}seed", "the state of the random numbers", "extra"),
    _Held(r"data\.(train_files|train_max_samples)", "a position in the old data"),
    _Held(r"data\.(dataloader_)?num_workers", "the state of each of the data loader's workers"),
    _Held(rf"data\.(seed|shuffle)|{_ENGINE}\w+_parallel_size", "each rank's position in the old data", None, True),
)
# With Megatron's `use_checkpoint_opt_param_scheduler`.
_SCHEDULED = rf"{_OPTIMIZER}(lr|min_lr|lr_warmup_steps(_ratio)?|lr_decay_(steps|style)|weight_decay(_incr_style)?)"


def checked_changes(before: Overrides, job: VerlJob, checkpoint: Path, is_own: bool, finished: bool) -> tuple[str, ...]:
    """Return the keys that the job has changed. Raise LaunchError if one would not take effect.

    `before` has the keys with which the run saved the checkpoint, if that is its own. Another run's may have needed
    just the change that is made now. `finished` says that the run completed with this very checkpoint.
    """
    changed = [key for key in job.stated if _meaning(key, before, job.folder) != _meaning(key, job.stated, job.folder)]
    problems = [
        *_overridden(changed if is_own else [], job, checkpoint),
        *_lacking_a_critic(changed, job, checkpoint),
        *_other_workers(job, checkpoint),
        *_nothing_to_train(changed, before, job, step_of(checkpoint) or 0, finished),
    ]
    if problems:
        raise LaunchError(*problems)
    return tuple(changed)


def advice_to_train_on(job: VerlJob, reached: int | None) -> str:
    """Return what to add to `resume` so that a run which has reached its end does more."""
    if any(key == _SAMPLES_KEY or key.startswith("async_training.") for key in job.stated):
        return f"To train on, raise `{_SAMPLES_KEY}` and `{EPOCHS_KEY}` with --set."
    return f"To train on, add --set verl.{STEPS_KEY}=N" + (f", with N above {reached}." if reached else ".")


def _meaning(key: str, keys: Overrides, job_folder: Path) -> object:
    """Return a value in a form that is the same for 1e-2 and 0.01, for two paths to one file, and for [a] and a."""

    def plain(value: Value) -> object:
        if isinstance(value.content, list):
            items = list(map(plain, value.content))
            return items[0] if len(items) == 1 else items
        if not isinstance(value.content, str) or value.null:
            return None if value.null else render(value)
        if key.endswith(("path", "_files")):
            return os.path.realpath(job_folder / os.path.expanduser(value.content))
        with contextlib.suppress(ValueError):
            return repr(float(value.content))
        return value.content.lower()

    return plain(keys[key].value) if key in keys else None


def _overridden(changed: list[str], job: VerlJob, checkpoint: Path) -> Iterator[Finding]:
    keys, sft = job.stated, job.is_sft
    for key in changed:
        if key.startswith("critic.") and not (checkpoint / "critic").exists():
            continue
        role = "" if sft else "critic." if key.startswith("critic.") else "actor_rollout_ref.actor."
        loads = keys.get(f"{role}checkpoint.load_contents")
        for held in _HELD:
            is_loaded = not (held.part and loads) or held.part in str(loads) or "${" in str(loads)
            if re.fullmatch(held.keys, key) and is_loaded and (sft or not held.only_for_sft):
                fix = _NEW_RUN + (_MOVED if key.endswith(("path", "_files")) else "")
                yield job.problem(key, f"`{key}` cannot change, since {checkpoint.name} holds {held.what}", fix)
        from_the_checkpoint = f"{role}optim.use_checkpoint_opt_param_scheduler"
        if re.fullmatch(_SCHEDULED, key) and is_true(keys, from_the_checkpoint):
            message = f"`{key}` cannot change while `{from_the_checkpoint}` takes the schedule from the checkpoint"
            yield job.problem(key, message, f"Add --set verl.{from_the_checkpoint}=false.")
    if _BATCH_KEY in changed and not text_of(keys, STEPS_KEY):
        message = f"with another `{_BATCH_KEY}`, VERL would miscount the epochs that {checkpoint.name} has trained"
        yield job.problem(_BATCH_KEY, message, f"Name the last step too, with --set verl.{STEPS_KEY}=N.")


def _lacking_a_critic(changed: list[str], job: VerlJob, checkpoint: Path) -> Iterator[Finding]:
    enabled = text_of(job.stated, "critic.enable")
    needs_one = enabled.lower() == "true" if enabled else text_of(job.stated, "algorithm.adv_estimator") == "gae"
    key = next((it for it in ("critic.enable", "algorithm.adv_estimator") if it in changed), None)
    if key and needs_one and not (checkpoint / "critic").exists():
        yield job.problem(key, f"`{key}` turns the critic on, and {checkpoint.name} has none", _NEW_RUN)


def _other_workers(job: VerlJob, checkpoint: Path) -> Iterator[Finding]:
    shards = (it.name for folder in (checkpoint / "actor", checkpoint) for it in folder.glob("model_world_size_*"))
    saved_for = next((int(found[1]) for it in shards if (found := re.match(r"model_world_size_([0-9]+)_", it))), None)
    if saved_for is not None and (now := job.pools[0].gpus) != saved_for:
        message = f"the checkpoint is sharded for {saved_for} worker(s), and the job would have {now}"
        yield Finding(message, "Keep `nodes` x `gpus_per_node` as it was.")


def _nothing_to_train(
    changed: list[str], before: Overrides, job: VerlJob, step: int, finished: bool
) -> Iterator[Finding]:
    keys = job.stated
    if is_true(keys, "trainer.val_only") or _SAMPLES_KEY in changed:
        return
    if text_of(keys, STEPS_KEY):
        last = count_of(keys, STEPS_KEY, step + 1)
        key, is_over = STEPS_KEY, last < step or (last == step and finished)
    else:
        # Only the trainer knows how long an epoch is, and a program of the user's own may count in other ways.
        more_epochs = count_of(keys, EPOCHS_KEY, 1) > count_of(before, EPOCHS_KEY, 0)
        asks_for_more = STEPS_KEY in changed or (EPOCHS_KEY in changed and more_epochs)
        key, is_over = EPOCHS_KEY, finished and not asks_for_more and not job.entry
    if is_over:
        message = f"nothing is left to train: the checkpoint is of step {step}, and `{key}` asks for no more"
        yield job.problem(key, message, advice_to_train_on(job, step))
