"""Makes a trainer's loop run from its checkpoint's step to its last step: none left out, and none too many.

VERL's loops count epochs, and work the epoch out from the step. The data loader has a position of its own, which the
checkpoint brings back. Wherever the two disagree, the loop ends early, and the program still exits with 0.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from rdma_launch.protocol import Reached, Refused, Remark, Steps, emit
from rdma_launch.verl_plugin import patches

# Our own entry in a data loader's state.
_DATA = "rdma_launch.data"


def patch_v1_trainer(module: Any) -> None:
    """This trainer begins a new pass over the data whenever it needs one."""

    def prepare(trainer: Any) -> None:
        loop = Loop(trainer, module.PPOTrainer, trainer.steps_per_epoch)
        patches.after_the_checkpoint_loads(trainer, lambda: loop.begin(trainer.global_steps))
        _save_by_default(trainer.config)

    patches.after_v1_builds_its_loader(module.PPOTrainer, prepare)


def patch_ray_trainer(module: Any) -> None:
    """This is the trainer of every VERL before 0.9, and the one that recipes build on."""

    def prepare(trainer: Any) -> None:
        loop = EpochLoop(trainer, module.RayPPOTrainer, len(trainer.train_dataloader))
        patches.after_the_checkpoint_loads(trainer, lambda: loop.begin(trainer.global_steps))
        _save_by_default(trainer.config)
        if not inspect.iscoroutinefunction(trainer.fit):
            _save_where_the_loop_ends(trainer)

    patches.after_ray_trainer_builds_its_loader(module.RayPPOTrainer, prepare)


def patch_sft_trainer(module: Any) -> None:
    """This trainer loads its checkpoint as it is built, on every rank."""
    trainer_class = module.SFTTrainer
    build = trainer_class.__init__

    @functools.wraps(build)
    def build_and_begin(trainer: Any, *arguments: Any, **options: Any) -> None:
        build(trainer, *arguments, **options)
        EpochLoop(trainer, trainer_class, trainer.steps_per_epoch).begin(trainer.resume_global_step)

    trainer_class.__init__ = build_and_begin


class Loop:
    """One trainer's steps and data. It is made once the trainer has its data loader, and knows its last step."""

    def __init__(self, trainer: Any, verls_class: type, steps_per_epoch: int) -> None:
        self._trainer, self._loader, self._settings = trainer, trainer.train_dataloader, trainer.config.trainer
        # A subclass's `fit` may only call the one above it.
        fits = ((it, _names_in(vars(it)["fit"])) for it in type(trainer).__mro__ if "fit" in vars(it))
        owner, names = next((it for it in fits if "fit" not in it[1]), (None, ()))
        self._is_verls, self._counts_epochs = owner is verls_class, "total_epochs" in names
        self._speaks = getattr(trainer, "rank", 0) == 0
        self._trains = not self._settings.get("val_only")
        self._require_enough_epochs(steps_per_epoch)
        self._data = self._note_the_data()

    def begin(self, step: int) -> None:
        """Set the loop up to go on after this step, whose checkpoint has just been loaded."""
        last = self._trainer.total_training_steps
        if (state := patches.state_to_resume(self._loader)) and (why := self._unfit(state)):
            patches.forget_state_to_resume(self._loader)
            self._emit(Remark(f"the data starts from its beginning, since {why}"))
        if step >= last and self._counts_epochs:
            self._settings.total_epochs = 0  # The older loops look at the step only after they have trained it.
        elif step:
            self._fit_epochs(step)
        # A loop of the program's own may take several batches a step, and so rightly end with its epochs.
        knows_its_end = self._is_verls or self._settings.get("total_training_steps") is not None or step >= last
        if self._trains and knows_its_end:
            self._emit(Steps(int(step), int(last)))

    def _fit_epochs(self, step: int) -> None:
        """A loop that counts only steps needs nothing."""

    def _require_enough_epochs(self, steps_per_epoch: int) -> None:
        """The head node has raised the epochs, unless the job gives them. With no step left, it has made them 0."""
        epochs, last = self._settings.total_epochs, self._trainer.total_training_steps
        if self._trains and self._counts_epochs and 0 < epochs * steps_per_epoch < last:
            reason = (
                f"`trainer.total_training_steps` is {last}, "
                f"but `trainer.total_epochs`, {epochs}, would end the run at step {epochs * steps_per_epoch}"
            )
            fix = f"Remove one of the two, or set `trainer.total_epochs` to {-(-last // steps_per_epoch)}."
            emit(Refused(reason, fix))
            raise ValueError(reason)

    def _note_the_data(self) -> dict[str, Any] | None:
        """Make each checkpoint say which data its position is in."""
        if not patches.is_stateful(self._loader):
            return None
        data = {"files": str(self._trainer.config.data.get("train_files")), "rows": len(self._loader.dataset)}
        state_dict = self._loader.state_dict
        self._loader.state_dict = lambda: {**state_dict(), _DATA: data}
        return data

    def _unfit(self, state: dict[str, Any]) -> str | None:
        """Return why the checkpoint's position and order would override what the job says of its data."""
        saved, now = state.get(_DATA), self._data
        # Files that have only moved, or lost a bad row, keep their position.
        other_files = saved and now and all(saved[name] != now[name] for name in now)
        if other_files or patches.samples_read(state) > len(self._loader.sampler):
            return "the checkpoint was trained on other data"
        if patches.has_another_order(self._loader, state):
            return "the checkpoint has another `data.seed` or `data.shuffle`"
        return None

    def _emit(self, event: Remark | Steps) -> None:
        if self._speaks:
            emit(event)


class EpochLoop(Loop):
    """A loop that takes one pass over the data for each epoch that is left."""

    def _fit_epochs(self, step: int) -> None:
        loader = self._loader
        state = patches.state_to_resume(loader)
        if not (state and self._is_verls and loader.batch_size):
            return
        batches = patches.samples_read(state) // loader.batch_size
        if batches == len(loader):
            # The loop would spend an epoch on this empty rest. Reading it leaves the next pass its own order.
            for _ in loader:
                pass
        elif batches > step % len(loader):
            # As after a change of the batch size. The last step ends the loop, so a spare epoch does no harm.
            self._settings.total_epochs += 1


def _names_in(function: Any) -> tuple[str, ...]:
    return tuple(getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ()))


def _save_by_default(config: Any) -> None:
    """The head node gives this key where it could not read the config, and so could not tell if that has its own."""
    save_freq = (config.get("rdma_launch") or {}).get("save_freq")
    if save_freq and config.trainer.save_freq <= 0:
        config.trainer.save_freq = save_freq


def _save_where_the_loop_ends(trainer: Any) -> None:
    """A loop that drops batches, as DAPO's does, runs out of data before the step at which it would save."""
    fit = trainer.fit
    # The step that was loaded or saved last, and the one that was logged last. A loop's own count may be one ahead.
    newest = {"on_disk": 0, "logged": 0}
    patches.after_the_checkpoint_loads(trainer, lambda: newest.update(on_disk=trainer.global_steps))
    patches.after_each_save(trainer, lambda: newest.update(on_disk=trainer.global_steps))

    @functools.wraps(fit)
    def fit_and_save(*arguments: Any, **options: Any) -> Any:
        with patches.after_each_log(lambda step: newest.update(logged=step)):
            result = fit(*arguments, **options)
        if newest["logged"] > newest["on_disk"] and trainer.config.trainer.save_freq > 0:
            patches.save_as_step(trainer, newest["logged"])
        emit(Reached(int(newest["logged"])))  # Ray can lose the last lines that an actor prints.
        return result

    trainer.fit = fit_and_save
