"""Chooses each node's partner for the traffic test, the rails to use, and the bandwidth to expect."""

from __future__ import annotations

import json
from typing import Any

from ansible.plugins.action import ActionBase

from ..plugin_utils.generations import Generation, common_rails, partners
from ..plugin_utils.variables import Settings, read_settings

_DECLARED = ("rdma_fabric", "rdma_rails", "rdma_min_rate_gbps", "verify_min_bandwidth_gbps")


class ActionModule(ActionBase):
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        arguments, hostvars = self._task.args, task_vars["hostvars"]
        members = task_vars["_rdma_cluster"]["members"]
        policies = {host: member["policy"] for host, member in members.items() if member["policy"]}
        ready: list[str] = []
        absent: list[str] = []
        for host in arguments["hosts"] if arguments["wanted"] else []:
            if host not in task_vars["ansible_play_hosts"]:
                absent.append(host)
            elif not hostvars[host]["_verify_change_only"]:
                (ready if hostvars[host]["_verify_node"]["summary"]["rates_gbps"] else absent).append(host)
        spare = [host for host in arguments["spare"] if host not in arguments["hosts"]]
        settings = {host: _settings(hostvars[host]) for host in ready}
        rails = {host: Generation.of(it).rails for host, it in settings.items()}
        declared = list(rails.values())
        # Only a host that is alone in its generation borrows one, and a cluster may have a thousand to read.
        spare = spare if any(declared.count(it) == 1 for it in set(declared)) else []
        for host in spare:
            settings[host] = _settings(hostvars[host])
            rails[host] = Generation.of(settings[host]).rails._replace(fabric=policies[host]["fabric"])
        pairs = {}
        for near, far in partners(ready, rails, spare).items():
            ends = policies[near], policies[far]
            if rails[near] != rails[far]:
                ends = common_rails(*ends, [_interfaces(hostvars[it]) for it in (near, far)])
            min_gbps = min(settings[it]["verify_min_bandwidth_gbps"] for it in (near, far))
            pairs[near] = {"partner": far, "near_policy": ends[0], "far_policy": ends[1], "min_gbps": min_gbps}
        deserted = {policies[host]["fabric"] for host in absent if host in policies}
        return {"pairs": pairs, "stranded": [it for it in ready if it not in pairs and rails[it].fabric in deserted]}


def _settings(variables: Any) -> Settings:
    """A host that --limit leaves out was not surveyed, so its variables are read here."""
    if surveyed := variables.get("_rdma_host", {}).get("settings"):
        return dict(surveyed)
    given = json.loads(json.dumps({name: variables[name] for name in _DECLARED if name in variables}, default=str))
    settings, problems = read_settings(given)
    return read_settings({})[0] if problems else settings


def _interfaces(variables: Any) -> dict[str, Any]:
    return dict(variables.get("_rdma_host", {}).get("facts", {}).get("interfaces", {}))
