"""Installing MLNX_OFED or DOCA-OFED, from a repository or a tarball."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..operating_system import System, numbers
from ..outcome import Params
from ..packages.manager import Manager, has_version, missing
from ..packages.sources import BUNDLE, INSTALL_TIMEOUT_S, Request, check_sha256, sha256_of
from ..rdma_launch.errors import LaunchError
from ..rdma_launch.host.system import STATE, attempt, make_folder, run
from .catalogue import FIRMWARE_UPDATER, NAMES, needs_rebuild, network_repository, with_own_key
from .kernel import OFED_MODULES, build_packages, next_kernel, rebuild_initramfs, require_modules, target_kernels
from .old_stack import MlnxOfed, refuse_installers_losses, replaceable_packages, sites_mpi
from .secure_boot import Signer, require_trusted_signer

TARBALL = STATE / "MLNX_OFED.tgz"
# In place of /tmp, where the installer's folders have names that any user could take first.
_WORK = STATE / "ofed-build"
_DEFAULT_PACKAGE = {"mlnx_ofed": "mlnx-ofed-hpc", "doca": "doca-ofed"}
_NO_FIRMWARE_FOR_THE_CARD = 2
_INSTALLER_FAULTS = {
    22: ("it refused an argument", "Check `rdma_driver_installer_options`."),
    28: ("the disk is full", "Free some GB in /var/lib."),
    171: ("it is not for this system or kernel", "Use the tarball for this OS release, with `rdma_driver_rebuild`."),
    172: ("prerequisites are missing", "Add those that it names to `rdma_driver_extra_packages`."),
    173: ("the mst service did not start", "Turn Secure Boot off, or enrol NVIDIA's key."),
}
_BUILD_TOOLS = {
    "debian": ["dkms", "gcc", "make", "perl", "pciutils", "lsof", "ethtool"],
    "redhat": [
        *("gcc", "gcc-gfortran", "make", "autoconf", "automake", "libtool", "patch", "perl", "python3-devel"),
        *("rpm-build", "kernel-rpm-macros", "pciutils", "lsof", "tcl", "tk"),
    ],
}


def ofed_version() -> str | None:
    found = re.search(r"-([0-9]+\.[0-9]+-[0-9.]+[0-9])", attempt(["ofed_info", "-s"]).stdout)
    return found[1] if found else None


def installed_version(kind: str, package: str | None, installed: Mapping[str, str]) -> str | None:
    """DOCA's `ofed_info` gives the version of the OFED inside it, not its own."""
    return installed.get(package or _DEFAULT_PACKAGE[kind]) if kind == "doca" else ofed_version()


