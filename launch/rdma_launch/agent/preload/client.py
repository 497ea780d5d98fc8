"""This node's preloading process: its start, and what it has to say."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from rdma_launch.agent.children import Children
from rdma_launch.agent.preload import NOTICE, SERVING, VERLS_LIBRARIES, VERLS_OTHER_LIBRARIES, VLLM
from rdma_launch.agent.scratch import Scratch
from rdma_launch.kit import helper_command
from rdma_launch.plan import Plan
from rdma_launch.protocol import Link, Notice
from rdma_launch.run.folder import PRELOAD_LOG
from rdma_launch.util.processes import describe_exit

# With fewer, the imports wait for Ray's start, which they would slow.
_CPUS_TO_SHARE_WITH_RAY = 4


def relay_of(scratch: Scratch) -> Path:
    return scratch.path / "preload/relay.py"


def libraries_for(plan: Plan) -> list[tuple[str, ...]]:
    """Returns the modules to preload, in groups."""
    return [VERLS_LIBRARIES, VERLS_OTHER_LIBRARIES, *(VLLM if plan.uses_vllm else ())]


class Preloading:
    """Starts the server, and passes on its log and its warnings."""

    def __init__(self, plan: Plan, scratch: Scratch, env: Mapping[str, str], children: Children, link: Link) -> None:
        self._link = link
        self._unfinished = b""
        self._told: set[str] = set()
        # After an unfit module, another process takes over from the one that we started.
        self._serving: int | None = None
        relay = relay_of(scratch)
        relay.parent.mkdir(mode=0o700)
        shutil.copyfile(scratch.kit / "rdma_launch/agent/preload/relay.py", relay)
        command = helper_command(sys.executable, scratch.kit, "rdma_launch.agent.preload.server")
        # Ray can rename a worker for `ps` only while the first variable is untouched.
        env = {"PATH": os.defpath, **env}
        program = plan.command[2] if plan.command[1] == "-m" else plan.command[1]
        groups = map(",".join, libraries_for(plan))
        self._server = children.start([*command, str(relay.parent), program, *groups], env, self._on_output)
        if len(os.sched_getaffinity(0)) >= _CPUS_TO_SHARE_WITH_RAY:
            self.begin()

    def begin(self) -> None:
        self._server.close_input()

    def on_exit(self, pid: int, code: int) -> None:
        if pid in (self._server.process.pid, self._serving) and code:
            self._tell(f"the preloading process {describe_exit(code)}, so processes start without it")

    def _on_output(self, data: bytes) -> None:
        self._link.send_log(PRELOAD_LOG, data)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            if text := line.decode(errors="replace").partition(NOTICE)[2]:
                self._tell(text)
            elif serving := re.search(rf"{SERVING}([0-9]+)$".encode(), line):
                self._serving = int(serving[1])

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._link.send(Notice(text))
