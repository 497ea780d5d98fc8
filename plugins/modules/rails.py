from __future__ import annotations

import time
from dataclasses import asdict, replace
from pathlib import Path

from ..module_utils.outcome import Outcome, Params, run_module, state_changes
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.fabric.adapters import read_ports
from ..module_utils.rdma_launch.host.policy import Policy, label_of, port_of
from ..module_utils.rdma_launch.host.rails import POLICY, converge, differences, link_differences
from ..module_utils.rdma_launch.host.system import Change, load_state, locked

DOCUMENTATION = """
module: rails
short_description: Set each rail's QoS, MTU and addressing, now and for the next boot
description:
  - Internal to the roles. It reads, compares, and changes only what differs, through mlnx_qos or dcb.
  - The stage C(plan) only reports, so that the node can be drained first.
author: rdma-launch
"""
OPTIONS = {
    "policy": {"type": "dict", "required": True},
    "management": {"type": "list", "elements": "str", "default": []},
    "stage": {"choices": ["plan", "apply"], "required": True},
    "rollback": {"type": "bool", "default": False},
    # The driver is about to change, and with it the tools and the devices.
    "driver_pending": {"type": "bool", "default": False},
    # A driver that has just started brings its cards up one after another.
    "patience_s": {"type": "int", "default": 0},
}


def work(params: Params, outcome: Outcome) -> None:
    stored = load_state(POLICY)
    policy = _with_ports(params)
    if params["rollback"]:
        if not stored:
            outcome.defer([])
            outcome.result["links_pending"] = False
            return
        policy = replace(Policy.from_json(stored), qos=None)
    at_boot = state_changes("the rails' settings at boot", POLICY, asdict(policy))
    if params["stage"] == "plan" or outcome.check_mode:
        outcome.defer(
            [*_differences(policy, params["driver_pending"] or (outcome.check_mode and not stored)), *at_boot]
        )
        outcome.result["links_pending"] = bool(link_differences(policy))
    else:
        # First, or a driver event in between would bring the old settings back.
        outcome.apply(at_boot)
        outcome.changes += converge(policy)
    ports = read_ports(Path("/"))
    # A rail whose card is dead stays listed, so that jobs are told of it.
    outcome.result["hcas"] = [label_of(rail, port_of(rail, ports)) for rail in policy.rails]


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
