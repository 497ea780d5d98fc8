"""The settings of Mooncake, NIXL and NVSHMEM, which follow NCCL's on this node."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from rdma_launch.fabric.choices import number
from rdma_launch.fabric.facts import ROCE, Interface, NodeFacts, Port
from rdma_launch.fabric.interfaces import ranked
from rdma_launch.fabric.settings import Setting, Settings
from rdma_launch.guard.sync_hooks import MOONCAKE_DEVICES, MOONCAKE_TCP, NIXL_PREFIX

# NCCL's variable, the largest value that the others take, and their names for it.
_NUMBERS = (
    ("NCCL_IB_TC", 255, ("MC_IB_TC", "NVSHMEM_IB_TRAFFIC_CLASS", f"{NIXL_PREFIX}UCX_IB_TRAFFIC_CLASS")),
    ("NCCL_IB_SL", 15, ("MC_IB_SL", "NVSHMEM_IB_SL", f"{NIXL_PREFIX}UCX_IB_SL")),
    ("NCCL_IB_GID_INDEX", 255, ("MC_GID_INDEX", "NVSHMEM_IB_GID_INDEX", f"{NIXL_PREFIX}UCX_IB_GID_INDEX")),
)
_TEXTS = {
    "NCCL_IB_ADDR_FAMILY": "NVSHMEM_IB_ADDR_FAMILY",
    "NCCL_IB_ADDR_RANGE": "NVSHMEM_IB_ADDR_RANGE",
    "NCCL_SOCKET_IFNAME": "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",
}
# A choice on the right rules out our settings on the left, which would beat it or not fit it.
_GIVE_WAY = (
    (("NVSHMEM_HCA_LIST", "NVSHMEM_IB_GID_INDEX"), ("NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING")),
    (("NVSHMEM_HCA_LIST",), ("NVSHMEM_ENABLE_NIC_PE_MAPPING",)),
    (("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",), ("NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY", "NCCL_SOCKET_FAMILY")),
    ((MOONCAKE_DEVICES, "MC_GID_INDEX"), ("MC_TE_FILTERS", "MC_CUSTOM_TOPO_JSON", "MC_IB_PORT")),
    ((MOONCAKE_TCP,), ("MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK")),
)


def sync_settings(
    facts: NodeFacts, rails: Sequence[Port], env: Mapping[str, str], command: Collection[str], tcp_because: str | None
) -> Settings:
    """Return what to add to `env`, the job's environment with NCCL's settings in it.

    `rails` are the InfiniBand or RoCE ports on which NCCL reaches other nodes. A variable that `env` has is left
    out, as is one that `command` names: VERL's overrides can set it for Ray's workers.
    """
    settings = {}
    if tcp_because and facts.ports:
        settings[MOONCAKE_TCP] = Setting("1", "Mooncake cannot mix TCP and RDMA among nodes")
    elif rails and not tcp_because:
        settings = {**_devices(facts, rails, env), **_as_nccl(rails, env)}

    def stated(name: str) -> bool:
        return name in env or any(name in word for word in command)

    ruled_out = {name for ours, theirs in _GIVE_WAY if any(map(stated, theirs)) for name in ours}
    return {name: setting for name, setting in settings.items() if name not in ruled_out and not stated(name)}


def _devices(facts: NodeFacts, rails: Sequence[Port], env: Mapping[str, str]) -> Settings:
    names = [port.name for port in rails]
    settings = {"NVSHMEM_HCA_LIST": Setting(",".join(names), "NCCL's rails; each GPU still takes its nearest")}
    # Mooncake takes cards, and uses the first port of each.
    if cards := [port.device for port in rails if port.number == 1]:
        settings[MOONCAKE_DEVICES] = Setting(",".join(cards), "NCCL's rails, for an engine that names no card")
    if interfaces := _for_tcp(facts.interfaces, env.get("GLOO_SOCKET_IFNAME", "").split(",")):
        reason = "NCCL's rails, and interfaces so that UCX keeps its TCP; set only while NIXL starts"
        settings[f"{NIXL_PREFIX}UCX_NET_DEVICES"] = Setting(",".join([*names, *interfaces]), reason)
    return settings


def _for_tcp(interfaces: Sequence[Interface], own: Collection[str]) -> list[str]:
    """Name the job's interface and all that may be faster, so that a UCX without verbs loses nothing."""
    speed = max((it.speed_mbps or 0 for it in interfaces if it.name in own), default=0)
    faster = [it.name for it in ranked(list(interfaces)) if it.speed_mbps is None or it.speed_mbps > speed]
    return list(dict.fromkeys(filter(None, [*own, *faster])))


def _as_nccl(rails: Sequence[Port], env: Mapping[str, str]) -> Settings:
    settings = {ours: Setting(env[name], f"as {name}") for name, ours in _TEXTS.items() if env.get(name)}
    for name, largest, others in _NUMBERS:
        # NCCL also reads octal and hexadecimal, and on InfiniBand has no use for a GID index.
        value = number(env.get(name, ""))
        if value is not None and 0 <= value <= largest and (rails[0].kind == ROCE or name != "NCCL_IB_GID_INDEX"):
            settings.update(dict.fromkeys(others, Setting(str(value), f"as {name}")))
    return settings
