"""`ray start`, in a process of its own, with one hook. Usage: PRIVATE_HOME RELAY [ray start's options]."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import site
import socket
import sys
import threading
import time
from typing import Any

from rdma_launch.agent.preload import NOTICE
from rdma_launch.agent.preload.relay import rays_own_script
from rdma_launch.kit import orders

REGISTERED = b"rdma-launch: this node is registered with Ray\n"

_HOOK_VARIABLE = "RAY_START_HOOK"
_COMMAND_LINE = "ray.scripts.scripts"
# Ray's command line loads these if it can. They are half of its import time, and `start` needs none.
_OTHER_COMMANDS = ("ray.serve.scripts", "ray.dashboard.modules.job.cli", "ray.util.state.state_cli")
_POLL_S = 0.02
_job_env = dict(os.environ)
_private_home = _relay = ""


def main() -> None:
    global _private_home, _relay
    _private_home, _relay, *options = sys.argv[1:]
    gc.disable()  # This process only imports, starts others and ends.
    try:
        cli = _import_command_line()
    except ImportError as error:
        sys.exit(f"{sys.executable} cannot import Ray ({error}). Set `python` to an environment that has it.")
    _spare_the_raylet_its_wait()
    if getattr(sys.modules.get("ray._private.ray_constants"), _HOOK_VARIABLE, None) == _HOOK_VARIABLE:
        os.environ[_HOOK_VARIABLE] = f"{__name__}.before_start"
    else:
        _tell("this Ray has no hook in `ray start`, so its workers start without preloading")
        _wait_for_release()
    cli(["start", *options], prog_name="ray")


def _import_command_line() -> Any:
    sys.modules.update(dict.fromkeys(_OTHER_COMMANDS))  # type: ignore[arg-type]
    try:
        return importlib.import_module(_COMMAND_LINE).cli
    except ImportError:  # This Ray may insist on them.
        for name in _OTHER_COMMANDS:
            del sys.modules[name]
        return importlib.import_module(_COMMAND_LINE).cli


def _spare_the_raylet_its_wait() -> None:
    """The raylet aborts unless its dashboard agent names its HTTP port within 15 s, and has no setting for that.

    A busy node or a cold file server takes longer. We chose that port, so we name it first.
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
            _tell(f"this Ray's raylet keeps its own limit of 15 s for its dashboard agent ({error!r})")
        return start_raylet(node, *args, **options)

    Node.start_raylet = name_the_port_first


def _wait_for_release() -> None:
    """The import overlapped the preflight and, on a worker, the head's start. Going on sooner meets Ray's retries."""
    for name, value in next(orders())["env"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _tell(text: str) -> None:
    os.write(1, f"{NOTICE}{text}\n".encode(errors="replace"))


def before_start(params: Any, head: bool) -> None:
    """Ray calls this once it is imported, and before it starts any process."""
    del os.environ[_HOOK_VARIABLE]
    _wait_for_release()
    if site_hook := _job_env.get(_HOOK_VARIABLE):
        module, _, function = site_hook.rpartition(".")
        getattr(importlib.import_module(module), function)(params, head)
    params.ray_client_server_port = None
    # Unless the site has its own way to start workers, or this Ray has another.
    if _relay and getattr(params, "setup_worker_path", "") is None and os.path.exists(rays_own_script()):
        params.setup_worker_path = _relay
    if head and hasattr(params, "env_vars"):
        # Only Ray's own services get the private home: the raylet hands the real one to the workers.
        params.env_vars = {**(params.env_vars or {}), "HOME": os.path.expanduser("~")}
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=_private_home)
    threading.Thread(target=_announce_registration, args=[params], daemon=True).start()


def _announce_registration(params: Any) -> None:
    """Ray itself looks once a second. Should this way fail, the agent waits for `ray start` to end."""
    with contextlib.suppress(Exception):
        from ray._raylet import GcsClient

        address = os.environ["RAY_ADDRESS"]
        host, _, port = address.rpartition(":")
        while not _accepts(host, int(port)):
            time.sleep(_POLL_S)
        client = GcsClient(address=address)
        while not any(node.node_name == params.node_name for node in client.get_all_node_info(timeout=5).values()):
            time.sleep(_POLL_S)
        os.write(1, REGISTERED)


def _accepts(host: str, port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((host, port)) == 0
