from __future__ import annotations

import time
from dataclasses import asdict, replace
from pathlib import Path

from ..module_utils.managed_files import whole_file
from ..module_utils.outcome import Outcome, Params, run_module, state_changes
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.fabric.adapters import read_ports
from ..module_utils.rdma_launch.host.links import link_settings, note_what_is_found
from ..module_utils.rdma_launch.host.managers import Managers
from ..module_utils.rdma_launch.host.policy import Policy, label_of, port_of
from ..module_utils.rdma_launch.host.rails import (
    POLICY,
    converge,
    differences,
    link_differences,
    undo,
    undoing_changes,
    withdrawal,
)
from ..module_utils.rdma_launch.host.system import Change, load_state, locked

DOCUMENTATION = """
module: rails
short_description: Set each rail's QoS, MTU and addressing, now and for the next boot
description:
  - Internal to the roles. It reads, compares, and changes only what differs, through mlnx_qos or dcb.
  - The stage C(plan) only reports, so that the node can be drained first.
  - With C(remove), it puts back what it found, and takes away what it made.
author: rdma-launch
"""
OPTIONS = {
    "policy": {"type": "dict"},
    "management": {"type": "list", "elements": "str", "default": []},
    "stage": {"choices": ["plan", "apply"], "required": True},
    "rollback": {"type": "bool", "default": False},
    "remove": {"type": "bool", "default": False},
    # The driver is about to change, and with it the tools and the devices.
    "driver_pending": {"type": "bool", "default": False},
    # A driver that has just started brings its cards up one after another.
    "patience_s": {"type": "int", "default": 0},
}


def work(params: Params, outcome: Outcome) -> None:
    outcome.result.update(links_pending=False, notes=[])
    if params["remove"]:
        _remove(params, outcome)
    elif params["policy"]:
        _set(params, outcome)
    else:
        raise LaunchError.of("the rails module needs `policy` or `remove`")


def _set(params: Params, outcome: Outcome) -> None:
    stored = load_state(POLICY)
    policy = _with_ports(params)
    if params["rollback"]:
        if not stored:
            outcome.defer([])
            return
        policy = replace(Policy.from_json(stored), qos=None)
    at_boot = state_changes("the rails' settings at boot", POLICY, asdict(policy))
    links = link_settings(policy)
    managers = Managers(links, whole_file)
    if params["stage"] == "plan" or outcome.check_mode:
        live = _differences(policy, params["driver_pending"] or (outcome.check_mode and not stored))
        outcome.defer([*live, *at_boot, *managers.changes_before_links(), *managers.changes_after_links()])
        outcome.result["links_pending"] = bool(link_differences(policy))
    else:
        note_what_is_found(policy)
        # First, or a driver event in between would bring the old settings back.
        outcome.apply(at_boot)
        outcome.apply(managers.changes_before_links())
        outcome.changes += converge(policy)
        outcome.apply(managers.changes_after_links())
        if any(rail.vlan for rail in policy.rails):
            # Only once a VLAN is there does it show who manages it.
            outcome.apply(Managers(links, whole_file).changes_before_links())
        drained = any(change.disruptive for change in outcome.changes)
        outcome.result["notes"] = managers.reload(drained, params["management"])
    ports = read_ports(Path("/"))
    # A rail whose card is dead stays listed, so that jobs are told of it.
    outcome.result["hcas"] = [label_of(rail, port_of(rail, ports)) for rail in policy.rails]


def _remove(params: Params, outcome: Outcome) -> None:
    managers = Managers([], whole_file)
    with locked("rails"):
        live = [*undoing_changes(), *managers.changes_after_links()]
    if params["stage"] == "plan" or outcome.check_mode:
        outcome.defer([*withdrawal(), *managers.changes_before_links(), *live])
        return
    outcome.apply(withdrawal())
    outcome.apply(managers.changes_before_links())
    # Before the links change, or networkd would answer a bounce with our old address.
    outcome.result["notes"] = managers.reload(any(change.disruptive for change in live), params["management"])
    outcome.changes += undo()
    outcome.apply(managers.changes_after_links())


def _with_ports(params: Params) -> Policy:
    deadline = time.monotonic() + params["patience_s"]
    while True:
        policy = Policy.from_json(params["policy"]).resolved(params["management"])
        ports = read_ports(Path("/"))
        there = policy.soft or (policy.rails and all(port_of(rail, ports) for rail in policy.rails))
        if there or time.monotonic() >= deadline:
            return policy
        time.sleep(2)


def _differences(policy: Policy, tools_may_be_missing: bool) -> list[Change]:
    try:
        with locked("rails"):
            return differences(policy)
    except LaunchError as error:
        if not tools_may_be_missing:
            raise
        return [Change("the rails' settings", f"unknown: {error.problems[0].message}", "the policy's", tuple, True)]


if __name__ == "__main__":
    run_module(OPTIONS, work)
