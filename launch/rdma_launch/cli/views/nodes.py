"""The probe's result, laid out for a terminal."""

from __future__ import annotations

from rdma_launch.cli.listing import print_listing
from rdma_launch.cli.views.terminal import BOLD, DIM, Coloured, print_finding, print_line
from rdma_launch.fabric.assess import Assessment
from rdma_launch.fabric.facts import NodeFacts


def show_probe(facts: NodeFacts, found: Assessment) -> None:
    print_line(f"Fabric: {found.fabric}")
    ports = [
        (
            port.name,
            port.kind,
            port.state,
            f"{port.rate_gbps:g}" if port.rate_gbps and port.active else None,
            "rail" if port.name in found.rails else f"left out: {found.left_out.get(port.name, 'not used')}",
        )
        for port in facts.ports
    ]
    if ports:
        print_line()
        print_listing(["PORT", "KIND", "STATE", "GB/S", "USE"], ports)
    if found.settings:
        print_line()
    for name, setting in found.settings.items():
        print_line(Coloured(f"{name}={setting.value}", BOLD))
        print_line(Coloured(f"    {setting.reason}", DIM))
    for finding in found.findings:
        print_finding(finding)
