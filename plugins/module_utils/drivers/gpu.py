"""NVIDIA's GPU driver, Fabric Manager and GPUDirect."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from ..operating_system import System
from ..outcome import Params
from ..packages.manager import Manager, has_version, missing
from ..packages.sources import INSTALL_TIMEOUT_S, Request
from ..rdma_launch.host.system import Change, load_state, run, save_state
from ..rdma_launch.util.files import entries, read
from .catalogue import fabric_manager_package, gpu_repository, with_own_key
from .kernel import GPU_MODULES, build_packages, require_modules, target_kernels
from .ofed import ofed_version
from .secure_boot import require_trusted_signer

_DRIVER_PACKAGES = ("*nvidia*", "libnv*", "libcuda*", "cuda-drivers*", "libxnvctrl*")
_DRIVER_PACKAGE = re.compile(r"nvidia|^libnv|^libcuda|^cuda-drivers|^libxnvctrl")
# On Debian and Ubuntu, the packages that pull a newer kernel in.
_KERNEL_PACKAGE = re.compile(
    r"linux-(image-|headers-)?(generic|virtual|(cloud-)?(amd|arm)64|aws|azure|gcp|oracle|nvidia)[\w.-]*|kernel(-core|-modules|-devel)?"
)
_HELD = "gpu-held"
_PEER_MEMORY = "gpu-peer-memory"


def has_nvswitch(root: Path = Path("/")) -> bool:
    devices = entries(root / "sys/bus/pci/devices")
    return any(_is(it, "0x10de", "0x0680") for it in devices) or has_nvswitch_bridge(root)


def has_nvswitch_bridge(root: Path = Path("/")) -> bool:
    """From HGX B200 on, the NVSwitches are off the PCI bus, behind a ConnectX whose product data says so."""
    cards = (it for it in entries(root / "sys/bus/pci/devices") if _is(it, "0x15b3", "0x0207"))
    return any("SW_MNG" in (read(card / "vpd") or "") for card in cards)


def _is(device: Path, vendor: str, kind: str) -> bool:
    return read(device / "vendor") == vendor and (read(device / "class") or "").startswith(kind)


def dkms_module(version: str, root: Path = Path("/")) -> str:
    """It is nvidia, nvidia-open or nvidia-current, by the system and the release."""
    names = [
        it.name for it in entries(root / "var/lib/dkms") if it.name.startswith("nvidia") and (it / version).is_dir()
    ]
    return f"{names[0] if names else 'nvidia'}/{version}"


def loaded_version(root: Path = Path("/")) -> str | None:
    return read(root / "sys/module/nvidia/version")


class GpuDriver:
    def __init__(self, params: Params, manager: Manager) -> None:
        self._params, self._manager, self._system = params, manager, System.here()
        self.fabric_manager = has_nvswitch() if params["fabric_manager"] is None else params["fabric_manager"]
        # Fabric Manager then starts a subnet manager for NVLink, which works through ib_umad.
        self.bridged = bool(self.fabric_manager) and has_nvswitch_bridge()

    def request(self, installed: Mapping[str, str]) -> Request:
        params, version = self._params, self._params["version"]
        # Those of the container toolkit have such names too.
        old = [name for name in installed if _DRIVER_PACKAGE.search(name) and "container" not in name]
        repository = gpu_repository(self._system, params["repository"])
        return Request(
            {**dict.fromkeys(build_packages(self._system, installed, True)), **self._packages()},
            [with_own_key(repository, params["key"], params["fingerprints"])],
            pins={" ".join(_DRIVER_PACKAGES): version},
            # dnf's pins bind only our own repository, and the site may have the same one.
            repositories_first=self._system.family == "redhat",
            may_remove=old,
        )

    def _packages(self) -> dict[str, str | None]:
        params, version = self._params, self._params["version"]
        packages: dict[str, str | None] = dict.fromkeys(params["extra_packages"])
        packages["nvidia-open" if params["modules"] == "open" else "cuda-drivers"] = version
        if self.fabric_manager:
            packages[fabric_manager_package(version, self._system)] = version
        if self.bridged:
            packages["nvlsm"] = None
        if self._system.family == "redhat":
            packages["python3-dnf-plugin-versionlock"] = None
        return packages

    def missing_packages(self) -> list[str]:
        wanted = Request({self._system.headers_of(self._system.kernel): None, **self._packages()})
        return list(missing(wanted, self._manager.installed()))

    def check_host(self) -> None:
        require_trusted_signer(GPU_MODULES.title, "dkms", self._system)

    def prepare(self) -> None:
        """Fetches and verifies everything, and installs nothing."""
        self._manager.download(self.request(self._manager.installed()))

    def require_modules(self) -> None:
        require_modules(GPU_MODULES, self._params["version"], target_kernels(self._system))

    def needs_reboot(self) -> bool:
        """A GPU driver that is in use cannot be swapped."""
        loaded = loaded_version()
        return Path("/sys/module/nouveau").exists() or (loaded is not None and loaded != self._params["version"])

    def peer_memory_is_stale(self) -> bool:
        """nvidia-peermem is compiled against the OFED that was there at the time."""
        return self._params["gpudirect"] == "peermem" and load_state(_PEER_MEMORY).get("ofed") != ofed_version()

    def release_holds(self) -> None:
        if ours := sorted(set(load_state(_HELD).get("names", [])) & self._manager.held()):
            self._manager.release(ours)
        save_state(_HELD, {})

    def install(self, cut_off: bool) -> None:
        version, installed = self._params["version"], self._manager.installed()
        fresh = not any(has_version(it, version) for it in self._installed_driver().values())
        if cut_off or self.missing_packages() or build_packages(self._system, installed, False):
            self._manager.install(self.request(installed))
        if self.peer_memory_is_stale() and not fresh:
            for kernel in target_kernels(self._system):
                for step in ("build", "install"):
                    run("dkms", step, "--force", dkms_module(version), "-k", kernel, timeout_s=INSTALL_TIMEOUT_S)
        self.require_modules()
        if self.peer_memory_is_stale():
            save_state(_PEER_MEMORY, {"ofed": ofed_version()})

    def hold_changes(self) -> Iterator[Change]:
        """An unattended upgrade of either would part the driver from Fabric Manager, or from the kernel."""
        driver = [name for name, it in self._installed_driver().items() if has_version(it, self._params["version"])]
        kernel = [name for name in self._manager.installed() if _KERNEL_PACKAGE.fullmatch(name)]
        if loose := sorted({*driver, *kernel} - self._manager.held()):
            yield Change("held packages", "", "\n".join(loose), partial(self._hold, loose))

    def _installed_driver(self) -> dict[str, str]:
        installed = self._manager.installed().items()
        return {name: version for name, version in installed if _DRIVER_PACKAGE.search(name) and version not in name}

    def _hold(self, names: list[str]) -> None:
        save_state(_HELD, {"names": sorted({*load_state(_HELD).get("names", []), *names})})
        self._manager.hold(names)
