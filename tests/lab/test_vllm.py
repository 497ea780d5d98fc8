"""Real vLLM, under the Ray that VERL pins, on two lab nodes."""

import subprocess
from statistics import mean

import pytest

from support.stacks import WITH_VLLM, assert_every_sync_arrived, vllm_python

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(1500), pytest.mark.xdist_group("ray")]


def test_grpo_learns_and_every_weight_sync_arrives_also_across_a_resume(cluster):
    python = vllm_python()
    assert subprocess.check_output([python, "-c", "import ray; print(ray.__version__)"], text=True) == "2.55.1\n"
    cluster("init")
    keys = [f"python={python}", "nodes=2", *WITH_VLLM, "verl.trainer.save_freq=8"]
    run = cluster.submit("--wait", *(f"--set={it}" for it in keys), "--set=verl.trainer.total_training_steps=8")
    rewards = [step["reward"] for step in run.metrics]
    assert mean(rewards[-2:]) - mean(rewards[:2]) > 0.2
    for node in cluster.node_names:
        preload_log = (run.path / f"logs/attempt-1/{node}/preload.log").read_text()
        assert "notice" not in preload_log and preload_log.count(" forked ") >= 2

    cluster("resume", "run", "--wait", "--set=verl.trainer.total_training_steps=10")
    assert [(step["step"], step["attempt"]) for step in run.metrics[7:]] == [(8, 1), (9, 2), (10, 2)]
    assert run.metrics[8]["reward"] > mean(rewards[:2]) + 0.2
    assert_every_sync_arrived(run)
    cluster.assert_nothing_left()
