"""Runs a module that changes a host. It adds the operator's word on files, and notes what a dry run would change."""

from __future__ import annotations

from typing import Any

from ansible.plugins.action import ActionBase

from ..plugin_utils.claims import replaceable
from ..plugin_utils.summary import Planned, note


class ActionModule(ActionBase):
    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        host, arguments = self._task.delegate_to or task_vars["inventory_hostname"], dict(self._task.args)
        if survey := task_vars.get("_rdma_host"):
            member = task_vars["_rdma_cluster"].get("members", {}).get(host, survey)
            arguments["consent"] = {"replace": replaceable(survey["settings"]), "keep": member.get("keep", [])}
        result: dict[str, Any] = self._execute_module(module_args=arguments, task_vars=task_vars)
        self._remove_tmp_path(self._connection._shell.tmpdir)
        if self._task.check_mode and result.get("changes"):
            slurm = survey["facts"]["slurm"] if survey else {}
            drain = bool(result.get("disruptive") and (slurm.get("slurmd") or slurm.get("busy")))
            reboot = bool(result.get("reboot"))
            note(Planned(host, self._task.name, list(result["changes"]), drain, reboot))
        return result
