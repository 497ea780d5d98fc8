from __future__ import annotations

import tempfile
from pathlib import Path

from ..module_utils.ledger import SLURM_CONF, Ledger
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.host.system import NOT_FOUND, attempt, steps_run_here
from ..module_utils.rdma_launch.util.files import read
from ..module_utils.slurm_jobs import Layout, jobs_by_harm, read_jobs, refusals, removed, running_layout
from ..module_utils.slurm_node import REASON, daemon, node_state, update

DOCUMENTATION = """
module: job_guard
short_description: Refuse a change that would end a job
description:
  - Internal to the roles. It runs on the controller before any change, and again just before slurm.conf is written.
  - That second time, it first closes the partitions and nodes that are to go, so that no job slips in between.
author: rdma-launch
"""
OPTIONS = {
    "slurm_conf": {},
    # A change that no job would survive, such as "Slurm would be removed".
    "fatal_change": {},
    # Nodes whose running jobs are waited for.
    "leaving": {"type": "list", "elements": "str", "default": []},
    "close": {"type": "bool", "default": False},
}


def _without_controller(new: Layout) -> None:
    """Its jobs are on its disk, and nobody can say which they are. So only what it knew by name must stay."""
    if SLURM_CONF not in Ledger.load().files:
        return
    old = Layout.parse(read(Path(SLURM_CONF)) or "")
    names = [name for each in removed(old, new).values() for name in each]
    if names and Path(old.options.get("statesavelocation", ""), "job_state").exists():
        raise LaunchError.of(
            f"{', '.join(names)} would go, and slurmctld is not running to say whether jobs need them",
            "Start slurmctld, if need be by a run that removes nothing. Then run this again.",
        )


def _refuse_unreadable(text: str) -> None:
    """With a slurm.conf that they cannot read, the daemons would not come back, and in time their jobs would end."""
    with tempfile.NamedTemporaryFile("w", suffix=".conf") as file:
        print(text, file=file, flush=True)
        result = attempt(["scontrol", "show", "hostnames", "a"], env={"SLURM_CONF": file.name})
    if result.code not in (0, NOT_FOUND):
        fix = "Correct `slurm_settings`, `slurm_node_options` or the options in `slurm_partitions`."
        raise LaunchError.of(f"Slurm cannot read the new slurm.conf:\n{result.ending}", fix)


def _close(old: Layout, new: Layout) -> list[list[str]]:
    """Return the updates that undo it."""
    gone, undo = removed(old, new), []
    for name in gone.get("PartitionName", []):
        update(f"PartitionName={name}", "State=DRAIN")
        undo.append([f"PartitionName={name}", f"State={old.states[name]}"])
    for name in gone.get("NodeName", []) if new.nodes else []:
        if (state := node_state(name)) and not state.out_of_service:
            update(f"NodeName={name}", "State=DRAIN", f"Reason={REASON}")
            undo.append([f"NodeName={name}", "State=UNDRAIN"])
    return undo


def work(params: Params, outcome: Outcome) -> None:
    new, fatal = Layout.parse(params["slurm_conf"] or ""), params["fatal_change"]
    # On a bare host, the user and the plug-ins that it names are still missing.
    if not fatal and SLURM_CONF in Ledger.load().files:
        _refuse_unreadable(params["slurm_conf"])
    if not daemon("slurmctld") and not (fatal and (daemon("slurmd") or steps_run_here())):
        if not fatal:
            _without_controller(new)
        return
    old = running_layout()
    name, wanted = (it.options.get("clustername") for it in (old, new))
    if not fatal and name != wanted:
        message = f"the cluster is called {name}, and slurmctld would not start as {wanted}"
        raise LaunchError.of(message, f"Set `slurm_cluster_name: {name}`.")
    undo = _close(old, new) if params["close"] and not outcome.check_mode else []
    jobs = [job for job in read_jobs() if job.queued or set(params["leaving"]).isdisjoint(job.nodes)]
    harmed = {fatal: jobs} if fatal and jobs else jobs_by_harm(jobs, old, new)
    if harmed:
        for fields in undo:
            update(*fields)
        raise LaunchError(*refusals(harmed))


if __name__ == "__main__":
    run_module(OPTIONS, work)
