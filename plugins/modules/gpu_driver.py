from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..module_utils.drivers.gpu import GpuDriver
from ..module_utils.drivers.kernel import GPU_MODULES, require_safe_reboot
from ..module_utils.drivers.progress import Progress
from ..module_utils.operating_system import System
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.packages.manager import package_manager
from ..module_utils.packages.sources import SOURCES_OPTION, Sources
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.host.system import Change
from ..module_utils.services import kernel_module_changes, service_changes

DOCUMENTATION = """
module: gpu_driver
short_description: Install and hold a pinned NVIDIA driver, with Fabric Manager and GPUDirect
description: Internal to the roles. Its stages are those of the ofed module.
author: rdma-launch
"""
OPTIONS = {
    "stage": {"choices": ["plan", "fetch", "apply"], "required": True},
    "version": {"required": True},
    "modules": {"choices": ["open", "proprietary"], "default": "open"},
    "gpudirect": {"choices": ["dmabuf", "peermem"], "default": "dmabuf"},
    "fabric_manager": {"type": "bool"},
    "repository": {},
    "key": {"no_log": False},
    "fingerprints": {"type": "list", "elements": "str"},
    "extra_packages": {"type": "list", "elements": "str", "default": []},
    "allow_reboot": {"type": "bool", "default": False},
    "sources": SOURCES_OPTION,
}


def work(params: Params, outcome: Outcome) -> None:
    sources, progress = Sources.of(params), Progress("gpu")
    manager = package_manager(sources)
    driver = GpuDriver(params, manager)
    if sources.collect_into:
        collect = partial(manager.collect, driver.request({}), sources.collect_into / "packages")
        outcome.apply([Change("bundle", "", "the GPU driver", collect)])
        return

    def install() -> None:
        cut_off = progress.half_installed
        progress.begin()
        driver.release_holds()
        driver.install(cut_off)
        progress.loaded()

    def ask_for_reboot() -> None:
        driver.require_modules()
        outcome.result["reboot"] = True

    def changes() -> Iterator[Change]:
        if outdated:
            yield Change("GPU driver", "", "\n".join([params["version"], *absent]), install, True)
        yield from driver.hold_changes()
        if reboot:
            yield Change("the loaded GPU driver", "another", params["version"], ask_for_reboot, True)
            return
        # nvidia-peermem cannot be loaded beside the old RDMA driver. This stage runs again after that one's reboot.
        if params["stage"] == "apply" and params["gpudirect"] == "peermem" and Progress("ofed").not_loaded:
            return
        peer_memory = ["nvidia_peermem"] if params["gpudirect"] == "peermem" else []
        yield from kernel_module_changes(["nvidia", "nvidia_uvm", *peer_memory, *["ib_umad"] * driver.bridged])
        # The persistence daemon makes /dev/nvidia*, which slurmd waits for.
        names = ["nvidia-persistenced", *(["nvidia-fabricmanager"] if driver.fabric_manager else [])]
        units = [{"name": name, "state": "started", "on_change": "nothing", "when": True} for name in names]
        yield from service_changes(units, False)

    absent, reboot = driver.missing_packages(), driver.needs_reboot()
    outdated = bool(absent) or progress.half_installed or driver.peer_memory_is_stale()
    if params["stage"] == "plan":
        outcome.result["reboot"] = reboot
    if outdated:
        driver.check_host()
    if reboot:
        require_safe_reboot(System.here(), GPU_MODULES)
    if reboot and not params["allow_reboot"] and not outcome.check_mode:
        message = "another GPU driver is loaded, and replacing it needs a reboot, so nothing was installed"
        raise LaunchError.of(message, "Run again with `-e rdma_allow_reboot=true`.")
    if params["stage"] == "apply":
        outcome.apply(changes())
    elif params["stage"] == "fetch":
        # Only an install can mend what a cut-off one has left, and that node is still drained.
        due = absent and not progress.half_installed
        outcome.apply([Change("the GPU driver's packages", "", "verified", driver.prepare)] if due else [])
    else:
        outcome.defer(changes())


if __name__ == "__main__":
    run_module(OPTIONS, work)
