"""Boots systemd on an overlay of the image, and again when it reboots. Usage: FOLDER NAME [inside]

A container shares this machine's kernel. So it may not set the clock, load modules, or write to sysfs or to any
kernel setting but its own network's.
"""

from __future__ import annotations

import os
import socket
import stat
import subprocess
import sys
import uuid
from pathlib import Path

from labkit.enclosure import UNSHARE, LabError, run
from labkit.machines.plan import Plan

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DENIED = "-sys_time,-sys_module,-sys_rawio,-syslog,-audit_control,-audit_read,-mknod"


def cgroup_of(plan: Plan) -> Path:
    """Below our own, so that whatever limits us limits the lab."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    top = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    if top is None:
        raise LabError("containers need a cgroup2 file system")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    return Path(top, own, plan.cgroup_name)


def remove_cgroups(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)


def _boot_for_ever(plan: Plan, name: str) -> None:
    top = Path((plan.folder / "cgroup").read_text()) / name
    for part in ("upper", "work", "root"):
        (plan.folder / name / part).mkdir(parents=True)
    while True:
        top.mkdir(parents=True)
        inside = [sys.executable, "-m", __spec__.name, str(plan.folder), name, "inside"]
        join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(top / "cgroup.procs")]
        ended = subprocess.run([*join, *UNSHARE, "--ipc", "--cgroup", *inside])
        remove_cgroups(top)
        # The kernel ends a process 1 that reboots with SIGHUP.
        if ended.returncode != -1:
            return


def _become_systemd(plan: Plan, name: str) -> None:
    os.chdir(plan.folder / name)
    layers = f"lowerdir=../stand_ins:{plan.image}/root,upperdir=upper,workdir=work"
    run("mount", "-t", "overlay", "-o", layers, "overlay", "root")
    os.chdir("root")
    socket.sethostname(name)
    for kind, place in [("proc", "proc"), ("tmpfs", "run"), ("tmpfs", "dev")]:
        run("mount", "-t", kind, *(["-o", "mode=755"] if kind == "tmpfs" else []), kind, place)
    run("mount", "-t", "sysfs", "-o", "ro", "sysfs", "sys")
    run("mount", "-t", "cgroup2", "cgroup2", "sys/fs/cgroup")
    run("mount", "--bind", "proc/sys/net", "proc/sys/net")
    run("mount", "--rbind", "proc/sys", "proc/sys")
    run("mount", "-o", "remount,bind,ro", "proc/sys")
    Path("run/boot_id").write_text(f"{uuid.uuid4()}\n")
    run("mount", "--bind", "run/boot_id", "proc/sys/kernel/random/boot_id")
    for device in _DEVICES:
        os.mknod(f"dev/{device}", stat.S_IFCHR, os.stat(f"/dev/{device}").st_rdev)
        os.chmod(f"dev/{device}", 0o666)
    os.mkdir("dev/pts")
    run("mount", "-t", "devpts", "-o", "newinstance,ptmxmode=666,mode=620,gid=5", "devpts", "dev/pts")
    os.symlink("pts/ptmx", "dev/ptmx")
    run("pivot_root", ".", "mnt")
    run("umount", "--lazy", "/mnt")
    os.execvpe("setpriv", ["setpriv", f"--bounding-set={_DENIED}", "/sbin/init"], {"container": "lab"})


if __name__ == "__main__":
    (_become_systemd if sys.argv[3:] else _boot_for_ever)(Plan.load(Path(sys.argv[1])), sys.argv[2])
