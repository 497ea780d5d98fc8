"""Keeps track of an aggregator's senders. Each holds an authenticated TCP link to it, whose end shows its death."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import socket
import threading
from dataclasses import dataclass, field
from typing import Any

from rdma_launch.channel import Channel, ChannelLost, Frame, Server, join

# The kernel watches the link, since a busy reward function could hold up a heartbeat: 25 s for a dead node.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3, socket.TCP_USER_TIMEOUT: 25_000}
# A sender's goodbye, on a link that has gone over to the `tcp` transport.
END_OF_STREAM = bytes(4)


class RewardError(Exception):
    """Says that the rewards cannot be trusted to be whole and right. The message names the sender."""


@dataclass(frozen=True)
class Address:
    """Holds all that a sender needs. Pass it only by ways that other users cannot read."""

    host: str
    port: int
    secret: str = field(repr=False)


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class SenderRegistry:
    """Admits `size` senders, numbers them as they join, and queues what they say as events."""

    def __init__(self, size: int, host: str, port: int = 0, secret: str | None = None) -> None:
        self.size = size
        self.names: list[str] = []
        self._channels: list[Channel] = []
        # The links that have gone over to the `tcp` transport, which reads them from then on. By sender.
        self.streams: dict[int, socket.socket] = {}
        # Further descriptors that end a wait by being readable.
        self.other_wakeups: list[int] = []
        self._lock = threading.Lock()
        self._events: queue.SimpleQueue[tuple[int, Frame]] = queue.SimpleQueue()
        # Readable whenever there may be an event, so that one poll can wait for these and for a transport.
        self.wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.has_events = False
        secret = secret or os.urandom(32).hex()
        self._server = Server((host, port), bytes.fromhex(secret), silence_timeout_s=0)
        self.address = Address(host, self._server.port, secret)

    def open(self, **welcome: Any) -> None:
        """Start admitting senders. Each is told its index, and these fields."""
        self._welcome = welcome
        self._server.serve(self._serve)

    def send(self, index: int, kind: str, **fields: Any) -> None:
        """Send a message to one sender, over the link by which it joined."""
        self._channels[index].send(kind, **fields)

    def events(self) -> list[tuple[int, Frame]]:
        """Take the queued events, each with its sender's index. A sender's last is `bye`, or `lost`."""
        self.has_events = False
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup, 1 << 16)
        return [self._events.get() for _ in range(self._events.qsize())]

    def wait(self, timeout_s: float, *others: int) -> None:
        """Sleep until there may be an event, one of the `others` is readable, or the time is up."""
        waiting = select.poll()
        for descriptor in (self.wakeup, *self.other_wakeups, *others):
            waiting.register(descriptor, select.POLLIN)
        if any(descriptor not in others for descriptor, _ in waiting.poll(max(timeout_s, 0) * 1000)):
            self.has_events = True

    def close(self) -> None:
        """Stop listening, and hang up on every sender."""
        with self._lock:
            self._server.close()
            for channel in self._channels:
                channel.hang_up()
            for connection in self.streams.values():
                connection.close()
            os.close(self.wakeup)
            os.close(self._wakeup_writer)

    def _serve(self, channel: Channel, hello: Frame) -> None:
        connection = channel.connection
        _keep_alive(connection)
        if (index := self._admit(channel, hello["name"])) is not None:
            message: Frame = {"kind": "joined"}
            while message["kind"] not in ("bye", "lost"):
                try:
                    message = channel.receive()
                except ChannelLost as error:
                    message = {"kind": "lost", "why": str(error)}
                if message.get("streams"):
                    with self._lock:
                        self.streams[index] = connection
                    self.publish(index, message)
                    return
                self.publish(index, message)
        connection.close()

    def _admit(self, channel: Channel, name: str) -> int | None:
        """Return the new sender's index, or None for a caller that is turned away."""
        with self._lock:
            index = len(self.names)
            if index == self.size or name in self.names:
                why = f"it has a sender {name} already" if name in self.names else f"it has its {self.size} senders"
                channel.send("refused", why=why)
                return None
            self._channels.append(channel)
            self.names.append(name)
        channel.send("welcome", index=index, size=self.size, **self._welcome)
        return index

    def publish(self, index: int, message: Frame) -> None:
        """Queue an event of this sender's, and wake whoever waits."""
        self._events.put((index, message))
        with self._lock, contextlib.suppress(BlockingIOError):
            self.has_events = True
            if self._server.listening:
                os.write(self._wakeup_writer, b".")


class Member:
    """Joins a `SenderRegistry`, and holds the sender's end of the link."""

    def __init__(self, address: Address, name: str, timeout_s: float) -> None:
        self.address, self.name, self.timeout_s = address, name, timeout_s
        # Whether the link goes over to the `tcp` transport, once this sender has said that it is ready.
        self.streams = False
        try:
            self.channel = join((address.host, address.port), bytes.fromhex(address.secret), timeout_s, 0)
            self.connection = self.channel.connection
            _keep_alive(self.connection)
            self.channel.send("hello", name=name)
            self.welcome = self.channel.receive()
        except (OSError, ChannelLost) as error:
            raise RewardError(f"{name} cannot join the aggregator at {address.host}:{address.port}: {error}") from None
        if self.welcome["kind"] == "refused":
            self.connection.close()
            raise RewardError(f"the aggregator refuses {name}: {self.welcome['why']}")

    def waited_too_long(self) -> RewardError:
        """Return the error for an aggregator that has stopped reading."""
        return RewardError(f"the aggregator took nothing from {self.name} for {self.timeout_s:g} s")

    def close(self, cleanly: bool = True) -> None:
        """End the link. Unless that is done `cleanly`, the aggregator takes this sender for dead."""
        if cleanly and self.streams:
            with contextlib.suppress(OSError):
                self.connection.sendall(END_OF_STREAM, socket.MSG_NOSIGNAL)
        elif cleanly:
            self.channel.send("bye")
        self.channel.hang_up()
        self.connection.close()
