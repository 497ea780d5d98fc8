"""The node's connected queue pairs and their owners, from the kernel's RDMA netlink. Needs no root."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

_NETLINK_RDMA = 20
_GET_DEVICES, _GET_QUEUE_PAIRS, _GET_DOMAINS = 5 << 10 | 1, 5 << 10 | 10, 5 << 10 | 14
_DUMP_REQUEST = 0x301
_ERROR, _DONE = 2, 3
_DEVICE_INDEX, _DEVICE_NAME, _PORT, _TABLE, _DOMAIN_TABLE = 1, 2, 3, 19, 46
_NUMBER, _PEER_NUMBER, _STATE, _OWNER, _DOMAIN = 21, 22, 27, 28, 60
_READY = (2, 3)  # to receive, to send
_HEADER = struct.Struct("=IHHII")
# The kernel lets anyone read a thread's name, and a new thread inherits it.
_KITS_THREAD = b"rdma-launch-own"


@dataclass(frozen=True)
class QueuePair:
    """Describes one connected queue pair, and the threads that it belongs to."""

    port: str
    number: int
    peer_number: int
    # The thread that made it.
    owner: int
    # The thread that made its protection domain, or 0 where the kernel does not say.
    domain_owner: int = 0


def mark_thread_as_the_kits() -> None:
    """Mark the calling thread, so that no connection which it makes or prepares passes for the program's."""
    with contextlib.suppress(OSError):
        Path("/proc/thread-self/comm").write_bytes(_KITS_THREAD)


def is_the_kits(thread: int) -> bool:
    """Say whether this thread has that mark."""
    try:
        return Path(f"/proc/{thread}/comm").read_bytes().strip() == _KITS_THREAD
    except OSError:
        return False


def read_queue_pairs() -> list[QueuePair] | None:
    """List the node's connected queue pairs, or return None when the kernel refuses."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_RDMA) as link:
            link.settimeout(5)
            devices = [dict(_attributes(reply)).get(_DEVICE_INDEX, b"") for reply in _dump(link, _GET_DEVICES, b"")]
            return [pair for index in devices for pair in _of_device(link, index)]
    except OSError:
        return None


def _of_device(link: socket.socket, index: bytes) -> list[QueuePair]:
    request = struct.pack("=HH", 8, _DEVICE_INDEX) + index
    replies = list(_dump(link, _GET_QUEUE_PAIRS, request))
    # Asked for second, since a domain is older than its queue pairs.
    domains = [fields for reply in _dump(link, _GET_DOMAINS, request) for fields in _rows(reply, _DOMAIN_TABLE)]
    owners = {fields[_DOMAIN]: fields.get(_OWNER, 0) for fields in domains if _DOMAIN in fields}
    return [pair for reply in replies for pair in parse(reply, owners)]


def parse(reply: bytes, domain_owners: Mapping[int, int] | None = None) -> Iterator[QueuePair]:
    """Yield the connected queue pairs in one netlink reply."""
    name = dict(_attributes(reply)).get(_DEVICE_NAME, b"").rstrip(b"\0").decode(errors="replace")
    for fields in _rows(reply, _TABLE):
        # The kernel's own have no owner, and datagram ones no peer.
        if fields.get(_OWNER) and fields.get(_PEER_NUMBER) and fields.get(_STATE) in _READY:
            port, domain_owner = f"{name}:{fields.get(_PORT, 1)}", (domain_owners or {}).get(fields.get(_DOMAIN, -1), 0)
            yield QueuePair(port, fields.get(_NUMBER, 0), fields[_PEER_NUMBER], fields[_OWNER], domain_owner)


def _rows(reply: bytes, table: int) -> Iterator[dict[int, int]]:
    for _, entry in _attributes(dict(_attributes(reply)).get(table, b"")):
        yield {kind: _number(value) for kind, value in _attributes(entry)}


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset + 4 <= len(data):
        size, kind = struct.unpack_from("=HH", data, offset)
        if size < 4:
            return
        yield kind & 0x3FFF, data[offset + 4 : offset + size]
        offset += (size + 3) & ~3


def _number(value: bytes) -> int:
    return int(struct.unpack("=I", value)[0]) if len(value) == 4 else value[0] if value else 0


def _dump(link: socket.socket, command: int, payload: bytes) -> Iterator[bytes]:
    link.send(_HEADER.pack(_HEADER.size + len(payload), command, _DUMP_REQUEST, 0, 0) + payload)
    while data := link.recv(1 << 16):
        offset = 0
        while offset + _HEADER.size <= len(data):
            size, kind = _HEADER.unpack_from(data, offset)[:2]
            if kind in (_ERROR, _DONE) or size < _HEADER.size:
                return
            yield data[offset + _HEADER.size : offset + size]
            offset += (size + 3) & ~3
