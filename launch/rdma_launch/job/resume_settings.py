"""Which changes a resumed job can make to its settings, given the checkpoint that it goes on from.

The plug-in applies the optimizer's settings and the order of the data. The rest is refused here.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rdma_launch.errors import LaunchError, Problem
from rdma_launch.job.entry import stated_keys
from rdma_launch.job.hydra import Overrides, render
from rdma_launch.job.load import LoadedJob, load_job
from rdma_launch.job.source import Value
from rdma_launch.job.verl import count_of, text_of, verl_launch
from rdma_launch.preflight.verl_fit import EPOCHS_KEY, STEPS_KEY
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.metrics import last_step
from rdma_launch.run.record import Record, read_record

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
    """Keys that a checkpoint decides, what it holds that does so, and which of its `load_contents` that is."""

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


def settled_for(folder: RunFolder, loaded: LoadedJob, checkpoint: Path | None) -> LoadedJob:
    """Return what `settled` makes of the job for this run. `checkpoint` is the one that will be loaded, if any."""
    if loaded.job.verl is None or checkpoint is None:
        return settled(loaded, loaded, None, finished=False)
    record, step, logged = read_record(folder), _step_of(checkpoint), last_step(folder)
    finished = record["state"] == "completed" and (not logged or logged["step"] <= step)
    return settled(job_that_saved(folder, record, step, loaded.folder), loaded, checkpoint, finished)


def advice_for(folder: RunFolder) -> str:
    """Return how to get more out of a run that has completed."""
    logged = last_step(folder)
    return advice_to_train_on(load_job(folder.job, defaults=False), logged["step"] if logged else None)


def settled(old: LoadedJob, new: LoadedJob, checkpoint: Path | None, finished: bool) -> LoadedJob:
    """Return the job to resume, or refuse a change that would not take effect.

    `old` is the job that saved the checkpoint, and `finished` says that the run completed with this very checkpoint.
    """
    if new.job.verl is None:
        return new
    new = _with_the_steps_deciding(new)
    if checkpoint is None or old.job.verl is None:
        return new
    before, after = stated_keys(old), stated_keys(new)
    changed = [key for key in {**before, **after} if _meaning(key, before, old) != _meaning(key, after, new)]
    problems = [
        *_overridden(changed, new, checkpoint),
        *_lacking_a_critic(changed, new, checkpoint),
        *_other_workers(new, checkpoint),
        *_nothing_to_train(changed, old, new, checkpoint, finished),
    ]
    if problems:
        raise LaunchError(*problems)
    return replace(new, changed_since_checkpoint=tuple(changed))


def job_that_saved(folder: RunFolder, record: Record, step: int, workdir: Path) -> LoadedJob:
    """Return the job of the attempt that saved this step. Each `resume` leaves the job so far with the last attempt."""
    attempts = record["attempts"]
    savers = [
        it["number"] for it in attempts if (it.get("resumed_step") or 0) < step <= (it.get("checkpoint_step") or 0)
    ]
    since = range(savers[-1], len(attempts) + 1) if savers else ()
    kept = (folder.attempt(number) / folder.job.name for number in since)
    return replace(load_job(next(filter(Path.exists, kept), folder.job), defaults=False), folder=workdir)


def advice_to_train_on(loaded: LoadedJob, reached: int | None) -> str:
    """Return what to add to `resume` so that a run which has reached its end does more."""
    if loaded.job.verl is None:
        return "To run it again with a change, add --set KEY=VALUE."
    if any(key == _SAMPLES_KEY or key.startswith("async_training.") for key in stated_keys(loaded)):
        return f"To train on, raise `{_SAMPLES_KEY}` and `{EPOCHS_KEY}` with --set."
    return f"To train on, add --set verl.{STEPS_KEY}=N" + (f", with N above {reached}." if reached else ".")


def _with_the_steps_deciding(loaded: LoadedJob) -> LoadedJob:
    """A last step that `--set` gives replaces the job's `total_epochs`, which could end the run before it."""

    def is_set_now(key: str) -> bool:
        return text_of(loaded.verl, key) is not None and loaded.verl[key].value.place.file.startswith("--set")

    if not is_set_now(STEPS_KEY) or is_set_now(EPOCHS_KEY) or EPOCHS_KEY not in loaded.verl:
        return loaded
    section = loaded.source.find("verl")
    assert isinstance(loaded.source.content, dict) and isinstance(section.content, dict)
    # `--set` has made every key under `verl` a dotted one.
    rest = {key: value for key, value in section.content.items() if key.lstrip("+~") != EPOCHS_KEY}
    source = replace(loaded.source, content={**loaded.source.content, "verl": replace(section, content=rest)})
    return replace(loaded, source=source, verl={key: it for key, it in loaded.verl.items() if key != EPOCHS_KEY})


