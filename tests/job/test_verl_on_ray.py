import json

import pytest

from rdma_launch.verl.job_rules import job_problems

POOL = {"reward.reward_model": {"enable_resource_pool": True, "nnodes": 1}}
VARIABLE = "+ray_kwargs.ray_init.runtime_env.env_vars."


@pytest.mark.parametrize(
    ("verl", "more", "found"),
    [
        ({"ray_kwargs.ray_init.num_cpus": 64}, {}, ("error", "joins the job's Ray")),
        ({"+ray_kwargs.ray_init.address": "local"}, {}, ("error", "joins the job's Ray")),
        ({"ray_kwargs.ray_init.num_cpus": None, "+ray_kwargs.ray_init.address": "auto"}, {}, None),
        ({f"{VARIABLE}PYTHONPATH": "/megatron"}, {}, ("error", "hide the plug-in")),
        ({f"{VARIABLE}NCCL_IB_HCA": "mlx5"}, {}, ("warning", "no check sees it")),
        ({f"{VARIABLE}VLLM_USE_V1": "1"}, {}, None),
        (POOL, {}, None),
        ({**POOL, "trainer.nnodes": 2}, {}, ("error", "24 GPUs (16 for `trainer` and 8 for `reward.reward_model`)")),
        (
            {"rollout.nnodes": 1, "rollout.n_gpus_per_node": 9, "trainer.nnodes": 1, "trainer.n_gpus_per_node": 4},
            {},
            ("error", "is 9"),
        ),
        ({**POOL, "trainer.nnodes": 1}, {}, None),
        ({"reward.reward_model.nnodes": 1}, {}, None),
        ({"trainer.v1.trainer_mode": "separate_async", "actor_rollout_ref.rollout.nnodes": 2}, {}, ("error", "32")),
    ],
)
def test_keys_that_would_fail_only_in_the_allocation(load, verl, more, found):
    job = load(json.dumps({"name": "a", "nodes": 2, "gpus_per_node": 8, "verl": verl, **more}))
    problems = [(it.severity, found and found[1] in it.message) for it in job_problems(job.verl_job)]
    assert problems == ([(found[0], True)] if found else [])
