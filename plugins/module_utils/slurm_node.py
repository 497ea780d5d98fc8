"""The Slurm that runs on this host, wherever the site has installed it, and this node as it sees it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from .rdma_launch.errors import LaunchError
from .rdma_launch.host.system import Result, attempt, environment, real_user, run, steps_run_here
from .rdma_launch.util.files import read

REASON = "rdma-launch maintenance"
UNVERIFIED = "rdma-launch verification"
_BUSY = ("ALLOCATED", "MIXED", "COMPLETING")
_USUAL_FOLDERS = ("/usr/bin", "/bin", "/usr/local/bin")


@dataclass(frozen=True)
class NodeState:
    flags: frozenset[str]
    reason: str
    allocated_cpus: int

    @classmethod
    def parse(cls, text: str) -> NodeState:
        state, cpus = re.search(r"\bState=(\S+)", text), re.search(r"\bCPUAlloc=([0-9]+)", text)
        reason = re.search(r"^\s*Reason=(.*?)(?: \[[^\[\]]*\])?$", text, re.MULTILINE)
        flags = {*re.findall(r"[A-Z_]+", state[1]), *(["NOT_RESPONDING"] if "*" in state[1] else [])} if state else ()
        return cls(frozenset(flags), reason[1] if reason else "", int(cpus[1]) if cpus else 0)

    @property
    def out_of_service(self) -> bool:
        return bool(self.flags & {"DRAIN", "DOWN", "FAIL"})

    @property
    def in_maintenance(self) -> bool:
        return self.out_of_service and self.reason.startswith(REASON)

    @property
    def unverified(self) -> bool:
        return "DRAIN" in self.flags and self.reason.startswith(UNVERIFIED)

    @property
    def busy(self) -> bool:
        return self.allocated_cpus > 0 or not self.flags.isdisjoint(_BUSY)


def daemon(name: str) -> int | None:
    """Find the process of slurmd or slurmctld. Anyone can name a process so: only systemd's word counts, or root's."""
    if pid := int(attempt(["systemctl", "show", "--property=MainPID", "--value", name]).stdout or 0):
        return pid
    for pid in sorted(int(it) for it in os.listdir("/proc") if it.isdigit()):
        # One in a container belongs to another cluster.
        with contextlib.suppress(OSError):
            named = read(Path(f"/proc/{pid}/comm")) == name and real_user(pid) == 0
            if named and os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"):
                return pid
    return None


def runs_slurmd() -> bool:
    return daemon("slurmd") is not None or steps_run_here()


@functools.cache
def slurm_environment() -> dict[str, str]:
    """Give the variables with which Slurm's commands match the daemon that runs here. A packaged one needs none."""
    pid = daemon("slurmd") or daemon("slurmctld")
    with contextlib.suppress(OSError):
        return environment_of(Path(f"/proc/{pid}")) if pid else {}
    return {}


def environment_of(process: Path) -> dict[str, str]:
    words, variables = (os.fsdecode((process / name).read_bytes()) for name in ("cmdline", "environ"))
    found = dict(re.findall(r"(?:^|\0)(SLURM_CONF|LD_LIBRARY_PATH)=([^\0]+)", variables))
    if named := re.search(r"\0-[A-Za-z]*?f\0?(/[^\0]+)", words):
        found["SLURM_CONF"] = named[1]
    commands = Path(os.readlink(process / "exe")).parents[1] / "bin"
    if (commands / "scontrol").exists() and str(commands) not in _USUAL_FOLDERS:
        found["PATH"] = f"{commands}:/usr/bin:/bin"
    return found


def ask(*command: str) -> Result:
    """Run one of Slurm's commands."""
    return attempt(command, env=_variables())


def update(*fields: str) -> None:
    run("scontrol", "update", *fields, env=_variables())


def _variables() -> dict[str, str]:
    found = slurm_environment()
    return {**found, "PATH": ":".join(filter(None, [found.get("PATH"), environment()["PATH"]]))}


def node_state(name: str, patience_s: float = 0) -> NodeState | None:
    """Return None for a node that the controller does not know."""
    deadline = time.monotonic() + patience_s
    while (result := ask("scontrol", "show", "node", name)).code:
        if f"Node {name} not found" in result.stdout + result.stderr:
            return None
        if time.monotonic() > deadline:
            fix = "Check slurmctld and munge. If scontrol is not beside slurmd, give its PATH in `health_environment`."
            raise LaunchError.of(f"cannot ask Slurm about {name}: {result.ending}", fix)
        time.sleep(2)
    return NodeState.parse(result.stdout)
