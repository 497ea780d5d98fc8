"""Makes a fresh fork of the server into the process that was asked for."""

import contextlib
import ctypes
import fcntl
import os
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from rdma_launch.agent.preload.imports import THREADS_VARIABLE, Imported
from rdma_launch.agent.preload.relay import WORKER, name_process
from rdma_launch.agent.preload.request import Request
from rdma_launch.agent.ray.private import read_visible_devices_again

_OPENBLAS = [f"{prefix}openblas_set_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")]
# A library's file, its functions for the purpose, and the variables that it prefers to ours.
_THREAD_POOLS = (
    (r"lib(scipy_)?openblas", _OPENBLAS, ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS")),
    (r"lib[gi]?omp", ["omp_set_num_threads"], ()),
)


def take_place_of(relay: int) -> None:
    """Give this fork the session, name and OOM score that a plain start would have had."""
    # Ray kills a worker's whole process group when the worker ends.
    os.setsid()
    name_process(os.path.basename(sys.executable))
    # Ray makes its workers the kernel's first choice when memory runs out.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{relay}/oom_score_adj").read_text())


def take_files(received: Sequence[int], numbers: Sequence[int]) -> None:
    """Give each file the number that it has in the relay. Those numbers must be free, or among the received."""
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers):
        os.dup2(file, number)
        os.close(file)


def run(request: Request, imported: Imported) -> None:
    """Take on the request's folder and environment, and run its script, module or code."""
    os.chdir(request.folder)
    for name, value in request.changes(imported).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if request.kind == WORKER and THREADS_VARIABLE not in os.environ:
        _size_pools_once_set()
    else:
        _size_pools()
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
    """Seed NumPy's and torch's generators anew. Python's own `random` does that by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _size_pools() -> None:
    """Size the libraries' thread pools by OMP_NUM_THREADS. Each read it as it loaded, which was too soon."""
    stated = re.match(r"[1-9][0-9]{0,4}", os.environ.get(THREADS_VARIABLE, ""))
    count = int(stated[0]) if stated else len(os.sched_getaffinity(0))
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.index("/") :].rstrip("\n") for line in maps if ".so" in line and "/" in line}
    for pattern, functions, preferred in _THREAD_POOLS:
        for path in paths:
            if re.match(pattern, os.path.basename(path)) and not any(name in os.environ for name in preferred):
                with contextlib.suppress(OSError):
                    library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
                    for function in (name for name in functions if hasattr(library, name)):
                        getattr(library, function)(count)
    if torch := sys.modules.get("torch"):
        preferred_count = os.environ.get("MKL_NUM_THREADS", "")
        torch.set_num_threads(max(1, int(preferred_count)) if preferred_count.isdecimal() else count)
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.set_cpu_count(count)


def _size_pools_once_set() -> None:
    """Size the pools when Ray sets the variable: at a worker's first task, before a fresh one loads the libraries."""
    plain = type(os.environ)

    class Waiting(plain):  # type: ignore[misc, valid-type]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            if name == THREADS_VARIABLE:
                os.environ.__class__ = plain
                _size_pools()

    os.environ.__class__ = Waiting
