"""Holds each way to bring a step's scores to the first node, as its two ends, and the loop of a sending node."""

import os
import select
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from rdma_launch.channel import ChannelLost, Frame
from rdma_launch.reward import Address, Aggregator, RewardError, Sender
from rdma_launch.reward.link import Inbox, Outbox
from rdma_launch.reward.senders import Member, SenderRegistry
from rdma_launch.run.submission import boot_id

SAMPLES = 512
_TIMEOUT_S = 120
_JOIN_TIMEOUT_S = 300
_SMALL_OPERATIONS = 500


def _scores_of(step: int, first: int, end: int, tokens: int) -> Any:
    scores = np.arange(first, end, dtype=np.float32) + step
    return np.repeat(scores[:, None], tokens, axis=1) if tokens else scores


def _check(step: int, scores: Any) -> None:
    if not np.array_equal(scores.reshape(SAMPLES, -1)[:, -1], _scores_of(step, 0, SAMPLES, 0)):
        raise RewardError(f"step {step} of the benchmark came back wrong")


class _Aggregated:
    """Uses the whole library."""

    def __init__(self, senders: int, transport: str, options: dict[str, Any]) -> None:
        self._aggregator = Aggregator(senders, transport, **options)
        self.contact = asdict(self._aggregator.address)
        self.close = self._aggregator.close
        self.choice = {"used": self._aggregator.transport, "reason": self._aggregator.reason}

    def await_senders(self) -> list[str]:
        self._aggregator.await_senders(_TIMEOUT_S)
        return sorted(set(self._aggregator.routes.values()))

    def collect(self, steps: range, tokens: int) -> list[float]:
        done = []
        for step in steps:
            scores = self._aggregator.collect(step, (SAMPLES, tokens) if tokens else SAMPLES, _TIMEOUT_S).scores
            done.append(time.monotonic())
            _check(step, scores)
            del scores  # Freeing it is no part of the next step.
        return done

    class Sending:
        def __init__(self, contact: dict[str, Any], name: str) -> None:
            sender = Sender(Address(**contact), name, _TIMEOUT_S)
            self.send, self.close = sender.send, sender.close


class _Bare:
    """Shows the floor: the same bytes and notifications over UCX, with nothing checked or assembled."""

    def __init__(self, senders: int, transport: str, options: dict[str, Any]) -> None:
        self._inbox = Inbox(senders, "auto" if transport == "bare-auto" else "ucx", **options)
        self._senders, self._count = senders, 0
        self.contact = asdict(self._inbox.address)
        self.close = self._inbox.close

    def await_senders(self) -> list[str]:
        self._inbox.await_senders(self._note, _TIMEOUT_S)
        return sorted(set(self._inbox.routes.values()))

    def collect(self, steps: range, tokens: int) -> list[float]:
        done = []
        for _ in steps:
            while self._count < self._senders:
                self._inbox.receive(self._note, _TIMEOUT_S)
            done.append(time.monotonic())
            self._count -= self._senders
        return done

    def _note(self, _index: int, message: memoryview) -> None:
        self._count += message[0]

    class Sending:
        def __init__(self, contact: dict[str, Any], name: str) -> None:
            self.outbox = Outbox(Address(**contact), name, _TIMEOUT_S)
            self.close = self.outbox.close

        def send(self, step: int, first: int, scores: Any) -> None:
            data, size = scores.reshape(-1).view(np.uint8).data, (1 << 20) - 64
            for start in range(0, len(data), size):
                self.outbox.post(b"\1" if start + size >= len(data) else b"\0", data[start : start + size])


