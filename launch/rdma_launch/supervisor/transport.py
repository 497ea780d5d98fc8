"""The one decision on RDMA or TCP that all of a job's nodes follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rdma_launch.channel import Message
from rdma_launch.errors import name_some
from rdma_launch.fabric.assess import NO_FABRIC


@dataclass(frozen=True)
class Transport:
    used: str
    reason: str
    force_tcp: bool = False
    # Set when the job asked for RDMA and cannot have it.
    fix: str | None = None


def decide(requested: str, offers: Mapping[str, Message]) -> Transport:
    if len(offers) == 1:
        return Transport("none", "a job on one node needs no fabric", force_tcp=requested == "off")
    if requested == "off":
        return Transport("tcp", "the job says `rdma: off`", force_tcp=True)
    faults = {node: fault for node, offer in offers.items() if (fault := _fault(offer))}
    if faults:
        cause, fix = next(iter(faults.values()))
        alike = [node for node, fault in faults.items() if fault[0] == cause]
        others = f" ({len(faults) - len(alike)} more nodes have other faults)" if len(faults) > len(alike) else ""
        return Transport("tcp", f"{name_some(alike)}: {cause}{others}", force_tcp=True, fix=fix)
    by_fabric: dict[str, list[str]] = {}
    for node, offer in offers.items():
        by_fabric.setdefault(offer["fabric"], []).append(node)
    if len(by_fabric) > 1:
        mixed = "; ".join(f"{name_some(nodes)} on {fabric}" for fabric, nodes in by_fabric.items())
        fix = "Keep to one kind of node, with `partition` or a constraint."
        return Transport("tcp", f"the nodes share no fabric: {mixed}", force_tcp=True, fix=fix)
    return Transport("unknown", f"every node is set up for {next(iter(by_fabric))}, but settings prove nothing")


def _fault(offer: Message) -> tuple[str, str] | None:
    if offer.get("site_rdma_off"):
        return "the site has turned RDMA off", "Ask the operator: `ansible-playbook site.yml` turns it on again."
    if offer["fabric"] == NO_FABRIC:
        # The probe lists causes before their effect.
        first = next(f for f in offer["findings"] if f["severity"] != "info" and f["id"] != "site-unknown-key")
        cause = "no RDMA device" if first["id"] == "no-rdma" and not offer["ports"] else first["message"].rstrip(".")
        return cause, first["fix"]
    if offer["switched_to_tcp"]:
        return (f"{offer['switched_to_tcp']} is set", "Remove it from the shell, the site file or the job's `env`.")
    return None
