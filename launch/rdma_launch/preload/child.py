"""Makes a fresh fork of the server into the process that was asked for."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from rdma_launch.preload import ray_state, threads
from rdma_launch.preload.imports import Imported
from rdma_launch.preload.relay import name_process
from rdma_launch.preload.request import Request


def take_place_of(relay: int, streams: Sequence[int]) -> None:
    # Ray kills a worker's whole process group when the worker ends.
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    name_process(os.path.basename(sys.executable))
    # Ray makes its workers the kernel's first choice when memory runs out.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{relay}/oom_score_adj").read_text())


def run(request: Request, imported: Imported) -> None:
    os.chdir(request.folder)
    for name, value in request.changes(imported).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if request.for_ray and threads.VARIABLE not in os.environ:
        threads.size_pools_once_set()
    else:
        threads.size_pools()
    _reseed()
    ray_state.read_visible_devices_again()
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, request.first_on_path)
    if request.arguments[0] == "-m":
        sys.argv = request.arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = request.arguments
        runpy.run_path(os.path.join(request.folder, sys.argv[0]), run_name="__main__")


def _reseed() -> None:
    """Python's own `random` sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
