"""What VERL's workers send to the trainer, and the trainer's ledger of it. Nothing is pickled, and VERL is not used."""

import json
import math
import numbers
import statistics
import struct
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdma_launch.reward.link import LARGEST_MESSAGE, Inbox
from rdma_launch.reward.senders import RewardError
from rdma_launch.util.processes import in_background

# In a sample's tag and extra fields in TransferQueue: the scorer that sent its reward to the trainer.
SENT_BY = "rdma_launch_reward_from"
SCORE, FINISHED, FAILED = range(3)
TIMEOUT_S = 60.0

_HEAD = struct.Struct("=Bdd")


@dataclass(frozen=True)
class Received:
    """Holds one message: a score, or the end of a prompt."""

    kind: int
    # When it was ready, by the sender's clock.
    ready_at: float
    score: float
    # A session (a prompt's id and a sample's number) for a score, and a prompt's id otherwise.
    subject: str
    extras: dict[str, Any]


def encode_score(session: str, score: Any, extras: Any) -> tuple[bytes, bytes] | None:
    """Return a score's head and body, or None if it would not arrive unchanged, and so must take VERL's own way."""
    if not isinstance(score, numbers.Real) or not isinstance(extras, dict) or not _is_plain(extras):
        return None
    head, body = _HEAD.pack(SCORE, time.time(), score), json.dumps([session, extras], default=np.generic.item).encode()
    return (head, body) if len(head) + len(body) <= LARGEST_MESSAGE else None


def encode_end(prompt: str, failed: bool) -> tuple[bytes, bytes]:
    """Return the head and the body of the message that a prompt has finished or failed."""
    return _HEAD.pack(FAILED if failed else FINISHED, time.time(), 0), json.dumps([prompt, {}]).encode()


def decode(message: memoryview) -> Received:
    """Read a message into values of its own, which outlive the buffer."""
    kind, ready_at, score = _HEAD.unpack_from(message)
    subject, extras = json.loads(bytes(message[_HEAD.size :]))
    return Received(kind, ready_at, score, subject, extras)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool, np.bool_, np.int64, np.float64)


class Ledger:
    """Keeps, in the trainer's process, the rewards that have arrived and the prompts that are done."""

    def __init__(self, inbox: Inbox, on_joins: Callable[[], None]) -> None:
        self._inbox, self._on_joins = inbox, on_joins
        self._changed = threading.Condition()
        self._rewards: dict[str, Received] = {}
        self._ended: dict[str, int] = {}
        self._wanted: Callable[[], object] = lambda: True
        self._error: Exception | None = None
        self._bytes = 0
        # When the newest reward was ready, and how long it took to get here.
        self.newest: tuple[float, float] | None = None

    def start(self) -> None:
        """Start the thread that reads the inbox. Its errors are raised in whoever waits next."""
        in_background(self._receive)

    def await_ends(self, running: Collection[str], count: int, timeout_s: float) -> None:
        """Wait until `count` of these prompts have ended, or one has failed."""
        with self._changed:
            self._ended = {prompt: kind for prompt, kind in self._ended.items() if prompt in running}
            self._await(lambda: len(self._ended) >= count or FAILED in self._ended.values(), timeout_s)
            self._ended.clear()

    def rewards_of(self, scorers: Mapping[str, str], timeout_s: float) -> dict[str, Received]:
        """Return the reward of each session, given with its scorer. They have nearly always arrived by now."""
        with self._changed:
            if not self._await(lambda: scorers.keys() <= self._rewards.keys(), timeout_s):
                late = sorted({scorer for session, scorer in scorers.items() if session not in self._rewards})
                raise RewardError(f"rewards that {', '.join(late)} sent did not arrive in {timeout_s:g} s")
            return {session: self._rewards[session] for session in scorers}

    def forget(self, sessions: Collection[str]) -> None:
        """Drop the rewards of sessions that have left TransferQueue."""
        with self._changed:
            for session in sessions:
                self._rewards.pop(session, None)

    def take_figures(self) -> dict[str, float]:
        """Return the bytes and the times since the last call, and start counting anew."""
        with self._changed:
            figures: dict[str, float] = {"aggregation_bytes": self._bytes}
            if self.newest:
                figures["aggregation_time_s"] = self.newest[1]
            if times := self._inbox.collective_seconds:
                figures["gather_time_s"] = statistics.fmean(times)
                times.clear()
            self._bytes, self.newest = 0, None
        return figures

    def _await(self, wanted: Callable[[], object], timeout_s: float) -> bool:
        self._wanted = wanted
        reached = self._changed.wait_for(lambda: self._error or wanted(), timeout_s)
        self._wanted = lambda: False
        if self._error:
            raise self._error
        return bool(reached)

    def _receive(self) -> None:
        inbox, joins = self._inbox, 0
        try:
            while True:
                inbox.receive(self._note, TIMEOUT_S)
                if joins != (joins := len(inbox.routes) + len(inbox.failed_joins)):
                    self._on_joins()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _note(self, index: int, message: memoryview) -> None:
        received, sender = decode(message), self._inbox.names[index]
        with self._changed:
            if received.kind != SCORE:
                self._ended[received.subject] = received.kind
            elif not math.isfinite(received.score):
                raise RewardError(f"{sender} gave the reward {received.score} to sample {received.subject}")
            elif received.subject in self._rewards:
                raise RewardError(f"{sender} sent a second reward for sample {received.subject}")
            else:
                self._rewards[received.subject] = received
                self._bytes += len(message)
                self.newest = (received.ready_at, max(time.time() - received.ready_at, 0))
            if self._wanted():
                self._changed.notify_all()