class Ofed:
    def __init__(self, params: Params, manager: Manager) -> None:
        self._params, self._manager, self._system = params, manager, System.here()
        by_default = needs_rebuild(params["kind"], params["version"], self._system)
        self._rebuild = by_default if params["rebuild"] is None else params["rebuild"]
        self._old = MlnxOfed(manager)
        # Such as doca-ofed-userspace and mlnx-ofed-hpc-user-only, which run on the kernel's own modules.
        self._has_modules = not re.search(
            r"user-?(space|only)", " ".join([params["package"] or "", *params["installer_options"]])
        )

    def found_version(self) -> str | None:
        return installed_version(self._params["kind"], self._params["package"], self._manager.installed())

    def replaced_packages(self) -> list[str]:
        """The packages of an MLNX_OFED that must go before DOCA is installed."""
        return self._old.packages() if self._params["kind"] == "doca" else []

    def check_host(self) -> None:
        """Raises for what can be known to go wrong, and needs no download."""
        system, name = self._system, NAMES[self._params["kind"]]
        if self._has_modules:
            require_trusted_signer(name, self._signer, system)
        if self._signer == "nobody" and (kernel := next_kernel(system.kernel)) != system.kernel:
            raise LaunchError.of(
                f"{name} would be rebuilt for kernel {system.kernel}, but the next boot starts {kernel}",
                f"Reboot first, or make {system.kernel} the default. Nothing was installed.",
            )
        if self._params["tarball"]:
            refuse_installers_losses(self._manager)

    def prepare(self) -> None:
        """Fetches and verifies everything, and installs nothing."""
        if self._params["tarball"]:
            self._fetch_tarball()
        if (request := self._request(self._manager.installed())).packages:
            self._manager.download(request, self.replaced_packages())

    def collect(self, folder: Path) -> None:
        if self._params["tarball"]:
            shutil.copy(self._fetch_tarball(), folder / TARBALL.name)
        self._manager.collect(self._request({}), folder / "packages")

    def install(self) -> None:
        params = self._params
        if replaced := self.replaced_packages():
            # Again, since the drain may have taken days.
            if not self._old.removal_has_begun:
                self.prepare()
            self._old.remove(replaced)
        if params["tarball"]:
            self._install_tarball()
        else:
            if params["kind"] == "doca" and self._rebuild:
                self._rebuild_doca()
            self._manager.install(self._request(self._manager.installed()))
        if not has_version(found := self.found_version(), params["version"]):
            raise LaunchError.of(
                f"the install left version {found}, not {params['version']}",
                "Check what the repository or tarball holds.",
            )
        self._old.forget()
        self.require_modules()
        rebuild_initramfs(target_kernels(self._system))

    def require_modules(self) -> None:
        # Only the year and month of an OFED's version are sure to be its modules' too.
        release = ".".join(map(str, numbers(ofed_version() or "")[:2]))
        require_modules(OFED_MODULES, release, target_kernels(self._system) if self._has_modules else [])

    @property
    def _signer(self) -> Signer:
        params = self._params
        if self._rebuild and (params["tarball"] or params["kind"] == "doca"):
            return "nobody"
        return "nvidia" if needs_rebuild(params["kind"], params["version"], self._system) else "dkms"

    def _request(self, installed: Mapping[str, str]) -> Request:
        params, system = self._params, self._system
        needed = build_packages(system, installed, self._signer == "dkms")
        packages: dict[str, str | None] = dict.fromkeys([*needed, *params["extra_packages"]])
        if params["tarball"]:
            tools = Request({**packages, **dict.fromkeys(_BUILD_TOOLS[system.family])}, may_remove=())
            return replace(tools, packages=missing(tools, installed))
        packages[params["package"] or _DEFAULT_PACKAGE[params["kind"]]] = params["version"]
        packages.update({"doca-extra": None} if params["kind"] == "doca" and self._rebuild else {})
        repository = network_repository(params["kind"], params["version"], system, params["repository"])
        repository = with_own_key(repository, params["key"], params["fingerprints"])
        request = Request(
            packages,
            [repository],
            built_here="doca-kernel*" if self._rebuild else None,
            # The CUDA repository has a newer mft than DOCA accepts.
            repositories_first=True,
            may_remove=replaceable_packages(installed),
            keep=sites_mpi(installed),
        )
        if params["update_firmware"]:
            return replace(request, packages={**packages, FIRMWARE_UPDATER: None})
        # Installing that package is what flashes the cards.
        return replace(request, forbidden=[FIRMWARE_UPDATER], env={"RUN_FW_UPDATER": "no"})

    def _fetch_tarball(self) -> Path:
        given, wanted = self._params["tarball"], self._params["sha256"]
        path = BUNDLE / TARBALL.name if self._manager.sources.bundle else TARBALL if "://" in given else Path(given)
        if path == TARBALL and "://" in given and not (path.exists() and sha256_of(path) == wanted.lower()):
            make_folder(path.parent)
            self._manager.sources.download(given, path)
        check_sha256(path, wanted, "rdma_driver_tarball_sha256")
        names = run("tar", "--list", f"--file={path}", timeout_s=900).split("\n", 1)[0]
        if self._params["version"] not in names:
            raise LaunchError.of(
                f"the tarball holds {names}, not {self._params['version']}", "Correct `rdma_driver_version`."
            )
        return path

    def _install_tarball(self) -> None:
        tarball = self._fetch_tarball()
        if (request := self._request(self._manager.installed())).packages:
            self._manager.install(request)
        options = ["--force", "--force-fw-update" if self._params["update_firmware"] else "--without-fw-update"]
        options += ["--add-kernel-support", "--skip-repo"] if self._rebuild else []
        options += ["--distro", f"rhel{self._system.version}"] if self._system.family == "redhat" else []
        options += ["--tmpdir", str(_WORK)]
        shutil.rmtree(_WORK, ignore_errors=True)
        make_folder(_WORK)
        with tempfile.TemporaryDirectory(dir=STATE) as folder:
            run(
                "tar",
                "--extract",
                "--no-same-owner",
                "--strip-components=1",
                f"--file={tarball}",
                cwd=Path(folder),
                timeout_s=900,
            )
            command = [f"{folder}/mlnxofedinstall", *options, *self._params["installer_options"]]
            result = attempt(command, INSTALL_TIMEOUT_S, self._manager.sources.env)
        if result.code not in (0, _NO_FIRMWARE_FOR_THE_CARD):
            cause, fix = _INSTALLER_FAULTS.get(result.code, ("it failed", f"See its logs, in {_WORK}."))
            raise LaunchError.of(f"mlnxofedinstall exited with {result.code}: {cause}\n{result.ending}", fix)
        TARBALL.unlink(missing_ok=True)
        shutil.rmtree(_WORK)

    def _rebuild_doca(self) -> None:
        """DOCA's modules are built for one kernel of each release. This builds a repository of them for ours."""
        installed = self._manager.installed()
        tools = dict.fromkeys(["doca-extra", *build_packages(self._system, installed, False)])
        self._manager.install(replace(self._request(installed), packages=tools))
        output = run("/opt/mellanox/doca/tools/doca-kernel-support", timeout_s=INSTALL_TIMEOUT_S)
        built = [path for path in re.findall(r"/\S*doca-kernel-repo\S*\.(?:rpm|deb)", output) if os.path.exists(path)]
        if not built:
            raise LaunchError.of(
                f"doca-kernel-support named no package:\n{output[-1000:]}", "See its log in /tmp/DOCA.*."
            )
        run(*(["rpm", "--upgrade", "--force"] if self._system.family == "redhat" else ["dpkg", "--install"]), built[-1])


def restart_driver() -> str | None:
    """Why the driver could not be loaded without a reboot, if so."""
    # It holds the old driver in place. The GPU role rebuilds and loads it.
    if Path("/sys/module/nvidia_peermem").exists():
        attempt(["modprobe", "--remove", "nvidia_peermem"])
    result = attempt(["/etc/init.d/openibd", "restart"], 600)
    return (result.ending or f"exit code {result.code}") if result.code else None
