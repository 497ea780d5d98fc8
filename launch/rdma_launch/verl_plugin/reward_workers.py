"""Gives VERL's scorers and agent workers a way of their own to the trainer. Neither knows the rollout engine."""

import asyncio
import logging
import os
from collections.abc import Callable
from typing import Any

import transfer_queue as tq
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from rdma_launch.reward.link import Outbox
from rdma_launch.reward.senders import Address, RewardError
from rdma_launch.verl_plugin import patches
from rdma_launch.verl_plugin.reward_ledger import SENT_BY, TIMEOUT_S, encode_end, encode_score


class _SendingWorker:
    role: str
    # Set on the subclass that the trainer hands to Ray: VERL prints its config, and the address holds a secret.
    address: Address
    may_fall_back: bool

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.sender_name = f"{self.role} {os.getpid()} on {os.uname().nodename}"
        self.outbox: Outbox | None = None
        try:
            self.outbox = Outbox(self.address, self.sender_name, TIMEOUT_S)
        except RewardError as error:
            if not self.may_fall_back:
                raise
            logging.getLogger(__name__).warning("%s takes VERL's own way: %s", self.sender_name, error)


class Scorer(_SendingWorker, RewardLoopWorker):
    """Scores as VERL's reward worker does, and sends each reward straight to the trainer."""

    role = "scorer"

    async def compute_score(self, data: Any) -> dict[str, Any]:
        """Score one sample. If its reward could be sent, return a mark in its place."""
        result: dict[str, Any] = await super().compute_score(data)
        sample = data.non_tensor_batch
        if self.outbox is None or "session_id" not in sample:
            return result
        session = f"{sample['uid'][-1]}_{sample['session_id'][-1]}"
        message = encode_score(session, result["reward_score"], result.get("reward_extra_info"))
        if message is None:
            return result
        self.outbox.post(*message)
        # With no score, the agent worker puts none into TransferQueue.
        return {"reward_score": None, "reward_extra_info": {SENT_BY: self.sender_name}}


class AgentWorker(_SendingWorker, patches.agent_worker_class()):  # type: ignore[misc]
    """Tells the trainer when a prompt is done, and keeps its puts into TransferQueue from delaying that."""

    role = "agent worker"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._overlaps = self.reward_loop_worker_handles is not None and not self.distillation_enabled
        self._puts = JoinedPuts(tq.async_kv_batch_put, list_of_dict_to_tensordict)
        self._put_one = tq.async_kv_put
        patches.reroute_puts(self._put_samples, self._put_status)

    async def end_session(self, outputs: list[Any], validate: bool, sample: dict[str, Any]) -> None:
        """Store a session's samples while they are scored, and not afterwards, since no reward goes into them."""
        if not all(it.response_ids for it in outputs):
            # A reward lies on the last token. VERL fails a prompt that has none, unless its reward stays with us.
            # Given no session, a scorer returns the reward, and sends nothing.
            await self.score(outputs, {name: value for name, value in sample.items() if name != "session_id"})
            await self.store(outputs, validate, sample, scoring=False)
            return
        if not (self._overlaps and outputs and outputs[-1].reward_score is None):
            await self.store(outputs, validate, sample, scoring=True)
            return
        mark = {"reward_extra_info": {SENT_BY: "a scorer"}}
        marked = [it.model_copy(update={"extra_fields": {**it.extra_fields, **mark}}) for it in outputs]
        tasks = self.score(outputs, sample), self.store(marked, validate, sample, scoring=False)
        errors = [it for it in await asyncio.gather(*tasks, return_exceptions=True) if it]
        if not errors and outputs[-1].reward_score is None and SENT_BY in outputs[-1].extra_fields["reward_extra_info"]:
            return
        keys = [f"{sample['uid']}_{sample['session_id']}_{index}" for index in range(len(outputs))]
        await tq.async_kv_clear(keys=keys, partition_id="val" if validate else "train")
        if errors:
            raise errors[0]
        self._overlaps = False  # This reward came back VERL's own way, and others may too.
        await self.store(outputs, validate, sample, scoring=False)

    async def _put_samples(
        self, keys: list[str], partition_id: str, fields: Any = None, tags: Any = None, **more: Any
    ) -> Any:
        if not isinstance(fields, list):  # An agent loop's own put.
            return await self._puts.put_now(keys=keys, partition_id=partition_id, fields=fields, tags=tags, **more)
        if scorer := fields[-1]["extra_fields"].get("reward_extra_info", {}).get(SENT_BY):
            tags = [{**tag, SENT_BY: scorer} for tag in tags]
        await self._puts.put(partition_id, keys, fields, tags)

    async def _put_status(self, key: str, partition_id: str, fields: Any = None, tag: Any = None, **more: Any) -> Any:
        if fields is not None or more or list(tag or ()) != ["status"]:
            return await self._put_one(key=key, partition_id=partition_id, fields=fields, tag=tag, **more)
        await self._puts.put(partition_id, [key], [], [tag])
        if self.outbox and tag["status"] in ("finished", "failure"):
            self.outbox.post(*encode_end(key, failed=tag["status"] == "failure"))


class JoinedPuts:
    """Makes one put of all that became ready during the last: a put costs much the same whatever its size."""

    def __init__(self, put_now: Callable[..., Any], to_tensordict: Callable[[list[Any]], Any]) -> None:
        self.put_now, self._to_tensordict = put_now, to_tensordict
        self._waiting: dict[object, list[tuple[list[str], list[Any], list[Any], asyncio.Future[None]]]] = {}
        self._tasks: dict[object, asyncio.Task[None]] = {}

    async def put(self, partition: str, keys: list[str], samples: list[Any], tags: list[Any]) -> None:
        """Return once these samples are in TransferQueue, or raise the error of the put that they joined."""
        # Only samples with the same fields, and tensors that differ at most in length, make one TensorDict.
        first = samples[0] if samples else {}
        kind = partition, frozenset((name, getattr(it, "shape", ())[1:], type(it)) for name, it in first.items())
        done = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(kind, []).append((keys, samples, tags, done))
        if kind not in self._tasks:
            self._tasks[kind] = asyncio.create_task(self._drain(kind, partition))
        await done

    async def _drain(self, kind: object, partition: str) -> None:
        while puts := self._waiting.pop(kind, []):
            keys, samples, tags = ([item for put in puts for item in put[part]] for part in (0, 1, 2))
            try:
                fields = self._to_tensordict(samples) if samples else None
                await self.put_now(keys=keys, partition_id=partition, fields=fields, tags=tags)
            except Exception as error:
                outcome: Exception | None = error
            else:
                outcome = None
            for *_, done in puts:
                if not done.done():
                    done.set_exception(outcome) if outcome else done.set_result(None)
        del self._tasks[kind]
