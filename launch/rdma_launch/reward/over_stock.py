"""The `stock` transport: VERL's own way, a put into TransferQueue and a poll of its keys. Needs a running Ray."""

from __future__ import annotations

import itertools
import uuid
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict

from rdma_launch.channel import Frame
from rdma_launch.reward.link import Buffer, Deliver
from rdma_launch.reward.senders import Member, SenderRegistry

_ONE_STORAGE_UNIT = {"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}


class Receiving:
    def __init__(self, roster: SenderRegistry, poll_s: float = 0.01) -> None:
        """VERL itself polls every 2 s."""
        tq.init(OmegaConf.create(_ONE_STORAGE_UNIT))  # One that runs already is used as it is.
        self._roster, self._poll_s, self._partition = roster, poll_s, f"rewards-{uuid.uuid4().hex}"
        self.welcome: dict[str, Any] = {"partition": self._partition}
        self.collective_seconds: list[float] = []
        self._taken: set[str] = set()

    def receive(self, deliver: Deliver, timeout_s: float) -> None:
        listed = tq.kv_list(self._partition).get(self._partition, {})
        # A key is listed as soon as its put begins, and tagged when its data is there.
        keys = sorted(key for key, tag in listed.items() if tag and key not in self._taken)
        if not keys:
            self._clear()
            self._roster.wait(min(self._poll_s, timeout_s))
            return
        self._taken.update(keys)
        for key, message in zip(keys, tq.kv_batch_get(keys, self._partition, ["message"])["message"].unbind()):
            deliver(listed[key]["sender"], memoryview(message.numpy()))

    def on_event(self, index: int, event: Frame) -> None:
        pass

    def close(self) -> None:
        self._clear()

    def _clear(self) -> None:
        """While idle, so that no reward waits for it."""
        if self._taken:
            tq.kv_clear(list(self._taken), self._partition)
            self._taken.clear()


class Sending:
    route = "transfer-queue"

    def __init__(self, member: Member) -> None:
        tq.init()
        self._index, self._partition = member.welcome["index"], member.welcome["partition"]
        self._numbers = itertools.count()

    def post(self, head: bytes, body: Buffer) -> None:
        message = torch.frombuffer(bytearray().join([head, body]), dtype=torch.uint8)
        fields = TensorDict({"message": message[None]}, batch_size=[1])
        key = f"{self._index}_{next(self._numbers):016}"
        tq.kv_batch_put([key], self._partition, fields, tags=[{"sender": self._index}])

    def close(self) -> None:
        pass
