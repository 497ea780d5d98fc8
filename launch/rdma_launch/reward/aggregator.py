"""Gathers a step's rewards from any number of senders into one tensor. Every sample keeps its own."""

from __future__ import annotations

import json
import math
import mmap
import struct
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdma_launch.errors import name_some
from rdma_launch.reward.link import LARGEST_MESSAGE, Deliver, Inbox, Outbox
from rdma_launch.reward.senders import Address, RewardError

# The step; the first sample; the count of samples; tokens a sample (-1 for one score); bytes of JSON at the end.
_HEAD = struct.Struct("=qqqqq")
_ROOM = LARGEST_MESSAGE - _HEAD.size
_FLOAT = np.dtype(np.float32)
# In a process that has just woken, a call into NumPy takes longer than copying and searching this many scores.
_SMALL_SCORES = 2048
# Of each float, the byte with the sign and the top of the exponent.
_TOP_BYTES = slice(3 if sys.byteorder == "little" else 0, None, _FLOAT.itemsize)


@dataclass
class Batch:
    """Holds one step's rewards."""

    # float32, of the shape that was asked for.
    scores: Any
    # For each sample that has any.
    extras: dict[int, dict[str, Any]]
    bytes: int
    # The time of each collective, for that transport.
    collective_seconds: list[float]

    def statistics(self) -> dict[str, float]:
        """Return the mean, the population's deviation and the extremes of the samples' rewards, summed over tokens."""
        if not len(self.scores):
            return dict.fromkeys(("mean", "std", "min", "max"), math.nan)
        rewards = self.scores.reshape(len(self.scores), -1).sum(axis=1, dtype=np.float64)
        return {name: float(getattr(rewards, name)()) for name in ("mean", "std", "min", "max")}


