"""An asynchronous VERL job with real vLLM, whose weights go from one node to another through Mooncake and NIXL."""

import shutil

import pytest

from support.places import ROOT
from support.stacks import vllm_python
from support.transfer import MOONCAKE

pytestmark = [pytest.mark.slurm, pytest.mark.soak, pytest.mark.timeout(1800)]

ROLLOUT = "actor_rollout_ref.rollout"
ASYNCHRONOUS = {
    "trainer.v1.trainer_mode": "separate_async",
    "trainer.v1.separate_async.parameter_sync_step": 1,
    "actor_rollout_ref.hybrid_engine": "false",
    f"{ROLLOUT}.name": "vllm",
    f"{ROLLOUT}.nnodes": 1,
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 16,
}
ENGINES = {
    "Mooncake": ([MOONCAKE], {}),
    "NIXL": (
        ["nixl==1.5.2", "nixl-cu12==1.5.2"],
        {
            f"{ROLLOUT}.n_gpus_per_node": 2,  # With one rollout worker, VERL 0.9.1 builds a wrong chain.
            f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "vllm_plain_cpu.verl_nixl",
        },
    ),
}


@pytest.mark.parametrize("library", ENGINES)
def test_an_asynchronous_job_syncs_its_weights(cluster_of, library):
    (pins, more), backend = ENGINES[library], library.lower()
    python = vllm_python(*pins, no_deps=True)
    cluster = cluster_of(2, hcas=2)
    shutil.copytree(ROOT / "examples/quickstart", cluster.folder, dirs_exist_ok=True)
    keys = {**ASYNCHRONOUS, **more, f"{ROLLOUT}.checkpoint_engine.backend": backend}
    keys[f"+{ROLLOUT}.checkpoint_engine.engine_kwargs.{backend}.device"] = "cpu"
    # At any other level, VERL 0.9.1 dies in a logging call of this trainer.
    settings = ["nodes=2", f"python={python}", "env.VERL_LOGGING_LEVEL=WARN"]
    settings += [f"verl.{key}={value}" for key, value in keys.items()]
    run = cluster.submit("--wait", *(f"--set={it}" for it in settings))

    # vLLM makes every sample, on a node of its own, so the reward rises only if the weights arrive there.
    rewards = [step["reward"] for step in run.metrics]
    assert len(rewards) == 12 and rewards[0] < 0.3 and max(rewards[-3:]) > 0.8, rewards
    assert "starts without preloading" not in run.job_log
    [sync] = run.record["attempts"][0]["weight_sync"]
    assert (sync["library"], sync["used"]) == (library, "tcp") and run.record["transport"]["used"] == "tcp"
    cluster.assert_nothing_left()
