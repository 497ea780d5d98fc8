"""In the trainer's process: the rewards that have arrived, and the prompts that are done. Knows nothing of VERL."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Callable, Collection, Mapping

from rdma_launch.reward.link import Inbox
from rdma_launch.reward.senders import RewardError
from rdma_launch.util.processes import in_background
from rdma_launch.verl_plugin.reward_messages import FAILED, SCORE, Received, decode

_IDLE_S = 60.0


class Ledger:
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
        in_background(self._receive)

    def await_ends(self, running: Collection[str], count: int, timeout_s: float) -> None:
        """Until `count` of these prompts have ended, or one has failed."""
        with self._changed:
            self._ended = {prompt: kind for prompt, kind in self._ended.items() if prompt in running}
            self._await(lambda: len(self._ended) >= count or FAILED in self._ended.values(), timeout_s)
            self._ended.clear()

    def rewards_of(self, scorers: Mapping[str, str], timeout_s: float) -> dict[str, Received]:
        """For each session, given with its scorer. They have nearly always arrived before anyone asks."""
        with self._changed:
            if not self._await(lambda: scorers.keys() <= self._rewards.keys(), timeout_s):
                late = sorted({scorer for session, scorer in scorers.items() if session not in self._rewards})
                raise RewardError(f"rewards that {', '.join(late)} sent did not arrive in {timeout_s:g} s")
            return {session: self._rewards[session] for session in scorers}

    def forget(self, sessions: Collection[str]) -> None:
        with self._changed:
            for session in sessions:
                self._rewards.pop(session, None)

    def take_figures(self) -> dict[str, float]:
        """Since the last call."""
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
                inbox.receive(self._note, _IDLE_S)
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
