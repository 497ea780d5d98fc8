"""Follows a marked UDP datagram, to tell a drop in a host's firewall from one on the way."""

from __future__ import annotations

import contextlib
import select
import socket
import time

from ..rdma_launch.fabric.facts import ROCE_PORT

_IP_PACKETS = 0x0800
_WATCH_S = 3


def send_marker(source: str, target: str, marker: str) -> bool:
    """False if this host's own firewall refuses to let it out."""
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind((source, 0))
        try:
            for _ in range(3):
                sender.sendto(marker.encode(), (target, ROCE_PORT))
        except PermissionError:
            return False
    return True


class PacketWatcher:
    def __init__(self, interface: str) -> None:
        # A packet socket sees what arrives; a raw one, only what the firewall then lets in.
        arrived = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        arrived.bind((interface, _IP_PACKETS))
        self._sockets = {arrived: "arrived", socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_UDP): "let in"}

    def saw(self, marker: str) -> list[str]:
        seen: set[str] = set()
        deadline = time.monotonic() + _WATCH_S
        while len(seen) < len(self._sockets) and (left := deadline - time.monotonic()) > 0:
            for ready in select.select(list(self._sockets), [], [], left)[0]:
                with contextlib.suppress(OSError):
                    seen.update([self._sockets[ready]] if marker.encode() in ready.recv(2048) else [])
        for each in self._sockets:
            each.close()
        return sorted(seen)
