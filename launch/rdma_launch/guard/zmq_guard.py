"""Puts CURVE on the TCP sockets of VERL and TransferQueue, and their Unix sockets into a private folder.

A socket is theirs if their code binds or connects it, which depends on no name inside either. The program's other
sockets are left alone: their peers may be outside the job.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import hmac
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import zmq
from zmq.utils import z85

_PACKAGES = ("transfer_queue", "verl")
_USER = b"job"
_ZAP_ADDRESS = "inproc://zeromq.zap.01"
_WAY_OUT = "To run with these ports open to all, set RDMA_LAUNCH_ZMQ_GUARD to `off` under `env`."
_BROADCASTING = (zmq.PUB, zmq.XPUB, zmq.SUB, zmq.XSUB)
# These drop a message for a peer whose handshake has not ended. All other kinds queue it.
_DROPPING = (*_BROADCASTING, zmq.ROUTER)
# Connected, refused, or nobody there. An old pyzmq has no name for the first, and must still import.
_HANDSHAKE_ENDS = getattr(zmq, "EVENT_HANDSHAKE_SUCCEEDED", 0x1000) | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_HANDSHAKE_TIMEOUT_MS = 30_000  # libzmq's own.
# Older ones may be built on TweetNaCl, which takes weak keys with which a client needs no server key.
_FIRST_ALWAYS_WITH_LIBSODIUM = (4, 3, 5)

_Secure = Callable[[Any], contextlib.AbstractContextManager[None]]


def install(pyzmq: Any) -> None:
    """Wrap `bind` and `connect` in this pyzmq, which has just been imported."""
    guard = _Guard()
    # The asyncio socket inherits both.
    pyzmq.Socket.bind = _guarded(pyzmq.Socket.bind, guard.serve)
    pyzmq.Socket.connect = _guarded(pyzmq.Socket.connect, guard.call)


def _guarded(method: Callable[[Any, Any], Any], secure: _Secure) -> Callable[[Any, Any], Any]:
    @functools.wraps(method)
    def guarded(socket: Any, addr: Any) -> Any:
        if _calling_package(sys._getframe(1)) in _PACKAGES:
            scheme = os.fsdecode(addr).partition("://")[0]
            if scheme == "ipc":
                addr = _private_address(addr)
            elif scheme != "inproc":
                with secure(socket):
                    return method(socket, addr)
        return method(socket, addr)

    return guarded


def _calling_package(frame: FrameType | None) -> str:
    """Return the package that called pyzmq, whose own helpers, such as `bind_to_random_port`, do not count."""
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) == "zmq":
        frame = frame.f_back
    return package


def _secret_file() -> Path:
    if path := os.environ.get("RDMA_LAUNCH_SECRET_FILE"):
        return Path(path)
    raise RuntimeError(f"VERL's ZMQ sockets need RDMA_LAUNCH_SECRET_FILE, which this process has lost. {_WAY_OUT}")


def _key(purpose: bytes) -> bytes:
    return bytes(z85.encode(hmac.digest(_secret_file().read_bytes(), b"zmq " + purpose, "sha256")))


def _private_address(address: str | bytes) -> str:
    """Move an address out of /tmp, where VERL's have names that every job has and that anyone could take first."""
    return f"ipc://{_secret_file().parent}/zmq-{hashlib.sha256(os.fsencode(address)).hexdigest()[:24]}"


@contextlib.contextmanager
def _awaiting_handshake(socket: Any) -> Iterator[None]:
    """Make `connect` return only after our handshake, which is slower than the one that the program counts on.

    Where nothing listens yet, it returns at once, as it does without the guard.
    """
    # Shadows are plain sockets under asyncio too.
    watched: Any = zmq.Socket.shadow(socket.underlying)
    address = f"inproc://handshake-{os.urandom(8).hex()}"
    with zmq.Context.shadow(socket.context.underlying).socket(zmq.PAIR) as events:
        watched.monitor(address, _HANDSHAKE_ENDS)
        try:
            events.connect(address)
            yield
            events.poll(_HANDSHAKE_TIMEOUT_MS)
        finally:
            watched.monitor(None, 0)


