"""What the launcher adds to a VERL job."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rdma_launch.job.entry import program_of, stated_keys
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.profile import Keys, ppo_profile_keys, sft_profile_keys
from rdma_launch.plan import Program
from rdma_launch.run.folder import RunFolder
from rdma_launch.util.values import Place, Value
from rdma_launch.verl.overrides import Override, Overrides, literal
from rdma_launch.verl.pools import Pool, gpus_needed, pools_of
from rdma_launch.verl_plugin import ENTRY_CLASS, ROLLOUT_NAME

ROLLOUT_KEY = "actor_rollout_ref.rollout.name"
_STORAGE_UNITS_KEY = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
_CALLBACK_KEY = "trainer.checkpoint_callback_class"
_FILE_KEYS = (
    "data.train_files",
    "data.val_files",
    "data.custom_cls.path",
    "reward.custom_reward_function.path",
    "custom_reward_function.path",
)
_MODEL_KEYS = (
    "actor_rollout_ref.model.path",
    "critic.model.path",
    "reward.reward_model.model_path",
    "reward_model.model.path",
    "model.path",
)
_STEPS_BETWEEN_CHECKPOINTS = 10
# With any `save_freq` above 0, VERL's PPO trainers save their last step. Its SFT trainer always does.
ONLY_THE_LAST_STEP = 1_000_000_000
# VERL's fully asynchronous program reserves 23 for its own actors.
_CPUS_FOR_ANOTHER_PROGRAM = 32
_OURS = Place("rdma-launch")

_CPU_DEFAULTS = {
    "trainer.device": "cpu",
    ROLLOUT_KEY: ROLLOUT_NAME,
    # flash-attn needs a GPU.
    "actor_rollout_ref.model.use_remove_padding": "false",
    "critic.model.use_remove_padding": "false",
    "++actor_rollout_ref.model.override_config.attn_implementation": "sdpa",
    "++critic.model.override_config.attn_implementation": "sdpa",
    # VERL starts eight of each, and every one imports torch.
    "actor_rollout_ref.rollout.agent.num_workers": "1",
    "reward.num_workers": "1",
    _STORAGE_UNITS_KEY: "1",
    "data.dataloader_num_workers": "0",
}
_FSDP_CPU_DEFAULTS = {
    # FSDP1 refuses parameters on the CPU.
    "actor_rollout_ref.actor.strategy": "fsdp2",
    "critic.strategy": "fsdp2",
    # Most CPUs only emulate bfloat16, many times slower.
    "++actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype": "fp32",
    "++actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype": "fp32",
    "++critic.fsdp.mixed_precision.param_dtype": "fp32",
}
# For the rollout, and for a reward model that vLLM serves.
_VLLM_CPU_DEFAULTS = {"tensor_model_parallel_size": "1", "dtype": "float32", "enforce_eager": "true"}
_SFT_CPU_DEFAULTS = {
    "trainer.device": "cpu",
    "engine.strategy": "fsdp2",
    "model.use_remove_padding": "false",
    "++model.override_config.attn_implementation": "sdpa",
    "++engine.mixed_precision.param_dtype": "fp32",
    "data.num_workers": "0",
}


@dataclass(frozen=True)
class VerlLaunch:
    overrides: Overrides
    on_cpu: bool
    needs_plugin: bool
    # The trainer's comes first.
    pools: list[Pool]
    ray_gpus: int
    ray_min_cpus: int
    program: Program
    sft: bool = False
    uses_vllm: bool = False

    @property
    def needs_wandb_key(self) -> bool:
        loggers = self.overrides["trainer.logger"].value.content
        # Ray's `runtime_env` can hand W&B settings to the trainer, out of our sight.
        set_up_there = any(".WANDB_" in key for key in self.overrides)
        return isinstance(loggers, list) and any(it.content == "wandb" for it in loggers) and not set_up_there

    @property
    def texts(self) -> dict[str, str]:
        return {key: str(override) for key, override in self.overrides.items()}

    @property
    def world_size(self) -> int:
        return self.pools[0].gpus

    @property
    def workers_per_node(self) -> int:
        return self.pools[0].gpus_per_node


def on_cpu(loaded: LoadedJob) -> bool:
    return loaded.job.gpus_per_node == 0 or text_of(loaded.verl, "trainer.device") == "cpu"


def text_of(overrides: Overrides, key: str) -> str | None:
    return overrides[key].text if key in overrides else None


def count_of(overrides: Overrides, key: str, default: int) -> int:
    text = text_of(overrides, key) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) else default


def verl_launch(loaded: LoadedJob, folder: RunFolder) -> VerlLaunch:
    return (_sft_launch if loaded.job.runner == "torchrun" else _ppo_launch)(loaded, folder)


def _ppo_launch(loaded: LoadedJob, folder: RunFolder) -> VerlLaunch:
    job, cpu, stated = loaded.job, on_cpu(loaded), stated_keys(loaded)
    defaults: Keys = _cpu_defaults(stated) if cpu else {ROLLOUT_KEY: "vllm"}
    named = text_of(stated, ROLLOUT_KEY)
    rollout = named if named and named != "???" else defaults[ROLLOUT_KEY]
    if rollout == named:
        del defaults[ROLLOUT_KEY]
    if rollout == ROLLOUT_NAME:
        defaults["actor_rollout_ref.rollout.tensor_model_parallel_size"] = "1"
    if rollout == ROLLOUT_NAME and cpu:
        defaults["actor_rollout_ref.rollout.dtype"] = "float32"
    if not job.retries:
        defaults["trainer.save_freq"] = str(ONLY_THE_LAST_STEP)
    if job.profile:
        defaults.update(ppo_profile_keys(job.profile))
    overrides = {**_with_defaults(loaded, folder, defaults), **_plugin_keys(loaded)}
    pools = job_pools(loaded)
    gpus = gpus_needed(pools, job.nodes) if cpu else job.gpus_per_node
    remote_scorers = text_of(overrides, "reward.reward_manager.name") == "remote"
    helpers = count_of(overrides, _STORAGE_UNITS_KEY, 8) + remote_scorers * count_of(overrides, "reward.num_workers", 8)
    program = program_of(loaded)
    if not program.is_stock:
        helpers += _CPUS_FOR_ANOTHER_PROGRAM
    min_cpus = ray_cpus_for_verl(max(gpus, job.gpus_per_node), helpers)
    vllm = "vllm" in (rollout, text_of(stated, "reward.reward_model.rollout.name"))
    return VerlLaunch(overrides, cpu, cpu or rollout == ROLLOUT_NAME, pools, gpus, min_cpus, program, uses_vllm=vllm)


def _cpu_defaults(given: Overrides) -> Keys:
    defaults: Keys = {**_CPU_DEFAULTS}
    if "megatron" not in (text_of(given, "model_engine"), text_of(given, "actor_rollout_ref.actor.strategy")):
        defaults.update(_FSDP_CPU_DEFAULTS)
    for server in ("actor_rollout_ref.rollout", "reward.reward_model.rollout"):
        if text_of(given, f"{server}.name") == "vllm":
            defaults.update({f"{server}.{key}": value for key, value in _VLLM_CPU_DEFAULTS.items()})
    if text_of(given, ROLLOUT_KEY) == "vllm":
        # Without a GPU the bucket lies in /dev/shm, and VERL's own size is 2 GiB.
        defaults["actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes"] = "256"
    return defaults


def _sft_launch(loaded: LoadedJob, folder: RunFolder) -> VerlLaunch:
    job, cpu = loaded.job, on_cpu(loaded)
    defaults: Keys = {**(_SFT_CPU_DEFAULTS if cpu else {})}
    if job.profile:
        defaults.update(sft_profile_keys(job.profile))
    overrides = _with_defaults(loaded, folder, defaults)
    return VerlLaunch(overrides, cpu, cpu, job_pools(loaded), job.gpus_per_node, 0, program_of(loaded), sft=True)


def job_pools(loaded: LoadedJob) -> list[Pool]:
    settings = {key: it.text for key, it in stated_keys(loaded).items() if it.text is not None}
    return pools_of(settings, loaded.job.nodes, loaded.job.gpus_per_node, on_cpu(loaded))


def _with_defaults(loaded: LoadedJob, folder: RunFolder, of_the_trainer: Keys) -> Overrides:
    job, given = loaded.job, loaded.verl
    sizes = {key: count for pool in job_pools(loaded) for key, count in pool.counts.items()}
    saving = {"trainer.save_freq": str(_STEPS_BETWEEN_CHECKPOINTS)} if job.retries else {}
    defaults: Keys = {**sizes, **of_the_trainer, **saving}
    if "trainer.save_freq" in stated_keys(loaded):
        defaults.pop("trainer.save_freq", None)  # The head node may be unable to read the job's `config`.
    values = {
        key: Value(it if isinstance(it, str) else [Value(str(number), _OURS) for number in it], _OURS)
        for key, it in defaults.items()
    }
    # VERL's own default depends on the names alone, so jobs would resume each other's checkpoints.
    values["trainer.default_local_dir"] = literal(str(folder.checkpoints))
    values["trainer.experiment_name"] = literal(job.name)
    values["hydra.run.dir"] = literal(str(folder.path / "hydra"))
    ours = {
        key.lstrip("+"): Override(key.lstrip("+"), value, "++" * key.startswith("+")) for key, value in values.items()
    }
    return {**ours, **given, "trainer.logger": _loggers(given.get("trainer.logger"))}


def profiler_of(loaded: LoadedJob, verl: VerlLaunch | None) -> str | None:
    """Also when it is turned on by VERL's own keys."""
    if not verl:
        return loaded.job.profile.tool if loaded.job.profile else None
    if verl.sft:
        enabled = (text_of(verl.overrides, "profiler.enable") or "").lower() == "true"
        return (text_of(verl.overrides, "profiler.tool") or "torch") if enabled else None
    steps = verl.overrides.get("global_profiler.steps")
    return text_of(verl.overrides, "global_profiler.tool") if steps and not steps.value.null else None


