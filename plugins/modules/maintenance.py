from __future__ import annotations

import time
from functools import partial

from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.host.system import Change, load_state, save_state
from ..module_utils.slurm_node import REASON, UNVERIFIED, node_state, runs_slurmd, update

DOCUMENTATION = """
module: maintenance
short_description: Take this node out of Slurm's service, or put it back
description:
  - Internal to the roles. It resumes a node only while the reason in Slurm is its own.
  - C(begun) drains it and waits for its jobs, and C(ended) resumes it. C(held) drains it until it is C(admitted).
  - A note on the host marks each as begun, so a run that is cut off is finished by the next.
author: rdma-launch
"""
OPTIONS = {
    "state": {"choices": ["begun", "ended", "held", "admitted"], "required": True},
    "node": {"required": True},
    "drain": {"type": "bool", "default": True},
    # Whether the roles write Slurm's list of nodes, so that one which it lacks is new and not misnamed.
    "listed_by_us": {"type": "bool", "default": False},
    # Why it is held. With `ended`, it is held instead of being resumed.
    "why": {},
    # One run waits only this long, so that no connection has to last as long as a job.
    "wait_s": {"type": "int", "default": 0},
}
_NOTE = "maintenance"
_HOLD = "unverified"
_CONTROLLER_RESTART_S = 180


def _begin(params: Params, outcome: Outcome) -> None:
    name, note = params["node"], load_state(_NOTE)
    in_slurm = note.get("in_slurm") or (params["drain"] and runs_slurmd())
    state = node_state(name, 30) if in_slurm else None
    if params["drain"] and state is None and runs_slurmd() and not params["listed_by_us"]:
        raise LaunchError.of(f"slurmd runs here, but Slurm knows no node {name} to drain", "Set `rdma_node_name`.")
    if note.get("in_slurm") != (state is not None):
        outcome.apply([Change("maintenance", "", "begun", partial(save_state, _NOTE, {"in_slurm": state is not None}))])
    if state and not state.out_of_service:
        outcome.apply([_drain(name, REASON)])
    if not params["drain"]:
        # Also where an earlier run drained it for a change that the inventory has since taken back.
        outcome.result.update(in_slurm=state is not None, idle=True)
        return
    deadline = time.monotonic() + params["wait_s"]
    # Asked again after the drain: a job may have started just before it.
    while state and (state := node_state(name, 30)) and state.busy and time.monotonic() < deadline:
        time.sleep(2)
    outcome.result.update(in_slurm=state is not None, idle=not (state and state.busy), disruptive=state is not None)
    if state and state.busy:
        outcome.result["msg"] = (
            f"{name} still has jobs. It stays drained: run again later, or raise `rdma_drain_timeout_s`."
        )


def _end(params: Params, outcome: Outcome) -> None:
    name, note = params["node"], load_state(_NOTE)
    state = node_state(name, _CONTROLLER_RESTART_S) if note.get("in_slurm") else None
    if state and state.in_maintenance and params["why"]:
        _note_hold(outcome, True)
        outcome.apply([_drain(name, f"{UNVERIFIED}: {params['why']}")])
    elif state and state.in_maintenance:
        resume = partial(update, f"NodeName={name}", "State=RESUME")
        outcome.apply([Change(f"Slurm node {name}", "drained", "in service", resume)])
    if note:
        outcome.apply([Change("maintenance", "begun", "", partial(save_state, _NOTE, {}))])


def _hold(params: Params, outcome: Outcome) -> None:
    name, reason = params["node"], f"{UNVERIFIED}: {params['why']}"
    state = node_state(name, 30) if params["listed_by_us"] or runs_slurmd() else None
    # Someone else's drain keeps jobs off as well. A node that is only down comes back by itself.
    ours = state and (state.unverified or (state.in_maintenance and not load_state(_NOTE)))
    if state and state.reason != reason and (ours or state.flags.isdisjoint({"DRAIN", "FAIL"})):
        _note_hold(outcome, True)
        outcome.apply([_drain(name, reason)])


def _admit(params: Params, outcome: Outcome) -> None:
    name = params["node"]
    if load_state(_HOLD) and (state := node_state(name, 30)) and state.unverified:
        # RESUME would also lift a DOWN that someone has asked for.
        undrain = partial(update, f"NodeName={name}", "State=UNDRAIN")
        outcome.apply([Change(f"Slurm node {name}", "drained", "in service", undrain)])
    _note_hold(outcome, False)


def _drain(name: str, reason: str) -> Change:
    drain = partial(update, f"NodeName={name}", "State=DRAIN", f"Reason={reason}")
    return Change(f"Slurm node {name}", "", f"drained: {reason}", drain)


def _note_hold(outcome: Outcome, held: bool) -> None:
    if not outcome.check_mode:
        save_state(_HOLD, {"held": True} if held else {})


def work(params: Params, outcome: Outcome) -> None:
    {"begun": _begin, "ended": _end, "held": _hold, "admitted": _admit}[params["state"]](params, outcome)


if __name__ == "__main__":
    run_module(OPTIONS, work)
