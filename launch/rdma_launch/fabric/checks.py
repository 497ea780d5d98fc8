"""What is wrong with a node's fabric, from its facts and the site's policy."""

from __future__ import annotations

from collections.abc import Iterator

from ..causes import MEMLOCK_FIX
from ..errors import suggest
from ..findings import Finding
from ..site_file import SITE_KEYS, Site
from .facts import ROCE, NodeFacts, Port
from .rails import Rails, is_named, top_rate

_ENOUGH_LOCKED_MEMORY = 1 << 30


def site_findings(site: Site) -> Iterator[Finding]:
    for key in site.unknown_keys:
        yield Finding(
            f"The site file's `{key}` is ignored.", suggest(key, SITE_KEYS), id="site-unknown-key", severity="warning"
        )


def port_findings(facts: NodeFacts, rails: Rails, site: Site) -> Iterator[Finding]:
    for name in site.hcas:
        found = [port for port in facts.ports if is_named(port, [name])]
        if not found:
            present = ", ".join(port.name for port in facts.ports) or "none"
            yield Finding(
                f"{name}: the site file names it, but this node has: {present}.",
                "Check that the card is seated and its driver loaded, or correct `hcas` in the site file.",
                id="hca-missing",
            )
        elif not any(port in rails.ports for port in found):
            yield Finding(
                f"{name}: the site file names it, but {rails.left_out[found[0].name]}.",
                "Set the port's link type (mlxconfig LINK_TYPE_P1), or correct the site file.",
                id="hca-wrong-link-layer",
            )
    for port in rails.ports:
        if not port.active:
            yield _not_active(port, rails, named=bool(site.hcas))
            continue
        wanted = site.min_rate_gbps or top_rate(rails.ports)
        if port.rate_gbps is not None and port.rate_gbps < max(wanted, top_rate(rails.ports)):
            below_policy = bool(site.min_rate_gbps) and port.rate_gbps < wanted
            expected = wanted if below_policy else top_rate(rails.ports)
            yield Finding(
                f"{port.name}: link is {port.rate_gbps:g} Gb/s, expected {expected:g}.",
                "Check the cable and the switch port speed. If it is no rail, name the rails in the site's `hcas`.",
                id="port-slow",
                severity="error" if below_policy else "warning",
            )
        if port.kind == ROCE and port.gids is not None and not any(gid.routable for gid in port.gids):
            yield Finding(
                f"{port.name}: has no routable RoCE v2 GID.",
                "Give the port's network interface an IP address.",
                id="gid-not-routable",
                severity="warning",
            )


def host_findings(facts: NodeFacts) -> Iterator[Finding]:
    """What RDMA needs of the host, besides a port."""
    if facts.verbs_devices is False:
        yield Finding(
            "There are RDMA ports, but no /dev/infiniband/uverbs* to open them with.",
            "Load the ib_uverbs module; in a container, pass /dev/infiniband in.",
            id="verbs-devices-missing",
        )
    if facts.memlock_limit_bytes is not None and facts.memlock_limit_bytes < _ENOUGH_LOCKED_MEMORY:
        yield Finding(
            f"Locked memory is limited to {facts.memlock_limit_bytes // 1024} KiB, too little for RDMA buffers.",
            MEMLOCK_FIX,
            id="memlock-limit",
            severity="warning",
        )
    if facts.gpus and not facts.gpudirect:
        yield Finding(
            "No GPUDirect RDMA: traffic will be copied through host memory.",
            "Load nvidia-peermem, or use the open GPU modules on Linux 5.12 or later (DMA-BUF).",
            id="gpudirect-disabled",
            severity="warning",
        )


def _not_active(port: Port, rails: Rails, named: bool) -> Finding:
    if port.state is None:
        return Finding(
            f"{port.name}: its state cannot be read.",
            "Check it with ibstat.",
            id="port-state-unknown",
            severity="warning",
        )
    # The second port of a card is often left without a cable.
    spare = any(_same_card(port, other) for other in rails.active)
    severity = "error" if named else "info" if spare else "warning"
    if port.state == "INIT":
        return Finding(
            f"{port.name}: has a link but is stuck in INIT, so it is not used.",
            "Start a subnet manager (opensm, or the switch's).",
            id="port-no-subnet-manager",
            severity=severity,
        )
    physical = f" ({port.physical_state})" if port.physical_state else ""
    return Finding(
        f"{port.name}: is {port.state}{physical}, so it is not used.",
        "Check the cable, the transceiver and the switch port.",
        id="port-down",
        severity=severity,
    )


def _same_card(one: Port, other: Port) -> bool:
    if one.pci.path and other.pci.path:
        return one.pci.path[-1].rpartition(".")[0] == other.pci.path[-1].rpartition(".")[0]
    return one.device == other.device
