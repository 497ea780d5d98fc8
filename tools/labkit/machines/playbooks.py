"""Running the playbooks against the lab's machines."""

from __future__ import annotations

import collections
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.machines.lab import Machines

CHECKOUT = Path(__file__).resolve().parents[3]


@dataclass(frozen=True)
class PlaybookRun:
    code: int
    output: str
    # By address. Every module is one ssh command, whoever delegated it.
    module_runs: dict[str, int]

    @property
    def changed(self) -> dict[str, int]:
        recap = re.findall(r"^(\S+)\s+: ok=\d+\s+changed=(\d+)", self.output, re.MULTILINE)
        return {host: int(count) for host, count in recap if int(count)}


def playbook_command(machines: Machines, *arguments: str, checkout: Path = CHECKOUT, **variables: Any) -> list[str]:
    # ssh itself counts, so that nothing which Ansible sends can be missed.
    counter = machines.folder / "counting-ssh"
    counter.write_text(f'#!/bin/sh\necho "$*" >> {machines.folder}/ssh.log\nexec ssh "$@"\n')
    counter.chmod(0o755)
    settings = [f"ANSIBLE_SSH_EXECUTABLE={counter}", "ANSIBLE_NOCOLOR=1", "LC_ALL=C.UTF-8"]
    program = str(Path(sys.executable).with_name("ansible-playbook"))
    return machines.command([*settings, program, *arguments, f"--extra-vars={json.dumps(variables)}"], cwd=checkout)


def run_playbook(machines: Machines, *arguments: str, **variables: Any) -> PlaybookRun:
    log = machines.folder / "ssh.log"
    log.write_text("")
    done = subprocess.run(
        playbook_command(machines, *arguments, **variables),
        env={name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    runs = re.findall(r" (10\.77\.0\.\d+) /bin/sh -c .*python", log.read_text())
    return PlaybookRun(done.returncode, done.stdout, dict(collections.Counter(runs)))
