from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial

from ..module_utils.health_hooks import HOOK, PROGRAM, place_among_prologs, timer_units
from ..module_utils.managed_files import whole_file
from ..module_utils.outcome import Outcome, Params, run_module, state_changes
from ..module_utils.rdma_launch.host.system import Change, attempt, load_state, run
from ..module_utils.services import service_changes
from ..module_utils.slurm_node import runs_slurmd, slurm_environment

DOCUMENTATION = """
module: health
short_description: Install the health check on a node, or remove it
description:
  - Internal to the roles. The role C(slurm) names the check in the slurm.conf that it writes.
  - A slurm.conf of the site's own is never edited. There a timer runs the check, which also joins a folder of prologs.
author: rdma-launch
"""
OPTIONS = {
    "enabled": {"type": "bool", "required": True},
    # The rest is needed only to install it.
    "settings": {"type": "dict"},
    "interval_s": {"type": "int", "default": 0},
    "timer": {"type": "bool"},
    "sites_slurm": {"type": "bool"},
    "program": {},
    "hook": {},
}
_TIMER = "rdma-launch-health.timer"
_PROLOG = "health-prolog"


def work(params: Params, outcome: Outcome) -> None:
    enabled, timer = params["enabled"], params["enabled"] and params["timer"]
    settings = params["settings"]
    if enabled:
        settings = {**settings, "environment": {**slurm_environment(), **settings["environment"]}}
    if not timer:
        outcome.apply(_timer("stopped", False))
    if enabled:
        outcome.apply(state_changes("the health check's settings", "health", settings))
        outcome.apply(whole_file(PROGRAM, params["program"], "0755"))
    outcome.apply(whole_file(HOOK, params["hook"] if enabled else None, "0755"))
    outcome.apply(_prolog({**params, "settings": settings}, outcome))
    units = timer_units(params["interval_s"])
    changes = [change for path, text in units.items() for change in whole_file(path, text if timer else None, "0644")]
    outcome.apply(changes)
    if changes and not outcome.check_mode:
        run("systemctl", "daemon-reload")
    if timer:
        outcome.apply(_timer("started", bool(changes)))
    if not enabled:
        if load_state("health") and os.path.exists(PROGRAM) and runs_slurmd():
            outcome.apply([Change("the check's drain and note", "kept", "", partial(run, PROGRAM, "--release"))])
        outcome.apply([*state_changes("the health check's settings", "health", {}), *whole_file(PROGRAM, None)])


def _prolog(params: Params, outcome: Outcome) -> Iterator[Change]:
    """A copy and not a link: the folder may be shared with nodes on which the link would lead nowhere."""
    earlier, place = load_state(_PROLOG).get("path"), None
    if params["enabled"] and params["sites_slurm"]:
        shown = (
            attempt(["scontrol", "show", "config"], 30, params["settings"]["environment"]) if runs_slurmd() else None
        )
        place = place_among_prologs(shown.stdout) if shown and not shown.code else earlier
        if not place:
            outcome.result["advice"] = (
                f"A timer runs the health check. To run it before each job too, call {HOOK} from your Prolog."
            )
    if earlier and earlier != place:
        yield from whole_file(earlier, None)
    yield from state_changes("the place among the site's prologs", _PROLOG, {"path": place} if place else {})
    if place:
        yield from whole_file(place, params["hook"], "0755")


def _timer(state: str, changed: bool) -> Iterator[Change]:
    return service_changes([{"name": _TIMER, "state": state, "on_change": "restart", "when": True}], changed)


if __name__ == "__main__":
    run_module(OPTIONS, work)
