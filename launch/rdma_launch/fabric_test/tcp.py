"""TCP's latency and bandwidth between two nodes, so that no tool need be installed for it."""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import statistics
import struct
import time

from rdma_launch.fabric_test.remote import at_once
from rdma_launch.util.processes import in_background

# One stream is bound by one core.
_STREAMS = 4
_BLOCK = bytes(1 << 20)
_ECHO, _STREAM = b"e", b"s"
_MOST_ECHOES, _ECHO_TIME_S = 200, 0.1
_TOKEN_BYTES = 16


class Source:
    """Answers echoes, and sends for as long as the other end reads. The token keeps strangers out."""

    def __init__(self, address: str, limit_s: float) -> None:
        self._listener = socket.create_server((address, 0))
        self._limit_s = limit_s
        self.port: int = self._listener.getsockname()[1]
        self.token = os.urandom(_TOKEN_BYTES)
        in_background(self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(self._serve, self._listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), _prepared(connection, self._limit_s):
            with connection.makefile("rb") as stream:
                wanted = stream.read(_TOKEN_BYTES + 1)
            if not hmac.compare_digest(wanted[:-1], self.token):
                return
            connection.sendall(b".")
            while connection.recv(1):
                connection.sendall(b".")
                while wanted.endswith(_STREAM):
                    connection.sendall(_BLOCK)


def latency_us(address: tuple[str, int], token: bytes, limit_s: float) -> float:
    """The median, one way."""
    with _connect(address, token + _ECHO, limit_s) as connection:
        times: list[float] = []
        while len(times) < 3 or (len(times) < _MOST_ECHOES and sum(times) < _ECHO_TIME_S):
            started = time.perf_counter()
            connection.sendall(b".")
            _receive(connection, bytearray(1))
            times.append(time.perf_counter() - started)
    return statistics.median(times) / 2 * 1e6


def bandwidth_gbps(address: tuple[str, int], token: bytes, seconds: float, limit_s: float) -> float:
    """As received here."""

    def drain(connection: socket.socket) -> int:
        buffer, received = bytearray(len(_BLOCK)), 0
        connection.sendall(b".")
        while (left := started + seconds - time.perf_counter()) > 0:
            connection.settimeout(left)
            with contextlib.suppress(socket.timeout):
                received += _receive(connection, buffer)
        return received

    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(_connect(address, token + _STREAM, limit_s)) for _ in range(_STREAMS)]
        started = time.perf_counter()
        return sum(at_once(drain, streams)) * 8 / seconds / 1e9


def _connect(address: tuple[str, int], greeting: bytes, limit_s: float) -> socket.socket:
    connection = _prepared(socket.create_connection(address, limit_s), limit_s)
    try:
        connection.sendall(greeting)
        _receive(connection, bytearray(1))
    except OSError:
        connection.close()
        raise
    return connection


def _prepared(connection: socket.socket, limit_s: float) -> socket.socket:
    connection.settimeout(limit_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Closing drops what is queued, which would otherwise slow the next measurement.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return connection


def _receive(connection: socket.socket, buffer: bytearray) -> int:
    if count := connection.recv_into(buffer):
        return count
    raise ConnectionError("the connection closed")