class _BareSocket:
    """Shows the floor of `tcp`: each sender writes its scores to a socket, and the first node only counts bytes."""

    def __init__(self, senders: int, transport: str, options: dict[str, Any]) -> None:
        # The registry only makes the connections, so that no stranger can.
        self._registry = SenderRegistry(senders, os.environ["RDMA_LAUNCH_NODE_ADDRESS"])
        self._registry.open()
        self.contact = asdict(self._registry.address)
        self.close = self._registry.close

    def await_senders(self) -> list[str]:
        deadline = time.monotonic() + _TIMEOUT_S
        while len(self._registry.streams) < self._registry.size:
            if time.monotonic() > deadline:
                raise RewardError(f"not every sender joined in {_TIMEOUT_S} s")
            self._registry.wait(1)
            self._registry.events()
        return ["tcp"]

    def collect(self, steps: range, tokens: int) -> list[float]:
        connections = {connection.fileno(): connection for connection in self._registry.streams.values()}
        buffer, done = memoryview(bytearray(4 * SAMPLES * max(tokens, 1))), []
        with select.epoll() as readable:
            for descriptor in connections:
                readable.register(descriptor, select.EPOLLIN)
            for step in steps:
                room = buffer
                while room:
                    events = readable.poll(_TIMEOUT_S, len(connections))
                    before = len(room)
                    for descriptor, _ in events:
                        room = room[connections[descriptor].recv_into(room) :]
                    if len(room) == before:
                        raise RewardError(f"a sender left the benchmark in step {step}")
                done.append(time.monotonic())
        return done

    class Sending:
        def __init__(self, contact: dict[str, Any], name: str) -> None:
            member = Member(Address(**contact), name, _TIMEOUT_S)
            member.channel.send("ready", streams=True)
            self._write, self.close = member.connection.sendall, member.connection.close

        def send(self, step: int, first: int, scores: Any) -> None:
            self._write(scores)


class _Collector:
    def __init__(self) -> None:
        self._parts: dict[int, dict[int, Any]] = {}
        self._done: dict[int, float] = {}

    def add(self, step: int, first: int, scores: Any) -> None:
        parts = self._parts.setdefault(step, {})
        parts[first] = scores
        if sum(map(len, parts.values())) == SAMPLES:
            whole = np.concatenate([part for _, part in sorted(self._parts.pop(step).items())])
            self._done[step] = time.monotonic()
            _check(step, whole)

    def times(self, steps: range) -> list[float]:
        return [self._done[step] for step in steps if step in self._done]


class _RayPut:
    """Shows a baseline: `ray.put` on each sender, and an actor on the first node that gets the values."""

    def __init__(self, senders: int, transport: str, options: dict[str, Any]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.contact = {"actor": f"collector-{time.time_ns()}", "put": transport == "ray"}
        self._actor = ray.remote(_Collector).options(name=self.contact["actor"], scheduling_strategy=here).remote()
        self._ray = ray

    def await_senders(self) -> list[str]:
        self._ray.get(self._actor.times.remote(range(0)))
        return ["ray"]

    def collect(self, steps: range, tokens: int) -> list[float]:
        deadline = time.monotonic() + _TIMEOUT_S
        while len(done := list(self._ray.get(self._actor.times.remote(steps)))) < len(steps):
            if time.monotonic() > deadline:
                raise RewardError("Ray's collector did not get every step")
            time.sleep(1)
        return done

    def close(self) -> None:
        self._ray.kill(self._actor)

    class Sending:
        def __init__(self, contact: dict[str, Any], name: str) -> None:
            import ray

            self._actor, self._pack = ray.get_actor(contact["actor"]), ray.put if contact["put"] else np.asarray

        def send(self, step: int, first: int, scores: Any) -> None:
            self._actor.add.remote(step, first, self._pack(scores))

        def close(self) -> None:
            pass


def way_of(transport: str) -> Any:
    """Return the class of a way's receiving end, whose `collect` returns when each step's tensor was in hand.

    `ray-call` passes the scores inside the actor's call, with no put. `bare-auto` is UCX as `auto` sets it up.
    """
    others = {"bare": _Bare, "bare-auto": _Bare, "socket": _BareSocket, "ray": _RayPut, "ray-call": _RayPut}
    return others.get(transport, _Aggregated)


def serve(leader: Address) -> None:
    """Join the first node as a sender, and answer each of its orders until it hangs up."""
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
        scores = _scores_of(step, order["first"], order["end"], order["tokens"])
        time.sleep(max(order["start"] + number * order["period_s"] - time.monotonic(), 0))
        before = time.process_time()
        ready.append(time.monotonic())
        sending.send(step, order["first"], scores)
        cpu_s += time.process_time() - before
        # Making the next scores at once would take a shared core from this step.
        time.sleep(max(order["start"] + (number + 0.7) * order["period_s"] - time.monotonic(), 0))
    return {"ready": ready, "cpu_s": cpu_s}


def _timed(operation: Callable[[], None]) -> float:
    started = time.perf_counter()
    operation()
    return time.perf_counter() - started