def named_files(overrides: Overrides) -> Iterator[tuple[str, str, Place]]:
    """The key, the path and its place, for each file or folder that the job must be able to see."""
    for key in (key for key in (*_FILE_KEYS, *_MODEL_KEYS) if key in overrides):
        value = overrides[key].value
        for item in value.content if isinstance(value.content, list) else [value]:
            path = item.content
            if not isinstance(path, str) or item.null or "${" in path or "://" in path:
                continue
            if key in _FILE_KEYS or path.startswith(("/", ".", "~")):  # Otherwise it may be a Hub id.
                yield key, path, item.place


def ray_cpus_for_verl(workers: int, helpers: int = 8) -> int:
    """Three for each worker, one for each helper, and one each for the trainer and the queue's controller.

    The helpers may all land on one node, so every node has room for them.
    """
    return 3 * workers + helpers + 2


def _plugin_keys(loaded: LoadedJob) -> Overrides:
    """The plug-in takes the place of the user's checkpoint callback, and calls it. With `++`, any VERL takes these."""
    given = loaded.verl
    values = {
        _CALLBACK_KEY: literal(ENTRY_CLASS),
        "rdma_launch.callback": given[_CALLBACK_KEY].value if _CALLBACK_KEY in given else Value("null", _OURS),
        "rdma_launch.reward_transport": Value(loaded.job.reward_transport, _OURS),
        "rdma_launch.require_rdma": Value(str(loaded.job.rdma == "require"), _OURS),
    }
    return {key: Override(key, value, "++") for key, value in values.items()}


def _loggers(given: Override | None) -> Override:
    """The user's loggers and VERL's `file`, which the agents read. Unasked, VERL would also start wandb."""
    loggers = [Value("console", _OURS)]
    if given and given.text and "${" in given.text:
        raise given.value.place.error("`trainer.logger` cannot be an interpolation", "List the loggers.")
    if given:
        content = given.value.content
        loggers = content if isinstance(content, list) else [] if given.value.null else [given.value]
    if not any(logger.content == "file" for logger in loggers):
        loggers = [*loggers, Value("file", _OURS)]
    return Override("trainer.logger", Value(loggers, _OURS))
