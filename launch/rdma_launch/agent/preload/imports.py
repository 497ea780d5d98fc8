"""Imports modules, and watches for whatever would make a forked process differ from a fresh one."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from rdma_launch.agent.ray.private import assumed_variables, check_fit, random_id, read_visible_devices_again

_HARMLESS_FILES = ("/dev/null", "/dev/urandom")
# VERL gives these to its processes unless the job has set them, and vLLM or tensordict reads them as it is imported.
_SET_BY_VERL = {
    "VLLM_LOGGING_LEVEL": "WARN",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "true",
    "VLLM_BATCH_INVARIANT": "0",
    "LAZY_LEGACY_OP": "False",
}
THREADS_VARIABLE = "OMP_NUM_THREADS"
# With these, no library starts a thread pool as it loads.
_NO_POOLS = {THREADS_VARIABLE: "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}


class Unfit(Exception):
    """Says that this process must not be forked. The modules before `module` did no harm."""

    def __init__(self, module: str, why: str) -> None:
        super().__init__(why)
        self.module = module


@dataclass(frozen=True)
class Imported:
    """Describes the environment in which the libraries were imported."""

    env_before: dict[str, str]
    # What the imports saw besides, because VERL or Ray gives it to every worker.
    assumed: dict[str, str]
    # Each variable that Python code looked up, with the module whose import did so.
    read_by: dict[str, str]
    # Those that name the visible accelerators of each make. Every child has Ray read them again.
    reread: set[str] = field(default_factory=set)
    # The numbers of the harmless files that they keep open.
    files: set[int] = field(default_factory=set)


def import_all(groups: Sequence[Sequence[str]], notify: Callable[[str], None]) -> Imported:
    """Import the modules up to the first unfit one. This may return in another process than the one that called it.

    No import can be undone. So a copy of the process stands by during each group, and takes over if one is unfit.
    """
    for_workers = {**assumed_variables(os.getppid()), **_SET_BY_VERL}
    assumed = {name: value for name, value in for_workers.items() if name not in os.environ}
    imported = Imported(dict(os.environ), assumed, {})
    gc.disable()  # It would only walk the growing heap again and again.
    added = {**{name: value for name, value in _NO_POOLS.items() if name not in os.environ}, **assumed}
    os.environ.update(added)
    for group in groups:
        if (unfit := _try_with_a_standby(group, imported, notify)) is not None:
            _import_watched(group[: group.index(unfit)], imported)
            break
    for name in added:
        os.environ.pop(name, None)
    gc.freeze()  # A collection in a child would write to every page, and so copy it.
    gc.enable()
    return imported


def _try_with_a_standby(group: Sequence[str], imported: Imported, notify: Callable[[str], None]) -> str | None:
    """Return None if all are fit. Otherwise this process ends, and the standby returns the unfit module."""
    reader, writer = os.pipe()
    if not (standby := os.fork()):
        os.close(writer)
        with open(reader) as pipe:
            return pipe.read() or os._exit(0)  # The other was killed, as at the job's end.
    os.close(reader)
    try:
        _import_watched(group, imported)
    except Unfit as unfit:
        notify(f"preloading stops short of {unfit.module}: its import {unfit}")
        os.write(writer, unfit.module.encode())
        os._exit(0)
    os.kill(standby, signal.SIGKILL)
    os.waitpid(standby, 0)
    os.close(writer)
    return None


def _import_watched(modules: Sequence[str], imported: Imported) -> None:
    files = _open_files()
    for module in modules:
        with _noting_reads() as names:
            _import(module)
        if module == "ray" and module in sys.modules:
            with _noting_reads() as reread:
                read_visible_devices_again()
            imported.reread.update(reread)
            names -= reread
        imported.read_by.update({name: module for name in names if name not in imported.read_by})
        if why := _hazard(names, files):
            raise Unfit(module, why)
    # Once a group, since it takes two forks.
    if modules and "ray" in sys.modules and _drawn_in_a_fork() == _drawn_in_a_fork():
        raise Unfit(modules[0], "or a later one leaves forks drawing the same ids in Ray")
    imported.files.update(map(int, _open_files().keys() - files.keys()))


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
        if module == "ray":
            check_fit()
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        if not absent:
            raise Unfit(module, f"fails with {type(error).__name__}: {error}".splitlines()[0]) from error


def _hazard(names: set[str], files_before: dict[str, str]) -> str | None:
    # CUDA, ROCm and NVML all show here, by their device files.
    for number, target in _open_files().items():
        if files_before.get(number) != target and target not in _HARMLESS_FILES:
            return f"keeps {target} open"
    for name in sorted(names):
        if name.endswith("_VISIBLE_DEVICES"):
            return f"reads {name}, which Ray sets later"
    if len(os.listdir("/proc/self/task")) > 1 and _threads_at_a_fork() > 1:
        return "starts a thread"
    return None


def _drawn_in_a_fork() -> bytes:
    """Return the id that Ray draws in a fork of this process.

    Ray seeds its generator at the first use, and not again after a fork. Up to 2.52, `@ray.remote` is such a use.
    """
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, random_id())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb") as pipe:
        return pipe.read()


def _threads_at_a_fork() -> int:
    """Count the threads that are left after a fork: OpenBLAS ends its own just before one."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task"))


def _open_files() -> dict[str, str]:
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own.
            found[number] = os.readlink(f"/proc/self/fd/{number}")
    return found


@contextlib.contextmanager
def _noting_reads() -> Iterator[set[str]]:
    names: set[str] = set()
    walk: deque[str] = deque()
    plain = type(os.environ)

    class Noting(plain):  # type: ignore[misc, valid-type]
        """Records the name of each variable that is read."""

        def __iter__(self) -> Iterator[str]:
            """Note a walk through all, as for a copy or in search of proxies, which is no read of each."""
            walk.clear()
            walk.extend(super().__iter__())
            return iter(list(walk))

        def __getitem__(self, name: str) -> str:
            if walk and walk[0] == name:
                walk.popleft()
            elif isinstance(name, str):  # In search of a program, Python also tries b"PATH".
                names.add(name)
            return str(super().__getitem__(name))

    os.environ.__class__ = Noting
    try:
        yield names
    finally:
        os.environ.__class__ = plain
        sys.stdout.flush()  # Or every child would print it again.
        sys.stderr.flush()
