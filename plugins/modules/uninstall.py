from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..module_utils.ledger import BACKUPS, CONSENT, KIT, MUNGE_KEY, SLURM_CONF, Ledger, edited, folder, our_part
from ..module_utils.managed_files import removal
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.packages.manager import package_manager
from ..module_utils.packages.sources import Sources
from ..module_utils.rdma_launch.host.system import STATE, Change, attempt, run
from ..module_utils.rdma_launch.util.files import entries
from ..module_utils.services import show, systemctl

DOCUMENTATION = """
module: uninstall
short_description: Undo what the ledger lists, and remove the kit
description:
  - Internal to the roles. The health check, the rails and the firewall are taken away by their own modules first.
  - Accounts stay, and so do NVIDIA's drivers with what loads and holds them, and whatever a service has stored.
author: rdma-launch
"""
OPTIONS = {
    # Whether the site has made the Slurm that the roles set up its own, with `slurm_enabled: false`.
    "slurm_stays": {"type": "bool", "default": False},
    "packages": {"type": "bool", "default": True},
    # Whether to remove the cluster's munge key even where the host had it before the roles came.
    "expel": {"type": "bool", "default": False},
}
# Purging their packages would delete job records, logs, metrics, or settings that the site has added since.
_COMPONENTS_WITH_DATA = (
    "slurm",
    "accounting-database",
    "prometheus",
    "grafana-package",
    "nfs-server",
    "time",
    "opensm",
)
_OF_THE_GPU_DRIVER = ("rdma-launch-gpu.conf", "rdma-launch-peermem.conf")
_COMPONENTS_OF_SLURM = ("epel", "time", "munge", "accounting-database", "slurm")
_OF_SLURM = re.compile(r"^slurm|/(slurm|gres|cgroup)\.conf$|/slurm-|slurmdbd|munge|mariadb|\.cnf$|chrony|^/etc/hosts$")
# What must read a file of ours again once it is gone.
_READERS = {
    "/etc/chrony/chrony.conf": ["systemctl", "try-restart", "chrony"],
    "/etc/chrony.conf": ["systemctl", "try-restart", "chronyd"],
    "/etc/exports.d/rdma-launch.exports": ["exportfs", "-ra"],
    MUNGE_KEY: ["systemctl", "try-restart", "munge"],
}
# Mounts first: one that is in use stops the run before Slurm has gone. munge last, since the others use it.
_STOP_ORDER = (".mount", "slurmd", "slurmctld", "slurmdbd", "")


def _hand_over_slurm(ledger: Ledger) -> None:
    """Forget Slurm, with the names and the clock that it needs."""
    if SLURM_CONF in ledger.files:
        ledger.files = {path: it for path, it in ledger.files.items() if not _OF_SLURM.search(path)}
        ledger.services = {name: it for name, it in ledger.services.items() if not _OF_SLURM.search(name)}
        ledger.packages = {name: it for name, it in ledger.packages.items() if it not in _COMPONENTS_OF_SLURM}
        ledger.folders = [path for path in ledger.folders if "slurm" not in path]


def _stop_services(ledger: Ledger) -> Iterator[Change]:
    names = sorted(ledger.services, key=lambda name: list(map(name.endswith, _STOP_ORDER)).index(True))
    for name, unit in zip(names, show(names)):
        found = ledger.services[name]
        if name.startswith("nvidia-"):
            continue
        if unit["ActiveState"] not in ("inactive", "failed") and not found["active"]:
            yield Change(name, "running", "stopped", partial(systemctl, name, "stop"))
        if unit.get("UnitFileState") == "enabled" and not found["enabled"]:
            yield Change(f"{name} at boot", "enabled", "disabled", partial(systemctl, name, "disable"))


