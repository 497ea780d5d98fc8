"""On one GPU: the NCCL transport, with NCCL_HOSTID making each process a node; and PPO with a reward model."""

import json
import os

import pytest

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no GPU")]

GATHER = """
import dataclasses, json, os, subprocess, sys
import numpy as np
from rdma_launch.reward import Address, Aggregator, Sender

os.environ["NCCL_HOSTID"] = str(os.getpid())
steps = [np.random.default_rng(n).standard_normal(shape, np.float32) for n, shape in enumerate([512, (512, 4096), 512])]
if sys.argv[1:]:
    first, end = map(int, sys.argv[1:])
    with Sender(Address(**json.loads(input())), f"from {first} to {end}") as sender:
        for step, scores in enumerate(steps):
            sender.send(step, first, scores[first:end])
    sys.exit()
with Aggregator(3, "collective", device="cuda") as aggregator:
    shards = [("0", "100"), ("100", "100"), ("100", "512")]
    senders = [subprocess.Popen([sys.executable, __file__, *it], stdin=subprocess.PIPE, text=True) for it in shards]
    for sender in senders:
        print(json.dumps(dataclasses.asdict(aggregator.address)), file=sender.stdin, flush=True)
    batches = [aggregator.collect(step, scores.shape, 120) for step, scores in enumerate(steps)]
same = [batch.scores.tobytes() == scores.tobytes() for batch, scores in zip(batches, steps)]
print("RESULT", json.dumps([same, [sender.wait() for sender in senders], batches[1].collective_seconds]))
"""
# VERL serves its own reward models with vLLM or SGLang. This small one is called from the reward function.
REWARD_MODEL = """
import functools, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

@functools.cache
def load():
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained("data/toy/model", num_labels=1).cuda().eval()
    return model, AutoTokenizer.from_pretrained("data/toy/model")

async def compute_score(solution_str, **_):
    model, tokenizer = load()
    with torch.no_grad():
        return 10 * model(torch.tensor([tokenizer.encode(f"is {solution_str}")]).cuda()).logits.item()
"""


def test_the_nccl_transport_gives_the_right_rewards(offline):
    (offline.folder / "gather.py").write_text(GATHER)
    offline.job(gpus_per_node=1, runner="none", command=["python", "gather.py"])
    run = offline.submit("--local")
    same, exit_codes, collective_seconds = run.printed()
    assert (same, exit_codes) == ([True] * 3, [0] * 3) and collective_seconds
    assert [node["proof"]["ranks"] for node in run.nodes.values()] == [4]


def test_ppo_with_a_critic_and_a_reward_model_learns(offline):
    offline("init")
    (offline.folder / "reward.py").write_text(REWARD_MODEL)
    keys = ["algorithm.adv_estimator=gae", "critic.model.path=./data/toy/model", "critic.strategy=fsdp2"]
    keys += ["critic.model.use_remove_padding=false", "+critic.model.override_config.attn_implementation=sdpa"]
    keys += ["critic.fsdp.use_torch_compile=false"]
    run = offline.submit("--local", "--set=gpus_per_node=1", *(f"--set=verl.{key}" for key in keys))
    print(json.dumps([{**step, "verl": None} for step in run.metrics]))
    assert {step["reward_transport"] for step in run.metrics} == {"ucx"} and run.metrics[0]["verl"][
        "critic/vf_loss"
    ] > 0
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 0.2
