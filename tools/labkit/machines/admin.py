"""Process 1 of the admin host, which has the switches and the mirror. Usage: python -m labkit.machines.admin FOLDER"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from pathlib import Path

from labkit.enclosure import ip, run
from labkit.machines.plan import ADMIN_ADDRESS, INTERFACES, MIRROR_URL, Plan

_SWITCH_MTU = 9216


def main(folder: str) -> None:
    plan = Plan.load(Path(folder))
    socket.sethostname("admin")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    commands = ["link set lo up"]
    for interface in INTERFACES:
        commands += [f"link add switch-{interface} up mtu {_SWITCH_MTU} type bridge"]
    ip([*commands, f"address add {ADMIN_ADDRESS}/24 dev switch-eth0"])
    (plan.folder / "mirror").mkdir()
    for part in ("debs", "wheels"):
        (plan.folder / "mirror" / part).symlink_to(Path(plan.image, "mirror", part))
    server = ["http.server", "--bind", ADMIN_ADDRESS, MIRROR_URL.rpartition(":")[2]]
    _start(plan, "mirror", [sys.executable, "-m", *server], plan.folder / "mirror")
    for name in plan.names:
        _start(plan, name, _guest(plan, name) if plan.kind == "guests" else _container(plan, name), plan.folder)
    while True:
        os.wait()


def _start(plan: Plan, name: str, command: list[str], cwd: Path) -> None:
    with open(plan.folder / f"log/{name}.log", "wb") as log:
        subprocess.Popen(command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _plug(name: str) -> list[str]:
    return [f"link set {name}-{nic} mtu {_SWITCH_MTU} master switch-{nic} up" for nic in INTERFACES]


def _guest(plan: Plan, name: str) -> list[str]:
    boot = Path(plan.image, "boot")
    ip([*(f"tuntap add {name}-{nic} mode tap" for nic in INTERFACES), *_plug(name)])
    run("qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", boot / "disk.raw", plan.folder / f"{name}.qcow2")
    # With randomised addresses, QEMU would translate every program anew for each process.
    options = f"console=ttyS0 quiet net.ifnames=0 mitigations=off norandmaps no_timer_check systemd.hostname={name}"
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", "stdio", "-m", "2048"]
    command += ["-accel", "tcg", "-device", "virtio-rng-pci"]
    command += ["-kernel", f"{boot}/kernel", "-initrd", f"{boot}/initrd", "-append", options]
    command += ["-drive", f"file={name}.qcow2,if=virtio,cache=unsafe"]
    for index, nic in enumerate(INTERFACES):
        command += ["-netdev", f"tap,id={nic},ifname={name}-{nic},script=no,downscript=no"]
        command += ["-device", f"virtio-net-pci,netdev={nic},romfile=,mac=52:54:00:00:0{index}:{int(name[1:]):02x}"]
    return command


def _container(plan: Plan, name: str) -> list[str]:
    links = [f"link add {name}-{nic} type veth peer name {nic} netns {name}" for nic in INTERFACES]
    ip([f"netns add {name}", *links, *_plug(name)])
    return [
        "nsenter",
        f"--net=/run/netns/{name}",
        sys.executable,
        "-m",
        "labkit.machines.container",
        str(plan.folder),
        name,
    ]


if __name__ == "__main__":
    main(*sys.argv[1:])
