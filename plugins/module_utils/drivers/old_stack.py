"""The RDMA packages that a host has already: which are NVIDIA's, which the site's, and removing MLNX_OFED for DOCA."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..packages.manager import Manager
from ..packages.sources import INSTALL_TIMEOUT_S
from ..rdma_launch.errors import LaunchError, name_some
from ..rdma_launch.host.system import attempt, load_state, run, save_state, steps_run_here
from ..rdma_launch.util.files import read

BACKUP = Path("/var/backups/rdma-launch-mlnx-ofed")
_SETTINGS = ("infiniband", "opensm", "rdma", "mft")
_UNINSTALLER = Path("/usr/sbin/ofed_uninstall.sh")
_REMOVAL = "mlnx-ofed-removal"
_NVIDIAS_NAME = re.compile(r"(kmod-)?(mlnx-.+|mlnxofed-.+|ofed-(scripts|docs)|mft(-.+)?|kernel-mft.*)")
# As in 2410mlnx54-1, 24.10.OFED.24.10.3.2.5.1-1, and 1.18.0-1.2410068, which ends in the release's number.
_NVIDIAS_VERSION = re.compile(r"(?i)mlnx|ofed|-.*\.[0-9]{5,7}(\.|$)")
_DOCA_PROFILE = re.compile(r"doca-(ofed|all|networking|roce|basic|runtime)(-.+)?")
# What mlnxofedinstall takes away from a host with the system's own stack. It upgrades libibverbs in place.
_TOOLS = re.compile(
    r"(lib)?(ibmad|ibumad|ibnetdisc|rdmacm|opensm|osm(comp|vendor)|ibdm|ucx)([0-9-].*)?"
    r"|(lib)?ibverbs-utils|infiniband-diags.*|perftest|ibacm|ibutils.*|ibsim.*|srptools|srp_daemon|mstflint"
)
_VERBS = re.compile(r"(lib)?ibverbs.*|rdma-core.*|python3-pyverbs")
_MPI = re.compile(r"(lib)?(openmpi|mpich|mvapich).*")


def nvidias_packages(installed: Mapping[str, str]) -> list[str]:
    """A package in doubt counts as the site's. `ofed_info` alone would claim a site's Open MPI by its name."""
    listed = set(re.findall(r"[\w.+-]+", attempt(["ofed_info"]).stdout))
    return sorted(
        name
        for name, version in _by_name(installed).items()
        if _NVIDIAS_NAME.fullmatch(name) or (name in listed and _NVIDIAS_VERSION.search(version))
    )


def replaceable_packages(installed: Mapping[str, str]) -> list[str]:
    """Those that a new RDMA driver may push out."""
    stack = [it for it in _by_name(installed) if _TOOLS.fullmatch(it) or _VERBS.fullmatch(it) or it.startswith("doca-")]
    return sorted({*stack, *nvidias_packages(installed)})


def sites_mpi(installed: Mapping[str, str]) -> list[str]:
    """NVIDIA's Open MPI has the name of RHEL's, and other paths."""
    return [it for it, v in _by_name(installed).items() if _MPI.fullmatch(it) and not _NVIDIAS_VERSION.search(v)]


def _by_name(installed: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the second entry that an rpm has, under its name and version."""
    return {name: version for name, version in installed.items() if f"-{version}." not in name}


def refuse_installers_losses(manager: Manager) -> None:
    """mlnxofedinstall begins by purging the old stack, every Open MPI, and whatever depends on them."""
    installed = manager.installed()
    purged = {*nvidias_packages(installed), *filter(_TOOLS.fullmatch, _by_name(installed))}
    purged |= (mpi := {name for name in sites_mpi(installed) if "openmpi" in name})
    going = sorted(name for name in purged if not _VERBS.fullmatch(name))
    if lost := sorted({*manager.dependents(going), *mpi} - set(replaceable_packages(installed))):
        raise LaunchError.of(
            f"the tarball's installer would remove {name_some(lost, 12)}, so it was not run",
            "Leave `rdma_driver_tarball` out: from a repository, the libraries are upgraded in place. "
            "Or remove those packages yourself.",
        )


class MlnxOfed:
    """An MLNX_OFED that DOCA is to replace. NVIDIA wants it uninstalled first."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    def packages(self) -> list[str]:
        """Its packages that are still to be removed. Those that the site's own need stay, and DOCA upgrades them."""
        # The note outlasts `ofed_info`, which is among the first to go.
        if note := load_state(_REMOVAL):
            return list(note["packages"])
        installed = self._manager.installed()
        # DOCA 2 calls the OFED inside it by the same name.
        if "MLNX_OFED" not in attempt(["ofed_info", "-s"]).stdout or any(map(_DOCA_PROFILE.fullmatch, installed)):
            return []
        return self._manager.removable(nvidias_packages(installed))

    @property
    def removal_has_begun(self) -> bool:
        return bool(load_state(_REMOVAL))

    def remove(self, packages: list[str]) -> None:
        if steps_run_here():
            raise LaunchError.of("jobs still run here, so MLNX_OFED was not removed", "Drain the node, and run again.")
        if not self.removal_has_begun:
            for folder in (it for name in _SETTINGS if (it := Path("/etc", name)).is_dir()):
                shutil.rmtree(BACKUP / folder.name, ignore_errors=True)
                shutil.copytree(folder, BACKUP / folder.name, symlinks=True)
            save_state(_REMOVAL, {"packages": packages})
            if self._uninstaller_keeps_to(packages):
                env = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1"}
                run(str(_UNINSTALLER), "--force", env=env, timeout_s=INSTALL_TIMEOUT_S, fix="Run again, to finish.")
        self._manager.remove(packages, purge=False)
        # From here on, a package of one of those names is DOCA's.
        save_state(_REMOVAL, {"packages": []})

    def forget(self) -> None:
        save_state(_REMOVAL, {})

    def _uninstaller_keeps_to(self, packages: list[str]) -> bool:
        """It also purges whatever depends on MLNX_OFED or has a name like one of its parts, such as Slurm and MPI."""
        # It passes over an option that it does not know.
        if "--dry-run" not in (read(_UNINSTALLER) or ""):
            return False
        trial = attempt([str(_UNINSTALLER), "--force", "--dry-run"], 900)
        # The list follows this heading on Debian, and is in this command on RHEL.
        lists = re.findall(r"^(?:The following packages will be removed:\n|rpm -e )(.*)", trial.stdout, re.MULTILINE)
        words = {word.partition(":")[0] for line in lists for word in line.split() if not word.startswith("-")}
        names = {re.sub(r"-[^-]+-[^-]+\.(x86_64|aarch64|noarch)$", "", word) for word in words}
        return not trial.code and bool(names) and names <= set(packages)
