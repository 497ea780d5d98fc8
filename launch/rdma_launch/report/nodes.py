"""What each node of an attempt reported. Nodes that agree share a row, so a thousand fit on a page."""

import collections
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rdma_launch.findings import Finding
from rdma_launch.protocol import NodeSummary
from rdma_launch.run.folder import FABRIC_REPORT, PROOF_REPORT
from rdma_launch.run.record import AttemptRecord
from rdma_launch.util.files import read_object
from rdma_launch.verl.reasons import Setting

_TRAFFIC = ("sent_bytes", "received_bytes", "sent_packets", "received_packets")


class Proof(NamedTuple):
    """Holds what a node's own processes showed of its network."""

    shows: str | None  # rdma, tcp, or None when the node's processes showed nothing
    fabric: str | None
    rails: tuple[str, ...]
    interface: str | None
    ranks: int
    networks: tuple[str, ...]
    ports_used: tuple[str, ...]
    gpudirect: bool | None
    queue_pairs: int
    # Each library, with rdma or tcp.
    weight_sync: tuple[tuple[str, str], ...]


class PortTrouble(NamedTuple):
    """Describes a port that counted errors or went down."""

    node: str
    port: str
    state: str
    errors: dict[str, int]


@dataclass
class Nodes:
    """Holds the reports of an attempt's nodes, grouped by what they say."""

    names: list[str] = field(default_factory=list)
    # Each with the nodes that have it.
    proofs: dict[Proof, list[str]] = field(default_factory=dict)
    settings: dict[Setting, list[str]] = field(default_factory=dict)
    findings: dict[Finding, list[str]] = field(default_factory=dict)
    # For each port's name, summed over the nodes.
    totals: dict[str, collections.Counter[str]] = field(default_factory=dict)
    troubles: list[PortTrouble] = field(default_factory=list)

    @property
    def proofs_by_rarity(self) -> list[tuple[Proof, list[str]]]:
        """List the proofs with their nodes, the odd ones out first."""
        return sorted(self.proofs.items(), key=lambda group: (group[0].shows == "rdma", len(group[1])))

    @property
    def soft_roce(self) -> bool:
        """Say whether the ports are Soft-RoCE, which counts packets and no bytes. Without counts, names tell."""
        counted = any("sent_packets" in it and "sent_bytes" not in it for it in self.totals.values())
        return counted or any(rail.startswith("rxe") for proof in self.proofs for rail in proof.rails)


def read_nodes(attempt: AttemptRecord, folder: Path) -> Nodes:
    """Read each node's probe and proof from the attempt's folder."""
    summaries = attempt.get("nodes", {})
    nodes = Nodes(list(summaries))
    for node, summary in summaries.items():
        probe, details = read_object(folder / node / FABRIC_REPORT), read_object(folder / node / PROOF_REPORT)
        nodes.proofs.setdefault(_proof(summary, details), []).append(node)
        for name, setting in probe.get("settings", {}).items():
            nodes.settings.setdefault(Setting(name, setting["value"], setting["reason"]), []).append(node)
        for it in probe.get("findings", []):
            # One node needs no fabric.
            if len(summaries) > 1 and it["severity"] != "info":
                nodes.findings.setdefault(Finding(it["message"], it["fix"], severity=it["severity"]), []).append(node)
        for port, end in details.get("ports", {}).items():
            moved = end["counters"]
            nodes.totals.setdefault(port, collections.Counter()).update({k: moved[k] for k in _TRAFFIC if k in moved})
            errors = {name: count for name, count in moved.items() if name not in _TRAFFIC and count > 0}
            if errors or end["state"] != "ACTIVE":
                nodes.troubles.append(PortTrouble(node, port, end["state"], errors))
    nodes.troubles.sort(key=lambda it: (it.state == "ACTIVE", -sum(it.errors.values())))
    return nodes


def _proof(summary: NodeSummary, details: dict[str, Any]) -> Proof:
    proof = summary.get("proof", {})
    seen = {rank.get("transport") for rank in details.get("ranks", {}).values()}
    seen.update(proof.get("weight_sync", {}).values())
    # The ranks' details are written at the end. Until then, the summary names ports only where RDMA was seen.
    over_tcp = "tcp" in seen or (not details and "Socket" in proof.get("networks", ()))
    over_rdma = "rdma" in seen or proof.get("hcas") or proof.get("queue_pairs") or proof.get("gpudirect") is not None
    return Proof(
        shows="tcp" if over_tcp else "rdma" if over_rdma else None,
        fabric=summary.get("fabric"),
        rails=tuple(summary.get("rails", ())),
        interface=summary.get("interface"),
        ranks=proof.get("ranks", 0),
        networks=tuple(proof.get("networks", ())),
        ports_used=tuple(proof.get("hcas", ())),
        gpudirect=proof.get("gpudirect"),
        queue_pairs=proof.get("queue_pairs", 0),
        weight_sync=tuple(proof.get("weight_sync", {}).items()),
    )
