"""An aggregator in this process, and senders that are threads or processes of their own."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from rdma_launch.reward import Aggregator, Sender
from support.needs import needs
from support.places import unavailable

NETWORK_NAMESPACE = 0x40000000


@contextlib.contextmanager
def no_route_out():
    """For this thread, and for the threads and processes that it starts."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(NETWORK_NAMESPACE):
            unavailable("needs root, for a network namespace: sudo make test-verl")
        try:
            needs("ip")
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), NETWORK_NAMESPACE) == 0


def listening_ports():
    """The TCP ports on which this process listens."""
    own = {os.path.basename(os.path.realpath(it)) for it in Path("/proc/self/fd").iterdir()}
    tables = Path("/proc/thread-self/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


class Group:
    """Each sender has a thread, since a send may wait for the aggregator."""

    def __init__(self, aggregator, count, timeout_s):
        self.aggregator, self.step = aggregator, 0
        self._threads = [ThreadPoolExecutor(1) for _ in range(count)]
        joining = [it.submit(Sender, aggregator.address, f"s{n}", timeout_s) for n, it in enumerate(self._threads)]
        aggregator.await_senders()
        self.senders = [it.result() for it in joining]

    def send(self, sender, *arguments):
        return self._threads[sender].submit(self.senders[sender].send, *arguments)

    def gather(self, shards, shape):
        """One step, from (sender, first, scores, extras)."""
        self.step += 1
        sends = [self.send(sender, self.step, *rest) for sender, *rest in shards]
        batch = self.aggregator.collect(self.step, shape)
        assert [it.result() for it in sends] == [None] * len(sends)
        return batch

    def close(self):
        self.aggregator.close()
        for thread, sender in zip(self._threads, self.senders, strict=True):
            thread.submit(sender.close).result()


@contextlib.contextmanager
def group_of(count, transport, timeout_s=60, **options):
    group = Group(Aggregator(count, transport, **options), count, timeout_s)
    try:
        yield group
    finally:
        group.close()


@contextlib.contextmanager
def sender_process(aggregator, name, code):
    start = "import json, sys, time; from rdma_launch.reward import *\n"
    start += "sender = Sender(Address(**json.loads(input())), sys.argv[1])\n"
    with subprocess.Popen([sys.executable, "-c", start + code, name], stdin=subprocess.PIPE, text=True) as process:
        print(json.dumps(asdict(aggregator.address)), file=process.stdin, flush=True)
        try:
            yield process
        finally:
            process.kill()
