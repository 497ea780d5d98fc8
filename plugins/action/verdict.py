"""Prints the table of hosts, and returns each host's findings."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ansible.plugins.action import ActionBase

from ..module_utils.rdma_launch.strict_json import dumps
from ..plugin_utils.verdict import Report, finding, judge, render

# A node that takes no jobs yet stops a roll-out only for what the change itself broke.
_BROKEN_BY_A_CHANGE = (
    "driver-version",
    "gpu-driver",
    "hca-missing",
    "qos-drift",
    "qos-unreadable",
    "rdma-userspace-missing",
)


class ActionModule(ActionBase):
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        arguments = self._task.args
        variables = {host: task_vars["hostvars"][host] for host in arguments["hosts"]}
        reports = {host: _report(it, host in task_vars["ansible_play_hosts"]) for host, it in variables.items()}
        only = {
            host: _BROKEN_BY_A_CHANGE
            for host, it in variables.items()
            if reports[host].summary and it["_verify_change_only"]
        }
        judge(reports, arguments["ignore"], only)
        self._display.display(f"\n{render(reports)}\n")
        hosts = {host: {"ok": not report.failed, **asdict(report)} for host, report in reports.items()}
        if arguments["file"]:
            try:
                Path(arguments["file"]).expanduser().write_text(dumps({"format": 1, "hosts": hosts}, indent=2) + "\n")
            except OSError as error:
                return {"failed": True, "msg": f"cannot write `verify_report_file`: {error}"}
        return {
            "untested": [],
            "errors": {
                host: sorted({it["id"] for it in report.findings if it["severity"] == "error"})
                for host, report in reports.items()
            },
        }


def _report(variables: Any, still_in_play: bool) -> Report:
    if not still_in_play:
        message = "It could not be reached, or a task failed on it."
        return Report([finding("host-failed", "error", message, "See its error above, and run again with --limit.")])
    node, traffic = (
        json.loads(json.dumps(variables[name], default=str)) for name in ("_verify_node", "_verify_traffic")
    )
    partner = variables["_verify_partners"].get(variables["inventory_hostname"])
    report = Report(
        node["findings"],
        node["summary"],
        variables["_rdma_host"]["policy"]["fabric"],
        partner,
        traffic.get("links", []),
    )
    if partner and "links" not in traffic:
        message = f"No traffic was sent: {partner} could not be reached, or could not start its end."
        report.findings.append(finding("traffic-untested", "warning", message, "Run again when that host is up."))
    return report
