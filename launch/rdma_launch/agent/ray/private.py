"""Every private symbol of Ray that the kit uses. Where a Ray lacks one, whatever needed it stands aside."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

START_HOOK = "RAY_START_HOOK"

_COMMAND_LINE = "ray.scripts.scripts"
# Ray's command line loads these if it can. They are half of its import time, and `start` needs none.
_OTHER_COMMANDS = ("ray.serve.scripts", "ray.dashboard.modules.job.cli", "ray.util.state.state_cli")


def import_command_line() -> Any:
    """Return Ray's command line, if possible with only what `ray start` needs."""
    sys.modules.update(dict.fromkeys(_OTHER_COMMANDS))  # type: ignore[arg-type]
    try:
        return importlib.import_module(_COMMAND_LINE).cli
    except ImportError:  # This Ray may insist on them.
        for name in _OTHER_COMMANDS:
            del sys.modules[name]
        return importlib.import_module(_COMMAND_LINE).cli


def has_start_hook() -> bool:
    """Say whether `ray start` calls the function that the variable START_HOOK names."""
    return getattr(sys.modules.get("ray._private.ray_constants"), START_HOOK, None) == START_HOOK


def spare_the_raylet_its_wait(warn: Callable[[str], None]) -> None:
    """Name the dashboard agent's port, which we chose, before that agent does.

    The raylet aborts unless it is named within 15 s, and has no setting for that. A busy node takes longer.
    """
    try:
        from ray._private.node import Node
        from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port

        start_raylet = Node.start_raylet
    except (ImportError, AttributeError):
        return  # An older raylet does not wait.

    def name_the_port_first(node: Any, *args: Any, **options: Any) -> Any:
        try:
            port = node.dashboard_agent_listen_port
            persist_port(node.get_session_dir_path(), node.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
        except Exception as error:
            warn(f"this Ray's raylet keeps its own limit of 15 s for its dashboard agent ({error!r})")
        return start_raylet(node, *args, **options)

    Node.start_raylet = name_the_port_first


def node_names_at(gcs_address: str) -> Callable[[], list[str]]:
    """Return a function that lists the nodes which are registered with this head."""
    from ray._raylet import GcsClient

    client = GcsClient(address=gcs_address)
    return lambda: [node.node_name for node in client.get_all_node_info(timeout=5).values()]


def actors_without_a_process() -> set[str]:
    """Return the ids of the actors that are still to be created."""
    actors = sys.modules["ray"]._private.state.actors()
    return {key for key, actor in actors.items() if actor["State"] == "PENDING_CREATION" and not actor["Pid"]}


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
    """Make Ray read the visible devices again. It notes them as it is imported, and numbers GPUs by them."""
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
