"""The sizes of the numerical libraries' thread pools. Each reads OMP_NUM_THREADS as it loads, which is now too soon."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator

VARIABLE = "OMP_NUM_THREADS"

_NO_POOLS = {VARIABLE: "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
_OPENBLAS = [f"{prefix}openblas_set_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")]
# A library's file, its functions for the purpose, and the variables that it prefers to ours.
_LIBRARIES = (
    (r"lib(scipy_)?openblas", _OPENBLAS, ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS")),
    (r"lib[gi]?omp", ["omp_set_num_threads"], ()),
)


@contextlib.contextmanager
def without_thread_pools() -> Iterator[None]:
    added = {name: value for name, value in _NO_POOLS.items() if name not in os.environ}
    os.environ.update(added)
    yield
    for name in added:
        os.environ.pop(name, None)


def size_pools() -> None:
    """As the variable says now."""
    stated = re.match(r"[1-9][0-9]{0,4}", os.environ.get(VARIABLE, ""))
    count = int(stated[0]) if stated else len(os.sched_getaffinity(0))
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.index("/") :].rstrip("\n") for line in maps if ".so" in line and "/" in line}
    for pattern, functions, preferred in _LIBRARIES:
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


def size_pools_once_set() -> None:
    """Ray sets the variable for a worker's first task, just before a fresh process would load the libraries."""
    plain = type(os.environ)

    class Waiting(plain):  # type: ignore[misc, valid-type]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            if name == VARIABLE:
                os.environ.__class__ = plain
                size_pools()

    os.environ.__class__ = Waiting
