"""Every private symbol of VERL that the plug-in uses or replaces. Callers first ask `verl_features`."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from typing import Any


def register_rollout_adapter(name: str, class_path: str) -> None:
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY

    _ROLLOUT_REGISTRY[name, "async"] = class_path


def metrics_of_step(trainer: Any, batch: Any, so_far: dict[str, Any], timing: dict[str, float]) -> dict[str, Any]:
    """What VERL will log for this step, but for validation and the time to save. The trainer is left as it was."""
    twin, metrics = copy.copy(trainer), dict(so_far)
    twin._rollout_moe_lb_metrics_accumulator = copy.deepcopy(trainer._rollout_moe_lb_metrics_accumulator)
    epoch = (trainer.global_steps - 1) // trainer.steps_per_epoch
    twin._compute_metrics(batch, metrics, timing, global_steps=trainer.global_steps, epoch=epoch)
    return metrics


def transfer_queue_servers() -> tuple[str, list[tuple[str, int]]]:
    """The storage backend, and where the controller and the storage units listen. Checked against 0.1.11."""
    import ray
    from transfer_queue import interface

    config = ray.get(interface._TQ_CONTROLLER.get_config.remote())
    backend = config.backend.storage_backend
    units = config.backend.SimpleStorage.zmq_info.values() if backend == "SimpleStorage" else []
    return backend, [(it.ip, port) for it in (config.controller.zmq_info, *units) for port in it.ports.values()]


def runs_verls_task_runner() -> bool:
    """Whether this call comes from VERL's own task runner, which takes its agent workers from where we replace them."""

    def is_verls(code: Any) -> bool:
        return bool(code.co_filename.endswith("verl/trainer/main_ppo.py"))

    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "run" and is_verls(frame.f_code):
            return is_verls(inspect.unwrap(frame.f_locals["self"].init_agent_loop_manager).__code__)
    return False


def agent_worker_class() -> Any:
    """VERL's agent worker, without Ray's wrapping, and with the end of a session opened up for a subclass."""
    from verl.trainer.ppo.v1 import agent_loop_tq

    verls_own: Any = agent_loop_tq.AgentLoopWorkerTQ.__ray_actor_class__

    class Opened(verls_own):
        async def _agent_loop_postprocess(self, output: Any, validate: bool, **sample: Any) -> None:
            await self.end_session(output if isinstance(output, list) else [output], validate, sample)

        async def score(self, outputs: list[Any], sample: dict[str, Any]) -> None:
            await self._compute_score(outputs, kwargs=sample)

        async def store(self, outputs: list[Any], validate: bool, sample: dict[str, Any], scoring: bool) -> None:
            worker = copy.copy(self)
            worker.reward_loop_worker_handles = self.reward_loop_worker_handles if scoring else None
            await verls_own._agent_loop_postprocess(worker, outputs, validate, **sample)

    return Opened


def replace_workers(agent_worker: Any, scorer: Any) -> None:
    """VERL's managers look these up as they start."""
    from verl.experimental.reward_loop import reward_loop
    from verl.trainer.ppo.v1 import agent_loop_tq

    keep_samples_as_dicts()  # Here too: Ray ships the worker's methods with this process's globals.
    agent_loop_tq.AgentLoopWorkerTQ = agent_worker
    reward_loop.RewardLoopWorker = scorer or reward_loop.RewardLoopWorker


def keep_samples_as_dicts() -> None:
    """So that an agent worker's puts can be joined."""
    from verl.trainer.ppo.v1 import agent_loop_tq

    agent_loop_tq.list_of_dict_to_tensordict = list


def replace_polling(sleep: Callable[[Any, str], None]) -> None:
    """In every replay buffer, the user's own too. Unlike `custom_sampler`, this leaves group filtering on."""
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

    wait_and_log = ReplayBuffer._wait_for_next_poll

    def wait(buffer: Any, partition_id: str, last_debug_time: float) -> Any:
        sleep(buffer, partition_id)
        without_pause = copy.copy(buffer)
        without_pause.poll_interval = 0
        return wait_and_log(without_pause, partition_id, last_debug_time)

    ReplayBuffer._wait_for_next_poll = wait


def adapt_training_workers(on_cpu: bool) -> None:
    """Must run before `verl.workers.engine_workers` is imported, which binds the function by name."""
    from verl.utils import distributed

    initialize = distributed.initialize_global_process_group_ray

    def adapt_and_initialize(timeout_second: int | None = None, backend: str | None = None) -> None:
        # Only training workers get here, so the other processes are spared these imports.
        _adapt_models(on_cpu)
        # VERL would ask for "cpu:gloo,cpu:gloo", which torch refuses.
        initialize(timeout_second=timeout_second, backend=backend or ("gloo" if on_cpu else None))

    distributed.initialize_global_process_group_ray = adapt_and_initialize


def add_the_cpu_without_platforms() -> None:
    """Such a VERL takes `torch.cpu` as its device, but knows workers and engines only for GPUs."""
    import torch
    from verl.single_controller.ray.base import RayWorkerGroup
    from verl.utils import attention_utils
    from verl.workers.engine import EngineRegistry

    from rdma_launch.verl_plugin.cpu_device import CpuDevice, remove_padding, restore_padding

    # The third is einops's `rearrange`, which only the older workers use.
    attention_utils._get_attention_functions = lambda: (operator.getitem, restore_padding, None, remove_padding)
    for name in (name for name in vars(CpuDevice) if not name.startswith("_")):
        setattr(torch.cpu, name, getattr(CpuDevice(), name))
    for by_device in (it for by_backend in EngineRegistry._engines.values() for it in by_backend.values()):
        if "cuda" in by_device:
            by_device["cpu"] = by_device["cuda"]
    make_group = RayWorkerGroup.__init__

    def make_group_on_pretend_gpus(group: Any, *arguments: Any, **options: Any) -> None:
        make_group(group, *arguments, **{**options, "device_name": "cuda"})

    RayWorkerGroup.__init__ = make_group_on_pretend_gpus


