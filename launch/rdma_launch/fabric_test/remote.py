"""The leader's calls to the workers, over the job's authenticated channel."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rdma_launch.channel import Channel, ChannelLost, Server, join

_MEETING_S = 120.0
_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


class NoAnswer(Exception):
    """Says that a call to a worker failed, and names the node."""


class Remote:
    """Stands for one node's worker. It serves one thread at a time."""

    def __init__(self, name: str, channel: Channel) -> None:
        self.name, self.channel = name, channel

    def call(self, verb: str, limit_s: float, **arguments: Any) -> Any:
        """Call a method of the worker, whose own limit is `limit_s`. One that overstays by far is given up for good."""
        try:
            self.channel.limit_silence(2 * limit_s + 30)
            self.channel.send(verb, **arguments)
            reply = self.channel.receive()
        except ChannelLost:
            raise NoAnswer(f"{self.name} stopped answering") from None
        if reply["kind"] == "error":
            raise NoAnswer(f"{self.name}: {reply['why']}")
        return reply["answer"]


def at_once(work: Callable[[_Item], _Answer], items: Iterable[_Item]) -> list[_Answer]:
    """Do the work on all items in parallel, and return the answers in their order."""
    listed = list(items)
    with ThreadPoolExecutor(len(listed) or 1) as pool:
        return list(pool.map(work, listed))


@contextlib.contextmanager
def gather(address: tuple[str, int], secret: bytes, count: int) -> Iterator[dict[str, Remote]]:
    """Yield the workers that come in time. They end when the block does."""
    arrivals: queue.SimpleQueue[Remote] = queue.SimpleQueue()
    remotes: dict[str, Remote] = {}
    deadline = time.monotonic() + _MEETING_S
    with contextlib.closing(Server(address, secret, _MEETING_S)) as server, contextlib.suppress(queue.Empty):
        server.serve(lambda channel, hello: arrivals.put(Remote(hello["node"], channel)))
        while len(remotes) < count:
            remote = arrivals.get(timeout=max(deadline - time.monotonic(), 0))
            remotes[remote.name] = remote
    try:
        yield remotes
    finally:
        for remote in remotes.values():
            remote.channel.hang_up()


def serve(worker: object, name: str, address: tuple[str, int], secret: bytes) -> None:
    """Call the worker's methods for the leader, until it hangs up."""
    channel = _join(address, secret)
    if channel is None:
        print(f"cannot reach the test's leader at {address[0]}")
        return
    channel.send("hello", node=name)
    with contextlib.suppress(ChannelLost):
        while True:
            call = channel.receive()
            try:
                channel.send("answer", answer=getattr(worker, call.pop("kind"))(**call))
            except OSError as error:
                channel.send("error", why=str(error))


def _join(address: tuple[str, int], secret: bytes) -> Channel | None:
    deadline = time.monotonic() + _MEETING_S
    while time.monotonic() < deadline:
        with contextlib.suppress(ChannelLost):
            return join(address, secret, connect_timeout_s=10, silence_timeout_s=0)
        time.sleep(0.2)
    return None
