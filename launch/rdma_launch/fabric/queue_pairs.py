"""The node's connected queue pairs and their owners, from the kernel's RDMA netlink. Needs no root."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_NETLINK_RDMA = 20
_GET_DEVICES, _GET_QUEUE_PAIRS = 5 << 10 | 1, 5 << 10 | 10
_DUMP_REQUEST = 0x301
_ERROR, _DONE = 2, 3
_DEVICE_INDEX, _DEVICE_NAME, _PORT, _TABLE = 1, 2, 3, 19
_NUMBER, _PEER_NUMBER, _STATE, _OWNER = 21, 22, 27, 28
_READY = (2, 3)  # to receive, to send
_HEADER = struct.Struct("=IHHII")


@dataclass(frozen=True)
class QueuePair:
    port: str
    number: int
    peer_number: int
    # The thread that made it.
    owner: int


def read_queue_pairs() -> list[QueuePair] | None:
    """None when the kernel will not tell."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_RDMA) as link:
            link.settimeout(5)
            devices = [dict(attributes(reply)).get(_DEVICE_INDEX, b"") for reply in _dump(link, _GET_DEVICES, b"")]
            requests = [struct.pack("=HH", 8, _DEVICE_INDEX) + index for index in devices]
            return [pair for it in requests for reply in _dump(link, _GET_QUEUE_PAIRS, it) for pair in parse(reply)]
    except OSError:
        return None


def parse(reply: bytes) -> Iterator[QueuePair]:
    device = dict(attributes(reply))
    name = device.get(_DEVICE_NAME, b"").rstrip(b"\0").decode(errors="replace")
    for _, entry in attributes(device.get(_TABLE, b"")):
        fields = {kind: _number(value) for kind, value in attributes(entry)}
        # The kernel's own have no owner, and datagram ones no peer.
        if fields.get(_OWNER) and fields.get(_PEER_NUMBER) and fields.get(_STATE) in _READY:
            port = f"{name}:{fields.get(_PORT, 1)}"
            yield QueuePair(port, fields.get(_NUMBER, 0), fields[_PEER_NUMBER], fields[_OWNER])


def attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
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
