"""Carries messages from many senders to one receiver, over a transport chosen by name."""

from __future__ import annotations

import importlib
import os
import re
import time
from collections.abc import Callable
from typing import Any, Union

from rdma_launch.channel import Frame
from rdma_launch.reward.senders import Address, Member, RewardError, SenderRegistry

TRANSPORTS = ("auto", "ucx", "tcp", "collective", "stock")
LARGEST_MESSAGE = 1 << 20

Buffer = Union[bytes, memoryview]
# Given a sender's index and its message, which is valid only during the call.
Deliver = Callable[[int, memoryview], None]


class Receiving:
    """Serves as the base of each transport's `Receiving(registry, **options)`, which is the inbox's end."""

    def __init__(self, registry: SenderRegistry, **welcome: Any) -> None:
        # Each sender is told `welcome` as it joins.
        self._registry, self.welcome = registry, welcome
        # The times of the collectives so far.
        self.collective_seconds: list[float] = []

    def receive(self, deliver: Deliver, timeout_s: float) -> None:
        """Return after delivering some messages, when the registry has an event, or at the timeout."""
        raise NotImplementedError

    def on_event(self, index: int, event: Frame) -> None:
        """Note what a sender has said on its link, if this transport needs to."""

    def close(self) -> None:
        """Free what the transport holds."""


class Sending:
    """Serves as the base of each transport's `Sending(member)`, which is the outbox's end."""

    # Such as tcp, or UCX's tcp/eth0 and rc_mlx5/mlx5_0:1.
    route: str

    def post(self, head: bytes, body: Buffer) -> None:
        """Send the two parts as one message, of at most LARGEST_MESSAGE bytes."""
        raise NotImplementedError

    def close(self) -> None:
        """See that what was posted will arrive, before the link ends."""


def over_tcp(route: str) -> bool:
    """Say whether a route runs over TCP. NCCL's own route is not known here: the job's proof has it."""
    return bool(re.search(r"tcp\b|gloo|transfer-queue|ray", route)) and not re.search(r"(^|,)(rc|dc|ud|srd)\w*/", route)


def _module(transport: str) -> Any:
    return importlib.import_module(f"rdma_launch.reward.over_{transport}")


class Inbox:
    """Receives the messages of a fixed number of senders. Only one thread may use it at a time."""

    def __init__(self, senders: int, transport: str, host: str | None = None, **options: Any) -> None:
        if senders < 1:
            raise ValueError("an aggregator needs at least one sender")
        if transport not in TRANSPORTS:
            raise ValueError(f"{transport!r} is no transport. Use one of: {', '.join(TRANSPORTS)}.")
        # The one that is used, which is never `auto`, and why.
        self.transport, self.reason = transport, "it was named"
        # Under `auto`, it hears the senders whose UCX cannot connect.
        self._fallback: Receiving | None = None
        self._registry = SenderRegistry(senders, host or os.environ.get("RDMA_LAUNCH_NODE_ADDRESS", "127.0.0.1"))
        try:
            self._receiving = self._choose(options) if transport == "auto" else self._open(transport, **options)
        except BaseException:
            self._registry.close()
            raise
        self._registry.open(transport=self.transport, may_fall_back=bool(self._fallback), **self._receiving.welcome)
        self.address, self.names = self._registry.address, self._registry.names
        self.collective_seconds = self._receiving.collective_seconds
        self.routes: dict[str, str] = {}
        # For each sender that has taken `tcp` in place of `ucx`, why.
        self.fallbacks: dict[str, str] = {}
        self.size = senders
        # With this, a sender that cannot connect is only listed.
        self.tolerates_failed_joins = False
        self.failed_joins: list[str] = []
        self._lost: str | None = None

    def receive(self, deliver: Deliver, timeout_s: float) -> None:
        """Deliver what has arrived, or raise a sender's death. It may return early, with nothing delivered."""
        if self._lost:
            raise RewardError(self._lost)
        if self._registry.has_events:
            for index, event in self._registry.events():
                if event["kind"] == "ready":
                    self.routes[self.names[index]] = event["route"]
                    if event["fell_back"]:
                        self.fallbacks[self.names[index]] = event["fell_back"]
                elif event["kind"] == "lost" and self.tolerates_failed_joins and self.names[index] not in self.routes:
                    self.failed_joins.append(self.names[index])
                elif event["kind"] == "lost":
                    self._lost = self._lost or f"sender {self.names[index]} died: {event['why']}"
                (self._fallback or self._receiving).on_event(index, event)
            if self._fallback:
                try:
                    self._fallback.receive(deliver, 0)
                except RewardError:
                    self._registry.has_events = True  # It may have read more than the message that was refused.
                    raise
            # What arrived before a death may still complete the step, so that error waits for the next call.
            timeout_s = 0
        self._receiving.receive(deliver, timeout_s)

    def await_senders(self, deliver: Deliver, timeout_s: float) -> None:
        """Receive until every sender is ready."""
        deadline = time.monotonic() + timeout_s
        while len(self.routes) < self.size:
            if time.monotonic() > deadline:
                raise RewardError(f"only {len(self.routes)} of {self.size} senders joined in {timeout_s:g} s")
            self.receive(deliver, deadline - time.monotonic())

    def close(self) -> None:
        """Hang up on the senders, and free the transports."""
        self._registry.close()
        self._receiving.close()
        if self._fallback:
            self._fallback.close()

    def _open(self, transport: str, **options: Any) -> Receiving:
        receiving: Receiving = _module(transport).Receiving(self._registry, **options)
        return receiving

    def _choose(self, options: dict[str, Any]) -> Receiving:
        """Take `ucx`, with these options, where it needs no port of its own. Otherwise take `tcp`."""
        try:
            receiving = self._open("ucx", may_listen=False, **options)
        except RewardError as error:
            self.transport, self.reason = "tcp", str(error)
            return self._open("tcp")
        lanes = "verbs" if receiving.welcome["verbs"] else "shared memory"
        self.transport, self.reason = "ucx", f"UCX has {lanes} here, and needs no TCP port"
        fallback = self._fallback = _module("tcp").Receiving(self._registry)
        self._registry.other_wakeups.append(fallback.fileno())
        return receiving


class Outbox:
    """Joins an inbox, and posts messages to it. Only one thread may use it at a time."""

    def __init__(self, address: Address, name: str, timeout_s: float) -> None:
        self._member = Member(address, name, timeout_s)
        try:
            self.sending, fell_back = self._connect()
        except BaseException:
            self._member.close(cleanly=False)
            raise
        self.post, self.route = self.sending.post, self.sending.route
        self._member.channel.send("ready", route=self.route, streams=self._member.streams, fell_back=fell_back)

    def close(self, cleanly: bool = True) -> None:
        """End the link. Unless that is done `cleanly`, the inbox takes this sender for dead."""
        self.sending.close()
        self._member.close(cleanly)

    def _connect(self) -> tuple[Sending, str | None]:
        """Return the way to the inbox, and why it is not the inbox's own transport, if it is not."""
        member = self._member
        try:
            return _module(member.welcome["transport"]).Sending(member), None
        except RewardError as error:
            if not member.welcome["may_fall_back"]:
                raise
            return _module("tcp").Sending(member), str(error)
