"""The agent's parent. Whichever of the two is killed, the other ends the job's processes."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import traceback
from dataclasses import replace
from typing import Any

from rdma_launch.agent.scratch import CompilerCache, Scratch, remove_abandoned_caches, remove_noted
from rdma_launch.errors import LaunchError
from rdma_launch.util import processes


def main(config: dict[str, Any], kit: str) -> int:
    """Make the node's temp folder, fork the agent, and clean up after it however it ends."""
    # Held back until there is a handler, so that an early cancel leaves no folder behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
    try:
        scratch = Scratch.create(os.environ)
    except LaunchError as error:
        print(error, file=sys.stderr)
        return 1
    if cache := CompilerCache.claim(scratch.path.parent, config["plan"]["run_dir"]):
        scratch = replace(scratch, kept_cache=cache.path)
    processes.adopt_orphans()
    agent = os.fork()
    try:
        return _wait_for(agent) if agent else _run_agent(config, scratch, kit)
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        processes.kill_descendants()
        with contextlib.suppress(OSError):
            remove_noted(scratch.shared_memory)
            if cache:
                cache.release()
        scratch.remove()


def _run_agent(config: dict[str, Any], scratch: Scratch, kit: str) -> int:
    # The imports come after the fork, to keep the keeper small.
    import zipfile

    processes.adopt_orphans()
    processes.signal_when_parent_dies(signal.SIGTERM)
    processes.in_background(remove_abandoned_caches, scratch.path.parent)
    with zipfile.ZipFile(kit) as archive:
        archive.extractall(scratch.kit)
    # From a zip file, Python compiles each module twice, and keeps no bytecode for the helpers.
    for package in ("rdma_launch", "rdma_launch.agent", "rdma_launch.util"):
        sys.modules[package].__path__.insert(0, str(scratch.kit.joinpath(*package.split("."))))
    from rdma_launch.agent.agent import Agent
    from rdma_launch.plan import AgentConfig
    from rdma_launch.util.strict_json import decode

    return Agent(decode(AgentConfig, config), scratch).run()


def _wait_for(agent: int) -> int:
    def forward(number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(agent, number)

    for number in processes.STOP_SIGNALS:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
    return 1 if os.waitpid(agent, 0)[1] else 0
