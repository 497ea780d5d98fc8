from __future__ import annotations

from functools import partial

from ..module_utils.drivers.catalogue import NAMES
from ..module_utils.drivers.kernel import OFED_MODULES, require_safe_reboot
from ..module_utils.drivers.ofed import Ofed, restart_driver
from ..module_utils.drivers.progress import Progress
from ..module_utils.operating_system import System
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.packages.manager import has_version, package_manager
from ..module_utils.packages.sources import SOURCES_OPTION, Sources
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.host.system import Change

DOCUMENTATION = """
module: ofed
short_description: Install a pinned MLNX_OFED or DOCA-OFED
description:
  - Internal to the roles. The stage C(plan) only reports. C(fetch) downloads and verifies, while jobs still run.
  - C(apply) installs and loads the driver. It returns C(reboot) when that takes one, as C(plan) does where it can tell.
author: rdma-launch
"""
OPTIONS = {
    "stage": {"choices": ["plan", "fetch", "apply"], "required": True},
    "kind": {"choices": list(NAMES), "required": True},
    "version": {"required": True},
    "repository": {},
    "key": {"no_log": False},
    "fingerprints": {"type": "list", "elements": "str"},
    "package": {},
    "extra_packages": {"type": "list", "elements": "str", "default": []},
    "tarball": {},
    "sha256": {},
    "installer_options": {"type": "list", "elements": "str", "default": []},
    "rebuild": {"type": "bool"},
    "update_firmware": {"type": "bool", "default": False},
    "allow_reboot": {"type": "bool", "default": False},
    "management_on_card": {"type": "bool", "default": False},
    "sources": SOURCES_OPTION,
}
_CONSENT = "Run again with `-e rdma_allow_reboot=true`."


def work(params: Params, outcome: Outcome) -> None:
    sources, progress, name = Sources.of(params), Progress("ofed"), NAMES[params["kind"]]
    ofed = Ofed(params, package_manager(sources))
    if sources.collect_into:
        outcome.apply([Change("bundle", "", name, partial(ofed.collect, sources.collect_into))])
        return

    def install() -> None:
        progress.begin()
        ofed.install()
        progress.installed()

    def load() -> None:
        ofed.require_modules()
        # Restarting the driver would cut our own connection. New firmware takes a reboot in any case.
        obstacle = "it takes a reboot" if must_reboot else restart_driver()
        if obstacle and not params["allow_reboot"]:
            raise LaunchError.of(f"{name} is installed, but cannot be loaded: {obstacle}", _CONSENT)
        if obstacle:
            require_safe_reboot(System.here(), OFED_MODULES)
        else:
            progress.loaded()
        outcome.result["reboot"] = bool(obstacle)

    found, must_reboot = ofed.found_version(), params["management_on_card"] or params["update_firmware"]
    outdated = not has_version(found, params["version"]) or progress.half_installed
    changes = []
    if outdated:
        ofed.check_host()
        if replaced := ofed.replaced_packages():
            found = f"MLNX_OFED ({' '.join(replaced)})"
        changes.append(Change(name, found or "", params["version"], install, True))
    changes += (
        [Change(f"{name}'s modules", "not loaded", "loaded", load, True)] if outdated or progress.not_loaded else []
    )
    if params["stage"] == "plan":
        outcome.result["reboot"] = bool(changes and must_reboot)
    if changes and must_reboot:
        require_safe_reboot(System.here(), OFED_MODULES)
    if changes and must_reboot and not params["allow_reboot"] and not outcome.check_mode:
        why = "new firmware" if params["update_firmware"] else "the management interface is on a Mellanox card"
        raise LaunchError.of(f"{name} needs a reboot here ({why}), so nothing was installed", _CONSENT)
    if params["stage"] == "apply":
        outcome.apply(changes)
    elif params["stage"] == "fetch":
        # Only an install can mend what a cut-off one has left, and that node is still drained.
        due = outdated and not progress.half_installed
        outcome.apply([Change(f"{name}'s packages", "", "verified", ofed.prepare)] if due else [])
    else:
        outcome.defer(changes)


if __name__ == "__main__":
    run_module(OPTIONS, work)
