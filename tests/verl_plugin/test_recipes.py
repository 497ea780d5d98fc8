"""Each recipe against VERL's own config and its own validation."""

import importlib.util
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

from rdma_launch.job.load import load_job
from rdma_launch.job.resolve import Target, resolve
from rdma_launch.recipes import recipes
from rdma_launch.run.folder import RunFolder
from rdma_launch.site_file import Site
from rdma_launch.verl.overrides import render
from support.places import ROOT

pytestmark = pytest.mark.verl


def config_of(recipe, *assignments):
    loaded = load_job(ROOT / "examples" / recipe / "job.yaml", assignments)
    plan = resolve(loaded, RunFolder(Path("/run")), Target(Site())).plan
    folder = Path(importlib.util.find_spec("verl").origin).parent / "trainer/config"
    with initialize_config_dir(str(folder), version_base=None):
        return compose("ppo_trainer", plan.command[3:])


@pytest.mark.parametrize("recipe", recipes())
def test_verl_takes_the_recipe(recipe, monkeypatch):
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import validate_config
    from verl.workers.config import HFModelConfig

    # It would download the model.
    monkeypatch.setattr(HFModelConfig, "__post_init__", lambda self: None)
    config = config_of(recipe)
    validate_config(config, need_reference_policy(config), need_critic(config))
    # These rules VERL applies only once its workers run.
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    gpus = config.trainer.nnodes * config.trainer.n_gpus_per_node
    assert actor.ppo_mini_batch_size * rollout.n % gpus == 0
    assert gpus % rollout.tensor_model_parallel_size == 0
    assert actor.ppo_max_token_len_per_gpu >= config.data.max_prompt_length + config.data.max_response_length
    assert rollout.name == ("transformers" if config.trainer.device == "cpu" else "vllm")


def test_the_asynchronous_recipe_gives_each_pool_a_node():
    config = config_of("grpo-async")
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    assert [(it.nnodes, it.n_gpus_per_node) for it in (config.trainer, rollout)] == [(1, 8), (1, 8)]
    # VERL asserts these as its trainer starts.
    updates = config.trainer.v1.separate_async.parameter_sync_step
    assert config.data.train_batch_size == updates * actor.ppo_mini_batch_size
    assert rollout.checkpoint_engine.backend != "naive"


@pytest.mark.soak
def test_dapos_settings_train_the_toy(offline):
    recipe = load_job(ROOT / "examples/dapo/job.yaml").verl
    of_dapo = ("algorithm.", "reward.", "actor_rollout_ref.actor.clip_", "actor_rollout_ref.actor.loss_")
    settings = {it.prefix + key: render(it.value) for key, it in recipe.items() if key.startswith(of_dapo)}
    settings.update({"+reward.reward_kwargs.overlong_buffer_cfg.len": 2, "trainer.total_training_steps": 3})
    offline("init")
    steps = offline.submit("--local", *(f"--set=verl.{key}={value}" for key, value in settings.items())).metrics
    assert [step["step"] for step in steps] == [1, 2, 3]
    assert sum(step["verl"].get("training/filter_groups/evicted_samples", 0) for step in steps) > 0
    # The toy's own reward is never negative.
    assert min(step["verl"]["critic/score/min"] for step in steps) < 0


def test_the_reference_run():
    config = config_of("qwen2-7b-grpo")
    actor = config.actor_rollout_ref.actor
    assert (config.trainer.nnodes, config.trainer.n_gpus_per_node, config.data.train_batch_size) == (8, 8, 512)
    assert (actor.use_dynamic_bsz, actor.ppo_max_token_len_per_gpu, actor.ppo_micro_batch_size_per_gpu) == (
        True,
        4096,
        4,
    )
