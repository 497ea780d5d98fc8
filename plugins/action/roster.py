"""Joins the hosts' surveys into one picture of the cluster, or stops the run with every problem that they found."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ansible.plugins.action import ActionBase

from ..module_utils.ledger import SLURM_CONF, checksum
from ..module_utils.rdma_launch.errors import name_some
from ..module_utils.rdma_launch.findings import Finding
from ..plugin_utils.claims import file_problems
from ..plugin_utils.health import health_scripts
from ..plugin_utils.leaving import leaving_problems, what_jobs_would_lose
from ..plugin_utils.monitoring import services_of
from ..plugin_utils.networks import networks
from ..plugin_utils.roster import HOSTS_NAMED, cluster_problems, describe, merged_roster, newest
from ..plugin_utils.slurm_conf import SlurmConf, release_problems


class ActionModule(ActionBase):
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        playbook, groups = self._task.args["playbook"], task_vars["groups"]
        surveys = {host: task_vars["hostvars"][host]["_rdma_host"] for host in task_vars["ansible_play_hosts"]}
        problems = [(host, Finding(**it)) for host, survey in surveys.items() for it in survey["problems"]]
        if playbook == "bundle" or not all("facts" in survey for survey in surveys.values()):
            return self._refuse(problems) if problems else {}
        settings = {host: survey["settings"] for host, survey in surveys.items()}
        reference = next(iter(settings.values()))
        elsewhere = [it["facts"]["roster"] for it in self._task.args["left_out"] if "facts" in it]
        stored = [*elsewhere, *(survey["facts"]["roster"] for survey in surveys.values())]
        leaving = list(surveys) if playbook == "decommission" else []
        staying = {group: [host for host in hosts if host not in leaving] for group, hosts in groups.items()}
        roster = merged_roster({host: it["member"] for host, it in surveys.items()}, stored, staying, reference)
        members, controller = roster["members"], next(iter(groups.get("controller", [])), "")
        left_out = [host for host in groups["all"] if host not in task_vars["ansible_play_hosts_all"]]
        problems += cluster_problems(members, settings)
        problems += leaving_problems(playbook, surveys, groups, task_vars["ansible_play_hosts_all"])
        if controller and controller not in [*members, *leaving] and reference["slurm_enabled"]:
            problems.append(
                (controller, Finding("the controller was never set up, and is not in this run", "Run without --limit."))
            )
        elif self._task.args["left_out"] and not elsewhere and not any(stored):
            fix = "Bring one of them up, or run without --limit."
            problems.append(
                (left_out[0], Finding("no host outside --limit answers, so the cluster's members are unknown", fix))
            )
        slurm: dict[str, Any] = {"files": {}, "changes": False, "nodes_first": False, "moves": False, "newcomers": []}
        if reference["slurm_enabled"] and controller in members:
            slurm = _slurm(roster, surveys, newest(stored).get("members", {}), groups, controller)
            releases = {
                it["item"]: it["facts"]["slurm"]["release"] for it in self._task.args["left_out"] if "facts" in it
            }
            releases.update({host: survey["slurm_release"] for host, survey in surveys.items()})
            problems += release_problems(releases, controller) if playbook == "site" else ()
        key = self._munge_key(surveys, controller)
        for host, survey in surveys.items():
            problems += [(host, it) for it in file_problems(survey, playbook, slurm["files"], key)]
        if problems:
            return self._refuse(problems)
        if playbook == "site" and reference["slurm_enabled"]:
            self._warn_of_dropped([host for host in newest(stored).get("members", {}) if host not in members])
        # The rosters are written last, so a run that was cut off still shows as a change.
        changed = playbook in ("site", "decommission") and any(it.get("digest") != roster["digest"] for it in elsewhere)
        if controller not in surveys:
            slurm["changes"] = changed and bool(slurm["files"])
        return {
            "roster": roster,
            "members": members,
            "networks": networks(members, reference["rdma_networks"]),
            "controller": controller,
            "monitoring": {host: services_of(host, member["parts"], reference) for host, member in members.items()},
            "surveyed": list(surveys),
            "left_out": [host for host in left_out if host in members] if changed else [],
            "slurm": slurm,
            "guard": what_jobs_would_lose(playbook, surveys, controller, slurm),
        }

    def _munge_key(self, surveys: Mapping[str, Any], controller: str) -> str | None:
        """Give the checksum of the controller's key, if this run has seen that host."""
        seen = [surveys[controller]] if controller in surveys else []
        seen += [it for it in self._task.args["left_out"] if it.get("item") == controller and "facts" in it]
        return seen[0]["facts"]["slurm"]["key"] if seen else None

    def _warn_of_dropped(self, hosts: list[str]) -> None:
        if hosts:
            self._display.warning(
                f"{name_some(hosts, HOSTS_NAMED)} left the inventory with the munge key, and can still submit jobs. "
                "List such a host again, and run playbooks/decommission.yml with --limit on it."
            )

    def _refuse(self, problems: list[tuple[str, Finding]]) -> dict[str, Any]:
        lines = describe(problems)
        self._display.display("\n".join(["", *lines, ""]), color="red", stderr=True)
        first = lines[0].partition("\n")[0]
        return {"failed": True, "msg": f"Nothing was changed. {len(lines)} problem(s), the first: {first}"}


def _slurm(
    roster: Mapping[str, Any], surveys: Mapping[str, Any], earlier: Mapping[str, Any], groups: Any, controller: str
) -> dict[str, Any]:
    """Give Slurm's files, whether the controller has others, and the nodes that must first be verified."""
    each = [survey["settings"] for survey in surveys.values()]
    # There is one slurm.conf. Its scripts do nothing on a node that has no health check.
    settings = next((it for it in each if it["health_enabled"]), each[0])
    conf = SlurmConf(roster["members"], controller, groups, settings)
    files, staying = conf.files, roster["members"].keys() & earlier.keys()
    found = surveys[controller]["facts"]["slurm"] if controller in surveys else {}
    return {
        "files": files,
        "scripts": health_scripts(settings),
        "changes": found.get("conf_checksum") != checksum(os.fsencode(files[SLURM_CONF])),
        # A controller that learns of a GPU's type before the node does gives jobs no GPU, until it restarts again.
        "nodes_first": any(conf.gpus(earlier[host]) != conf.gpus(roster["members"][host]) for host in staying),
        "moves": any(
            "controller" in it["parts"] and it["hostname"] != roster["members"][controller]["hostname"]
            for it in earlier.values()
        ),
        "newcomers": [
            host
            for host, survey in surveys.items()
            if "compute" in survey["parts"]
            and not survey["facts"]["slurm"]["busy"]
            and not (survey["facts"]["slurm"]["slurmd"] and host in earlier)
        ],
    }
