"""Every private symbol of Ray that a forked worker needs. A Ray that lacks one is not preloaded."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def assumed_variables(agent: int) -> dict[str, str]:
    """Returns what a worker must find as Ray loads, since most versions never look again."""
    return {
        # The program is the first job of a new cluster. The workers of any other start without preloading.
        "RAY_JOB_ID": "01000000",
        # A worker ends when this process does. The raylet may not run yet, and the agent ends the job if it dies.
        "RAY_RAYLET_PID": str(agent),
        # VERL sets it just before it imports Ray, whose hook for `uv run` would fail on VERL's runtime_env.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def read_visible_devices_again() -> None:
    """Ray notes them as it is imported, and numbers a worker's GPUs by them."""
    if ray := sys.modules.get("ray"):
        worker = ray._private.worker.global_worker
        worker.original_visible_accelerator_ids.update(ray._private.utils.get_visible_accelerator_ids())


def after_registration(callback: Callable[[], None]) -> None:
    """Calls back once this worker has registered with the raylet, which is before it runs any of the job's code."""
    if not (ray := sys.modules.get("ray")):
        callback()
        return
    connect = ray._private.worker.connect

    def connect_and_call_back(*arguments: Any, **options: Any) -> Any:
        ray._private.worker.connect = connect
        result = connect(*arguments, **options)
        callback()
        return result

    ray._private.worker.connect = connect_and_call_back


def random_id() -> bytes:
    """Draws an id from the native generator that also names workers and placement groups."""
    ray = sys.modules["ray"]
    return bytes(ray.PlacementGroupID.of(ray.JobID.from_int(1)).binary())


def check_fit() -> None:
    """Raises in the server what would otherwise be raised in each worker."""
    read_visible_devices_again()
    if not callable(sys.modules["ray"]._private.worker.connect):
        raise TypeError("ray._private.worker.connect is no function")
