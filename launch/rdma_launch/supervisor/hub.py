"""The supervisor's end of the agents' channels. It turns their messages into one queue of events."""

from __future__ import annotations

import contextlib
import queue
import socket
import time
from typing import Any

from rdma_launch.channel import Channel, ChannelLost, Message, heartbeat_interval
from rdma_launch.processes import in_background
from rdma_launch.supervisor.journal import Journal


class Hub:
    def __init__(
        self, bind: str, secret: bytes, silence_timeout_s: float, events: queue.SimpleQueue[Message], journal: Journal
    ) -> None:
        self._secret, self._silence_timeout_s, self._events, self._journal = (
            secret,
            silence_timeout_s,
            events,
            journal,
        )
        self._channels: dict[str, Channel] = {}
        self._closed = False
        self.last_output = 0.0
        self._listener = socket.create_server((bind, 0), backlog=4096)
        self.port: int = self._listener.getsockname()[1]
        in_background(self._accept)
        in_background(self._beat)

    def send(self, node: str, kind: str, **fields: Any) -> None:
        self._channels[node].send(kind, **fields)

    def broadcast(self, kind: str, **fields: Any) -> None:
        for channel in list(self._channels.values()):
            channel.send(kind, **fields)

    def silent_for(self, seconds: float) -> list[str]:
        return [node for node, channel in list(self._channels.items()) if time.monotonic() - channel.heard_at > seconds]

    def close(self) -> None:
        """An agent that is still there then stops, and cannot write into the next attempt."""
        self._closed = True
        self.stop_listening()
        for channel in list(self._channels.values()):
            channel.hang_up()

    def stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                in_background(self._serve, self._listener.accept()[0])
            except OSError:
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        try:
            channel = Channel(connection, self._secret, True, self._silence_timeout_s)
            hello = channel.receive()
        except ChannelLost:
            return
        node = hello["node"]
        self._channels[node] = channel
        self._events.put(hello)
        try:
            while (message := channel.receive())["kind"] != "done":
                if message["kind"] == "log":
                    self.last_output = time.monotonic()
                    # Written here, so that a slow disk holds back the program and does not fill our memory.
                    self._journal.log(node, message["name"], message["data"].encode("latin-1"))
                else:
                    self._events.put({**message, "node": node})
        except ChannelLost as error:
            message = {"kind": "lost", "why": str(error)}
        self._events.put({**message, "node": node})
        channel.hang_up()

    def _beat(self) -> None:
        while not self._closed:
            time.sleep(heartbeat_interval(self._silence_timeout_s))
            self.broadcast("heartbeat")
