"""The `tcp` transport: messages follow on the link by which their sender joined, so it opens no port of its own.

Both ends have proved by then that they hold the secret. Each message is its size and then its bytes.
"""

from __future__ import annotations

import contextlib
import mmap
import select
import socket
import struct

from rdma_launch.channel import Frame
from rdma_launch.reward import link
from rdma_launch.reward.link import LARGEST_MESSAGE, Buffer, Deliver
from rdma_launch.reward.senders import END_OF_STREAM, Member, RewardError, SenderRegistry

_SIZE = struct.Struct("=I")
_LARGEST_FRAME = _SIZE.size + LARGEST_MESSAGE
# Up to here, a copy is quicker than a second system call.
_SMALL = 16384
# As plain numbers: Python's flags are slow to look up and to combine.
_LAST_PART, _FIRST_PART = int(socket.MSG_NOSIGNAL), int(socket.MSG_NOSIGNAL | socket.MSG_MORE)


class _Stream:
    """Holds one sender's link. What has been read from it, and not yet delivered, is `buffer[start:end]`."""

    __slots__ = ("buffer", "connection", "end", "index", "start")

    def __init__(self, index: int, connection: socket.socket) -> None:
        self.index, self.connection = index, connection
        # Only the pages that are used take memory.
        self.buffer = memoryview(mmap.mmap(-1, 2 * _LARGEST_FRAME, mmap.MAP_PRIVATE))
        self.start = self.end = 0


class Receiving(link.Receiving):
    """Reads all senders' links in the caller's thread, since a hand-over between threads takes longer than a read."""

    def __init__(self, registry: SenderRegistry) -> None:
        super().__init__(registry)
        self._streams: dict[int, _Stream] = {}
        self._readable = select.epoll()
        self._readable.register(registry.wakeup, select.EPOLLIN)
        # A read usually brings one whole message. One buffer takes those of all senders, and so stays in the cache.
        self._shared = memoryview(bytearray(_SMALL))
        self._shared_size = self._shared[: _SIZE.size].cast("I")
        # The stream whose message was last refused. It may hold more, of which its link would give no sign.
        self._interrupted: _Stream | None = None

    def fileno(self) -> int:
        """Return a descriptor that is readable whenever `receive` has something to read."""
        return self._readable.fileno()

    def receive(self, deliver: Deliver, timeout_s: float) -> None:
        """Read once from each link that has something, and deliver the messages that are then whole."""
        if self._interrupted:
            self._deliver_all(self._interrupted, deliver)
            return
        streams, shared = self._streams, self._shared
        for descriptor, _ in self._readable.poll(timeout_s if timeout_s > 0 else 0, len(streams) + 1):
            stream = streams.get(descriptor)
            if stream is None:
                self._registry.has_events = True
                continue
            try:
                count = stream.connection.recv_into(stream.buffer[stream.end :] if stream.end else shared)
            except OSError as error:
                self._drop(stream, {"kind": "lost", "why": error.strerror})
                continue
            if not count:
                self._drop(stream, {"kind": "lost", "why": "the connection closed"})
            elif not stream.end and 0 < self._shared_size[0] == count - _SIZE.size:
                deliver(stream.index, shared[_SIZE.size : count])
            else:
                if not stream.end:
                    stream.buffer[:count] = shared[:count]
                stream.end += count
                self._deliver_all(stream, deliver)

    def on_event(self, index: int, event: Frame) -> None:
        """Take over the link of a sender that has said that its messages follow on it."""
        if event.get("streams"):
            connection = self._registry.streams[index]
            self._streams[connection.fileno()] = _Stream(index, connection)
            self._readable.register(connection, select.EPOLLIN)

    def close(self) -> None:
        """Stop watching the links, which the registry closes."""
        self._readable.close()
        self._streams.clear()

    def _deliver_all(self, stream: _Stream, deliver: Deliver) -> None:
        buffer, start, end = stream.buffer, stream.start, stream.end
        self._interrupted = stream
        while (body := start + _SIZE.size) <= end:
            (size,) = _SIZE.unpack_from(buffer, start)
            if not 0 < size <= LARGEST_MESSAGE:
                said_bye = buffer[start:body] == END_OF_STREAM
                self._drop(stream, {"kind": "bye"} if said_bye else {"kind": "lost", "why": "a message was too large"})
                break
            if body + size > end:
                break
            start = stream.start = body + size
            deliver(stream.index, buffer[body:start])
        self._interrupted = None
        if start == end:
            stream.start = stream.end = 0
        elif start > _LARGEST_FRAME:  # The message that has begun might not fit.
            buffer[: end - start] = buffer[start:end]
            stream.start, stream.end = 0, end - start

    def _drop(self, stream: _Stream, event: Frame) -> None:
        self._readable.unregister(stream.connection)
        del self._streams[stream.connection.fileno()]
        stream.connection.close()
        self._registry.publish(stream.index, event)


class Sending(link.Sending):
    """Writes messages to the link by which the sender joined."""

    route = "tcp"

    def __init__(self, member: Member) -> None:
        self._member, self._connection = member, member.connection
        member.streams = True
        seconds, fraction = divmod(min(member.timeout_s, 2**31 - 1), 1)
        # Not settimeout(), which would poll before each send.
        timeval = struct.pack("ll", int(seconds), int(fraction * 1e6))
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        # The kernel would give up on an aggregator that is only busy, and drop what it still holds for it.
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)

    def post(self, head: bytes, body: Buffer) -> None:
        """Return as soon as the kernel has the message."""
        size = len(head) + len(body)
        try:
            if size <= _SMALL:
                self._connection.sendall(_SIZE.pack(size) + head + body, _LAST_PART)
            else:
                self._connection.sendall(_SIZE.pack(size) + head, _FIRST_PART)
                self._connection.sendall(body, _LAST_PART)
        except BaseException as error:
            # Nothing may follow a part of a message: it would be taken for the rest.
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            if isinstance(error, BlockingIOError):
                raise self._member.waited_too_long() from None
            if isinstance(error, OSError):
                raise RewardError(f"{self._member.name} has lost the aggregator: {error.strerror}") from None
            raise

    def close(self) -> None:
        """Make the link's closing wait until the aggregator's node has all that was posted."""
        linger = struct.pack("ii", 1, int(min(self._member.timeout_s + 1, 2**31 - 1)))
        with contextlib.suppress(OSError):
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
