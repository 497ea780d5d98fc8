"""Locked memory, GPUs and Slurm."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ..drivers.gpu import has_nvswitch, loaded_version
from ..rdma_launch.causes import FABRIC_MANAGER_DOWN, MEMLOCK_LIMIT
from ..rdma_launch.errors import LaunchError
from ..rdma_launch.findings import Finding
from ..rdma_launch.host.system import attempt
from ..rdma_launch.util.files import read
from ..services import show
from ..slurm_node import ask, daemon, node_state


def memlock_findings() -> Iterator[Finding]:
    # Through PAM, as a login goes. Our own connection may be older than the setting.
    login = attempt(["su", "--shell=/bin/sh", "--command=ulimit -l", "nobody"], cwd=Path("/")).stdout.strip()
    if login.isdigit():
        fix = "Run site.yml, and look for a later file in /etc/security/limits.d."
        yield Finding(f"A login may lock only {login} KiB.", fix, id=MEMLOCK_LIMIT)
    pid = daemon("slurmd")
    if pid is None:
        return
    if limit := re.search(r"Max locked memory\s+([0-9]+)", read(Path(f"/proc/{pid}/limits")) or ""):
        fix = "Run site.yml, which sets LimitMEMLOCK=infinity, and restart slurmd."
        yield Finding(f"slurmd may lock only {int(limit[1]) // 1024} KiB.", fix, id=MEMLOCK_LIMIT)
    settings = dict(re.findall(r"^(Propagate\w+)\s*= (.*)", ask("scontrol", "show", "config").stdout, re.MULTILINE))
    passed_on, excepted = settings.get("PropagateResourceLimits", ""), settings.get("PropagateResourceLimitsExcept", "")
    if re.search("ALL|MEMLOCK", passed_on) or (
        excepted not in ("", "(null)") and not re.search("ALL|MEMLOCK", excepted)
    ):
        fix = "Set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf."
        yield Finding(
            "Jobs inherit the memlock limit of the shell that submits them.",
            fix,
            id="memlock-propagated",
            severity="warning",
        )


def gpu_findings(on_bus: int, expected: int | None, wanted_version: str | None, root: Path) -> Iterator[Finding]:
    if expected is not None and on_bus != expected:
        fix = "Look in dmesg for Xid 79, and power-cycle the node; or correct `rdma_gpus_per_node`."
        yield Finding(f"The PCI bus has {on_bus} GPUs, expected {expected}.", fix, id="gpu-count")
    if not on_bus:
        return
    loaded = loaded_version(root)
    if not loaded or (wanted_version and loaded != wanted_version):
        message = f"The loaded GPU driver is {loaded or 'none'}, expected {wanted_version or 'one'}."
        yield Finding(message, "Set `gpu_driver_version` and run site.yml; a reboot may be due.", id="gpu-driver")
        return
    listing = attempt(["nvidia-smi", "-L"])
    if (working := len(re.findall(r"^GPU [0-9]+:", listing.stdout, re.MULTILINE))) != on_bus:
        message = f"nvidia-smi shows {working} of {on_bus} GPUs. {listing.ending[-200:] if listing.code else ''}"
        yield Finding(message.strip(), "Look in dmesg for an Xid; reset or replace the GPU.", id="gpu-count")
    if has_nvswitch(root):
        version = re.search(r"[0-9]+\.[0-9.]+[0-9]", attempt(["nv-fabricmanager", "--version"]).stdout)
        state = show(["nvidia-fabricmanager"])[0]["ActiveState"]
        if not version or version[0] != loaded or state != "active":
            message = f"Fabric Manager {version[0] if version else '(none)'} is {state}; the driver is {loaded}."
            yield Finding(message, "Run it at the driver's version: run site.yml.", id=FABRIC_MANAGER_DOWN)


def slurm_findings(name: str, admitting: bool) -> Iterator[Finding]:
    try:
        state = node_state(name)
    except LaunchError as error:
        yield Finding(error.problems[0].message, error.problems[0].fix, id="slurm-unreachable")
        return
    if state is None:
        yield Finding(f"Slurm does not know {name}.", "Run site.yml.", id="slurm-node")
    elif state.flags & {"NOT_RESPONDING", "UNKNOWN", "INVALID_REG"}:
        message = f"Slurm shows {name} as {'+'.join(sorted(state.flags))}. {state.reason}".strip()
        yield Finding(message, "See `journalctl -u slurmd`; check the firewall and the clocks.", id="slurm-node")
    elif state.out_of_service and not (state.unverified and admitting):
        ours = state.in_maintenance or state.unverified
        fix = "Run site.yml to finish." if ours else f"When it is fit: scontrol update NodeName={name} State=RESUME"
        yield Finding(f"Slurm keeps jobs off it: {state.reason}.", fix, id="slurm-drained", severity="warning")
