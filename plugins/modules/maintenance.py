from __future__ import annotations

import time
from functools import partial

from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.host.system import Change, load_state, run, save_state
from ..module_utils.slurm_node import REASON, node_state, runs_slurmd

DOCUMENTATION = """
module: maintenance
short_description: Drain this node and wait for its jobs, or resume it
description:
  - Internal to the roles. It resumes a node only while the reason in Slurm is its own.
  - A note on the host marks the work as begun, so a run that is cut off is finished by the next.
author: rdma-launch
"""
OPTIONS = {
    "state": {"choices": ["begun", "ended"], "required": True},
    "node": {"required": True},
    "drain": {"type": "bool", "default": True},
    # One run waits only this long, so that no connection has to last as long as a job.
    "wait_s": {"type": "int", "default": 0},
}
_NOTE = "maintenance"
_CONTROLLER_RESTART_S = 180


def _begin(params: Params, outcome: Outcome) -> None:
    name, note = params["node"], load_state(_NOTE)
    in_slurm = note.get("in_slurm") or (params["drain"] and runs_slurmd())
    state = node_state(name, 30) if in_slurm else None
    if params["drain"] and state is None and runs_slurmd():
        raise LaunchError.of(f"slurmd runs here, but Slurm knows no node {name} to drain", "Set `rdma_node_name`.")
    if note.get("in_slurm") != (state is not None):
        outcome.apply([Change("maintenance", "", "begun", partial(save_state, _NOTE, {"in_slurm": state is not None}))])
    if state and not state.out_of_service:
        drain = partial(run, "scontrol", "update", f"NodeName={name}", "State=DRAIN", f"Reason={REASON}")
        outcome.apply([Change(f"Slurm node {name}", "in service", "drained", drain)])
    deadline = time.monotonic() + params["wait_s"]
    # Asked again after the drain: a job may have started just before it.
    while state and (state := node_state(name, 30)) and state.busy and time.monotonic() < deadline:
        time.sleep(2)
    outcome.result.update(in_slurm=state is not None, idle=not (state and state.busy))
    if state and state.busy:
        outcome.result["msg"] = (
            f"{name} still has jobs. It stays drained: run again later, or raise `rdma_drain_timeout_s`."
        )


def _end(params: Params, outcome: Outcome) -> None:
    name, note = params["node"], load_state(_NOTE)
    state = node_state(name, _CONTROLLER_RESTART_S) if note.get("in_slurm") else None
    if state and state.out_of_service and state.ours:
        resume = partial(run, "scontrol", "update", f"NodeName={name}", "State=RESUME")
        outcome.apply([Change(f"Slurm node {name}", "drained", "in service", resume)])
    if note:
        outcome.apply([Change("maintenance", "begun", "", partial(save_state, _NOTE, {}))])


def work(params: Params, outcome: Outcome) -> None:
    (_begin if params["state"] == "begun" else _end)(params, outcome)


if __name__ == "__main__":
    run_module(OPTIONS, work)
