"""What a fabric test is asked, and fabric-test.json, which it leaves. Fields may be added; none is ever removed."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rdma_launch.errors import InputError, refuse_newer_format
from rdma_launch.fabric.facts import JOB_PORTS
from rdma_launch.run.folder import RunFolder
from rdma_launch.util.files import write_json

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

FORMAT = 1
FILE_NAME = "fabric-test.json"
DEFAULT_MIN_GBPS = 100.0
RDMA, TCP = "rdma", "tcp"


@dataclass(frozen=True)
class Request:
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
    """One direction of one pair, on one rail, in one round."""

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


@dataclass(frozen=True)
class Finding:
    id: str
    severity: str
    nodes: list[str]
    message: str
    fix: str
    port: str | None = None
    certain: bool = True
    # Jobs should keep off `nodes`.
    exclude: bool = False


@dataclass
class AllReduce:
    nodes: int
    tool: str
    bus_gbps: float | None = None
    p50_us: float | None = None
    p99_us: float | None = None
    jitter_us: float | None = None
    problem: str | None = None


@dataclass
class Result:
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
        return list(dict.fromkeys(node for finding in self.findings if finding.exclude for node in finding.nodes))

    @property
    def on_hardware(self) -> bool:
        return self.mode == RDMA and not self.soft_roce

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "ok": self.ok, "exclude": self.exclude, **asdict(self)}


def write_result(folder: RunFolder, result: Result) -> None:
    write_json(folder.path / FILE_NAME, result.to_json())


def read_result(path: Path) -> Result:
    """From fabric-test.json, or from what `--json` printed."""
    import pydantic  # Only the launcher reads results.

    fix = f"Give the run of a fabric test that has ended, or its {FILE_NAME}."
    try:
        document = json.loads(path.read_bytes())
        refuse_newer_format(document["format"], FORMAT, str(path))
        return pydantic.TypeAdapter(Result).validate_python(document)
    except OSError as error:
        raise InputError.of(f"cannot read the result: {error.strerror}", fix, str(path)) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError.of("this is not the result of a fabric test", fix, str(path)) from None
