"""What must hold before a node is decommissioned, the kit is uninstalled, or a site's Slurm is replaced."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..module_utils.ledger import SLURM_CONF
from ..module_utils.rdma_launch.findings import Finding
from .host import GROUPS


def leaving_problems(
    playbook: str, surveys: Mapping[str, Any], groups: Mapping[str, Sequence[str]], in_run: Collection[str]
) -> Iterator[tuple[str, Finding]]:
    everyone = {host for group in GROUPS for host in groups.get(group, [])}
    managers = set(groups.get("subnet_manager", []))
    for host, survey in surveys.items():
        if playbook == "decommission" and everyone <= set(in_run):
            yield host, Finding("no host would be left", "Name the nodes with --limit, or run playbooks/uninstall.yml.")
        elif playbook == "decommission" and "controller" in survey["parts"]:
            yield host, Finding("the controller cannot leave its cluster", "Take it out of --limit.")
        elif playbook == "decommission" and "subnet_manager" in survey["parts"] and managers <= set(in_run):
            fix = "First add another host to the group `subnet_manager`, and run site.yml."
            yield host, Finding("the fabric would have no subnet manager", fix)
        elif playbook == "uninstall" and _binds_the_hosts(survey) and not everyone <= set(surveys):
            message = "other hosts count on it, so the kit goes only from all at once, and some are not in this run"
            fix = "For some nodes, run playbooks/decommission.yml. Drop dead ones from the inventory."
            yield host, Finding(message, fix)


def _has_our_slurm(survey: Mapping[str, Any]) -> bool:
    """With `slurm_enabled: false`, the site has made it its own."""
    return bool(survey["facts"]["slurm"]["ours"] and survey["settings"]["slurm_enabled"])


def _binds_the_hosts(survey: Mapping[str, Any]) -> bool:
    exports = "controller" in survey["parts"] and "the shared folder" in survey["facts"]["jobs_rely_on"]
    return _has_our_slurm(survey) or exports or "the subnet manager" in survey["facts"]["jobs_rely_on"]


def what_jobs_would_lose(
    playbook: str, surveys: Mapping[str, Any], controller: str, slurm: Mapping[str, Any]
) -> dict[str, Any]:
    """Say which host must ask Slurm about the jobs, and about what. Return nothing if no job can come to harm."""
    facts = {host: survey["facts"] for host, survey in surveys.items()}
    asked = [host for part in ("slurmctld", "slurmd") for host, it in facts.items() if it["slurm"][part]]
    if playbook == "uninstall":
        ours = any(map(_has_our_slurm, surveys.values()))
        lost = ["Slurm"] if ours else [what for it in facts.values() for what in it["jobs_rely_on"]]
        if lost and asked:
            return {"host": asked[0], "fatal_change": f"{lost[0]} would be removed", "close": ours}
    if playbook == "site" and slurm["files"] and controller in asked and not facts[controller]["slurm"]["ours"]:
        return {"host": controller, "fatal_change": "the site's Slurm would be replaced", "close": True}
    # The queue stays behind, on the old controller's disk.
    if playbook == "site" and slurm["moves"] and asked:
        return {"host": asked[0], "fatal_change": "the controller would change", "close": False}
    if playbook in ("site", "decommission") and slurm["changes"]:
        leaving = [survey["name"] for survey in surveys.values()] if playbook == "decommission" else []
        return {"host": controller, "slurm_conf": slurm["files"][SLURM_CONF], "leaving": leaving, "close": True}
    return {}
