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
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from rdma_launch.fabric.checks import MEMLOCK_FIX
from rdma_launch.fabric.facts import ROCE_PORT
from rdma_launch.fabric.queue_pairs import mark_thread_as_the_kits
from rdma_launch.kit import answer, orders
from rdma_launch.preflight.fault import Fault
from rdma_launch.preflight.verbs import Connection, Library, OpenPort, Route, VerbsError

SIDES = ("next", "previous")
_SMALL, _LARGE = 64, 16384
_BLOCK = _SMALL + _LARGE
_PATTERN = bytes(1 + index % 251 for index in range(_BLOCK))
# NCCL locks several MiB for each connection.
_LEAST_LOCKED_MEMORY = 64 << 20
_INSTALL = "Install rdma-core and its providers (libibverbs1, ibverbs-providers) where the job runs."


class Unusable(Exception):
    def __init__(self, cause: str, message: str, fix: str) -> None:
        self.fault = Fault(cause, message, fix)


class End:
    """This node's end of one link."""

    def __init__(self, port: OpenPort) -> None:
        self.port = port
        # The first block is ours to send, and the second the peer's to fill.
        self.connection = Connection(port, 2 * _BLOCK)
        self.connection.memory[:_BLOCK] = _PATTERN
        self.peer: dict[str, Any] = {}
        self.error: str | None = None

    def connect(self, timeout_s: float) -> None:
        # Eight tries, of 4.096 µs x 2^n each, fit into the time.
        exponent = min(31, int(math.log2(timeout_s / 8 / 4.096e-6)))
        try:
            self.connection.connect(self.peer, exponent)
        except VerbsError as error:
            self.error = str(error)

    def exchange(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        try:
            for start, size in ((0, _SMALL), (_SMALL, _LARGE)):
                if not self.error:
                    self.connection.write(self.peer, start, _BLOCK + start, size)
                    self._await_completion(deadline)
        except VerbsError as error:
            self.error = str(error)
        while self.received() != "all" and time.monotonic() < deadline:
            time.sleep(0.001)

    def received(self) -> str:
        block = self.connection.memory[_BLOCK:]
        return "all" if block == _PATTERN else "small" if block[:_SMALL] == _PATTERN[:_SMALL] else "nothing"

    def report(self) -> dict[str, Any]:
        return {
            "error": self.error,
            "received": self.received(),
            "held_back": bool(self.error) and self._held_back(),
            "gid_flaw": self.port.route.gid_flaw,
        }

    def _await_completion(self, deadline: float) -> None:
        while (status := self.connection.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.001)
        if status != 0:
            self.error = "no completion" if status is None else f"completion status {status}"

    def _held_back(self) -> bool:
        """Whether this host's own firewall stops what it sends. Only a device with no card behind it meets that."""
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
    mark_thread_as_the_kits()  # This process may still be dying when the program starts.
    pending = orders()
    order = next(pending)
    try:
        routes = {rail: Route(**it) for rail, it in order["routes"].items()}
        ends = _open(order["libraries"], routes, order["for_nccl"], order.get("install") or _INSTALL)
    except Unusable as unusable:
        answer("opened", fault=asdict(unusable.fault))
        return
    answer("opened", fault=None, endpoints=_by_rail(ends, lambda end: end.connection.endpoint()))
    timeout_s = order["timeout_s"]
    for order in pending:
        if order["kind"] == "connect":
            ends = {(rail, side): ends[rail, side] for rail, sides in order["peers"].items() for side in sides}
            for (rail, side), end in ends.items():
                end.peer = order["peers"][rail][side]
            _together(lambda end: end.connect(timeout_s), ends.values())
            answer("connected")
        else:
            _together(lambda end: end.exchange(timeout_s), ends.values())
            answer("exchanged", reports=_by_rail(ends, End.report))


def _open(libraries: list[str], routes: dict[str, Route], for_nccl: bool, install: str) -> dict[tuple[str, str], End]:
    try:
        library = Library(libraries)
        devices = library.devices()
    except (OSError, AttributeError, VerbsError) as error:
        raise Unusable("rdma-userspace-missing", f"libibverbs cannot be used ({error})", install) from None
    ends: dict[tuple[str, str], End] = {}
    failures: dict[str, Unusable] = {}

    def open_rail(rail: str) -> None:
        route = routes[rail]
        if route.device not in devices:
            failures[rail] = Unusable("rdma-userspace-missing", f"libibverbs does not see {route.device}", install)
            return
        try:
            port = OpenPort(library, devices[route.device], route)
            ends.update({(rail, side): End(port) for side in SIDES})
        except VerbsError as error:
            failures[rail] = _explain(rail, error)

    _together(open_rail, routes)
    for rail in routes:
        if rail in failures:
            raise failures[rail]
    if for_nccl:
        _lock_past_the_limit(next(iter(ends.values())).port)
    return ends


def _lock_past_the_limit(port: OpenPort) -> None:
    """Tried and not only read, since CAP_IPC_LOCK lifts the limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if 0 <= limit < _LEAST_LOCKED_MEMORY:
        try:
            port.register(mmap.mmap(-1, limit + mmap.PAGESIZE))
        except VerbsError as error:
            raise _explain(f"locked memory is limited to {limit // 1024} KiB", error) from None


def _explain(subject: str, error: VerbsError) -> Unusable:
    message = f"{subject}: {error}"
    if error.function == "ibv_open_device":
        return Unusable("rdma-userspace-missing", message, "Let the job open /dev/infiniband/uverbs*.")
    if error.function == "ibv_query_gid":
        return Unusable("wrong-gid-index", message, "Leave NCCL_IB_GID_INDEX unset.")
    if error.code in (errno.ENOMEM, errno.EPERM):
        return Unusable("memlock-limit", message, MEMLOCK_FIX)
    return Unusable("link-down", message, "Look for the card's errors in dmesg.")


def _by_rail(ends: dict[tuple[str, str], End], describe: Callable[[End], Any]) -> dict[str, dict[str, Any]]:
    described: dict[str, dict[str, Any]] = {}
    for (rail, side), end in ends.items():
        described.setdefault(rail, {})[side] = describe(end)
    return described


def _together(work: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Each call waits on a card's firmware or on a timeout, and eight rails should take no longer than one."""
    threads = [threading.Thread(target=work, args=[item], daemon=True) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
