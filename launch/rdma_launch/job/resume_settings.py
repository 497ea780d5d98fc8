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

from rdma_launch.errors import InputError, LaunchError
from rdma_launch.findings import Finding
from rdma_launch.job.entry import program_of, stated_keys
from rdma_launch.job.load import LoadedJob, load_job
from rdma_launch.job.source import read_file
from rdma_launch.job.verl import count_of, job_pools, text_of
from rdma_launch.run.checkpoints import users_folder
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.metrics import last_step
from rdma_launch.run.record import Record
from rdma_launch.util.values import Value
from rdma_launch.verl.checkpoints import step_of
from rdma_launch.verl.fit import EPOCHS_KEY, STEPS_KEY
from rdma_launch.verl.overrides import Overrides, flatten, render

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


def settled_for(folder: RunFolder, record: Record, loaded: LoadedJob, checkpoint: Path | None) -> LoadedJob:
    """Return what `settled` makes of the job for this run. `checkpoint` is the one that will be loaded, if any."""
    if loaded.job.verl is None:
        return loaded
    loaded = with_the_steps_deciding(loaded)
    if checkpoint is None:
        return loaded
    step, logged = step_of(checkpoint) or 0, last_step(folder)
    saver = _attempt_that_saved(folder, record, checkpoint)
    # Each `resume` leaves the job so far with the last attempt.
    kept = (folder.attempt(it["number"]) / folder.job.name for it in record["attempts"][saver - 1 :] if saver)
    old = replace(load_job(next(filter(Path.exists, kept), folder.job), defaults=False), folder=loaded.folder)
    is_own = bool(saver) or users_folder(folder, checkpoint.parent) is None
    finished = is_own and record["state"] == "completed" and (not logged or logged["step"] <= step)
    return settled(
        {**stated_keys(old), **_last_config(folder, loaded), **old.verl}, loaded, checkpoint, is_own, finished
    )


def settled(before: Overrides, new: LoadedJob, checkpoint: Path, is_own: bool, finished: bool) -> LoadedJob:
    """Return the job with its changes noted, or refuse one that would not take effect.

    `before` has the keys with which the run saved the checkpoint, if that is its own. Another run's may have needed
    just the change that is made now. `finished` says that the run completed with this very checkpoint.
    """
    after = stated_keys(new)
    changed = [key for key in after if _meaning(key, before, new) != _meaning(key, after, new)]
    problems = [
        *_overridden(changed if is_own else [], new, checkpoint),
        *_lacking_a_critic(changed, new, checkpoint),
        *_other_workers(new, checkpoint),
        *_nothing_to_train(changed, before, new, step_of(checkpoint) or 0, finished),
    ]
    if problems:
        raise LaunchError(*problems)
    return replace(new, changed_since_checkpoint=tuple(changed))


def advice_for(folder: RunFolder) -> str:
    """Return how to get more out of a run that has completed."""
    logged = last_step(folder)
    return advice_to_train_on(load_job(folder.job, defaults=False), logged["step"] if logged else None)


def advice_to_train_on(loaded: LoadedJob, reached: int | None) -> str:
    """Return what to add to `resume` so that a run which has reached its end does more."""
    if loaded.job.verl is None:
        return "To run it again with a change, add --set KEY=VALUE."
    if any(key == _SAMPLES_KEY or key.startswith("async_training.") for key in stated_keys(loaded)):
        return f"To train on, raise `{_SAMPLES_KEY}` and `{EPOCHS_KEY}` with --set."
    return f"To train on, add --set verl.{STEPS_KEY}=N" + (f", with N above {reached}." if reached else ".")


def with_the_steps_deciding(loaded: LoadedJob) -> LoadedJob:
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


def _attempt_that_saved(folder: RunFolder, record: Record, checkpoint: Path) -> int:
    """Return its number, or 0 where none is known to have."""
    step, place = step_of(checkpoint) or 0, users_folder(folder, checkpoint.parent)
    for attempt in reversed(record["attempts"]):
        in_its_span = (attempt.get("resumed_step") or 0) < step <= (attempt.get("checkpoint_step") or 0)
        if in_its_span and attempt.get("checkpoint_dir") == place:
            return int(attempt["number"])
    return 0


def _last_config(folder: RunFolder, loaded: LoadedJob) -> Overrides:
    """Return what Hydra last composed, less its overrides: VERL's defaults, and a `config` file as that was then."""
    composed, own = folder.path / "hydra/.hydra/config.yaml", program_of(loaded).config_file
    with contextlib.suppress(InputError, OSError):
        config, overrides = read_file(composed), read_file(composed.with_name("overrides.yaml"))
        if isinstance(config.content, dict) and isinstance(overrides.content, list):
            given = {str(it.content).lstrip("+~").partition("=")[0] for it in overrides.content}
            # A file that was not edited speaks for itself, whatever Hydra made of it.
            edited = own and os.path.getmtime(own) > os.path.getmtime(composed)
            keys = flatten(config).items()
            return {key: it for key, it in keys if key not in given and (edited or key in loaded.verl)}
    return {}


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


def _overridden(changed: list[str], new: LoadedJob, checkpoint: Path) -> Iterator[Finding]:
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


def _lacking_a_critic(changed: list[str], new: LoadedJob, checkpoint: Path) -> Iterator[Finding]:
    keys = stated_keys(new)
    enabled = text_of(keys, "critic.enable")
    needs_one = enabled.lower() == "true" if enabled else text_of(keys, "algorithm.adv_estimator") == "gae"
    key = next((it for it in ("critic.enable", "algorithm.adv_estimator") if it in changed), None)
    if key and needs_one and not (checkpoint / "critic").exists():
        yield _problem(new, key, f"`{key}` turns the critic on, and {checkpoint.name} has none", _NEW_RUN)


def _other_workers(new: LoadedJob, checkpoint: Path) -> Iterator[Finding]:
    shards = (it.name for folder in (checkpoint / "actor", checkpoint) for it in folder.glob("model_world_size_*"))
    saved_for = next((int(found[1]) for it in shards if (found := re.match(r"model_world_size_([0-9]+)_", it))), None)
    if saved_for is not None and (now := job_pools(new)[0].gpus) != saved_for:
        message = f"the checkpoint is sharded for {saved_for} worker(s), and the job would have {now}"
        yield Finding(message, "Keep `nodes` x `gpus_per_node` as it was.")


def _nothing_to_train(
    changed: list[str], before: Overrides, new: LoadedJob, step: int, finished: bool
) -> Iterator[Finding]:
    keys = stated_keys(new)
    if (text_of(keys, "trainer.val_only") or "").lower() == "true" or _SAMPLES_KEY in changed:
        return
    if text_of(keys, STEPS_KEY):
        last = count_of(keys, STEPS_KEY, step + 1)
        key, is_over = STEPS_KEY, last < step or (last == step and finished)
    else:
        # Only the trainer knows how long an epoch is, and a program of the user's own may count in other ways.
        more_epochs = count_of(keys, EPOCHS_KEY, 1) > count_of(before, EPOCHS_KEY, 0)
        asks_for_more = STEPS_KEY in changed or (EPOCHS_KEY in changed and more_epochs)
        key, is_over = EPOCHS_KEY, finished and not asks_for_more and not new.job.entry
    if is_over:
        message = f"nothing is left to train: the checkpoint is of step {step}, and `{key}` asks for no more"
        yield _problem(new, key, message, advice_to_train_on(new, step))


def _problem(loaded: LoadedJob, key: str, message: str, fix: str) -> Finding:
    return (loaded.verl[key].value.place if key in loaded.verl else loaded.place("verl")).problem(message, fix)