class _Guard:
    """Sets the job's keys on sockets. It raises no ZMQError, which TransferQueue answers by trying ports for ever."""

    def __init__(self) -> None:
        # CURVE also encrypts, which is slow. A password keeps others out too, unless they can read the wire.
        self._plain = os.environ.get("RDMA_LAUNCH_ZMQ_GUARD") == "password"
        self._lock = threading.Lock()
        self._watched_contexts: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def serve(self, socket: Any) -> Iterator[None]:
        if self._takes_password(socket):
            socket.setsockopt(zmq.PLAIN_SERVER, 1)
            self._watch(socket.context.underlying, [b"PLAIN", _USER, _key(b"password")])
        else:
            socket.setsockopt(zmq.CURVE_SECRETKEY, self._key_pair(b"server")[1])
            socket.setsockopt(zmq.CURVE_SERVER, 1)
            # A publisher must let subscribers in while it holds the GIL, which the ZAP handler would wait for.
            # Its public key keeps others out by itself: that comes from the job's secret, and is never sent.
            if socket.type not in (zmq.PUB, zmq.XPUB) or zmq.zmq_version_info() < _FIRST_ALWAYS_WITH_LIBSODIUM:
                self._watch(socket.context.underlying, [b"CURVE", z85.decode(self._key_pair(b"client")[0])])
        yield

    @contextlib.contextmanager
    def call(self, socket: Any) -> Iterator[None]:
        if self._takes_password(socket):
            socket.setsockopt(zmq.PLAIN_USERNAME, _USER)
            socket.setsockopt(zmq.PLAIN_PASSWORD, _key(b"password"))
        else:
            public, secret = self._key_pair(b"client")
            socket.setsockopt(zmq.CURVE_SERVERKEY, self._key_pair(b"server")[0])
            socket.setsockopt(zmq.CURVE_PUBLICKEY, public)
            socket.setsockopt(zmq.CURVE_SECRETKEY, secret)
        # A socket can have only one monitor, and the program's own stays.
        if socket.type in _DROPPING and getattr(socket, "_monitor_socket", None) is None:
            with _awaiting_handshake(socket):
                yield
        else:
            yield

    def _takes_password(self, socket: Any) -> bool:
        """Say whether to use the password. Only a ZAP handler checks one, so the small broadcasts keep any CURVE."""
        return self._plain and not (socket.type in _BROADCASTING and zmq.has("curve"))

    def _key_pair(self, role: bytes) -> tuple[bytes, bytes]:
        if not zmq.has("curve"):
            raise RuntimeError(
                f"libzmq {zmq.zmq_version()} was built without CURVE, which guards VERL's ZMQ sockets. "
                "Install pyzmq from its wheel, or set RDMA_LAUNCH_ZMQ_GUARD to `password` under `env`."
            )
        return zmq.curve_public(_key(role)), _key(role)

    def _watch(self, context: int, credentials: list[bytes]) -> None:
        """Start a ZAP handler to check each client's key: CURVE alone serves all who know the server's public key."""
        key = (os.getpid(), context)
        with self._lock:
            if key in self._watched_contexts:
                return
            # Through a shadow, it is a plain socket under asyncio too, and no `destroy()` closes it under its thread.
            handler: Any = zmq.Context.shadow(context).socket(zmq.REP)
            try:
                handler.bind(_ZAP_ADDRESS)
            except zmq.ZMQError as error:
                handler.close(linger=0)
                raise RuntimeError(f"cannot check the clients of VERL's ZMQ sockets: {error}. {_WAY_OUT}") from None
            self._watched_contexts.add(key)
            arguments = [handler, b"\0".join(credentials), key]
            threading.Thread(target=self._admit, args=arguments, name="zmq-guard", daemon=True).start()

    def _admit(self, handler: Any, wanted: bytes, key: tuple[int, int]) -> None:
        with contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, request, _domain, _address, _identity, *credentials = handler.recv_multipart()
                ours = hmac.compare_digest(b"\0".join(credentials), wanted)
                handler.send_multipart([version, request, b"200" if ours else b"400", b"", b"", b""])
        # Before the closing, after which a new context may get this one's address.
        self._watched_contexts.discard(key)
        handler.close(linger=0)
