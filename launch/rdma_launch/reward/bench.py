"""The program of `rdma-launch bench reward`. Usage: python -m rdma_launch.reward.bench PLAN_AS_JSON.

It runs as a job with `runner: none`, or on Ray. The first node aggregates and leads, and each other node sends.
Senders act at agreed times, so that no order of the leader's is in what is measured.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rdma_launch.channel import ChannelLost, Frame
from rdma_launch.kit import print_result
from rdma_launch.reward import Aggregator, Sender
from rdma_launch.reward.link import Inbox, Outbox, over_tcp
from rdma_launch.reward.senders import Address, Member, RewardError, SenderRegistry
from rdma_launch.run.submission import boot_id

SAMPLES = 512
_TIMEOUT_S = 120
_JOIN_TIMEOUT_S = 300
_SMALL_OPERATIONS = 500

TOKENS = 4096
_ANSWER_TIMEOUT_S = 300
_WARM_UP_ROUNDS, _WARM_UP_PERIOD_S = 5, 0.2
# Nodes may share cores, as in a lab, and one round must not run into the next.
_PERIOD_S_A_SENDER = 0.001
_LONGEST_MEASUREMENT_S = 20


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


@dataclass(frozen=True)
class _Rounds:
    """Holds what some rounds took. Where senders share cores, only the time from the first has all of their work."""

    from_last_s: list[float]
    from_first_s: list[float]
    own_cpu_s: float
    senders_cpu_s: float


class Leader:
    """Directs the senders from the first node, and times their scores on one clock."""

    def __init__(self, registry: SenderRegistry) -> None:
        self._registry, self._step = registry, 0
        clocks = self._answers(registry.size)
        self._offsets = [0.0 if it["clock"] == boot_id() else self._offset(index) for index, it in enumerate(clocks)]

    def run(self, plan: dict[str, Any]) -> list[dict[str, Any]]:
        """Measure each of the plan's transports with each number of senders, and return a row for each."""
        rows = []
        for senders in plan["senders"]:
            for transport, rdma, options in _cases(plan):
                print(f"{transport}, RDMA {'on' if rdma else 'off'}, {senders + 1} nodes", file=sys.stderr)
                row: dict[str, Any] = {"transport": transport, "rdma": rdma, "nodes": senders + 1}
                if transport in ("ucx", "bare") and (missing := _why_no_ucx()):
                    rows.append({**row, "skipped": missing})
                    continue
                with self._opened(senders, transport, options) as (way, routes):
                    row.update(routes=routes, over_tcp=any(map(over_tcp, routes)))
                    if transport == "auto":
                        row.update(way.choice)
                    row["scores"] = self._measure(way, senders, 0, plan["rounds"])
                    row["tokens"] = self._measure(way, senders, TOKENS, max(plan["rounds"] // 10, 3))
                row["gb_per_s"] = SAMPLES * TOKENS * 4 / row["tokens"]["p50_s"] / 1e9
                row["small_operation_s"] = None
                if transport == "ucx":
                    row["small_operation_s"] = self._small_operation("bare", options)
                elif transport == "auto" and not row["over_tcp"]:
                    row["small_operation_s"] = self._small_operation("bare-auto", options)
                rows.append(row)
        self._registry.close()
        return rows

    @contextlib.contextmanager
    def _opened(self, senders: int, transport: str, options: dict[str, Any]) -> Iterator[tuple[Any, list[str]]]:
        way = way_of(transport)(senders, transport, options)
        self._order(senders, "open", transport=transport, contact=way.contact)
        routes = way.await_senders()
        self._answers(senders)
        yield way, routes
        way.close()
        self._order(senders, "close")
        self._answers(senders)

    def _measure(self, way: Any, senders: int, tokens: int, rounds: int) -> dict[str, float]:
        """Time each round until the whole tensor is in hand, from the last sender being ready and from the first."""
        warm = self._rounds(way, senders, tokens, _WARM_UP_ROUNDS, _WARM_UP_PERIOD_S)
        # Between rounds, the aggregator also frees a tensor and prepares the next.
        busy_s = max(min(warm.from_last_s[1:]), warm.own_cpu_s / _WARM_UP_ROUNDS)
        period_s = max(_PERIOD_S_A_SENDER * (senders + 1), 5 * busy_s)
        rounds = max(min(rounds, int(_LONGEST_MEASUREMENT_S / period_s)), 3)
        timed = self._rounds(way, senders, tokens, rounds, period_s)
        return {
            "rounds": rounds,
            "p50_s": statistics.median(timed.from_last_s),
            "p99_s": _p99(timed.from_last_s),
            "jitter_s": statistics.pstdev(timed.from_last_s),
            "from_first_p50_s": statistics.median(timed.from_first_s),
            "from_first_p99_s": _p99(timed.from_first_s),
            "aggregator_cpu_s": timed.own_cpu_s / rounds,
            "sender_cpu_s": timed.senders_cpu_s / rounds / senders,
        }

    def _rounds(self, way: Any, senders: int, tokens: int, rounds: int, period_s: float) -> _Rounds:
        steps, self._step = range(self._step, self._step + rounds), self._step + rounds
        start = time.monotonic() + 0.1
        order = {"steps": [steps.start, steps.stop], "period_s": period_s, "tokens": tokens}
        for index in range(senders):
            share = {"first": SAMPLES * index // senders, "end": SAMPLES * (index + 1) // senders}
            self._registry.send(index, "send", start=start + self._offsets[index], **share, **order)
        before = time.process_time()
        done = way.collect(steps, tokens)
        cpu_s = time.process_time() - before
        answers = self._answers(senders)
        ready = [[moment - offset for moment in it["ready"]] for it, offset in zip(answers, self._offsets)]
        each_round = list(zip(done, zip(*ready)))
        return _Rounds(
            from_last_s=[max(end - max(moments), 1e-9) for end, moments in each_round],
            from_first_s=[max(end - min(moments), 1e-9) for end, moments in each_round],
            own_cpu_s=cpu_s,
            senders_cpu_s=sum(it["cpu_s"] for it in answers),
        )

    def _small_operation(self, bare: str, options: dict[str, Any]) -> float:
        """Time one sender's one-sided read of eight bytes, there and back, by its own clock."""
        with self._opened(1, bare, options) as (way, _):
            self._order(1, "small")
            way.collect(range(1), 0)
            return float(statistics.median(self._answers(1)[0]["seconds"]))

    def _offset(self, index: int) -> float:
        """Return a sender's clock less ours, from the quickest of some round trips, to within half of that trip."""
        trips = []
        for _ in range(50):
            sent = time.monotonic()
            self._registry.send(index, "ping")
            theirs = self._answers(1)[0]["now"]
            trip = time.monotonic() - sent
            trips.append((trip, theirs - sent - trip / 2))
        return float(min(trips)[1])

    def _order(self, senders: int, kind: str, **fields: Any) -> None:
        for index in range(senders):
            self._registry.send(index, kind, **fields)

    def _answers(self, count: int) -> list[Frame]:
        """Wait for this many senders to answer, and return their answers in the order of their indices."""
        answers: dict[int, Frame] = {}
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        while len(answers) < count:
            if time.monotonic() > deadline:
                raise RewardError(f"{count - len(answers)} node(s) did not answer in {_ANSWER_TIMEOUT_S} s")
            self._registry.wait(1)
            for index, event in self._registry.events():
                if event["kind"] != "answer":
                    raise RewardError(f"{self._registry.names[index]} left the benchmark: {event.get('why')}")
                answers[index] = event
        return [answers[index] for index in sorted(answers)]


def _cases(plan: dict[str, Any]) -> Iterator[tuple[str, bool, dict[str, Any]]]:
    """Yield each transport, whether it may use RDMA, and its options."""
    with_rdma = os.environ.get("NCCL_NET") != "Socket"
    for transport in plan["transports"]:
        if transport in ("ucx", "bare"):
            for rdma in (True, False) if with_rdma else (False,):
                yield transport, rdma, {"rdma": rdma, "shared_memory": False}
        elif transport == "auto":
            yield transport, with_rdma, {"shared_memory": False}
        else:
            if transport == "collective" and plan["gpus"]:
                yield transport, with_rdma, {"device": "cuda"}
            yield transport, False, {"poll_s": 0} if transport == "stock" else {}


def _p99(seconds: Sequence[float]) -> float:
    return sorted(seconds)[(99 * len(seconds) - 1) // 100]


def _why_no_ucx() -> str | None:
    from rdma_launch.reward.ucx import library

    try:
        library()
    except RewardError as error:
        return str(error)
    return None


def main() -> None:
    """Lead the benchmark and print its rows on the first node, and send on every other."""
    env, plan = os.environ, json.loads(sys.argv[1])
    secret = Path(env["RDMA_LAUNCH_SECRET_FILE"]).read_text()
    host, port = env["RDMA_LAUNCH_HEAD_ADDRESS"], int(env.get("MASTER_PORT", 0))
    if env["RDMA_LAUNCH_NODE_RANK"] != "0":
        serve(Address(host, port, secret))
        return
    registry = SenderRegistry(int(env["RDMA_LAUNCH_NUM_NODES"]) - 1, host, port, secret)
    registry.open()
    if "RAY_ADDRESS" in env:
        _serve_through_ray(registry.address)
    print_result(Leader(registry).run(plan))


def _serve_through_ray(address: Address) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.init(logging_level="ERROR", namespace="bench")
    others = [node["NodeID"] for node in ray.nodes() if node["NodeManagerAddress"] != address.host]
    task = ray.remote(serve).options
    gpus = min(1, int(ray.cluster_resources().get("GPU", 0)))
    for node in others:
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        task(num_cpus=0, num_gpus=gpus, max_retries=0, scheduling_strategy=place).remote(address)


if __name__ == "__main__":
    main()
