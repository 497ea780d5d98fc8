"""What VERL's workers send to the trainer. Nothing is pickled."""

from __future__ import annotations

import json
import numbers
import struct
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdma_launch.reward.link import LARGEST_MESSAGE

# In a sample's tag and extra fields in TransferQueue: the scorer that sent its reward to the trainer.
SENT_BY = "rdma_launch_reward_from"
SCORE, FINISHED, FAILED = range(3)

_HEAD = struct.Struct("=Bdd")


@dataclass(frozen=True)
class Received:
    kind: int
    # When it was ready, by the sender's clock.
    ready_at: float
    score: float
    # A session (a prompt's id and a sample's number) for a score, and a prompt's id otherwise.
    subject: str
    extras: dict[str, Any]


def encode_score(session: str, score: Any, extras: Any) -> tuple[bytes, bytes] | None:
    """None for a reward that would not arrive unchanged, and so must take VERL's own way."""
    if not isinstance(score, numbers.Real) or not isinstance(extras, dict) or not _is_plain(extras):
        return None
    head, body = _HEAD.pack(SCORE, time.time(), score), json.dumps([session, extras], default=np.generic.item).encode()
    return (head, body) if len(head) + len(body) <= LARGEST_MESSAGE else None


def encode_end(prompt: str, failed: bool) -> tuple[bytes, bytes]:
    return _HEAD.pack(FAILED if failed else FINISHED, time.time(), 0), json.dumps([prompt, {}]).encode()


def decode(message: memoryview) -> Received:
    kind, ready_at, score = _HEAD.unpack_from(message)
    subject, extras = json.loads(bytes(message[_HEAD.size :]))
    return Received(kind, ready_at, score, subject, extras)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool, np.bool_, np.int64, np.float64)