def _meaning(key: str, keys: Overrides, loaded: LoadedJob) -> object:
    """Return a value in a form that is the same for 1e-2 and 0.01, for two paths to one file, and for [a] and a."""

    def plain(value: Value) -> object:
        if isinstance(value.content, list):
            items = list(map(plain, value.content))
            return items[0] if len(items) == 1 else items
        if not isinstance(value.content, str) or value.null:
            return None if value.null else render(value)
        if key.endswith(("path", "_files")):
            return os.path.realpath(loaded.folder / os.path.expanduser(value.content))
        with contextlib.suppress(ValueError):
            return repr(float(value.content))
        return value.content.lower()

    return plain(keys[key].value) if key in keys else None


def _overridden(changed: list[str], new: LoadedJob, checkpoint: Path) -> Iterator[Problem]:
    keys, sft = stated_keys(new), new.job.runner == "torchrun"
    for key in changed:
        if key.startswith("critic.") and not (checkpoint / "critic").exists():
            continue
        role = "" if sft else "critic." if key.startswith("critic.") else "actor_rollout_ref.actor."
        loads = keys.get(f"{role}checkpoint.load_contents")
        for held in _HELD:
            is_loaded = not (held.part and loads) or held.part in str(loads) or "${" in str(loads)
            if re.fullmatch(held.keys, key) and is_loaded and (sft or not held.only_for_sft):
                fix = _NEW_RUN + (_MOVED if key.endswith(("path", "_files")) else "")
                yield _problem(new, key, f"`{key}` cannot change, since {checkpoint.name} holds {held.what}", fix)
        from_the_checkpoint = f"{role}optim.use_checkpoint_opt_param_scheduler"
        if re.fullmatch(_SCHEDULED, key) and (text_of(keys, from_the_checkpoint) or "").lower() == "true":
            message = f"`{key}` cannot change while `{from_the_checkpoint}` takes the schedule from the checkpoint"
            yield _problem(new, key, message, f"Add --set verl.{from_the_checkpoint}=false.")
    if _BATCH_KEY in changed and not text_of(keys, STEPS_KEY):
        message = f"with another `{_BATCH_KEY}`, VERL would miscount the epochs that {checkpoint.name} has trained"
        yield _problem(new, _BATCH_KEY, message, f"Name the last step too, with --set verl.{STEPS_KEY}=N.")


def _lacking_a_critic(changed: list[str], new: LoadedJob, checkpoint: Path) -> Iterator[Problem]:
    keys = stated_keys(new)
    enabled = text_of(keys, "critic.enable")
    needs_one = enabled.lower() == "true" if enabled else text_of(keys, "algorithm.adv_estimator") == "gae"
    key = next((it for it in ("critic.enable", "algorithm.adv_estimator") if it in changed), None)
    if key and needs_one and not (checkpoint / "critic").exists():
        yield _problem(new, key, f"`{key}` turns the critic on, and {checkpoint.name} has none", _NEW_RUN)


def _other_workers(new: LoadedJob, checkpoint: Path) -> Iterator[Problem]:
    shards = (it.name for folder in (checkpoint / "actor", checkpoint) for it in folder.glob("model_world_size_*"))
    saved_for = next((int(found[1]) for it in shards if (found := re.match(r"model_world_size_([0-9]+)_", it))), None)
    if saved_for is not None and (now := verl_launch(new, RunFolder(checkpoint)).world_size) != saved_for:
        message = f"the checkpoint is sharded for {saved_for} worker(s), and the job would have {now}"
        yield Problem(message, "Keep `nodes` x `gpus_per_node` as it was.")


def _nothing_to_train(
    changed: list[str], old: LoadedJob, new: LoadedJob, checkpoint: Path, finished: bool
) -> Iterator[Problem]:
    keys, step = stated_keys(new), _step_of(checkpoint)
    if (text_of(keys, "trainer.val_only") or "").lower() == "true" or _SAMPLES_KEY in changed:
        return
    if text_of(keys, STEPS_KEY):
        last = count_of(keys, STEPS_KEY, step + 1)
        key, is_over = STEPS_KEY, last < step or (last == step and finished)
    else:
        # Only the trainer knows how long an epoch is, and a program of the user's own may count in other ways.
        more_epochs = count_of(keys, EPOCHS_KEY, 1) > count_of(stated_keys(old), EPOCHS_KEY, 0)
        asks_for_more = STEPS_KEY in changed or (EPOCHS_KEY in changed and more_epochs)
        key, is_over = EPOCHS_KEY, finished and not asks_for_more and not new.job.entry
    if is_over:
        message = f"nothing is left to train: the checkpoint is of step {step}, and `{key}` asks for no more"
        yield _problem(new, key, message, advice_to_train_on(new, step))


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("_")[2])


def _problem(loaded: LoadedJob, key: str, message: str, fix: str) -> Problem:
    return (loaded.verl[key].value.place if key in loaded.verl else loaded.place("verl")).problem(message, fix)
