"""Compares the hosts with each other, blames a failed link on the right end, and makes the table."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..module_utils.rdma_launch.errors import name_some
from .generations import Generation
from .roster import HOSTS_NAMED

# A finding as the modules return it, with the fields of `findings.OF_A_NODE`.
FindingJson = dict[str, str]


@dataclass
class Report:
    findings: list[FindingJson] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    fabric: str = ""
    partner: str | None = None
    links: list[dict[str, Any]] = field(default_factory=list)
    generation: Generation = field(default_factory=Generation)

    @property
    def rails_tried(self) -> int:
        return sum(link["rail"] >= 0 for link in self.links)

    @property
    def failed(self) -> bool:
        return any(finding["severity"] == "error" for finding in self.findings)


def finding(id: str, severity: str, message: str, fix: str) -> FindingJson:
    return {"id": id, "severity": severity, "message": message, "fix": fix}


def judge(reports: dict[str, Report], ignored: Collection[str], only: Mapping[str, Collection[str]]) -> None:
    """`only` gives, for some hosts, the few findings that count as errors."""
    for host, found in [*_unlike_the_others(reports), *_link_faults(reports)]:
        if found not in reports[host].findings:
            reports[host].findings.append(found)
    for host, report in reports.items():
        for found in report.findings:
            if found["id"] in ignored or (host in only and found["id"] not in only[host]):
                found["severity"] = "warning"


def coverage(report: Report, stranded: bool) -> tuple[bool, FindingJson | None]:
    """Say whether the host's traffic test was due and not sent at all, and warn of whatever it left out."""
    partner, tried, active = report.partner, report.rails_tried, len(report.summary.get("rates_gbps", ()))
    if stranded:
        message, fix = "No traffic was sent: no other node on its fabric works.", "Run again when one is up."
    elif partner and not tried:
        message = f"No traffic was sent: {partner} could not be reached, or could not start its end."
        fix = "Run again when that host is up."
    elif partner and tried < active:
        message = f"Traffic was sent on {tried} of {active} rails: {partner} has no match for the others."
        fix = "Verify it together with a working node that has the same rails."
    else:
        return False, None
    return not tried, finding("traffic-untested", "warning", message, fix)


def _unlike_the_others(reports: Mapping[str, Report]) -> Iterator[tuple[str, FindingJson]]:
    # What is compared and among which hosts, then each host's value.
    values: dict[tuple[str, object, str], dict[str, Any]] = collections.defaultdict(dict)
    for host, report in reports.items():
        if summary := report.summary:
            declared = report.generation
            values["driver-differs", (report.fabric, declared.driver), "The driver"][host] = summary["driver"]
            # The inventory names no firmware, so any declared difference may explain another one.
            alike = (report.fabric, declared.rails, declared.driver, declared.gpus)
            for model, versions in summary["firmware"].items():
                values["firmware-differs", alike, f"The firmware of {model}"][host] = "/".join(versions)
            values["rails-differ", (report.fabric, declared.rails), "The rails' count and rate"][host] = _rails(summary)
            if summary["gpus"]:
                values["gpus-differ", declared.gpus, "The GPU count"][host] = summary["gpus"]
                values["driver-differs", declared.gpu_driver, "The GPU driver"][host] = summary["gpu_driver"]
    fixes = {
        "driver-differs": ("error", "Pin its version in the inventory, for all hosts or by group, and run site.yml."),
        "firmware-differs": (
            "error",
            "Flash one version on all cards (mlxfwmanager), or add this id to `verify_ignore`.",
        ),
        "rails-differ": (
            "error",
            "Check its cards and cables. For another generation, set its `rdma_min_rate_gbps` and `rdma_rails`.",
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


def _link_faults(reports: Mapping[str, Report]) -> Iterator[tuple[str, FindingJson]]:
    links = [(host, report.partner or "", link) for host, report in reports.items() for link in report.links]
    # By port, since a rail may have another number in a pair of two generations.
    proved = {end for *ends, link in links if not link["fault"] for end in zip(ends, link["ports"], strict=True)}
    for near, far, link in links:
        if fault := link["fault"]:
            named = {"here": [near], "there": [far]}.get(fault["culprit"])
            ports = list(zip((near, far), link["ports"], strict=True))
            suspects = named or [end for end, port in ports if (end, port) not in proved] or [near, far]
            where = f"The fault is on {suspects[0]}." if len(suspects) == 1 else "It may be either host, or the path."
            ends = [f"{end} {port}".strip() for end, port in ports]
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
