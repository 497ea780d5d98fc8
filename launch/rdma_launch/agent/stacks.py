"""Where each of the job's processes stands."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rdma_launch.agent.preload import SERVER_NAME
from rdma_launch.agent.preload.relay import RELAY_NAME
from rdma_launch.util.files import read, tail
from rdma_launch.util.processes import Process, descendants

_DUMP_TIMEOUT_S = 10
_ABORT_WAIT_S = 1.0
_LONGEST_DUMP = 1 << 16
_UNREAD = b"py-spy is not installed, or may not read this process.\n"


def collect_stacks(recent_output: Callable[[], bytes], may_abort: bool) -> bytes:
    """Return all stacks, which py-spy reads without harm. `may_abort` is for a job that is over, and ends the rest."""
    # These only wait, and a relay that is aborted takes its process along before that has printed anything.
    processes = [it for it in descendants(os.getpid()) if it.name not in (RELAY_NAME, SERVER_NAME)]
    titles = {it: f"=== {it.name} (pid {it.pid}), waiting in {read(_proc(it) / 'wchan') or '?'}\n" for it in processes}
    pythons = [it for it in processes if _is_python(it)]
    with ThreadPoolExecutor(8) as pool:
        dumps = dict(zip(pythons, pool.map(_py_spy, pythons)))
    output_before, unread = recent_output(), [it for it, dump in dumps.items() if not dump]
    dumps.update(_abort(unread) if may_abort else dict.fromkeys(unread, _UNREAD))
    parts = [f"##### {time.strftime('%Y-%m-%d %H:%M:%S')}\n".encode()]
    parts += [titles[it].encode() + dumps.get(it, b"") for it in processes]
    if may_abort and (output := recent_output()) != output_before:
        parts.append(b"=== what the program printed as it was aborted\n" + output.removeprefix(output_before))
    return b"\n".join([*parts, b""])


def _py_spy(process: Process) -> bytes:
    """Run py-spy, which Ray's default install has. It fails where only a parent may trace a process."""
    program = shutil.which("py-spy", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if program:
            command = [program, "dump", "--nonblocking", "--pid", str(process.pid)]
            dump = subprocess.run(command, capture_output=True, timeout=_DUMP_TIMEOUT_S).stdout
            # What comes before is the command line, which may hold a secret.
            return b"".join(dump.partition(b"\nThread ")[1:]).lstrip()
    return b""


def _abort(processes: list[Process]) -> dict[Process, bytes]:
    """Abort them, so that Python's fault handler, which the job's environment turns on, prints every stack."""
    logs = {it: Path(os.path.realpath(_proc(it) / "fd/2")) for it in processes}
    sizes = {it: log.stat().st_size for it, log in logs.items() if os.path.isfile(log)}
    for process in processes:
        with contextlib.suppress(OSError):
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
            os.kill(process.pid, signal.SIGABRT)
    time.sleep(_ABORT_WAIT_S if processes else 0)
    grown = {it: logs[it].stat().st_size - size for it, size in sizes.items() if os.path.isfile(logs[it])}
    return {it: tail(logs[it], min(max(size, 0), _LONGEST_DUMP)) for it, size in grown.items()}


def _is_python(process: Process) -> bool:
    return "python" in os.path.basename(os.path.realpath(_proc(process) / "exe"))


def _proc(process: Process) -> Path:
    return Path(f"/proc/{process.pid}")
