"""The plug-in's parts, with real UCX and no trainer."""

import asyncio
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.reward.link import Inbox, Outbox
from rdma_launch.reward.senders import RewardError
from rdma_launch.verl_plugin.reward_ledger import Ledger, decode, encode_end, encode_score

pytestmark = pytest.mark.verl

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.text(), st.floats(allow_nan=False), st.dictionaries(st.text(), PLAIN))
def test_a_reward_arrives_unchanged(session, score, extras):
    received = decode(memoryview(b"".join(encode_score(session, score, extras))))
    assert (received.subject, received.score.hex(), received.extras) == (session, score.hex(), extras)


@pytest.mark.parametrize(
    ("score", "extras"), [(None, {}), (1, {"a": (1, 2)}), (1, {1: 2}), (1, {"a": np.ones(2)}), (1, {"a": "x" * 2**20})]
)
def test_one_that_would_not_is_left_to_verl(score, extras):
    assert encode_score("a_0", score, extras) is None


@pytest.fixture(params=[("auto", {"spin_s": 0}), ("tcp", {})], ids=["auto", "tcp"])
def ledger(request, monkeypatch):
    monkeypatch.setenv("RDMA_LAUNCH_UCX_DEVICES", "lo")
    inbox = Inbox(1, request.param[0], **request.param[1])
    ledger = Ledger(inbox, lambda: None)
    ledger.start()
    ledger.outbox = Outbox(inbox.address, "scorer 7", 60)
    return ledger


def test_the_trainer_wakes_at_the_last_prompt_or_at_a_failure(ledger):
    for prompt in "ab":
        ledger.outbox.post(*encode_score(f"{prompt}_0", 0.5, {}))
        ledger.outbox.post(*encode_end(prompt, failed=False))
    ledger.await_ends({"a", "b", "c"}, 2, timeout_s=3600)
    assert [it.score for it in ledger.rewards_of({"a_0": "", "b_0": ""}, 0).values()] == [0.5, 0.5]
    ledger.outbox.post(*encode_end("c", failed=True))
    ledger.await_ends({"c", "d"}, 2, timeout_s=3600)
    with pytest.raises(RewardError, match="scorer 8 sent did not arrive"):
        ledger.rewards_of({"d_0": "scorer 8"}, 0.1)


@pytest.mark.parametrize(
    ("scores", "words"),
    [([math.nan], "scorer 7 gave the reward nan"), ([1, 1], "scorer 7 sent a second"), ([], "scorer 7 died")],
)
def test_a_fault_reaches_the_waiting_trainer(ledger, scores, words):
    for score in scores:
        ledger.outbox.post(*encode_score("a_0", score, {}))
    if not scores:
        ledger.outbox.close(cleanly=False)
    with pytest.raises(RewardError, match=words):
        ledger.await_ends({"a"}, 1, timeout_s=3600)


def test_puts_are_joined_only_with_their_like_and_share_their_fate():
    from rdma_launch.verl_plugin.reward_workers import JoinedPuts

    calls = []

    async def put_now(keys, partition_id, fields, tags):
        calls.append((partition_id, keys))
        if partition_id == "val":
            raise OSError("full")

    async def scenario():
        puts = JoinedPuts(put_now, list)
        wanted = [("train", "a", {"x": 1}), ("train", "b", {"x": 2}), ("train", "c", {"y": 1}), ("val", "d", {"x": 1})]
        return await asyncio.gather(*(puts.put(p, [key], [it], [{}]) for p, key, it in wanted), return_exceptions=True)

    assert list(map(type, asyncio.run(scenario()))) == [type(None)] * 3 + [OSError]
    assert calls == [("train", ["a", "b"]), ("train", ["c"]), ("val", ["d"])]


@pytest.mark.parametrize(("requested", "used"), [("auto", "stock"), ("ucx", None)])
def test_with_a_config_of_another_shape_auto_falls_back_and_says_so(monkeypatch, requested, used):
    from omegaconf import OmegaConf

    from rdma_launch.verl_plugin import entry

    told = []
    monkeypatch.setattr(entry, "emit", told.append)
    config = OmegaConf.create({"rdma_launch": {"reward_transport": requested}, "trainer": {}})
    OmegaConf.set_struct(config, True)
    if used:
        entry.set_up_rewards(config)
        assert (told[0].used, told[0].warning) == (used, True) and "Key 'v1' is not in struct" in told[0].reason
    else:
        with pytest.raises(RewardError, match="Write `auto`"):
            entry.set_up_rewards(config)
