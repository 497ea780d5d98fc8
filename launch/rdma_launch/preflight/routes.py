"""The ports that NCCL will use on this node, and how it will send from them."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Mapping, Sequence

from rdma_launch.causes import SOCKET_FALLBACK, WRONG_GID_INDEX, WRONG_HCA_SELECTED
from rdma_launch.fabric.choices import number, selects_port
from rdma_launch.fabric.facts import INFINIBAND, ROCE, Gid, Port
from rdma_launch.findings import Finding
from rdma_launch.protocol import Route

_DERIVE = "Remove it, and let the launcher derive it on each node."
_GID_FILTERS = ("NCCL_IB_ROCE_VERSION_NUM", "NCCL_IB_ADDR_FAMILY", "NCCL_IB_ADDR_RANGE")


def ports_for_nccl(ports: Sequence[Port], env: Mapping[str, str]) -> list[Port]:
    """Return the active InfiniBand and RoCE ports that NCCL_IB_HCA lets NCCL take."""
    usable = [port for port in ports if port.active and port.kind in (INFINIBAND, ROCE)]
    return [port for port in usable if selects_port(env.get("NCCL_IB_HCA", ""), port.device, port.number)]


def setting_faults(chosen: Sequence[Port], env: Mapping[str, str]) -> Iterator[Finding]:
    """Yield the settings that would put NCCL on sockets, or fail at its first contact."""
    hcas = f"NCCL_IB_HCA={env.get('NCCL_IB_HCA', '')}"
    if not chosen:
        yield Finding(f"{hcas} matches no active port", _DERIVE, id=SOCKET_FALLBACK)
    if len({port.kind for port in chosen}) > 1:
        yield Finding(f"{hcas} mixes InfiniBand and RoCE ports", _DERIVE, id=WRONG_HCA_SELECTED)
    index = _stated_gid_index(env)
    for port in chosen:
        if port.kind == ROCE and index is not None and port.gids and not any(g.index == index for g in port.gids):
            yield Finding(f"{port.name} has no GID at NCCL_IB_GID_INDEX={index}", _DERIVE, id=WRONG_GID_INDEX)


def route_of(port: Port, env: Mapping[str, str]) -> Route:
    """Return the GID, traffic class, service level and partition key that NCCL would use on this port."""

    def setting(name: str) -> int:
        return max(0, number(env.get(name, "")) or 0)

    gid_index = _gid_index(port, env) if port.kind == ROCE else 0
    traffic_class, service_level, pkey_index = map(setting, ("NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_PKEY"))
    flaw = _gid_flaw(port, gid_index, env)
    return Route(port.device, port.number, gid_index, traffic_class, service_level, pkey_index, flaw)


def _gid_flaw(port: Port, index: int, env: Mapping[str, str]) -> str | None:
    """Name the setting that leads to a GID which crosses no router. On one Ethernet segment, that does no harm."""
    limit = port.needless_limit(index)
    names = ["NCCL_IB_GID_INDEX"] if _stated_gid_index(env) is not None else _GID_FILTERS
    settings = " ".join(f"{name}={env[name]}" for name in names if env.get(name))
    return f"{settings} picks a {limit} GID, which crosses no router" if limit and settings else None


def _stated_gid_index(env: Mapping[str, str]) -> int | None:
    index = number(env.get("NCCL_IB_GID_INDEX", ""))
    return index if index is not None and index >= 0 else None


def _gid_index(port: Port, env: Mapping[str, str]) -> int:
    if (stated := _stated_gid_index(env)) is not None:
        return stated
    ipv4 = env.get("NCCL_IB_ADDR_FAMILY") != "AF_INET6"
    roce_v2 = env.get("NCCL_IB_ROCE_VERSION_NUM") != "1"
    of_the_family = [gid for gid in port.gids or () if gid.ipv4 == ipv4 and gid.limit != "link-local"]
    fitting = [gid for gid in of_the_family if _in_range(gid, env.get("NCCL_IB_ADDR_RANGE", ""))]
    # With none that fits, NCCL does not take the next best: it stays with the first entry, a link-local one.
    return max(fitting, key=lambda gid: gid.roce_v2 == roce_v2).index if fitting else 0


def _in_range(gid: Gid, setting: str) -> bool:
    """Say whether NCCL_IB_ADDR_RANGE allows the GID. NCCL ignores a range with no length, or of the other family."""
    try:
        address, network = ipaddress.IPv6Address(gid.address), ipaddress.ip_network(setting, strict=False)
    except ValueError:
        return True
    return "/" not in setting or gid.ipv4 != (network.version == 4) or (address.ipv4_mapped or address) in network
