"""Prints the table of hosts, and returns each host's errors and the hosts that sent no traffic though it was due."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ansible.plugins.action import ActionBase

from ..module_utils.rdma_launch.causes import RDMA_USERSPACE_MISSING
from ..module_utils.rdma_launch.util.strict_json import dumps
from ..plugin_utils.generations import Generation
from ..plugin_utils.verify_report import Report, coverage, finding, judge, render

# A node that takes no jobs yet stops a roll-out only for what the change itself broke.
_BROKEN_BY_A_CHANGE = (
    "driver-version",
    "gpu-driver",
    "hca-missing",
    "qos-drift",
    "qos-unreadable",
    RDMA_USERSPACE_MISSING,
)


class ActionModule(ActionBase):
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        arguments = self._task.args
        variables = {host: task_vars["hostvars"][host] for host in arguments["hosts"]}
        pairs, stranded = task_vars["_verify_pairs"]["pairs"], task_vars["_verify_pairs"]["stranded"]
        reports = {
            host: _report(it, host in task_vars["ansible_play_hosts"], pairs.get(host, {}).get("partner"))
            for host, it in variables.items()
        }
        untested = []
        for host, report in reports.items():
            unsent, warning = coverage(report, host in stranded)
            if warning:
                report.findings.append(warning)
            if unsent:
                untested.append(host)
        only = {
            host: _BROKEN_BY_A_CHANGE
            for host, it in variables.items()
            if reports[host].summary and it["_verify_change_only"]
        }
        judge(reports, arguments["ignore"], only)
        self._display.display(f"\n{render(reports)}\n")
        hosts = {host: {"ok": not report.failed, **asdict(report)} for host, report in reports.items()}
        for entry in hosts.values():
            del entry["generation"]
        if arguments["file"]:
            try:
                Path(arguments["file"]).expanduser().write_text(dumps({"format": 1, "hosts": hosts}, indent=2) + "\n")
            except OSError as error:
                return {"failed": True, "msg": f"cannot write `verify_report_file`: {error}"}
        return {
            "errors": {
                host: sorted({it["id"] for it in report.findings if it["severity"] == "error"})
                for host, report in reports.items()
            },
            "untested": untested,
            "measured": [
                end
                for host, report in reports.items()
                if any(link["gbps"] is not None for link in report.links)
                for end in (host, report.partner)
            ],
        }


def _report(variables: Any, still_in_play: bool, partner: str | None) -> Report:
    if not still_in_play:
        message = "It could not be reached, or a task failed on it."
        return Report([finding("host-failed", "error", message, "See its error above, and run again with --limit.")])
    node, traffic = (
        json.loads(json.dumps(variables[name], default=str)) for name in ("_verify_node", "_verify_traffic")
    )
    return Report(
        node["findings"],
        node["summary"],
        variables["_rdma_host"]["policy"]["fabric"],
        partner,
        traffic.get("links", []),
        Generation.of(variables["_rdma_host"]["settings"]),
    )
