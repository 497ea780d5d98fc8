"""The `collective` transport: a torch.distributed gather, with NCCL on GPUs and gloo on CPUs.

A gather keeps each sender's samples apart, where a sum would add up different samples. Scorers finish at different
times, so one that has something says so, and a thread in every scorer then joins the gather. The group is our own: the
program's default group is left alone.
"""

import collections
import contextlib
import datetime
import socket
import struct
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from rdma_launch.channel import ChannelLost, Frame
from rdma_launch.reward import link
from rdma_launch.reward.senders import Member, RewardError, SenderRegistry
from rdma_launch.util.processes import in_background

_SIZE = struct.Struct("=I")
_LARGEST_SHARE = _SIZE.size + link.LARGEST_MESSAGE
_LARGEST_BACKLOG = 16 * link.LARGEST_MESSAGE
# A broken gather is the symptom, and the registry soon names the sender that died.
_BLAME_WAIT_S = 2.0


def _open_store(host: str) -> Any:
    """Open the group's store on one address: it takes any caller, and by itself would listen on every interface."""
    listener = socket.create_server((host, 0), backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _join(store: Any, rank: int, size: int, device: str, timeout_s: float) -> Any:
    if device == "cpu":
        return dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=timeout_s))
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = datetime.timedelta(seconds=timeout_s)
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _gather(group: Any, outputs: list[Any], share: Any, timeout_s: float) -> None:
    work = group.gather([outputs] if outputs else [], [share], dist.GatherOptions())
    if share.is_cuda:
        # NCCL's wait() returns at once, and a synchronisation would hang on a dead peer.
        deadline = time.monotonic() + timeout_s
        while not work.is_completed():
            if time.monotonic() > deadline:
                group.abort()
                raise RuntimeError("it timed out")
            time.sleep(0)
    work.wait()


class Receiving(link.Receiving):
    """Acts as rank 0 of the group, and calls a gather whenever a sender has announced a message."""

    def __init__(self, registry: SenderRegistry, device: str = "cpu", timeout_s: float = 60) -> None:
        self._device, self._timeout_s = device, timeout_s
        self._store = _open_store(registry.address.host)
        super().__init__(registry, store_port=self._store.port, device=device)
        self._group: Any = None
        self._ready: set[int] = set()
        self._gone: dict[int, str] = {}
        # The sizes of the messages that each sender has announced.
        self._waiting: list[collections.deque[int]] = [collections.deque() for _ in range(registry.size)]

    def on_event(self, index: int, event: Frame) -> None:
        """Note that a sender is ready, has posted a message, or has gone."""
        if event["kind"] == "ready":
            self._ready.add(index)
        elif event["kind"] == "posted":
            self._waiting[index].append(_SIZE.size + event["size"])
        else:
            self._gone[index] = event.get("why", "it closed before the others were done")

    def receive(self, deliver: link.Deliver, timeout_s: float) -> None:
        """Run one gather and deliver its messages, or wait if nothing has been announced."""
        if len(self._ready) < self._registry.size or not any(self._waiting):
            self._registry.wait(timeout_s)
            return
        counts, sizes = zip(*map(_next_share, self._waiting))
        try:
            if self._gone:
                raise RuntimeError
            shares = self._gather(counts, max(sizes))
        except RuntimeError as error:
            raise self._blame(error) from None
        for index, count in enumerate(counts):
            data, offset = memoryview(shares[index + 1]), 0
            for _ in range(count):
                start = offset + _SIZE.size
                offset = start + _SIZE.unpack_from(data, offset)[0]
                deliver(index, data[start:offset])

    def close(self) -> None:
        """Leave the group, without waiting for NCCL's peers."""
        if self._group is not None and self._device != "cpu":
            self._group.abort()
        self._group = self._store = None

    def _gather(self, counts: tuple[int, ...], size: int) -> Any:
        for index, count in enumerate(counts):
            self._registry.send(index, "gather", count=count, size=size)
        if self._group is None:
            self._group = _join(self._store, 0, self._registry.size + 1, self._device, self._timeout_s)
        shares = torch.empty((self._registry.size + 1, size), dtype=torch.uint8, device=self._device)
        started = time.perf_counter()
        _gather(self._group, list(shares), torch.empty_like(shares[0]), self._timeout_s)
        self.collective_seconds.append(time.perf_counter() - started)
        return shares.cpu().numpy()

    def _blame(self, error: RuntimeError) -> RewardError:
        deadline = time.monotonic() + _BLAME_WAIT_S
        while not self._gone and time.monotonic() < deadline:
            self._registry.wait(deadline - time.monotonic())
            for index, event in self._registry.events():
                self.on_event(index, event)
        for index, why in self._gone.items():
            return RewardError(f"sender {self._registry.names[index]} died: {why}")
        return RewardError(f"the gather from {', '.join(self._registry.names)} failed: {error}")


def _next_share(waiting: collections.deque[int]) -> tuple[int, int]:
    """Take as many messages as fit one gather, and return their count and size."""
    count = size = 0
    while waiting and size + waiting[0] <= _LARGEST_SHARE:
        count, size = count + 1, size + waiting.popleft()
    return count, size


class Sending(link.Sending):
    """Queues a sender's messages, while a thread takes part in every gather."""

    def __init__(self, member: Member) -> None:
        self._member, self._device = member, member.welcome["device"]
        self._gpu = torch.cuda.current_device() if self._device != "cpu" else None
        self.route = "gloo" if self._gpu is None else "nccl"
        self._changed = threading.Condition()
        self._messages: collections.deque[bytes] = collections.deque()
        self._backlog = 0
        self._failure: str | None = None
        self._thread = in_background(self._serve)

    def post(self, head: bytes, body: link.Buffer) -> None:
        """Queue the message and announce it. Wait first if the backlog is too large."""
        size = len(head) + len(body)
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._backlog < _LARGEST_BACKLOG or self._failure, self._member.timeout_s
            ):
                self._failure = f"it took nothing for {self._member.timeout_s:g} s"
            if self._failure:
                raise RewardError(f"{self._member.name} has lost the aggregator: {self._failure}")
            self._messages.append(b"".join([_SIZE.pack(size), head, body]))
            self._backlog += _SIZE.size + size
        self._member.channel.send("posted", size=size)

    def close(self) -> None:
        """Stay until the aggregator closes, since every gather needs every sender."""
        self._thread.join(self._member.timeout_s)

    def _serve(self) -> None:
        member, welcome, group = self._member, self._member.welcome, None
        try:
            while order := member.channel.receive():
                if group is None:
                    store = dist.TCPStore(member.address.host, welcome["store_port"], is_master=False)
                    group = _join(store, welcome["index"] + 1, welcome["size"] + 1, self._device, member.timeout_s)
                data = b"".join(self._messages.popleft() for _ in range(order["count"]))
                share = torch.frombuffer(bytearray(data.ljust(order["size"], b"\0")), dtype=torch.uint8)
                _gather(group, [], share if self._gpu is None else share.cuda(self._gpu), member.timeout_s)
                with self._changed:
                    self._backlog -= len(data)
                    self._changed.notify_all()
        except (ChannelLost, RuntimeError) as error:
            with self._changed:
                self._failure = str(error)
                self._changed.notify_all()
        if group is not None and self._gpu is not None:
            with contextlib.suppress(RuntimeError):
                group.abort()
