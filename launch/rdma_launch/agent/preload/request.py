"""The process that a relay asks for: whether a fork can stand for a plain start, and how the fork becomes it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import re
import runpy
import site
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rdma_launch.agent.preload.imports import THREADS_VARIABLE, Imported
from rdma_launch.agent.preload.relay import WORKER, name_process
from rdma_launch.agent.ray.private import read_visible_devices_again
from rdma_launch.errors import name_some

_CONTEXT = "--serialized-runtime-env-context="
_LANGUAGE = "--language="
# Native code cannot be watched. These it reads, if at all, only when it is put to work.
_READ_LATE = re.compile(
    r"""(CUDA|CUBLAS|HSA|NCCL|HCCL|GLOO|UCX|FI|OFI|VERL|VLLM|SGLANG|WANDB|WG|RDMA_LAUNCH|RAY_EXPERIMENTAL_NOSET)_\w+
    | NVSHMEM_\w+ | MC_(IB_TC|IB_SL|GID_INDEX)  # Mooncake starts threads as it loads, so it is never preloaded.
    | (RAY_)?(LOCAL_)?(RANK|WORLD_SIZE) | MASTER_(ADDR|PORT) | \w+_VISIBLE_DEVICES
    | RAY_(RAYLET_PID|LD_PRELOAD(_ON_WORKERS)?) | SPT_NOENV | NVTX_INJECTION64_PATH
    | TOKENIZERS_PARALLELISM | TRANSFER_QUEUE_ENABLE | PYTHONBREAKPOINT | PWD | SHLVL | _""",
    re.VERBOSE,
)

_OPENBLAS = [f"{prefix}openblas_set_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")]
# A library's file, its functions for the purpose, and the variables that it prefers to ours.
_THREAD_POOLS = (
    (r"lib(scipy_)?openblas", _OPENBLAS, ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS")),
    (r"lib[gi]?omp", ["omp_set_num_threads"], ()),
)


class Refused(Exception):
    """Says why a process must start in the plain way."""


@dataclass(frozen=True)
class Request:
    """Describes the Python process that a relay asks for."""

    kind: str
    # As they would follow `python`: a script, -m and a module, or -c and code, then its own.
    arguments: list[str]
    env: dict[str, str]
    folder: str
    # The open files that it inherits, beside the standard streams.
    files: list[int]

    @classmethod
    def parse(cls, message: dict[str, Any]) -> Request:
        """Read a relay's message. A Ray worker's request gets the variables of its runtime_env."""
        request = cls(**message)
        return request._of_ray() if request.kind == WORKER else request

    @property
    def first_on_path(self) -> str:
        """The folder that Python would put first on this process's path."""
        if self.arguments[0] in ("-m", "-c"):
            return self.folder
        return os.path.dirname(os.path.realpath(os.path.join(self.folder, self.arguments[0])))

    def changes(self, imported: Imported) -> dict[str, str | None]:
        """Return the changes that turn this process's environment into the one asked for. What imports set stays."""
        before = imported.env_before
        asked = {name: self.env.get(name) for name in sorted({*self.env, *before})}
        return {name: value for name, value in asked.items() if value not in (before.get(name), os.environ.get(name))}

    def check(self, imported: Imported) -> None:
        """Raise Refused if a fork would differ from a plain start."""
        # What Ray and our own hook for it add to a worker's environment, with no effect.
        idle = {"LD_PRELOAD": "" if "LD_PRELOAD" not in os.environ else None, "PYTHONUSERBASE": site.getuserbase()}
        too_late = {
            name: why
            for name, value in self.changes(imported).items()
            if name != THREADS_VARIABLE and (value is None or value != idle.get(name))
            if (why := why_too_late(name, value, imported))
        }
        if too_late:
            first, *others = too_late
            also = f" (and {name_some(others)})" if others else ""
            raise Refused(f"it has its own {first}, {too_late[first]}{also}")
        if imported.files.intersection(self.files):
            raise Refused("it inherits a file under a number that a library holds")
        # Ray puts the job's folder on the workers' path.
        if entry := shadowing_entry(self.folder):
            raise Refused(f"{entry} in the job's folder takes the place of a preloaded module")

    def _of_ray(self) -> Request:
        """Do what Ray's setup_worker.py would, where that is no more than setting variables."""
        own = {it.partition("=")[0] + "=": it.partition("=")[2] for it in self.arguments}
        arguments = [it for it in self.arguments if not it.startswith((_CONTEXT, _LANGUAGE))]
        if arguments[0] == "-s" and sys.flags.no_user_site:
            del arguments[0]
        if own.get(_LANGUAGE, "PYTHON") != "PYTHON" or not arguments[0].endswith(".py"):
            raise Refused("it is no plain Python worker")
        context = json.loads(own.get(_CONTEXT, "{}"))
        variables = context.pop("env_vars", None) or {}
        if context.pop("py_executable", None) not in (None, sys.executable):
            raise Refused("its runtime_env has it run under nsys, or by another Python")
        if any(context.values()):
            raise Refused("its runtime_env does more than set variables")
        for name, value in variables.items():
            if "$" in value:
                raise Refused(f"its runtime_env has Ray expand {name}")
        return replace(self, arguments=arguments, env={**self.env, **variables})


def why_too_late(name: str, value: str | None, imported: Imported) -> str | None:
    """Say why a variable cannot take this value once the libraries are loaded."""
    if value is not None and value == imported.assumed.get(name):
        return None
    if name in imported.read_by:
        return f"which is read as {imported.read_by[name]} is imported"
    read_late = name in imported.reread or _READ_LATE.fullmatch(name)
    return None if read_late else "which a library may read as it loads"


def shadowing_entry(folder: str) -> str | None:
    """Return a file or package in the folder that has the name of a preloaded module."""
    for entry in sorted(os.listdir(folder)):
        name, path = entry.removesuffix(".py"), os.path.join(folder, entry)
        source = path if entry.endswith(".py") else os.path.join(path, "__init__.py")
        if name in sys.modules and os.path.isfile(source) and not _is_loaded(name, source):
            return entry
    return None


def _is_loaded(name: str, source: str) -> bool:
    loaded = getattr(sys.modules[name], "__file__", None)
    # One that is built in wins over any file.
    return not loaded or name in ("rdma_launch", "__main__") or os.path.realpath(loaded) == os.path.realpath(source)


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
