"""Measures `nccl_comm_time`: the summed times of rank 0's NCCL collectives in a step.

ProcessGroupNCCL can put CUDA events around each collective, and leaves the durations in its flight recorder.
Only one rank is timed, since torch warns that timing makes a hang of its watchdog likelier.
"""

import atexit
import functools
import logging
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

from rdma_launch.util.processes import in_background
from rdma_launch.verl.metrics import NCCL_TIME

RecorderEntry = dict[str, Any]
_ANSWER_TIMEOUT_S = 30
_LOOK_EVERY_S = 0.05
# Half of what the recorder keeps by default. Reading it takes tens of milliseconds, so it is not done more often.
_COLLECTIVES_BETWEEN_READS = 1000
_log = logging.getLogger(__name__)


class StepTimer:
    """Asks rank 0, from the trainer's process, how long each step's collectives took."""

    def __init__(self) -> None:
        self._enabled = os.environ.get("TORCH_NCCL_ENABLE_TIMING", "").lower() not in ("0", "n", "no", "f", "false")
        self._start_once = functools.cache(self._lap)

    def run_step(self, step: Callable[..., Any], trainer: Any, metrics: Any, timing_raw: dict[str, float]) -> Any:
        """Run VERL's step, and add the time to its metrics."""
        self._start_once(trainer)
        batch = step(trainer, metrics, timing_raw)
        if (seconds := self._lap(trainer)) is not None:
            metrics[NCCL_TIME] = seconds
        return batch

    def _lap(self, trainer: Any) -> float | None:
        import ray

        seconds = None
        try:
            if self._enabled:
                answer = trainer.actor_rollout_wg.workers[0].__ray_call__.remote(lap_of_worker)
                self._enabled, seconds = ray.get(answer, timeout=_ANSWER_TIMEOUT_S)
        except Exception:
            self._enabled = False
            _log.warning("This run will lack nccl_comm_time.", exc_info=True)
        return seconds


def lap_of_worker(_: object = None) -> tuple[bool, float | None]:
    """Return whether this process can be timed, and its seconds since the last call."""
    if not (groups := _nccl_groups()):
        return False, None
    seconds = _stopwatch().lap()
    for group in groups:
        group._enable_collectives_timing()
    return True, seconds


class Stopwatch:
    """Adds up the recorder's durations, which it holds in a ring."""

    def __init__(self, read_entries: Callable[[], list[RecorderEntry]]) -> None:
        self._read_entries = read_entries
        self._lock = threading.Lock()
        self._counted = {entry["record_id"] for entry in read_entries()}
        self._milliseconds = 0.0
        self._missed = False

    def read(self) -> None:
        """Count the collectives that have ended since the last read."""
        with self._lock:
            entries = self._read_entries()
            if entries and entries[0]["record_id"] > max(self._counted, default=-1) + 1:
                self._missed = True
            # Entries end out of order, and those inside a coalesced group never get a duration.
            ended = {it["record_id"]: it["duration_ms"] for it in entries if "duration_ms" in it}
            self._milliseconds += sum(it for number, it in ended.items() if number not in self._counted)
            self._counted = {*ended, max(self._counted, default=-1)}

    def lap(self) -> float | None:
        """Return the seconds since the last lap, or None if no collective was timed or some were overwritten unread."""
        self.read()
        with self._lock:
            seconds = None if self._missed else self._milliseconds / 1000
            self._milliseconds, self._missed = 0.0, False
        return seconds or None


@functools.cache
def _stopwatch() -> Stopwatch:
    from torch._C._distributed_c10d import _dump_nccl_trace

    # Twice as fast as its JSON.
    stopwatch = Stopwatch(lambda: pickle.loads(_dump_nccl_trace(includeStackTraces=False)).get("entries", []))
    leaving = threading.Event()
    # A thread that is inside torch when Python ends aborts the process. These run last first.
    atexit.register(in_background(_read_in_time, stopwatch, leaving).join)
    atexit.register(leaving.set)
    return stopwatch


def _read_in_time(stopwatch: Stopwatch, leaving: threading.Event) -> None:
    read_at = 0
    while not leaving.wait(_LOOK_EVERY_S):
        launched = sum(group._get_sequence_number_for_group() for group in _nccl_groups())
        if abs(launched - read_at) >= _COLLECTIVES_BETWEEN_READS:
            read_at = launched
            stopwatch.read()


def _nccl_groups() -> list[Any]:
    """Return this process's NCCL groups that have several ranks."""
    from torch.distributed.distributed_c10d import _world

    return [group for group, (backend, *_) in list(_world.pg_map.items()) if "nccl" in backend and group.size() > 1]
