from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from ..module_utils.ledger import edited
from ..module_utils.managed_files import FILE_OPTIONS, claiming, file_changes
from ..module_utils.outcome import Outcome, Params, run_module, state_changes
from ..module_utils.packages.manager import Manager, package_changes, package_manager
from ..module_utils.packages.sources import SOURCES_OPTION, Repository, Request, Sources
from ..module_utils.rdma_launch.host.system import Change, load_state, run, save_state
from ..module_utils.services import SERVICE_OPTIONS, kernel_module_changes, note_services, service_changes

DOCUMENTATION = """
module: component
short_description: Give a host one part's packages, files, kernel modules and services, in one run
description:
  - Internal to the roles. Check mode is truthful on a bare host, where the packages and accounts are still missing.
  - A restart that a change calls for is noted on the host first. Unlike a handler, it survives a cut-off run.
author: rdma-launch
"""
OPTIONS = {
    "name": {"required": True},
    "packages": {"type": "list", "elements": "str", "default": []},
    "sources": SOURCES_OPTION,
    # Besides the system's: each with url, and perhaps key, fingerprints, suite and components.
    "repositories": {"type": "list", "elements": "dict", "default": []},
    "files": {"type": "list", "elements": "dict", "options": FILE_OPTIONS, "default": []},
    # The kit's own state on the host, by name. It is no file of the site's, so the ledger has no say in it.
    "stored": {"type": "dict", "default": {}},
    "kernel_modules": {"type": "list", "elements": "str", "default": []},
    "services": {"type": "list", "elements": "dict", "options": SERVICE_OPTIONS, "default": []},
    # Each a list of words, run after the services when anything has changed.
    "commands": {"type": "list", "elements": "list", "default": []},
}


def _install(packages: Change, manager: Manager, params: Params) -> None:
    """Install, and enter in the ledger what came with it."""
    services = [it["name"] for it in params["services"] if it["state"] in ("started", "enabled")]
    # Debian enables a daemon as it is installed.
    note_services(services)
    before = set(manager.installed())
    with claiming(params["files"]):
        packages.apply()
    after = set(manager.installed())
    with edited() as ledger:
        if before <= after:
            ledger.packages.update(dict.fromkeys(sorted(after - before), str(params["name"])))
        else:
            # They took the place of one of the host's own, as chrony takes timesyncd's. It now counts on them.
            ledger.services.update({name: {"enabled": True, "active": True} for name in services})


def work(params: Params, outcome: Outcome) -> None:
    pinned = (package.partition("=") for package in params["packages"])
    repositories = [Repository(**it) for it in params["repositories"]]
    sources, request = Sources.of(params), Request({name: version or None for name, _, version in pinned}, repositories)
    manager, note = package_manager(sources), f"{params['name']}-restart-due"
    if sources.collect_into:
        collect = partial(manager.collect, request, sources.collect_into / "packages")
        outcome.apply([Change("bundle", "", " ".join(request.packages), collect)] if request.packages else [])
        return

    def noted(changes: Iterable[Change]) -> Iterator[Change]:
        for change in changes:
            if not outcome.check_mode:
                save_state(note, {"because": change.what})
            yield change

    installs = package_changes(manager, request)
    outcome.apply(noted(replace(it, apply=partial(_install, it, manager, params)) for it in installs))
    outcome.apply(noted(change for spec in params["files"] for change in file_changes(spec)))
    outcome.apply(change for name, it in params["stored"].items() for change in state_changes(name, name, it))
    due = bool(outcome.changes or load_state(note))
    if due and not outcome.check_mode and any("/systemd/system/" in spec["path"] for spec in params["files"]):
        run("systemctl", "daemon-reload")
    outcome.apply(kernel_module_changes(params["kernel_modules"]))
    outcome.apply(service_changes(params["services"], due))
    if due:
        outcome.apply(Change("command", "", shlex.join(words), partial(run, *words)) for words in params["commands"])
    if not outcome.check_mode:
        save_state(note, {})


if __name__ == "__main__":
    run_module(OPTIONS, work)
