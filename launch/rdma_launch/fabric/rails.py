"""Tells the ports of the compute fabric (the rails) from all the others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from ..site_file import Site
from .facts import EFA, INFINIBAND, ROCE, Gpu, PciPlace, Port


class Distance(IntEnum):
    """Ranks how far apart two PCI devices are, nearest first."""

    SAME_SWITCH = 0
    SAME_ROOT_COMPLEX = 1
    SAME_SOCKET = 2
    FAR = 3


@dataclass
class Rails:
    """Holds the compute fabric's ports, working or not, and why each other port was left out."""

    ports: list[Port]
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def active(self) -> list[Port]:
        return [port for port in self.ports if port.active]

    def keep(self, wanted: Callable[[Port], bool], otherwise: str) -> None:
        """Keep the wanted ports, and record `otherwise` as the reason for leaving out the rest."""
        self.left_out.update({port.name: otherwise for port in self.ports if not wanted(port)})
        self.ports = [port for port in self.ports if port.name not in self.left_out]


def compute_ports(ports: list[Port], gpus: list[Gpu], site: Site) -> list[Port]:
    """Return the rails, working or not, on any kind of fabric."""
    return efa_rails(ports, site) or choose_rails(ports, gpus, site).ports


def efa_rails(ports: list[Port], site: Site) -> list[Port]:
    """Return the EFA ports, unless the site names another fabric."""
    return [port for port in ports if port.kind == EFA and site.fabric in (None, EFA)]


def choose_rails(ports: list[Port], gpus: list[Gpu], site: Site) -> Rails:
    """Pick the InfiniBand or RoCE rails: those that the site names, or else by PCI place, link layer and speed."""
    rails = Rails(ports)
    rails.keep(lambda port: port.kind in (INFINIBAND, ROCE), "NCCL cannot use this kind of port over verbs")
    if site.hcas:
        rails.keep(lambda port: is_named(port, site.hcas), "the site file does not name it")
    if site.fabric:
        rails.keep(lambda port: port.kind == site.fabric, f"the site's fabric is {site.fabric}")
    if site.hcas:
        _keep_one_link_layer(rails)
        return rails

    on_switches = _rails_share_switches(rails.ports, gpus)
    if on_switches:
        rails.keep(lambda port: _beside(port, gpus), "no GPU shares its PCIe switch: a management or storage NIC")
    _keep_one_link_layer(rails)
    _drop_slower_cards(rails, gpus if on_switches else [])
    _keep_nearest(rails, [gpu for gpu in gpus if gpu.granted], on_switches)
    return rails


def is_named(port: Port, names: list[str]) -> bool:
    """Say whether the list has this port, as `mlx5_0` or as `mlx5_0:1`."""
    return port.device in names or port.name in names


def distance(one: PciPlace, other: PciPlace) -> Distance:
    """Return the nearest part of the machine that two devices share."""
    shared = sum(ours == theirs for ours, theirs in zip(one.path, other.path))
    # The first part is the root complex. Two devices below one root port have a switch between them.
    if shared > 1:
        return Distance.SAME_SWITCH
    if shared == 1:
        return Distance.SAME_ROOT_COMPLEX
    if one.numa_node is not None and one.numa_node == other.numa_node:
        return Distance.SAME_SOCKET
    return Distance.FAR


def top_rate(ports: list[Port]) -> float:
    """Return the highest rate of the active ports, in Gb/s, or 0."""
    # A port that is down still shows a rate, which means nothing.
    return max((port.rate_gbps or 0 for port in ports if port.active), default=0)


def _beside(port: Port, gpus: list[Gpu]) -> bool:
    return any(distance(port.pci, gpu.pci) == Distance.SAME_SWITCH for gpu in gpus)


def _rails_share_switches(ports: list[Port], gpus: list[Gpu]) -> bool:
    """Say whether the rails sit beside the GPUs. Far slower cards that happen to sit there do not count."""
    near = [port for port in ports if _beside(port, gpus)]
    fastest = top_rate(ports)
    fast_models = {port.model for port in ports if port.active and port.rate_gbps == fastest}
    return bool(near) and (
        not 0 < top_rate(near) < fastest / 2 or any(port.model in fast_models - {None} for port in near)
    )


def _keep_one_link_layer(rails: Rails) -> None:
    def weight(kind: str) -> tuple[float, bool]:
        return sum(port.rate_gbps or 1 for port in rails.active if port.kind == kind), kind == INFINIBAND

    kinds = {port.kind for port in rails.ports if port.kind}
    if len(kinds) > 1:
        best = max(kinds, key=weight)
        rails.keep(lambda port: port.kind == best, f"the compute fabric is {best}, and NCCL cannot mix link layers")


def _drop_slower_cards(rails: Rails, gpus_on_switches: list[Gpu]) -> None:
    """Leave out slower kinds of card. A slow or dead port that is evidently a rail stays, as a fault to report."""
    fastest = top_rate(rails.ports)
    best = [port for port in rails.active if (port.rate_gbps or 0) == fastest]
    if not best:
        return
    unserved = [gpu for gpu in gpus_on_switches if not any(_beside(port, [gpu]) for port in best)]

    def is_rail(port: Port) -> bool:
        if port in best or _beside(port, unserved):
            return True
        if port.model and any(other.model for other in best):
            return any(port.model == other.model for other in best)
        # With no model to go by, a link that lost lanes has trained down.
        return not port.active or port.rate_gbps is None or (port.lanes or 99) < max(p.lanes or 0 for p in best)

    rails.keep(is_rail, f"another kind of card than the {fastest:g} Gb/s rails: a management or storage NIC")


def _keep_nearest(rails: Rails, granted: list[Gpu], on_switches: bool) -> None:
    """Keep, for each granted GPU, the ports that are as near as its nearest working one."""
    if not granted or not rails.active:
        return
    reach = {gpu: min(distance(port.pci, gpu.pci) for port in rails.active) for gpu in granted}
    near = [port for port in rails.ports if any(distance(port.pci, gpu.pci) <= limit for gpu, limit in reach.items())]
    # Off the switches, nearness is weak evidence, and must not cost a GPU the healthy rails.
    if on_switches or top_rate(near) == top_rate(rails.ports):
        rails.keep(lambda port: port in near, "other ports are nearer to the granted GPUs")
