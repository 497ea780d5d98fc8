"""The `ucx` transport: a sender writes into its own ring in the receiver's registered memory, and sends a notification.

A ring, and not the result itself, takes the writes, so that no late message can change rewards that were handed out.
"""

from __future__ import annotations

import contextlib
import ctypes
import select
import struct
import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rdma_launch.reward import link, ucx_settings
from rdma_launch.reward.link import LARGEST_MESSAGE, Buffer, Deliver
from rdma_launch.reward.senders import Member, RewardError, SenderRegistry
from rdma_launch.reward.ucx import IN_PROGRESS, NO_OPTIONS, Worker

# Where in the sender's stream of bytes the message begins, its size, and its checksum.
_FRAME = struct.Struct("=QII")
_TAKEN = struct.Struct("=Q")
_ALIGNMENT = 64
# Room for the largest message wherever the last one ended, and before it the count of bytes taken.
_RING = 2 * (LARGEST_MESSAGE + _ALIGNMENT)
_AREA = _ALIGNMENT + _RING
# A small message is not flushed before its notification. That may then overtake it, which the checksum shows.
_SMALL = 8192
_STRAGGLE_S = 10.0
# A notification is only a tag: the sender's index, and where the message begins.
_INDEX_SHIFT = 48
_SENDER_SPIN_S = 50e-6
# Senders that could not connect. They are never closed: UCX aborts the process if a connection is still being set up.
_ABANDONED: list[Sending] = []


def _start_worker(options: Mapping[str, Any]) -> Worker:
    rdma, shared_memory = options["rdma"], options["shared_memory"]
    if options["may_listen"]:
        return Worker(ucx_settings.with_tcp(rdma, shared_memory), ucx_settings.variables())
    settings = ucx_settings.without_tcp(options["one_node"], rdma, shared_memory)
    return Worker(settings, ucx_settings.variables(), needs_verbs=not (options["one_node"] and shared_memory))


class Receiving(link.Receiving):
    """Holds a ring for each sender. Without `may_listen`, it keeps to verbs and shared memory, or says why not."""

    def __init__(
        self,
        registry: SenderRegistry,
        rdma: bool = True,
        shared_memory: bool = True,
        spin_s: float = 300e-6,
        may_listen: bool = True,
    ) -> None:
        self._spin_s = spin_s
        one_node = ucx_settings.is_one_node(registry.address.host)
        options = {"rdma": rdma, "shared_memory": shared_memory, "may_listen": may_listen, "one_node": one_node}
        self._worker = _start_worker(options)
        try:
            self._memory, access = self._worker.share(registry.size * _AREA)
        except RewardError:
            self._worker.close()
            raise
        for index in range(registry.size):
            _TAKEN.pack_into(self._memory, index * _AREA, 0)
        super().__init__(registry, access=access, verbs=self._worker.has_verbs, **options)
        self._notice = (ctypes.c_uint64 * 2)()

    def receive(self, deliver: Deliver, timeout_s: float) -> None:
        """Deliver the next message that is announced. Spin for `spin_s` before going to sleep."""
        ucp, worker, notice = self._worker.ucp, self._worker.handle, self._notice
        started = time.monotonic()
        while True:
            busy = ucp.worker_progress(worker)
            if message := ucp.tag_probe_nb(worker, 0, 0, 1, notice):
                if (request := ucp.tag_msg_recv_nbx(worker, None, 0, message, NO_OPTIONS)) > 0:
                    ucp.request_free(request)
                self._take(notice[0], deliver)
                return
            waited = time.monotonic() - started
            if not busy and (self._registry.has_events or waited >= timeout_s):
                return
            if not busy and waited >= self._spin_s and self._worker.may_sleep():
                self._registry.wait(timeout_s - waited, self._worker.descriptor)

    def close(self) -> None:
        """Free the worker, and the rings with it."""
        self._worker.close()

    def _take(self, tag: int, deliver: Deliver) -> None:
        index, position = tag >> _INDEX_SHIFT, tag & (1 << _INDEX_SHIFT) - 1
        if index >= len(self._registry.names):
            return  # From no sender of ours.
        start = index * _AREA + _ALIGNMENT + position % _RING
        deadline = None
        while (message := self._whole_message(start, position)) is None:
            deadline = deadline or time.monotonic() + _STRAGGLE_S
            if time.monotonic() > deadline:
                raise RewardError(f"a message that sender {self._registry.names[index]} announced did not arrive whole")
            self._worker.ucp.worker_progress(self._worker.handle)
        deliver(index, message)
        _TAKEN.pack_into(self._memory, index * _AREA, position + _padded(len(message)))

    def _whole_message(self, start: int, position: int) -> memoryview | None:
        written_at, size, checksum = _FRAME.unpack_from(self._memory, start)
        message = self._memory[start + _FRAME.size : start + _FRAME.size + size]
        # Position 0 is never used, so that fresh memory is no message.
        if written_at != position or not 0 < size <= LARGEST_MESSAGE:
            return None
        whole = _checksum(message if size <= _SMALL else b"", position, size) == checksum
        return message if whole else None


