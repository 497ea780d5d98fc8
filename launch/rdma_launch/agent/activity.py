"""What the job's processes on this node are doing. The supervisor asks only while a step is overdue."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import struct
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rdma_launch.agent.ray.daemons import VITAL_PROCESSES
from rdma_launch.protocol import Activity
from rdma_launch.util.files import entries, read
from rdma_launch.util.processes import Process, descendants

# An idle worker of Ray's stays well below both.
_BUSY_CORES = 0.05
_BUSY_BYTES_PER_S = 1e5
_GPU_TIMEOUT_S = 10
# These keep busy, and keep their connections, whatever becomes of the program: Ray's daemons and W&B's.
# The last two only watch.
_DAEMON_NAMES = (
    *VITAL_PROCESSES,
    "ray-dashboard",
    "ray::Dashboard",
    "ray::RuntimeEnv",
    "wandb-",
    "py-spy",
    "nvidia-smi",
)
_DAEMON_SCRIPT = re.compile(r"/ray/(dashboard|autoscaler|_private/(log_monitor|runtime_env/agent))\b")
# In /proc/net/tcp: established, and connecting.
_OPEN = ("01", "02")


class _Usage(NamedTuple):
    """Holds what a process has used since its start, and its state."""

    cpu_s: float
    io_bytes: int
    state: str


class _End(NamedTuple):
    """Names one end of a TCP connection."""

    address: str
    port: int


class ActivityMeter:
    """Measures the processes' work between two reports. It only reads: no process is signalled or traced."""

    def __init__(self, has_gpus: bool) -> None:
        self._has_gpus = has_gpus
        self._measured_at = time.monotonic()
        self._usages: dict[tuple[int, int], _Usage] = {}
        self._printed: set[int] = set()

    def start(self, recent_output: bytes) -> None:
        """Begin the count, so that earlier work is in no report."""
        self._measure(descendants(os.getpid()), recent_output)

    def report(self, recent_output: bytes) -> Activity:
        """Say what works, what is stopped, and whom the job is connected to."""
        processes = descendants(os.getpid())
        own = [it for it in processes if not _is_daemon(it)]
        before, printed, since = self._usages, self._printed, self._measured_at
        self._measure(own, recent_output)
        seconds, work, stopped = max(self._measured_at - since, 1e-3), [], []
        for process in own:
            now, then = self._usages[_identity(process)], before.get(_identity(process), _Usage(0, 0, ""))
            cores, label = (now.cpu_s - then.cpu_s) / seconds, f"{process.name} (pid {process.pid})"
            if cores >= _BUSY_CORES:
                work.append((cores, f"{label} uses {cores:.0%} of a CPU"))
            elif (now.io_bytes - then.io_bytes) / seconds >= _BUSY_BYTES_PER_S:
                work.append((0, f"{label} reads or writes"))
            elif now.state == "D":
                work.append((0, f"{label} waits for a disk or a driver"))
            elif now.state == then.state == "T":
                stopped.append(label)
        if not work and self._has_gpus and (percent := _gpu_use()):
            work.append((0, f"a GPU is {percent}% busy"))
        if not work and not self._printed <= printed:
            work.append((0, "the program prints new lines"))
        return Activity(max(work)[1] if work else None, stopped, *_connections(processes, own))

    def _measure(self, processes: list[Process], recent_output: bytes) -> None:
        self._usages, self._measured_at = {_identity(it): _usage(it) for it in processes}, time.monotonic()
        # A program that is stuck often goes on printing one line, with other numbers in it. Both ends may be cut.
        self._printed = {hash(re.sub(rb"[0-9]+", b"", line)) for line in re.split(rb"[\r\n]", recent_output)[1:-1]}


def _identity(process: Process) -> tuple[int, int]:
    return process.pid, process.start_ticks


def _is_daemon(process: Process) -> bool:
    if process.name.startswith(_DAEMON_NAMES):
        return True
    arguments = (read(Path(f"/proc/{process.pid}/cmdline")) or "").split("\0")
    return any(map(_DAEMON_SCRIPT.search, arguments[:3]))


def _usage(process: Process) -> _Usage:
    """Read a process's usage, with that of its children that have ended, such as a compiler's."""
    fields = (read(Path(f"/proc/{process.pid}/stat")) or "").rpartition(")")[2].split()
    moved = re.findall(r"^[rw]char: ([0-9]+)", read(Path(f"/proc/{process.pid}/io")) or "", re.MULTILINE)
    return _Usage(sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"), sum(map(int, moved)), "".join(fields[:1]))


def _gpu_use() -> int:
    """Return the use of the busiest of the job's GPUs, in percent, or 0 where that is not known."""
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    if granted := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={granted}")
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        lines = subprocess.run(command, capture_output=True, timeout=_GPU_TIMEOUT_S).stdout.splitlines()
        return max((int(line) for line in lines if line.strip().isdigit()), default=0)
    return 0


def _connections(processes: list[Process], own: list[Process]) -> tuple[list[str], list[str]]:
    """Return this node's `addresses`, and the `peers` to which `own` processes are connected, apart from `processes`.

    A peer is another host's address, or an address and a port on this one.
    """
    table = dict(_open_sockets())
    sockets = {it: [table[inode] for inode in _socket_inodes(it) if inode in table] for it in processes}
    ours = {ends for found in sockets.values() for ends in found}
    addresses = {near.address for near, _ in table.values()}
    peers = {
        f"{far.address}:{far.port}" if far.address in addresses else far.address
        for process in own
        for near, far in sockets[process]
        if (far, near) not in ours
    }
    return sorted(addresses), sorted(peers)


def _open_sockets() -> Iterator[tuple[str, tuple[_End, _End]]]:
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{name}") as file:
            for fields in map(str.split, file):
                if fields[3] in _OPEN:
                    yield fields[9], (_end(fields[1]), _end(fields[2]))


def _end(text: str) -> _End:
    """The kernel writes an address as 32-bit words in the machine's own byte order."""
    digits, port = text.split(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return _End(str(getattr(address, "ipv4_mapped", None) or address), int(port, 16))


def _socket_inodes(process: Process) -> Iterator[str]:
    for link in entries(Path(f"/proc/{process.pid}/fd")):
        with contextlib.suppress(OSError):
            if found := re.fullmatch(r"socket:\[([0-9]+)\]", os.readlink(link)):
                yield found[1]
