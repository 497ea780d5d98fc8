"""What the inventory wants of a node's rails, and which ports those are."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..fabric.adapters import read_ports
from ..fabric.facts import Port
from ..fabric.gpus import read_gpus
from ..fabric.rails import compute_ports, is_named
from ..fabric.settings import traffic_class
from ..site_file import Site
from ..util.files import entries, read, read_count

# What can be left as found. `trust` includes DCBX, `ecn` the CNP class, and `tos` both RDMA-CM and a forced class.
KEEPABLE = ("mtu", "trust", "dscp", "pfc", "ecn", "tos")
_LONGEST_INTERFACE_NAME = 15


@dataclass(frozen=True)
class Rail:
    """Describes one rail as the inventory names it, by its interface or by its card."""

    interface: str | None = None
    hca: str | None = None
    address: str | None = None  # with its prefix length
    vlan: int | None = None
    gateway: str | None = None

    @property
    def carrier(self) -> str:
        """The interface that has the address."""
        suffix = f".{self.vlan}" if self.vlan else ""
        return (self.interface or "")[len(suffix) - _LONGEST_INTERFACE_NAME :] + suffix


@dataclass(frozen=True)
class Qos:
    """Holds the priority and DSCP of RoCE's traffic, and those of its congestion notices."""

    priority: int
    dscp: int
    cnp_priority: int
    cnp_dscp: int
    pfc: bool = True

    @property
    def tos(self) -> int:
        return traffic_class(self.dscp)


@dataclass(frozen=True)
class Policy:
    """Holds all that the inventory wants of one node's rails."""

    fabric: str
    rails: tuple[Rail, ...] = ()
    mtu: int | None = None
    qos: Qos | None = None
    tool: str = "auto"
    soft: bool = False
    keep: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Policy:
        """Read a policy as the roles pass it and nodes store it."""
        rails = tuple(Rail(**rail) for rail in data.get("rails") or ())
        qos = Qos(**data["qos"]) if data.get("qos") else None
        keep = tuple(data.get("keep") or ())
        mtu = None if "mtu" in keep else data.get("mtu")
        return cls(**{**data, "rails": rails, "mtu": mtu, "qos": qos, "keep": keep})

    def leaves_link_alone(self, rail: Rail) -> bool:
        """Say whether this rail's interface is wholly the site's affair, down to whether it is up."""
        if rail.address:
            return False
        return self.fabric != "roce" or (not rail.vlan and set(self.keep) >= set(KEEPABLE))

    def resolved(self, management: Collection[str], root: Path = Path("/")) -> Policy:
        """Return the policy with each rail's interface filled in, and with the probe's rails if it names none."""
        ports = read_ports(root)
        rails = self.rails or tuple(Rail(hca=port.name) for port in self._discover(ports, management, root))
        named = []
        for rail in rails:
            port = port_of(rail, ports, root)
            named.append(replace(rail, interface=rail.interface or (interface_of(port, root) if port else None)))
        return replace(self, rails=tuple(named))

    def _discover(self, ports: list[Port], management: Collection[str], root: Path) -> list[Port]:
        # IPoIB on a port takes nothing from its native traffic.
        free = [port for port in ports if self.fabric != "roce" or interface_of(port, root) not in management]
        return compute_ports(free, read_gpus(root, {}), Site(fabric=self.fabric))


def port_of(rail: Rail, ports: list[Port], root: Path = Path("/")) -> Port | None:
    """Find a rail's port by its card's name, or else by its interface."""
    if rail.hca:
        return next((port for port in ports if is_named(port, [rail.hca])), None)
    return next((port for port in ports if interface_of(port, root) == rail.interface), None)


def label_of(rail: Rail, port: Port | None) -> str:
    """Return the port's name, or for a rail with no port what the inventory calls it."""
    return port.name if port else str(rail.hca or rail.interface)


def interface_of(port: Port, root: Path = Path("/")) -> str | None:
    """Return the name of the IP interface that belongs to an RDMA port."""
    device = root / "sys/class/infiniband" / port.device
    # A bond shows only in the GID table, and a Soft-RoCE device has no PCI function.
    if name := read(device / f"ports/{port.number}/gid_attrs/ndevs/0") or read(device / "parent"):
        return name
    # The shortest name is the parent of any IPoIB partitions.
    candidates = sorted(entries(device / "device/net"), key=lambda path: len(path.name))
    return next((path.name for path in candidates if (read_count(path / "dev_port") or 0) == port.number - 1), None)
