"""Compares the hosts with each other, blames a failed link on the right end, and makes the table."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..module_utils.rdma_launch.errors import name_some
from .roster import HOSTS_NAMED

Finding = dict[str, str]


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    fabric: str = ""
    partner: str | None = None
    links: list[dict[str, Any]] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(finding["severity"] == "error" for finding in self.findings)


def finding(id: str, severity: str, message: str, fix: str) -> Finding:
    return {"id": id, "severity": severity, "message": message, "fix": fix}


def partners(hosts: Sequence[str], fabrics: Mapping[str, str], spare: Sequence[str]) -> dict[str, str]:
    """A ring on each fabric, so that each host is tested with two others. A lone host borrows one of `spare`."""
    chosen: dict[str, str] = {}
    for fabric in {fabrics[host] for host in hosts}:
        ring = [host for host in hosts if fabrics[host] == fabric]
        others = [host for host in spare if fabrics.get(host) == fabric and host not in hosts]
        chosen.update(zip(ring, [*ring[1:], ring[0]] if len(ring) > 1 else others, strict=False))
    return chosen


def judge(reports: dict[str, Report], ignored: Collection[str], only: Mapping[str, Collection[str]]) -> None:
    """`only` gives, for some hosts, the few findings that count as errors."""
    for host, found in [*_unlike_the_others(reports), *_link_faults(reports)]:
        if found not in reports[host].findings:
            reports[host].findings.append(found)
    for host, report in reports.items():
        for found in report.findings:
            if found["id"] in ignored or (host in only and found["id"] not in only[host]):
                found["severity"] = "warning"


def _unlike_the_others(reports: Mapping[str, Report]) -> Iterator[tuple[str, Finding]]:
    # What is compared, then each host's value. Cards are compared only with cards of their model.
    values: dict[tuple[str, str, str], dict[str, Any]] = collections.defaultdict(dict)
    for host, report in reports.items():
        if summary := report.summary:
            values["driver-differs", report.fabric, "The driver"][host] = summary["driver"]
            for model, versions in summary["firmware"].items():
                values["firmware-differs", report.fabric, f"The firmware of {model}"][host] = "/".join(versions)
            values["rails-differ", report.fabric, "The rails' count and rate"][host] = _rails(summary)
            if summary["gpus"]:
                values["gpus-differ", "", "The GPU count"][host] = summary["gpus"]
                values["driver-differs", "", "The GPU driver"][host] = summary["gpu_driver"]
    fixes = {
        "driver-differs": ("error", "Pin one version in the inventory, and run site.yml."),
        "firmware-differs": (
            "error",
            "Flash one version on all cards (mlxfwmanager), or add this id to `verify_ignore`.",
        ),
        "rails-differ": (
            "error",
            "Check its cards and cables; or, if it is of another kind, add this id to `verify_ignore`.",
        ),
        "gpus-differ": ("warning", "Look in dmesg for Xid 79. `rdma_gpus_per_node` makes this an error."),
    }
    for (id, _, what), by_host in values.items():
        # With no majority, the host that has less is the faulty one. Of versions, there is no telling.
        amounts = {value: _amount(id, reports[host].summary) for host, value in by_host.items()}
        counts = collections.Counter(by_host.values())
        usual, *rest = sorted(counts, key=lambda value: (-counts[value], -amounts[value]))
        tie = bool(rest) and (counts[rest[0]], amounts[rest[0]]) == (counts[usual], amounts[usual])
        for host, value in by_host.items():
            if value != usual or tie:
                other = usual if value != usual else rest[0]
                like = name_some([name for name, it in by_host.items() if it == other], HOSTS_NAMED)
                yield host, finding(id, fixes[id][0], f"{what} is {value}, but {other} on {like}.", fixes[id][1])


def _amount(id: str, summary: Mapping[str, Any]) -> float:
    return float({"rails-differ": sum(filter(None, summary["rates_gbps"])), "gpus-differ": summary["gpus"]}.get(id, 0))


def _link_faults(reports: Mapping[str, Report]) -> Iterator[tuple[str, Finding]]:
    links = [(host, report.partner or "", link) for host, report in reports.items() for link in report.links]
    proved = {(end, link["rail"]) for *ends, link in links for end in ends if not link["fault"]}
    for near, far, link in links:
        if fault := link["fault"]:
            named = {"here": [near], "there": [far]}.get(fault["culprit"])
            suspects = named or [end for end in (near, far) if (end, link["rail"]) not in proved] or [near, far]
            where = f"The fault is on {suspects[0]}." if len(suspects) == 1 else "It may be either host, or the path."
            ends = [f"{end} {port}".strip() for end, port in zip((near, far), link["ports"], strict=True)]
            # A rail of -1 stands for the TCP connection, whose message says what is known.
            message = f"From {' to '.join(ends)}, {fault['message']} {where if link['rail'] >= 0 else ''}".strip()
            # A borrowed partner has no row of its own.
            for host in [it for it in suspects if it in reports] or [near]:
                yield host, finding(fault["id"], "error", message, fault["fix"])


def _rails(summary: Mapping[str, Any]) -> str:
    rates = collections.Counter(f"{rate:g}" if rate else "?" for rate in summary["rates_gbps"])
    return " + ".join(f"{count} x {rate}" for rate, count in sorted(rates.items())) or "none"


def render(reports: Mapping[str, Report]) -> str:
    rows = [["HOST", "DRIVER", "FIRMWARE", "ACTIVE RAILS, Gb/s", "GPUS", "SLOWEST ib_write_bw", "VERDICT"]]
    for host, report in reports.items():
        summary = report.summary
        firmware = "/".join(sorted({it for versions in summary.get("firmware", {}).values() for it in versions}))
        warnings = sum(it["severity"] == "warning" for it in report.findings)
        verdict = "FAILED" if report.failed else f"ok, {warnings} warning(s)" if warnings else "ok"
        cells = [summary.get("driver"), firmware, summary and _rails(summary), summary.get("gpus"), _bandwidth(report)]
        rows.append([host, *(str(cell or "-") for cell in cells), verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    hosts_with = collections.defaultdict(list)
    for host, report in reports.items():
        for it in report.findings:
            hosts_with[it["severity"], it["id"], it["message"], it["fix"]].append(host)
    for (severity, id, message, fix), hosts in sorted(hosts_with.items(), key=lambda item: item[0][0], reverse=True):
        lines += ["", f"{severity}: {name_some(hosts, HOSTS_NAMED)}: {message} [{id}]", f"  fix: {fix}"]
    return "\n".join(lines)


def _bandwidth(report: Report) -> str:
    measured = [link["gbps"] for link in report.links if link["gbps"] is not None]
    if measured:
        soft = " (Soft-RoCE)" if report.summary.get("soft") else ""
        return f"{min(measured):.3g} Gb/s to {report.partner}{soft}"
    return next((link["note"] for link in report.links if link["note"]), "not measured")
