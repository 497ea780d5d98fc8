"""One node's part in the exchange, in a process of its own: a driver can hang or crash.

Each rail has a connection to the next node and one to the previous. Both ends write a small block and then a large one
into each other's memory, and say what arrived.
"""

from __future__ import annotations

import errno
import ipaddress
import math
import mmap
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal

from rdma_launch import protocol
from rdma_launch.causes import LINK_DOWN, MEMLOCK_FIX, MEMLOCK_LIMIT, RDMA_USERSPACE_MISSING, WRONG_GID_INDEX
from rdma_launch.fabric.facts import ROCE_PORT
from rdma_launch.fabric.queue_pairs import mark_thread_as_the_kits
from rdma_launch.findings import Finding
from rdma_launch.preflight.verbs import Connection, Library, OpenPort, VerbsError
from rdma_launch.protocol import Endpoint, LinkReport, Route, answer, next_order

SIDES = ("next", "previous")
_SMALL, _LARGE = 64, 16384
_BLOCK = _SMALL + _LARGE
_PATTERN = bytes(1 + index % 251 for index in range(_BLOCK))
# NCCL locks several MiB for each connection.
_LEAST_LOCKED_MEMORY = 64 << 20
_INSTALL = "Install rdma-core and its providers (libibverbs1, ibverbs-providers) where the job runs."


class Unusable(Exception):
    """Carries the finding for a node that cannot take part in the exchange."""

    def __init__(self, cause: str, message: str, fix: str) -> None:
        self.fault = Finding(message, fix, id=cause)


class End:
    """Holds this node's end of one link, and the first error that it met."""

    peer: Endpoint

    def __init__(self, port: OpenPort) -> None:
        self.port = port
        # The first block is ours to send, and the second the peer's to fill.
        self.connection = Connection(port, 2 * _BLOCK)
        self.connection.memory[:_BLOCK] = _PATTERN
        self.error: str | None = None

    def connect(self, timeout_s: float) -> None:
        """Connect the queue pair to the peer's."""
        # Eight tries, of 4.096 µs x 2^n each, fit into the time.
        exponent = min(31, int(math.log2(timeout_s / 8 / 4.096e-6)))
        try:
            self.connection.connect(self.peer, exponent)
        except VerbsError as error:
            self.error = str(error)

    def exchange(self, timeout_s: float) -> None:
        """Write the small block and the large one to the peer, and wait for its own to arrive."""
        deadline = time.monotonic() + timeout_s
        try:
            for start, size in ((0, _SMALL), (_SMALL, _LARGE)):
                if not self.error:
                    self.connection.write(self.peer, start, _BLOCK + start, size)
                    self._await_completion(deadline)
        except VerbsError as error:
            self.error = str(error)
        while self._received() != "all" and time.monotonic() < deadline:
            time.sleep(0.001)

    def _received(self) -> Literal["all", "small", "nothing"]:
        block = self.connection.memory[_BLOCK:]
        return "all" if block == _PATTERN else "small" if block[:_SMALL] == _PATTERN[:_SMALL] else "nothing"

    def report(self) -> LinkReport:
        """Return what this end saw, for the supervisor to judge."""
        return {
            "error": self.error,
            "received": self._received(),
            "held_back": bool(self.error) and self._held_back(),
            "gid_flaw": self.port.route.gid_flaw,
        }

    def _await_completion(self, deadline: float) -> None:
        while (status := self.connection.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.001)
        if status != 0:
            self.error = "no completion" if status is None else f"completion status {status}"

    def _held_back(self) -> bool:
        """Say whether this host's own firewall stops what it sends. Only a device with no card behind it meets that."""
        peer = ipaddress.IPv6Address(bytes.fromhex(self.peer["gid"])).ipv4_mapped
        if not peer or os.path.exists(f"/sys/class/infiniband/{self.port.route.device}/device"):
            return False
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            try:
                probe.sendto(b"", (str(peer), ROCE_PORT))
            except OSError as error:
                return error.errno == errno.EPERM
        return False


