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
from rdma_launch.agent.ray import private
from rdma_launch.protocol import Release, next_order

REGISTERED = b"rdma-launch: this node is registered with Ray\n"

_POLL_S = 0.02
_job_env = dict(os.environ)
_private_home = _relay = ""


def main() -> None:
    """Import Ray, and run `ray start` once the agent releases it."""
    global _private_home, _relay
    _private_home, _relay, *options = sys.argv[1:]
    gc.disable()  # This process only imports, starts others and ends.
    try:
        cli = private.import_command_line()
    except ImportError as error:
        sys.exit(f"{sys.executable} cannot import Ray ({error}). Set `python` to an environment that has it.")
    private.spare_the_raylet_its_wait(_tell)
    if private.has_start_hook():
        os.environ[private.START_HOOK] = f"{__name__}.before_start"
    else:
        _tell("this Ray has no hook in `ray start`, so its workers start without preloading")
        _wait_for_release()
    cli(["start", *options], prog_name="ray")


def _wait_for_release() -> None:
    """Wait for the preflight and, on a worker, for the head's start. Going on sooner meets Ray's retries."""
    for name, value in next_order(Release).env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _tell(text: str) -> None:
    os.write(1, f"{NOTICE}{text}\n".encode(errors="replace"))


def before_start(params: Any, head: bool) -> None:
    """Wait for the agent, and adjust Ray's parameters. Ray calls this before it starts any process."""
    del os.environ[private.START_HOOK]
    _wait_for_release()
    if site_hook := _job_env.get(private.START_HOOK):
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
        address = os.environ["RAY_ADDRESS"]
        host, _, port = address.rpartition(":")
        while not _accepts(host, int(port)):
            time.sleep(_POLL_S)
        registered = private.node_names_at(address)
        while params.node_name not in registered():
            time.sleep(_POLL_S)
        os.write(1, REGISTERED)


def _accepts(host: str, port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((host, port)) == 0
