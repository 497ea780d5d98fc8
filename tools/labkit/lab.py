"""Bringing a lab up, running commands in it, and taking it down."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from labkit.hosts import UNSHARE
from labkit.layout import LOGIN, Layout

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_START_TIMEOUT_S = 60


class LabError(Exception):
    pass


def why_unavailable() -> str | None:
    if missing := [program for program in _PROGRAMS if not shutil.which(program, path=_SYSTEM_PATH)]:
        return f"the lab needs {', '.join(missing)}: apt-get install munge slurmctld slurmd slurm-client iproute2"
    if os.geteuid():
        return "the lab needs root: run this with sudo"
    trial = subprocess.run([*UNSHARE, "--net", "true"], capture_output=True, text=True)
    return f"the lab cannot make namespaces here: {trial.stderr.strip()}" if trial.returncode else None


class Lab:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, **shape: int) -> Iterator[Lab]:
        lab = cls(Path(tempfile.gettempdir()) / f"rdma-lab-{os.urandom(4).hex()}")
        lab.up(**shape)
        try:
            yield lab
        finally:
            lab.down()

    def up(self, **shape: int) -> None:
        if reason := why_unavailable():
            raise LabError(reason)
        try:
            self.folder.mkdir(mode=0o755)
        except FileExistsError:
            raise LabError(f"{self.folder} exists: take that lab down first, or give another --dir") from None
        layout = Layout(self.folder, **shape)
        layout.write()
        env = {"PATH": _SYSTEM_PATH, "PYTHONPATH": str(Path(__file__).parents[1]), "SLURM_CONF": str(layout.slurm_conf)}
        with open(self.folder / "log/hosts.log", "wb") as log:
            holder = subprocess.Popen(
                [*UNSHARE, "--net", sys.executable, "-m", "labkit.hosts", str(self.folder), LOGIN],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._wait_until_idle(layout, holder)
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        self._check_folder()
        if pid := self._find(LOGIN):
            handle = os.pidfd_open(pid)
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            # Process 1 ends only after every other process of its namespace.
            ended = select.select([handle], [], [], 60)[0]
            os.close(handle)
            if not ended:
                raise LabError(f"process {pid}, the lab's first, did not end")
        shutil.rmtree(self.folder)

    def command(self, command: Sequence[str], host: str = LOGIN, cwd: Path | None = None) -> list[str]:
        """The command line that runs `command` on a lab host."""
        self._check_folder()
        pid = self._find(host)
        if pid is None:
            raise LabError(f"the lab in {self.folder} has no running host {host}")
        enter = ["nsenter", f"--target={pid}", "--net", "--mount", "--uts", "--pid"]
        return [*enter, "env", f"--chdir={cwd or Path.cwd()}", f"SLURM_CONF={self.folder}/slurm.conf", *command]

    def run(self, *command: str, host: str = LOGIN, cwd: Path | None = None, **options: Any) -> str:
        done = subprocess.run(self.command(command, host, cwd), capture_output=True, text=True, **options)
        if done.returncode:
            raise LabError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return str(done.stdout)

    def job_processes(self) -> dict[int, str]:
        """What runs on the nodes besides their own daemons, by its id on this machine."""
        namespaces = {os.readlink(f"/proc/{self._find(node)}/ns/pid") for node in Layout.load(self.folder).node_names}
        found = {}
        for pid, words in _command_lines():
            with contextlib.suppress(OSError):
                ours = os.readlink(f"/proc/{pid}/ns/pid") in namespaces
                if ours and words[0] != "slurmd" and "labkit.hosts" not in words:
                    found[pid] = " ".join(words).strip()
        return found

    def _wait_until_idle(self, layout: Layout, holder: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while holder.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
            # Only then has the login host its own hosts file.
            if (self.folder / "log/slurmctld.log").exists():
                with contextlib.suppress(LabError):
                    if (
                        self.run("sinfo", "-h", "-N", "-p", "lab", "-o", "%T", cwd=Path("/")).split()
                        == ["idle"] * layout.nodes
                    ):
                        return
        logs = [f"{log.name}:\n{log.read_text()[-1500:]}" for log in sorted((self.folder / "log").iterdir())[:4]]
        raise LabError("the lab did not come up\n" + "\n".join(logs))

    def _check_folder(self) -> None:
        marker = self.folder / "lab.json"
        if not marker.exists():
            raise LabError(f"there is no lab in {self.folder}: start one with `tools/lab up`")
        if os.geteuid() or self.folder.lstat().st_uid:
            raise LabError(f"a lab is root's own: use sudo, and a --dir that root made, not {self.folder}")

    def _find(self, host: str) -> int | None:
        """That host's process 1. It is known by our folder, so no stale id is ever signalled."""
        wanted = ["-m", "labkit.hosts", str(self.folder), host]
        return next((pid for pid, words in _command_lines() if words[1:] == wanted), None)


def _command_lines() -> Iterator[tuple[int, list[str]]]:
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if line := (entry / "cmdline").read_bytes():
                yield int(entry.name), os.fsdecode(line).removesuffix("\0").split("\0")
