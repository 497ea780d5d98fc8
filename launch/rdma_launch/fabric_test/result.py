"""What a fabric test is asked, and fabric-test.json, which it leaves. Fields may be added; none is ever removed."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rdma_launch.errors import InputError, refuse_newer_format
from rdma_launch.fabric.facts import JOB_PORTS
from rdma_launch.findings import Finding

FORMAT = 1
FILE_NAME = "fabric-test.json"
DEFAULT_MIN_GBPS = 100.0
RDMA, TCP = "rdma", "tcp"
# The fields of a finding that the file holds. In place of `blamed` it has `exclude`: jobs should keep off `nodes`.
_REQUIRED = ("id", "severity", "nodes", "message", "fix")
_STORED = (*_REQUIRED, "port", "certain")

# What can be wrong with a link, how that shows, and what fixes it.
SLOW, HIGH_LATENCY = "slow", "high-latency"
UNREACHABLE, TCP_BLOCKED, PATH_MTU = "rail-unreachable", "tcp-blocked", "path-mtu"
NO_ROCE, NO_RDMA, STALLS, NO_ANSWER = "udp-4791-blocked", "rdma-unreachable", "transfer-stalls", "no-answer"
SYMPTOMS = {
    SLOW: "is slow",
    HIGH_LATENCY: "has a high latency",
    UNREACHABLE: "carries nothing",
    TCP_BLOCKED: "takes no TCP connection, which the tools and NCCL need for their set-up",
    PATH_MTU: "carries small packets, but drops those of the full MTU",
    NO_ROCE: "answers ping, but carries no RDMA: most likely UDP 4791 is dropped",
    NO_RDMA: "carries no RDMA",
    STALLS: "carries small messages, but stalls on large ones",
    NO_ANSWER: "could not be tested",
}
FIXES = {
    SLOW: "Check the cable, the card's PCIe width (lspci -vv), and the switch port's errors, PFC and ECN.",
    HIGH_LATENCY: "Check the route, and the host's load and power saving.",
    UNREACHABLE: "Check the cable, the switch port, the VLAN and the routes.",
    TCP_BLOCKED: f"Open TCP {JOB_PORTS} between the nodes; `site.yml` does.",
    PATH_MTU: "Allow the interfaces' MTU on every switch port and router of the path.",
    NO_ROCE: "Allow UDP 4791 in the switches' ACLs and the hosts' firewalls. Then check the GID index.",
    NO_RDMA: "Check that both ports are in one subnet and partition (iblinkinfo), or the GID index on RoCE.",
    STALLS: "Check the MTU and PFC on the path, and the ports' error counters.",
    NO_ANSWER: "See dmesg there: a tool may be stuck in the driver.",
}


@dataclass(frozen=True)
class Request:
    """Holds what the user asked of a fabric test."""

    tcp: bool = False
    full: bool = False
    scale: bool = False
    all_reduce: bool = True
    seconds: float = 2
    timeout_s: float = 20
    min_gbps: float | None = None
    site_min_gbps: float | None = None
    # Nodes that could not take part, with the reason: those that Slurm keeps from work, and those that failed.
    skipped: dict[str, str] = field(default_factory=dict)
    dead: dict[str, str] = field(default_factory=dict)


@dataclass
class Link:
    """Holds the measurement of one direction of one pair, on one rail, in one round."""

    round: int
    source: str
    target: str
    rail: int
    source_port: str
    target_port: str
    gbps: float | None = None
    latency_us: float | None = None
    memory: str = "host"
    problem: str | None = None
    detail: str | None = None
    # Of the slower port.
    rate_gbps: float | None = None


@dataclass
class AllReduce:
    """Holds the figures of one all-reduce, or why there are none."""

    nodes: int
    tool: str
    bus_gbps: float | None = None
    p50_us: float | None = None
    p99_us: float | None = None
    jitter_us: float | None = None
    problem: str | None = None


@dataclass
class Result:
    """Holds all that a fabric test measured and found."""

    mode: str
    nodes: list[str]
    soft_roce: bool = False
    full: bool = False
    rounds: int = 0
    min_gbps: float | None = None
    links: list[Link] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    all_reduce: list[AllReduce] = field(default_factory=list)

    @property
    def exclude(self) -> list[str]:
        return list(dict.fromkeys(node for finding in self.findings for node in finding.blamed))

    @property
    def bus_gbps(self) -> dict[int, float | None]:
        """Return the all-reduce's bus rate by its number of nodes."""
        return {it.nodes: it.bus_gbps for it in self.all_reduce}

    @property
    def on_hardware(self) -> bool:
        return self.mode == RDMA and not self.soft_roce

    @property
    def ok(self) -> bool:
        return not any(finding.is_error for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """Return the result as fabric-test.json holds it."""
        findings = [{**it.to_json(_STORED), "nodes": [*it.nodes], "exclude": bool(it.blamed)} for it in self.findings]
        return {"format": FORMAT, "ok": self.ok, "exclude": self.exclude, **asdict(self), "findings": findings}


def median_gbps(links: Iterable[Link]) -> float | None:
    """Return the median rate of the links that carried data."""
    rates = [link.gbps for link in links if link.gbps is not None]
    return statistics.median(rates) if rates else None


def read_result(path: Path) -> Result:
    """Read fabric-test.json, or what `--json` printed."""
    import pydantic  # Only the launcher reads results.

    fix = f"Give the run of a fabric test that has ended, or its {FILE_NAME}."
    try:
        document = json.loads(path.read_bytes())
        refuse_newer_format(document["format"], FORMAT, str(path))
        findings = [_finding_fields(it) for it in document.get("findings", ())]
        return pydantic.TypeAdapter(Result).validate_python({**document, "findings": findings})
    except OSError as error:
        raise InputError.of(f"cannot read the result: {error.strerror}", fix, str(path)) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError.of("this is not the result of a fabric test", fix, str(path)) from None


def _finding_fields(stored: dict[str, Any]) -> dict[str, Any]:
    fields = {name: stored[name] for name in _STORED if name in _REQUIRED or name in stored}
    return {**fields, "blamed": stored["nodes"] if stored.get("exclude") else ()}
