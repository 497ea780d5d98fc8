"""Makes a fresh fork of the server into the process that was asked for."""

from __future__ import annotations

import contextlib
import fcntl
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from rdma_launch.agent.preload import threads
from rdma_launch.agent.preload.imports import Imported
from rdma_launch.agent.preload.relay import WORKER, name_process
from rdma_launch.agent.preload.request import Request
from rdma_launch.agent.ray.private import read_visible_devices_again


def take_place_of(relay: int) -> None:
    # Ray kills a worker's whole process group when the worker ends.
    os.setsid()
    name_process(os.path.basename(sys.executable))
    # Ray makes its workers the kernel's first choice when memory runs out.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{relay}/oom_score_adj").read_text())


def take_files(received: Sequence[int], numbers: Sequence[int]) -> None:
    """Gives each file the number that it has in the relay. Those numbers must be free, or among the received."""
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers):
        os.dup2(file, number)
        os.close(file)


def run(request: Request, imported: Imported) -> None:
    os.chdir(request.folder)
    for name, value in request.changes(imported).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if request.kind == WORKER and threads.VARIABLE not in os.environ:
        threads.size_pools_once_set()
    else:
        threads.size_pools()
    _reseed()
    read_visible_devices_again()
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, request.first_on_path)
    if request.arguments[0] == "-m":
        sys.argv = request.arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif request.arguments[0] == "-c":
        sys.argv = ["-c", *request.arguments[2:]]
        exec(request.arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = request.arguments
        runpy.run_path(os.path.join(request.folder, sys.argv[0]), run_name="__main__")


def _reseed() -> None:
    """Python's own `random` sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
