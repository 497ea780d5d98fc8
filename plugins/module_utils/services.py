"""systemd units, and kernel modules."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from .ledger import edited
from .operating_system import System
from .outcome import Params
from .rdma_launch.errors import LaunchError
from .rdma_launch.host.system import Change, attempt, run
from .rdma_launch.util.files import read

SERVICE_OPTIONS = {
    "name": {"required": True},
    # The unit to take where there is none of that name.
    "or_else": {},
    # `enabled` starts at boot, but not now. `unchanged` only follows on_change, if the unit runs.
    "state": {"choices": ["started", "enabled", "stopped", "unchanged"], "default": "started"},
    "on_change": {"choices": ["restart", "reload", "lift_memlock", "nothing"], "default": "restart"},
    "when": {"type": "bool", "default": True},
}
_START_TIMEOUT_S = 600


def show(names: Sequence[str]) -> list[dict[str, str]]:
    if not names:
        return []
    shown = run("systemctl", "show", "--property=LoadState,ActiveState,UnitFileState,MainPID", "--", *names)
    return [dict(line.split("=", 1) for line in unit.splitlines()) for unit in shown.strip().split("\n\n")]


def service_changes(specs: list[Params], configuration_changed: bool) -> Iterator[Change]:
    specs = [spec for spec in specs if spec["when"]]
    for spec, unit in zip(specs, show([spec["name"] for spec in specs])):
        name = spec["name"]
        if spec.get("or_else") and unit.get("LoadState") == "not-found":
            name, (unit,) = spec["or_else"], show([spec["or_else"]])
        state, active = spec["state"], unit["ActiveState"] == "active"
        if state == "stopped":
            if active or unit.get("UnitFileState") == "enabled":
                yield Change(name, "in use", "stopped", partial(_change, name, "disable", "--now"))
            continue
        if state != "unchanged" and not _starts_at_boot(name, unit):
            yield Change(f"{name} at boot", "disabled", "enabled", partial(_change, name, "enable"))
        if state == "started" and not active:
            yield Change(name, unit["ActiveState"], "active", partial(_change, name, "restart"))
        elif active and configuration_changed and spec["on_change"] == "lift_memlock":
            yield Change(f"{name}'s memlock limit", "", "unlimited", partial(_lift_memlock, int(unit["MainPID"])))
        elif active and configuration_changed and spec["on_change"] != "nothing":
            yield Change(name, "running", f"given a {spec['on_change']}", partial(systemctl, name, spec["on_change"]))


def note_services(names: Sequence[str]) -> None:
    """Enter in the ledger how these units stand, unless an earlier run has."""
    with edited() as ledger:
        for name, unit in zip(names, show(names)):
            found = {"enabled": _starts_at_boot(name, unit), "active": unit["ActiveState"] == "active"}
            ledger.services.setdefault(name, found)


def _change(name: str, *words: str) -> None:
    note_services([name])
    systemctl(name, *words)


def _lift_memlock(pid: int) -> None:
    """Do without a restart, which under a site's own unit may end its jobs. Verification tells if this was refused."""
    with contextlib.suppress(PermissionError, ProcessLookupError):
        if pid:
            resource.prlimit(pid, resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def _starts_at_boot(name: str, unit: dict[str, str]) -> bool:
    # A SysV script, such as NVIDIA's opensmd, shows as generated whether it is enabled or not.
    if unit.get("UnitFileState") == "generated":
        return not attempt(["systemctl", "is-enabled", "--quiet", "--", name]).code
    return unit.get("UnitFileState") in ("enabled", "static", "alias")


def systemctl(unit: str, *words: str) -> None:
    attempt(["systemctl", "reset-failed", "--", unit])
    result = attempt(["systemctl", *words, "--", unit], _START_TIMEOUT_S)
    # systemd counts a unit that a condition has kept from starting as a success.
    if result.code or (words[0] == "restart" and show([unit])[0]["ActiveState"] != "active"):
        log = attempt(["journalctl", "--no-pager", "--output=cat", "--lines=12", f"--unit={unit}"]).stdout
        raise LaunchError.of(f"cannot {words[0]} {unit}: {result.ending}\n{log}")


def kernel_module_changes(names: Sequence[str]) -> Iterator[Change]:
    built_in = read(Path("/lib/modules", System.here().kernel, "modules.builtin")) or ""
    for name in names:
        if not Path("/sys/module", name).exists() and f"/{name}.ko" not in built_in:
            fix = "Install this kernel's modules: on Ubuntu, linux-modules-extra."
            yield Change(f"kernel module {name}", "not loaded", "loaded", partial(run, "modprobe", name, fix=fix))
