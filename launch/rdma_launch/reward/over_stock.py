"""The `stock` transport: VERL's own way, a put into TransferQueue and a poll of its keys. Needs a running Ray."""

import itertools
import uuid

import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict

from rdma_launch.reward import link
from rdma_launch.reward.senders import Member, SenderRegistry

_ONE_STORAGE_UNIT = {"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}


class Receiving(link.Receiving):
    """Polls a partition of its own every `poll_s`. VERL itself polls every 2 s."""

    def __init__(self, registry: SenderRegistry, poll_s: float = 0.01) -> None:
        tq.init(OmegaConf.create(_ONE_STORAGE_UNIT))  # One that runs already is used as it is.
        self._poll_s, self._partition = poll_s, f"rewards-{uuid.uuid4().hex}"
        super().__init__(registry, partition=self._partition)
        self._taken: set[str] = set()

    def receive(self, deliver: link.Deliver, timeout_s: float) -> None:
        """Deliver the messages that are whole, or else sleep until the next poll."""
        listed = tq.kv_list(self._partition).get(self._partition, {})
        # A key is listed as soon as its put begins, and tagged when its data is there.
        keys = sorted(key for key, tag in listed.items() if tag and key not in self._taken)
        if not keys:
            self._clear()
            self._registry.wait(min(self._poll_s, timeout_s))
            return
        self._taken.update(keys)
        for key, message in zip(keys, tq.kv_batch_get(keys, self._partition, ["message"])["message"].unbind()):
            deliver(listed[key]["sender"], memoryview(message.numpy()))

    def _clear(self) -> None:
        """Remove the messages that were delivered. This is done while idle, so that no reward waits for it."""
        if self._taken:
            tq.kv_clear(list(self._taken), self._partition)
            self._taken.clear()

    close = _clear


class Sending(link.Sending):
    """Puts messages into the receiver's partition."""

    route = "transfer-queue"

    def __init__(self, member: Member) -> None:
        tq.init()
        self._index, self._partition = member.welcome["index"], member.welcome["partition"]
        self._numbers = itertools.count()

    def post(self, head: bytes, body: link.Buffer) -> None:
        """Put the message as a tensor of bytes, under a key that sorts in the order of sending."""
        message = torch.frombuffer(bytearray().join([head, body]), dtype=torch.uint8)
        fields = TensorDict({"message": message[None]}, batch_size=[1])
        key = f"{self._index}_{next(self._numbers):016}"
        tq.kv_batch_put([key], self._partition, fields, tags=[{"sender": self._index}])
