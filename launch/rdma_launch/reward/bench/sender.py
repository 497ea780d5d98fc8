"""A sending node of the benchmark: it does what the first node says."""

from __future__ import annotations

import os
import time
from typing import Any

from rdma_launch.channel import ChannelLost, Frame
from rdma_launch.reward.bench.ways import scores_of, way_of
from rdma_launch.reward.senders import Address, Member, RewardError
from rdma_launch.run.submission import boot_id

_JOIN_TIMEOUT_S = 300
_SMALL_OPERATIONS = 500


def serve(leader: Address) -> None:
    member = _join(leader)
    member.channel.send("answer", clock=boot_id())
    sending: Any = None
    while True:
        try:
            order = member.channel.receive()
        except ChannelLost:
            return
        answer: dict[str, Any] = {}
        if order["kind"] == "open":
            sending = way_of(order["transport"]).Sending(order["contact"], member.name)
        elif order["kind"] == "send":
            answer = _send(sending, order)
        elif order["kind"] == "small":
            answer = {"seconds": [_timed(sending.outbox.sending.round_trip) for _ in range(_SMALL_OPERATIONS)]}
            sending.outbox.post(b"\1", b"")
        elif order["kind"] == "close":
            sending.close()
        member.channel.send("answer", now=time.monotonic(), **answer)


def _join(leader: Address) -> Member:
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while True:
        try:
            return Member(leader, os.uname().nodename, _JOIN_TIMEOUT_S)
        except RewardError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)  # The first node may still be importing.


def _send(sending: Any, order: Frame) -> dict[str, Any]:
    ready, cpu_s = [], 0.0
    for number, step in enumerate(range(*order["steps"])):
        scores = scores_of(step, order["first"], order["end"], order["tokens"])
        time.sleep(max(order["start"] + number * order["period_s"] - time.monotonic(), 0))
        before = time.process_time()
        ready.append(time.monotonic())
        sending.send(step, order["first"], scores)
        cpu_s += time.process_time() - before
        # Making the next scores at once would take a shared core from this step.
        time.sleep(max(order["start"] + (number + 0.7) * order["period_s"] - time.monotonic(), 0))
    return {"ready": ready, "cpu_s": cpu_s}


def _timed(operation: Any) -> float:
    started = time.perf_counter()
    operation()
    return time.perf_counter() - started
