"""Has the Pythons that vLLM starts forked too. It starts them one after another, and each would import all of it."""

from __future__ import annotations

import os
import sys
import traceback
from multiprocessing import spawn
from typing import Any

from rdma_launch.preload.relay import SPAWNED

_REGISTRY = "vllm.model_executor.models.registry"


def start_through(relay: str) -> None:
    """Puts the relay in front of vLLM's engine, its workers, and the process in which it inspects a model."""
    command_line = spawn.get_command_line

    def through_the_relay(**options: Any) -> list[Any]:
        python, *arguments = command_line(**options)
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        # To bind a worker to a NUMA node, vLLM puts a script of its own in Python's place.
        if os.fsdecode(python) == sys.executable and any(name.startswith("vllm.") for name in callers):
            # The options before -c came from the environment, which the relay hands on.
            return [python, relay, SPAWNED, *arguments[arguments.index("-c") :]]
        return [python, *arguments]

    spawn.get_command_line = through_the_relay
    command = getattr(sys.modules.get(_REGISTRY), "_SUBPROCESS_COMMAND", None)
    if command == [sys.executable, "-m", _REGISTRY]:
        command[1:1] = [relay, SPAWNED]