class Sending(link.Sending):
    """Writes into this sender's ring, as far as the receiver has made room."""

    def __init__(self, member: Member) -> None:
        welcome, self._member = member.welcome, member
        self._worker = _start_worker(welcome)
        self._ucp = self._worker.ucp
        self._area = welcome["access"]["base"] + welcome["index"] * _AREA
        self._tag = welcome["index"] << _INDEX_SHIFT
        self._position = self._taken = _ALIGNMENT
        self._events = select.poll()
        for descriptor in (self._worker.descriptor, member.connection.fileno()):
            self._events.register(descriptor, select.POLLIN)
        # The count of bytes taken is read into this, which must outlive a read that has been given up.
        self._count = ctypes.c_uint64()
        try:
            self._endpoint, self._key = self._worker.connect(welcome["access"])
            self.round_trip()  # This also makes the connection, which the first reward should not wait for.
        except RewardError:
            _ABANDONED.append(self)
            raise
        self.route = self._worker.route(self._endpoint)

    def post(self, head: bytes, body: Buffer) -> None:
        """Write the message into the ring, and then announce it."""
        ucp, endpoint = self._ucp, self._endpoint
        size = len(head) + len(body)
        position = self._make_room(_padded(size))
        target = self._area + _ALIGNMENT + position % _RING
        if size <= _SMALL:
            message = head + body
            framed = _FRAME.pack(position, size, _checksum(message, position, size)) + message
            self._finish(ucp.put_nbx(endpoint, framed, len(framed), target, self._key, NO_OPTIONS))
        else:
            framed = _FRAME.pack(position, size, _checksum(b"", position, size)) + head
            self._finish(ucp.put_nbx(endpoint, framed, len(framed), target, self._key, NO_OPTIONS))
            source = np.frombuffer(body, np.uint8).ctypes.data
            self._finish(ucp.put_nbx(endpoint, source, len(body), target + len(framed), self._key, NO_OPTIONS))
            self._flush()
        self._finish(ucp.tag_send_nbx(endpoint, None, 0, self._tag | position, NO_OPTIONS))
        ucp.worker_progress(self._worker.handle)

    def _flush(self) -> None:
        """Return when all that was written is in the receiver's memory."""
        self._finish(self._ucp.ep_flush_nbx(self._endpoint, NO_OPTIONS))

    def close(self) -> None:
        """Wait until the receiver has all that was written, and free the worker."""
        with contextlib.suppress(RewardError):  # The aggregator may have gone first.
            self._flush()
        self._worker.close()

    def _make_room(self, size: int) -> int:
        position = self._position
        if position % _RING + size > _RING:
            position += -position % _RING
        deadline, pause = None, 50e-6
        while position + size - self._taken > _RING:
            if deadline:
                if time.monotonic() > deadline:
                    raise self._member.waited_too_long()
                time.sleep(pause := min(2 * pause, 0.01))
            deadline = deadline or time.monotonic() + self._member.timeout_s
            self.round_trip()
        self._position = position + size
        return position

    def round_trip(self) -> None:
        """Read how much of the ring the receiver has taken."""
        address = ctypes.addressof(self._count)
        self._finish(self._ucp.get_nbx(self._endpoint, address, _TAKEN.size, self._area, self._key, NO_OPTIONS))
        self._taken = max(self._taken, self._count.value)

    def _finish(self, request: int) -> None:
        if not request:
            return
        ucp, status = self._ucp, request
        if request > 0:
            started = time.monotonic()
            while (status := ucp.request_check_status(request)) == IN_PROGRESS:
                if ucp.worker_progress(self._worker.handle) or (waited := time.monotonic() - started) < _SENDER_SPIN_S:
                    continue
                if waited > self._member.timeout_s:
                    raise self._member.waited_too_long()
                # Not every completion wakes us: a card's own acknowledgement of a write does not.
                woken = self._events.poll(1 + 1000 * min(waited, 0.1)) if self._worker.may_sleep() else []
                if any(descriptor == self._member.connection.fileno() for descriptor, _ in woken):
                    raise RewardError(f"{self._member.name} has lost the aggregator")
            ucp.request_free(request)
        ucp.check(status, f"send from {self._member.name}")


def _padded(size: int) -> int:
    return (_FRAME.size + size + _ALIGNMENT - 1) & -_ALIGNMENT


def _checksum(data: Buffer, position: int, size: int) -> int:
    return zlib.crc32(data, (position + size) & 0xFFFFFFFF)