class Sender:
    """Sends rewards to an aggregator, whose errors call it `name`. Only one thread may use it at a time."""

    def __init__(self, address: Address, name: str, timeout_s: float = 60) -> None:
        self._name = name
        self._outbox = Outbox(address, name, timeout_s)
        self.route = self._outbox.route

    def send(self, step: int, first: int, scores: Any, extras: Sequence[Mapping[str, Any]] | None = None) -> None:
        """Send the rewards of the samples from `first` on: one score each, or one for each token."""
        if type(scores) is np.ndarray and scores.dtype is _FLOAT and scores.ndim == 1 and extras is None:
            count = len(scores)
            if count <= _SMALL_SCORES:  # The usual case takes the fewest calls.
                self._outbox.post(_HEAD.pack(step, first, count, -1, 0), scores.tobytes())
                return
        data = np.asarray(scores.detach().float().cpu() if hasattr(scores, "detach") else scores, _FLOAT, order="C")
        if data.ndim not in (1, 2) or (extras is not None and len(extras) != len(data)):
            given = f"scores of shape {data.shape}" + (f" and {len(extras)} extras" if extras is not None else "")
            raise RewardError(f"sender {self._name} has {given}; they need one row, and one extra, for each sample")
        self._send(step, first, data, extras)

    def close(self) -> None:
        """Leave once all that was sent is on its way, so that the aggregator does not take this sender for dead."""
        self._outbox.close()

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._outbox.close(cleanly=failure is None)

    def _send(self, step: int, first: int, data: Any, extras: Sequence[Mapping[str, Any]] | None) -> None:
        text = json.dumps(list(extras), default=_plain).encode() if extras and data.nbytes <= _ROOM else b""
        if data.nbytes + len(text) <= _ROOM:
            head = _HEAD.pack(step, first, len(data), data.shape[1] if data.ndim == 2 else -1, len(text))
            body = data.reshape(-1).view(np.uint8).data
            self._outbox.post(head, body.tobytes() + text if text else body)
        elif len(data) > 1:
            rows = min(max(_ROOM // max(data[0].nbytes, 1), 1), (len(data) + 1) // 2)
            for start in range(0, len(data), rows):
                self._send(step, first + start, data[start : start + rows], extras and extras[start : start + rows])
        else:
            raise RewardError(f"sender {self._name}: sample {first} alone is larger than a message, 1 MiB")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"an extra reward field must be JSON, a NumPy value or a tensor, not {type(value).__name__}")


class Aggregator:
    """Collects rewards on `host`, which its senders must be able to reach. Only one thread may use it at a time."""

    def __init__(self, senders: int, transport: str = "auto", host: str | None = None, **options: Any) -> None:
        self._inbox = Inbox(senders, transport, host, **options)
        self.address, self.routes = self._inbox.address, self._inbox.routes
        # The transport that is used, and why.
        self.transport, self.reason = self._inbox.transport, self._inbox.reason
        # The newest step that has been asked for.
        self._step: _Step | None = None
        self._early: list[tuple[int, bytes]] = []

    def await_senders(self, timeout_s: float = 60) -> None:
        """Wait until all senders have joined. `collect` does this too, and a `ucx` sender's start waits for either."""
        self._inbox.await_senders(self._set_aside, timeout_s)

    def collect(self, step: int, shape: int | Sequence[int], timeout_s: float = 60) -> Batch:
        """Return the batch as soon as every sample of `step` is there. Steps must rise."""
        if self._step and step <= self._step.number:
            raise ValueError(f"step {step} does not follow step {self._step.number}")
        deadline = time.monotonic() + timeout_s
        inbox, current = self._inbox, _Step(step, shape, self._inbox.names, self._set_aside)
        self._step, early, self._early = current, self._early, []
        for index, message in early:
            current.add(index, memoryview(message))
        while not current.is_whole():
            if (left := deadline - time.monotonic()) <= 0:
                raise current.incomplete(timeout_s, inbox.size)
            inbox.receive(current.add, left)
        if inbox.collective_seconds:
            current.batch.collective_seconds += inbox.collective_seconds
            inbox.collective_seconds.clear()
        return current.batch

    def close(self) -> None:
        """Hang up on the senders, and free the port and the memory."""
        self._inbox.close()

    def __enter__(self) -> Aggregator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_aside(self, index: int, message: memoryview) -> None:
        """Keep a message that is not of the step being collected."""
        step, _, count, *_ = _HEAD.unpack_from(message)
        if self._step is None or step > self._step.number:
            self._early.append((index, bytes(message)))
        elif count:  # No step waits for an empty shard, which may therefore be late.
            raise RewardError(f"sender {self._inbox.names[index]} sent rewards for step {step}, which is over")


class _Step:
    """Holds one step's tensor while it fills. `set_aside` gets the messages of other steps."""

    def __init__(self, number: int, shape: int | Sequence[int], names: Sequence[str], set_aside: Deliver) -> None:
        self.number, self._names, self._set_aside = number, names, set_aside
        self.scores = np.empty(shape, _FLOAT)
        if self.scores.ndim not in (1, 2):
            raise ValueError("the shape is a count of samples, or (samples, tokens)")
        self._tokens = self.scores.shape[1] if self.scores.ndim == 2 else -1
        self._row_bytes = abs(self._tokens) * _FLOAT.itemsize
        self._flat = self.scores.reshape(-1)
        self._raw = self._flat.view(np.uint8).data
        # A small tensor is searched whole for bad values, once for all the messages that came together.
        self._small = self.scores.size <= _SMALL_SCORES
        # The page faults come now, while we would only wait.
        self._flat[:: 1 if self._small else mmap.PAGESIZE // _FLOAT.itemsize] = 0
        self.missing = self._samples = len(self.scores)
        self._there = bytearray(self.missing)
        self._shards: list[tuple[int, int, int]] = []
        self.batch = Batch(self.scores, {}, 0, [])

    def add(self, index: int, message: memoryview) -> None:
        step, first, count, tokens, text_size = _HEAD.unpack_from(message)
        if step != self.number:
            self._set_aside(index, message)
            return
        end = first + count
        if count and (tokens != self._tokens or first < 0 or end > self._samples):
            shape = (count,) if tokens < 0 else (count, tokens)
            raise self._fault(index, f"the shape {shape} at sample {first}, which does not fit {self.scores.shape}")
        if count and 1 in self._there[first:end]:
            again = self._there.find(1, first)
            earlier = next(self._names[sender] for sender, start, stop in self._shards if start <= again < stop)
            raise self._fault(index, f"sample {again}, which {earlier} had sent")
        self._shards.append((index, first, end))
        size = len(message)
        self.batch.bytes += size
        if not count:
            return
        self._raw[first * self._row_bytes : end * self._row_bytes] = message[_HEAD.size : size - text_size]
        if not self._small:
            self._require_finite(index, first, end)
        if text_size:
            self.batch.extras.update(enumerate(json.loads(bytes(message[-text_size:])), first))
        self._there[first:end] = b"\1" * count
        self.missing -= count

    def is_whole(self) -> bool:
        """Say whether every sample is there. It is an error if one that is there is not finite."""
        if self._small:
            tops = self._raw.tobytes()[_TOP_BYTES]
            if 0x7F in tops or 0xFF in tops:  # Only NaN, the infinities and numbers from 1.7e38 up have these.
                for shard in self._shards:
                    self._require_finite(*shard)
        return not self.missing

    def incomplete(self, timeout_s: float, senders: int) -> RewardError:
        heard = {index for index, _, _ in self._shards}
        silent = [name for index, name in enumerate(self._names) if index not in heard]
        who = f"nothing came from {name_some(silent)}" if silent else f"all of {name_some(self._names)} sent some"
        if len(self._names) < senders:
            who = f"{senders - len(self._names)} of {senders} senders never joined"
        lack = f"{self.missing} sample(s), from sample {self._there.find(0)},"
        return RewardError(f"step {self.number} lacks {lack} after {timeout_s:g} s: {who}")

    def _require_finite(self, index: int, first: int, end: int) -> None:
        width = abs(self._tokens)
        values = self._flat[first * width : end * width]
        # A NaN spoils both extremes, and two passes are quicker than a mask.
        if values.size and not (math.isfinite(values.max()) and math.isfinite(values.min())):
            place = int(np.isfinite(values).argmin())
            raise self._fault(index, f"{values[place]} for sample {first + place // width}")

    def _fault(self, index: int, what: str) -> RewardError:
        return RewardError(f"sender {self._names[index]} sent {what} in step {self.number}")