def main() -> None:
    """Open, connect and exchange, each when the agent says so."""
    mark_thread_as_the_kits()  # This process may still be dying when the program starts.
    order = next_order(protocol.Open)
    try:
        ends = _open(order.libraries, order.routes, order.for_nccl, order.install or _INSTALL)
    except Unusable as unusable:
        answer(protocol.ExchangeFailed(unusable.fault))
        return
    answer(protocol.Opened(_by_rail(ends, lambda end: end.connection.endpoint())))
    peers = next_order(protocol.Connect).peers
    ends = {(rail, side): ends[rail, side] for rail, sides in peers.items() for side in sides}
    for (rail, side), end in ends.items():
        end.peer = peers[rail][side]
    _together(lambda end: end.connect(order.timeout_s), ends.values())
    answer(protocol.Connected())
    next_order(protocol.Exchange)
    _together(lambda end: end.exchange(order.timeout_s), ends.values())
    answer(protocol.Exchanged(_by_rail(ends, End.report)))
    sys.stdin.buffer.read()  # The peers may still be writing to these ends.


def _open(libraries: list[str], routes: dict[str, Route], for_nccl: bool, install: str) -> dict[tuple[str, str], End]:
    try:
        library = Library(libraries)
        devices = library.devices()
    except (OSError, AttributeError, VerbsError) as error:
        raise Unusable(RDMA_USERSPACE_MISSING, f"libibverbs cannot be used ({error})", install) from None
    ends: dict[tuple[str, str], End] = {}
    failures: dict[str, Unusable] = {}

    def open_rail(rail: str) -> None:
        route = routes[rail]
        if route.device not in devices:
            failures[rail] = Unusable(RDMA_USERSPACE_MISSING, f"libibverbs does not see {route.device}", install)
            return
        try:
            port = OpenPort(library, devices[route.device], route)
            ends.update({(rail, side): End(port) for side in SIDES})
        except VerbsError as error:
            failures[rail] = _explain(rail, error)

    _together(open_rail, routes)
    if failures:
        raise next(failures[rail] for rail in routes if rail in failures)
    if for_nccl:
        _lock_past_the_limit(next(iter(ends.values())).port)
    return ends


def _lock_past_the_limit(port: OpenPort) -> None:
    """Try to lock more memory than a low limit allows. Reading the limit is not enough, as CAP_IPC_LOCK lifts it."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if 0 <= limit < _LEAST_LOCKED_MEMORY:
        try:
            port.register(mmap.mmap(-1, limit + mmap.PAGESIZE))
        except VerbsError as error:
            raise _explain(f"locked memory is limited to {limit // 1024} KiB", error) from None


def _explain(subject: str, error: VerbsError) -> Unusable:
    message = f"{subject}: {error}"
    if error.function == "ibv_open_device":
        return Unusable(RDMA_USERSPACE_MISSING, message, "Let the job open /dev/infiniband/uverbs*.")
    if error.function == "ibv_query_gid":
        return Unusable(WRONG_GID_INDEX, message, "Leave NCCL_IB_GID_INDEX unset.")
    if error.code in (errno.ENOMEM, errno.EPERM):
        return Unusable(MEMLOCK_LIMIT, message, MEMLOCK_FIX)
    return Unusable(LINK_DOWN, message, "Look for the card's errors in dmesg.")


def _by_rail(ends: dict[tuple[str, str], End], describe: Callable[[End], Any]) -> dict[str, dict[str, Any]]:
    described: dict[str, dict[str, Any]] = {}
    for (rail, side), end in ends.items():
        described.setdefault(rail, {})[side] = describe(end)
    return described


def _together(work: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Do the work for all items at once: each waits on a card's firmware or on a timeout."""
    threads = [threading.Thread(target=work, args=[item], daemon=True) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
