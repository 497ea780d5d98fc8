"""Runs programs, keeps state and finds Slurm's steps, as root on a node."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import LaunchError
from ..util.files import read
from ..util.strict_json import dumps

STATE = Path("/var/lib/rdma-launch")
RUN = Path("/run")
TIMED_OUT = 124
NOT_FOUND = 127
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# With cgroup v2 there is always one slurmstepd that has no job id in its title.
_TITLE = re.compile(r"slurmstepd: \[([0-9]+)\.(\w+)")


@dataclass(frozen=True)
class Change:
    """Describes one difference from the policy, and how to remove it."""

    what: str
    found: str
    wanted: str
    apply: Callable[[], object]
    # It may bounce a link or cut a connection.
    disruptive: bool = False

    def __str__(self) -> str:
        return f"{self.what} is {self.found}, not {self.wanted}"


@dataclass(frozen=True)
class Result:
    """Holds a program's exit code and output."""

    code: int
    stdout: str
    stderr: str

    @property
    def ending(self) -> str:
        return "\n".join([*self.stdout.strip().splitlines()[-10:], *self.stderr.strip().splitlines()[-10:]])


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the environment for a program that we run: with the system's folders on the PATH, and in English."""
    path = f"{os.environ.get('PATH') or '/usr/bin'}:{_SYSTEM_PATH}"
    return {**os.environ, "PATH": path, "LC_ALL": "C", **(extra or {})}


def has(program: str) -> bool:
    """Say whether this program is installed."""
    return shutil.which(program, path=environment()["PATH"]) is not None


def attempt(
    command: Sequence[str],
    timeout_s: float = 120,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
) -> Result:
    """Run a program, and return its result also if it fails, is missing or takes too long."""
    try:
        done = subprocess.run(
            command, env=environment(env), cwd=cwd, input=stdin.encode(), capture_output=True, timeout=timeout_s
        )
    except FileNotFoundError:
        return Result(NOT_FOUND, "", f"{command[0]} is not installed")
    except subprocess.TimeoutExpired as late:
        return Result(TIMED_OUT, (late.stdout or b"").decode(errors="replace"), f"no answer in {timeout_s:g} s")
    return Result(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def run(*command: str, fix: str = "", shown_as: str = "", **options: Any) -> str:
    """Run a program and return its output. If it fails, raise an error with the end of what it printed."""
    result = attempt(command, **options)
    if result.code:
        raise LaunchError.of(f"`{shown_as or shlex.join(command)}` exited with {result.code}:\n{result.ending}", fix)
    return result.stdout


def replace_file(path: Path, data: bytes, mode: int = 0o644, owner: tuple[int, int] | None = None) -> None:
    """Write a file so that a reader, or a crash, finds the old one or the new one and never a part."""
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}.rdma-launch")
    partial.unlink(missing_ok=True)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        if owner:
            os.fchown(file.fileno(), *owner)
        os.fchmod(file.fileno(), mode)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def make_folder(path: Path) -> None:
    """Make a folder and those above it, readable by all whatever root's umask."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def load_state(name: str) -> dict[str, Any]:
    """Return the state that this node has stored under a name, or an empty one."""
    try:
        return dict(json.loads((STATE / f"{name}.json").read_text()))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise LaunchError.of(f"{STATE / name}.json is damaged: {error}", "Mend or remove it.") from None


def save_state(name: str, state: Mapping[str, Any]) -> None:
    """Store a state under a name. An empty one leaves no file."""
    if state:
        replace_file(STATE / f"{name}.json", dumps(state, indent=2, sort_keys=True).encode() + b"\n")
    else:
        (STATE / f"{name}.json").unlink(missing_ok=True)


@contextlib.contextmanager
def locked(name: str, patience_s: float | None = None) -> Iterator[None]:
    """Hold a node-wide lock for the block. Wait for it for ever, or for `patience_s`."""
    deadline = time.monotonic() + (patience_s or 0)
    with open(os.open(RUN / f"rdma-launch-{name}.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if patience_s is None else fcntl.LOCK_NB))
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise LaunchError.of(f"another process still holds {RUN}/rdma-launch-{name}.lock") from None
                time.sleep(0.02)
        yield


def step_of(pid: int) -> tuple[str, str] | None:
    """Return the job's id and the step's, if this process is a step's slurmstepd.

    Anyone can give a process that name and title, even a setuid program. Only Slurm runs the real one as root.
    """
    with contextlib.suppress(OSError):
        # Debian's is slurmstepd-wlm, and after an upgrade the kernel adds "(deleted)".
        if real_user(pid) == 0 and Path(os.readlink(f"/proc/{pid}/exe")).name.startswith("slurmstepd"):
            title = _TITLE.match(read(Path(f"/proc/{pid}/cmdline")) or "")
            return (title[1], title[2]) if title else None
    return None


def steps_run_here() -> bool:
    """Say whether any Slurm job has a step on this node, without asking the controller."""
    return any(step_of(int(pid)) for pid in os.listdir("/proc") if pid.isdigit())


def real_user(pid: int) -> int | None:
    """Return a process's real user id, or None once it has gone."""
    found = re.search(r"\nUid:\t([0-9]+)", read(Path(f"/proc/{pid}/status")) or "")
    return int(found[1]) if found else None