def replace_sft_trainer(trainer_class: type) -> None:
    """`run_sft` looks it up as it starts."""
    from verl.trainer import sft_trainer

    sft_trainer.SFTTrainer = trainer_class


def adapt_torchrun_ranks_to_the_cpu() -> None:
    """VERL would ask for "cpu:gloo,cpu:gloo", which torch refuses."""
    import torch
    from verl.utils import distributed

    distributed.initialize_global_process_group = lambda *_, **__: torch.distributed.init_process_group("gloo")


def save_when(asked: Callable[[], bool], checkpoint_manager: Any) -> None:
    """Trainers other than v1 ask this function at each step whether their cloud's lease is ending, and then save."""
    lease_is_ending = checkpoint_manager.should_save_ckpt_esi

    @functools.wraps(lease_is_ending)
    def should_save(*arguments: Any, **options: Any) -> bool:
        return asked() or bool(lease_is_ending(*arguments, **options))

    checkpoint_manager.should_save_ckpt_esi = should_save


def after_v1_builds_its_loader(trainer_class: Any, then: Callable[[Any], None]) -> None:
    trainer_class._init_dataloader = _followed_by(trainer_class._init_dataloader, lambda it, *_, **__: then(it))


def after_ray_trainer_builds_its_loader(trainer_class: Any, then: Callable[[Any], None]) -> None:
    """Recipes with an `__init__` of their own call this method too."""
    trainer_class._create_dataloader = _followed_by(trainer_class._create_dataloader, lambda it, *_, **__: then(it))


def after_the_checkpoint_loads(trainer: Any, then: Callable[[], None]) -> None:
    """On the trainer itself, so that it follows a subclass's method too. It is also called where there is none."""
    trainer._load_checkpoint = _followed_by(trainer._load_checkpoint, lambda *_, **__: then())


def after_each_save(trainer: Any, then: Callable[[], None]) -> None:
    trainer._save_checkpoint = _followed_by(trainer._save_checkpoint, lambda *_, **__: then())


def save_as_step(trainer: Any, step: int) -> None:
    trainer.global_steps = step
    trainer._save_checkpoint()


@contextlib.contextmanager
def after_each_log(then: Callable[[int], None]) -> Iterator[None]:
    from verl.utils.tracking import Tracking

    log = Tracking.log
    Tracking.log = _followed_by(log, lambda _, data, step, *__, **___: then(step))
    try:
        yield
    finally:
        Tracking.log = log


def note_current_rates(scheduler: Any) -> None:
    """VERL's older workers log the rate that torch's scheduler remembers."""
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def is_stateful(loader: Any) -> bool:
    """Whether this is torchdata's loader. What follows was checked against its 0.11."""
    return hasattr(loader, "next_iter_state")


def state_to_resume(loader: Any) -> dict[str, Any] | None:
    """A loader keeps the state that it was given until its next pass begins."""
    return getattr(loader, "next_iter_state", None)


def forget_state_to_resume(loader: Any) -> None:
    loader.next_iter_state = None


def samples_read(state: dict[str, Any]) -> int:
    return int(_find(state, "samples_yielded") or 0)


def has_another_order(loader: Any, state: dict[str, Any]) -> bool:
    """A generator's state holds the seed that it began with. A sampler of the user's own is not judged."""
    import torch
    from torchdata.stateful_dataloader.sampler import RandomSampler

    saved = _find(state, "generator")
    if type(loader.sampler) is not RandomSampler:
        return type(loader.sampler) is torch.utils.data.SequentialSampler and saved is not None
    if saved is None:
        return True
    return bool(torch.Generator().set_state(saved).initial_seed() != loader.sampler.generator.initial_seed())


def _find(state: Any, name: str) -> Any:
    """A loader with worker processes holds the same entries further down."""
    if not isinstance(state, dict):
        return None
    if name in state:
        return state[name]
    inner = (_find(it, name) for key, it in state.items() if key != "dataset_state")
    return next((it for it in inner if it is not None), None)


def _followed_by(function: Callable[..., Any], then: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_both(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        then(*arguments, **options)
        return result

    return call_both


@functools.cache
def _adapt_models(on_cpu: bool) -> None:
    from verl.utils import model
    from verl.workers.engine.fsdp import transformer_impl

    if on_cpu:
        offload_policy = transformer_impl.CPUOffloadPolicy
        # The reference model's memory cannot be pinned without an accelerator.
        transformer_impl.CPUOffloadPolicy = lambda **_: offload_policy(pin_memory=False)
    if on_cpu or not importlib.util.find_spec("flash_attn"):
        model.load_valuehead_model = _load_critic


def _load_critic(local_path: str, torch_dtype: Any, model_config: Any, trust_remote_code: bool) -> Any:
    """VERL's own insists on flash-attn."""
    from transformers import AutoModelForTokenClassification

    return AutoModelForTokenClassification.from_pretrained(
        local_path,
        dtype=torch_dtype,
        config=model_config,
        attn_implementation="sdpa",
        trust_remote_code=trust_remote_code,
    )
