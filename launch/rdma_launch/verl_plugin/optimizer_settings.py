"""Gives an optimizer the job's settings back, after a checkpoint has brought its own.

VERL builds the optimizer and its schedule from the job, and then loads every setting over them. From the checkpoint we
keep only what was learned: the moments, and the place in the schedule.
"""

import inspect
from collections.abc import Callable
from typing import Any

from rdma_launch.protocol import Refused, Remark, emit

Group = dict[str, Any]
# Megatron's optimizers wrap others, so their parameters do not name these.
_COMMON = ("betas", "eps", "weight_decay", "momentum")
# A schedule works out each step's rate from these.
_OF_THE_SCHEDULE = ("initial_lr", "max_lr", "min_lr", "start_wd", "end_wd")
# The saved state has the form that these gave it.
_OF_THE_STATE = ("amsgrad", "fused", "capturable", "differentiable")


def load_checkpoint(restore: Callable[..., None], load: Any, manager: Any, *arguments: Any, **options: Any) -> Any:
    """Load a checkpoint with VERL's own `load`, and then have `restore` put the job's settings back."""
    of_the_job = _copy_groups(manager.optimizer)
    result = load(manager, *arguments, **options)
    loaded = _copy_groups(manager.optimizer)
    if of_the_job and len(of_the_job) == len(loaded):
        restore(manager, of_the_job)
        if manager.rank == 0:
            _report(of_the_job[0], loaded[0], manager.optimizer.param_groups[0])
    return result


def _copy_groups(optimizer: Any) -> list[Group]:
    """Copy the parameter groups. Some optimizers hold their rate in a tensor, which a load may write into."""
    return [
        {name: value.clone() if hasattr(value, "clone") else value for name, value in group.items()}
        for group in getattr(optimizer, "param_groups", ())
    ]


def restore_fsdp(manager: Any, of_the_job: list[Group]) -> None:
    """Give a torch optimizer the job's settings, and the rate that the job's schedule has at this step."""
    optimizer, scheduler = manager.optimizer, manager.lr_scheduler
    # A group also holds state, such as a count of steps. Its settings are what the optimizer was built with.
    settings = {*inspect.signature(type(optimizer).__init__).parameters, *_COMMON} - {"params", "lr", *_OF_THE_STATE}
    for index, group in enumerate(optimizer.param_groups):
        wanted = of_the_job[index]
        base = wanted.get("initial_lr", wanted["lr"])
        if hasattr(scheduler, "lr_lambdas"):
            rate = base * scheduler.lr_lambdas[index](scheduler.last_epoch)
        elif saved_base := group.get("initial_lr"):
            rate = group["lr"] * (base / saved_base)
        else:
            rate = base
        group.update({name: wanted[name] for name in (*settings, *_OF_THE_SCHEDULE) if name in wanted}, lr=rate)
    # VeOmni has a mapping of schedulers, one for each part of the model.
    for one in scheduler.values() if isinstance(scheduler, dict) else [scheduler]:
        if hasattr(one, "base_lrs"):
            one.base_lrs = [group["initial_lr"] for group in one.optimizer.param_groups]
            # VERL's older workers log the rate that torch's scheduler remembers.
            one._last_lr = [group["lr"] for group in one.optimizer.param_groups]


def restore_megatron(manager: Any, of_the_job: list[Group]) -> None:
    """Give Megatron's optimizer the job's settings, and have its scheduler work the rate out again."""
    # With this key the job itself asks for the checkpoint's rates and weight decay.
    scheduled = () if manager.use_checkpoint_opt_param_scheduler else ("weight_decay", *_OF_THE_SCHEDULE)
    names = [*(name for name in _COMMON if name != "weight_decay"), *scheduled]
    changed = set()
    for index, group in enumerate(manager.optimizer.param_groups):
        wanted = of_the_job[index]
        differing = _differing(wanted, group, names)
        group.update({name: wanted[name] for name in differing})
        changed.update(differing)
    if manager.lr_scheduler is not None and changed.intersection(_OF_THE_SCHEDULE):
        manager.lr_scheduler.step(0)


def _report(of_the_job: Group, loaded: Group, now: Group) -> None:
    if applied := _differing(now, loaded, [name for name in now if name not in ("params", "initial_lr")]):
        listed = ", ".join(f"{name} {now[name]} for {loaded[name]}" for name in applied)
        emit(Remark(f"the optimizer has the job's settings in place of the checkpoint's: {listed}"))
    if "amsgrad" in _differing(of_the_job, loaded, _OF_THE_STATE):
        message = f"the job has `amsgrad` {of_the_job['amsgrad']}, and the checkpoint's optimizer has not"
        emit(Refused(message, "Set it as the checkpoint has it."))
        raise ValueError(message)


def _differing(one: Group, other: Group, names: Any) -> list[str]:
    def plain(value: Any) -> Any:
        """Make a value comparable: betas come as a tuple, a list or Hydra's own list."""
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(value) if hasattr(value, "__len__") and not isinstance(value, str) else value

    return [name for name in names if name in one and name in other and plain(one[name]) != plain(other[name])]
