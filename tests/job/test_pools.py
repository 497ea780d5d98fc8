from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.job.resolve import Target, resolve
from rdma_launch.run.folder import RunFolder
from rdma_launch.site_file import Site
from rdma_launch.verl.pools import allocation_for, pools_of

SEPARATE = "trainer.v1.trainer_mode=separate_async actor_rollout_ref.rollout.nnodes=1"
REWARD = "reward.reward_model.enable_resource_pool=True reward.reward_model.nnodes=1"


def settings(text):
    return dict(word.split("=") for word in text.replace(".gpus", ".n_gpus_per_node").split())


@pytest.mark.parametrize(
    ("keys", "nodes", "shapes"),
    [
        ("", 4, "4x8"),
        ("actor_rollout_ref.rollout.nnodes=1 reward.reward_model.nnodes=1", 4, "4x8"),
        (SEPARATE, 4, "3x8 1x8"),
        (f"{SEPARATE} {REWARD}", 4, "2x8 1x8 1x8"),
        (f"{SEPARATE} trainer.gpus=4", 1, "1x4 1x4"),
        ("rollout.gpus=2", 1, "1x6 1x2"),
        ("rollout.nnodes=2 rollout.gpus=2", 2, "2x6 2x2"),
        ("rollout.nnodes=1 rollout.gpus=4", 2, "1x8 1x4"),
        ("rollout.nnodes=1 rollout.gpus=4 trainer.nnodes=2", 2, "2x4 1x4"),
        ("rollout.nnodes=0 rollout.gpus=4", 2, "2x8"),
        ("distillation.enabled=true distillation.nnodes=2", 3, "1x8 2x8"),
    ],
)
def test_the_trainer_gets_what_is_left(keys, nodes, shapes):
    assert [f"{it.nodes}x{it.gpus_per_node}" for it in pools_of(settings(keys), nodes, 8)] == shapes.split()


@pytest.mark.parametrize(
    ("keys", "gpus_per_node", "allocation"),
    [
        ("trainer.nnodes=2 trainer.gpus=4", None, (2, 4)),
        ("trainer.nnodes=1 trainer.gpus=6 rollout.nnodes=1 rollout.gpus=2", None, (1, 8)),
        ("trainer.nnodes=1 trainer.gpus=2 rollout.nnodes=1 rollout.gpus=2", None, (1, 4)),
        ("trainer.nnodes=2 trainer.gpus=8 rollout.nnodes=2 rollout.gpus=8", None, (4, 8)),
        ("trainer.nnodes=1 trainer.gpus=4 rollout.nnodes=1 rollout.gpus=4", 4, (2, 4)),
    ],
)
def test_an_allocation_holds_every_pool(keys, gpus_per_node, allocation):
    assert allocation_for(settings(keys), gpus_per_node) == allocation


@given(*[st.integers(1, 8)] * 4)
def test_an_allocation_leaves_the_trainer_at_least_its_share(trainer_nodes, trainer_gpus, nodes, gpus):
    rollout = f"rollout.nnodes={nodes} rollout.gpus={gpus}"
    size = allocation_for(settings(f"trainer.nnodes={trainer_nodes} trainer.gpus={trainer_gpus} {rollout}"))
    assert size[0] * size[1] >= trainer_nodes * trainer_gpus + nodes * gpus
    assert size[0] >= trainer_nodes and size[1] >= max(trainer_gpus, gpus)


@pytest.mark.parametrize(("nodes", "trainer_nodes", "pretend_gpus"), [(1, 1, 2), (2, 1, 1), (3, 2, 1)])
def test_on_the_cpu_ray_has_room_for_every_pool(load, nodes, trainer_nodes, pretend_gpus):
    keys = "{trainer.v1.trainer_mode: separate_async, actor_rollout_ref.rollout.nnodes: 1}"
    plan = resolve(load(f"name: a\nnodes: {nodes}\nverl: {keys}"), RunFolder(Path("/run")), Target(Site())).plan
    assert plan.verl_overrides["trainer.nnodes"] == f"trainer.nnodes={trainer_nodes}"
    assert (plan.ray_gpus, plan.ray_min_cpus) == (pretend_gpus, 3 * pretend_gpus + 3)
