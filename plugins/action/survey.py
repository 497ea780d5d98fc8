"""Checks one host's variables, then the host itself. Problems are returned, for `roster` to report together."""

from __future__ import annotations

import json
from typing import Any

from ansible.errors import AnsibleError
from ansible.plugins.action import ActionBase
from ansible.release import __version__ as ANSIBLE_VERSION

from ..module_utils.operating_system import numbers
from ..module_utils.rdma_launch.findings import Finding
from ..plugin_utils.claims import claims_of
from ..plugin_utils.host import Host, is_address
from ..plugin_utils.host_rules import host_problems
from ..plugin_utils.inventory_rules import inventory_problems
from ..plugin_utils.variables import misspellings, options, read_settings, without_secrets

# Before it, templates turn numbers and nulls into text.
_OLDEST_ANSIBLE = (2, 19)


class ActionModule(ActionBase):
    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        if numbers(ANSIBLE_VERSION) < _OLDEST_ANSIBLE:
            message = f"These roles need ansible-core 2.19 or later, not {ANSIBLE_VERSION}. That needs Python 3.11."
            return {"failed": True, "msg": message}
        playbook, groups = self._task.args["playbook"], task_vars["groups"]
        given, unreadable = self._variables(task_vars)
        settings, wrong_types = read_settings(given)
        host = Host(task_vars["inventory_hostname"], settings, task_vars["group_names"], bool(groups.get("login")))
        problems = [*misspellings(task_vars)]
        problems += inventory_problems(host, {**unreadable, **wrong_types}, None if playbook == "bundle" else groups)
        if problems:
            return {"problems": [problem.to_json() for problem in problems]}
        reached_at = str(self._templar.template(task_vars.get("ansible_host", host.name)))
        arguments = {
            "policy": host.policy,
            "accounts": host.accounts,
            "claims": claims_of(host, playbook),
            "shared_folder": settings["shared_folder_path"],
            "address": reached_at if is_address(reached_at) else None,
        }
        result: dict[str, Any] = self._execute_module(
            "rdma_launch.cluster.host_survey", _plain(arguments), task_vars=task_vars
        )
        self._remove_tmp_path(self._connection._shell.tmpdir)
        if result.get("failed"):
            return result
        facts = result["facts"]
        member = host.member(facts)
        found = {
            **member,
            "member": member,
            "settings": without_secrets(settings),
            "facts": facts,
            "claims": claims_of(host, playbook),
            "slurm_release": host.slurm_release(facts),
            "gpu_driver": host.installs_gpu_driver(facts),
            "problems": [problem.to_json() for problem in host_problems(host, facts, playbook in ("site", "bundle"))],
        }
        # The interpreter that Ansible found, or it would look again for each task.
        return {**_plain(found), "ansible_facts": result.get("ansible_facts", {})}

    def _variables(self, task_vars: Any) -> tuple[dict[str, Any], dict[str, Finding]]:
        given, problems = {}, {}
        for name in options().keys() & task_vars.keys():
            try:
                given[name] = _plain(self._templar.template(task_vars[name]))
            except AnsibleError as error:
                problems[name] = Finding(f"`{name}` cannot be worked out: {error}", "Correct its template")
        return given, problems


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
