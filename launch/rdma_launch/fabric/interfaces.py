"""IP interfaces, and which of them can reach other nodes."""

from __future__ import annotations

import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterable
from pathlib import Path

from ..errors import LaunchError
from ..util.files import entries, read, read_count
from .facts import Interface

LOOPBACK = Interface("lo", up=True, address="127.0.0.1", host_only=True)

_HOST_ONLY_NAME = re.compile(
    r"lo$|docker|br-[0-9a-f]{12}|virbr|veth|cni|flannel|cali|cilium|podman|lx[cd]br|kube-|dummy"
    # A server's management controller shows up as a USB network card.
    r"|usb[0-9]|idrac|bmc"
)
_SIOCGIFADDR = 0x8915


def read_interfaces(root: Path) -> list[Interface]:
    """List the IP interfaces. Only those of the live system, not of a saved tree, have addresses."""
    live = root == Path("/")
    folder = root / "sys/class/net"
    # sysfs shows the network namespace that mounted it, which need not be ours.
    names = [name for _, name in socket.if_nameindex()] if live else [e.name for e in entries(folder) if e.is_dir()]
    routes = [line.split() for line in (read(root / "proc/net/route") or "").splitlines()]
    default = {route[0] for route in routes if len(route) > 7 and route[1] == route[7] == "00000000"}
    interfaces = []
    for name in names:
        address = _address(name) if live else None
        state = read(folder / name / "operstate")
        # A member of a bond or bridge carries no address of its own.
        no_address = address is None if live else os.path.lexists(folder / name / "master")
        up = False if no_address else state in ("up", "unknown") if state else None
        host_only = host_only_name(name) or (address or "").startswith(("127.", "169.254."))
        interfaces.append(Interface(name, up, address, name in default, host_only, read_count(folder / name / "speed")))
    return interfaces


def members_of(interface: str, root: Path) -> list[str]:
    """Return the members of a bond, or else the interface itself."""
    return (read(root / "sys/class/net" / interface / "bonding/slaves") or interface).split()


def host_only_name(name: str) -> bool:
    """Say whether the name is that of an interface which no other node can reach, such as docker0."""
    return bool(_HOST_ONLY_NAME.match(name))


def ranked(interfaces: Iterable[Interface], own_addresses: Iterable[str] = ()) -> list[Interface]:
    """List the interfaces that may reach other nodes: the host name's own, then the default route's, then by speed."""
    own = set(own_addresses)
    usable = [interface for interface in interfaces if interface.up is not False and not interface.host_only]
    return sorted(usable, key=lambda i: (i.address not in own, not i.default_route, -(i.speed_mbps or 0)))


def named_interface(interfaces: list[Interface], name: str) -> Interface:
    """Return the interface of this name if it is usable. Otherwise raise an error that lists those which are."""
    for interface in interfaces:
        if interface.name == name and interface.address and interface.up is not False:
            return interface
    choices = ", ".join(interface.name for interface in ranked(interfaces)) or "none"
    raise LaunchError.of(
        f"interface {name} is missing, down or without an IPv4 address", f"Set `interface` to one of: {choices}."
    )


def _address(name: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        try:
            reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])