def _restart_services(ledger: Ledger) -> Iterator[Change]:
    for (name, found), unit in zip(ledger.services.items(), show(list(ledger.services))):
        if found["enabled"] and unit.get("UnitFileState") == "disabled":
            yield Change(f"{name} at boot", "disabled", "enabled", partial(systemctl, name, "enable"))
        if found["active"] and unit["ActiveState"] != "active" and unit.get("LoadState") == "loaded":
            yield Change(name, "stopped", "running", partial(systemctl, name, "start"))


def _expel(key: bytes) -> Iterator[Change]:
    """Leave no copy of the cluster's key."""
    if our_part(MUNGE_KEY, False) == key:
        yield Change("munge", "running", "stopped", partial(systemctl, "munge", "disable", "--now"))
    for path in [Path(MUNGE_KEY), *BACKUPS.glob(f"{MUNGE_KEY[1:]}.*")]:
        if our_part(str(path), False) == key:
            yield Change(str(path), "the cluster's key", "", path.unlink)


def _remove_files(ledger: Ledger, outcome: Outcome) -> None:
    paths = [path for path in ledger.files if not path.endswith(_OF_THE_GPU_DRIVER)]
    for path in paths:
        changes = list(removal(path))
        outcome.apply(changes)
        if changes and path in _READERS and not outcome.check_mode:
            attempt(_READERS[path])
    if paths and not outcome.check_mode:
        run("systemctl", "daemon-reload")
        # Each is back in its place.
        for path in set(paths) - set(CONSENT.keep):
            if original := ledger.files[path].original:
                Path(original).unlink(missing_ok=True)


def _remove_packages(ledger: Ledger, outcome: Outcome) -> None:
    manager = package_manager(Sources())
    with_data = [name for name, component in ledger.packages.items() if component in _COMPONENTS_WITH_DATA]
    manager.remove(with_data, purge=False)
    stayed = manager.remove([name for name in ledger.packages if name not in with_data], purge=True)
    stayed += manager.remove(with_data, purge=False)
    outcome.result["packages_needed_by_others"] = sorted(stayed)
    with edited() as left:
        left.packages = {}


def _remove_kit(ledger: Ledger) -> None:
    KIT.unlink(missing_ok=True)
    for path in entries(KIT.parent):
        if path.name.startswith(("kit-", "verl-", "launcher")):
            shutil.rmtree(path)
    backups = [name for name, _, _ in os.walk(BACKUPS)]
    for name in sorted([*ledger.folders, *backups, str(KIT.parent)], reverse=True):
        # One that holds anything stays.
        with contextlib.suppress(OSError):
            os.rmdir(name)
    with edited() as left:
        left.files = {path: entry for path, entry in left.files.items() if path.endswith(_OF_THE_GPU_DRIVER)}
        left.folders, left.services = [], {}
        left.packages = {name: it for name, it in left.packages.items() if name in ledger.packages}
    for path in entries(STATE):
        if path.is_dir() and path != folder():
            shutil.rmtree(path)
        elif path != folder() and not path.name.startswith("gpu-"):
            path.unlink()
    if left == Ledger():
        shutil.rmtree(folder())
        with contextlib.suppress(OSError):
            STATE.rmdir()


def work(params: Params, outcome: Outcome) -> None:
    ledger = Ledger.load()
    if params["slurm_stays"]:
        _hand_over_slurm(ledger)
    outcome.apply(_stop_services(ledger))
    # After a run that was cut off, the key may be the site's earlier one again.
    key = our_part(MUNGE_KEY, False) if params["expel"] and SLURM_CONF in ledger.files else None
    _remove_files(ledger, outcome)
    outcome.apply(_restart_services(ledger))
    outcome.apply(_expel(key) if key else [])
    if params["packages"] and ledger.packages:
        outcome.apply([Change("packages", "\n".join(ledger.packages), "", partial(_remove_packages, ledger, outcome))])
    if os.path.lexists(KIT) or outcome.changes or ledger.folders or ledger.services:
        outcome.apply([Change("the kit and its state", "there", "", partial(_remove_kit, ledger))])


if __name__ == "__main__":
    run_module(OPTIONS, work)
