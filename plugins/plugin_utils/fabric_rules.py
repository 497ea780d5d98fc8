"""Contradictions in a host's rails, QoS and drivers."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Iterator, Mapping

from ..module_utils.drivers.catalogue import NEWEST_OFED, OLDEST_OFED, OLDEST_OPEN_GPU_DRIVER
from ..module_utils.operating_system import numbers
from ..module_utils.rdma_launch.errors import suggest
from ..module_utils.rdma_launch.findings import Finding
from .host import Host
from .variables import Settings

_RAIL_KEYS = {
    "interface": r"[\w][\w.-]{0,14}",
    "hca": r"\w[\w.-]*(:[0-9]+)?",
    "address": r"[0-9./]+",
    "vlan": r"[0-9]{1,4}",
    "gateway": r"[0-9./]+",
}


def fabric_problems(host: Host) -> Iterator[Finding]:
    yield from _rails(host)
    yield from _qos(host.settings) if host.settings["rdma_fabric"] == "roce" else ()
    yield from _drivers(host.settings)


def _rails(host: Host) -> Iterator[Finding]:
    fabric = host.settings["rdma_fabric"]
    if problems := [problem for entry in host.settings["rdma_rails"] for problem in _rail_form(entry, fabric)]:
        yield from problems
        return
    for key in ("interface", "hca", "address"):
        values = [value for rail in host.rails if (value := getattr(rail, key))]
        for value in sorted({value for value in values if values.count(value) > 1}):
            yield Finding(f"`rdma_rails` has the {key} {value} twice", "List each rail once.")
    if host.settings["roce_soft"] and fabric == "roce" and not (host.rails and all(it.interface for it in host.rails)):
        yield Finding("`roce_soft` needs each rail's interface", "Name them in `rdma_rails`.")
    if fabric == "infiniband" and any(rail.address for rail in host.rails) and not host.settings["infiniband_ipoib"]:
        yield Finding("`rdma_rails` gives addresses, but `infiniband_ipoib` is false", "Set it to true.")
    if "subnet_manager" in host.parts and fabric != "infiniband":
        yield Finding(
            f"it is in the group `subnet_manager`, but `rdma_fabric` is {fabric}", "Take it out of the group."
        )


def _rail_form(entry: object, fabric: str) -> Iterator[Finding]:
    rail = {"interface" if fabric == "roce" else "hca": entry} if isinstance(entry, str) else entry
    if not isinstance(rail, Mapping) or not (rail.get("interface") or rail.get("hca")):
        yield Finding(f"`rdma_rails` has {entry!r}", "Write a name, or a mapping with `interface` or `hca`.")
        return
    for key, value in rail.items():
        if key not in _RAIL_KEYS:
            yield Finding(f"`rdma_rails` has the key `{key}`", suggest(str(key), _RAIL_KEYS))
            return
        of_its_type = isinstance(value, str) or (key == "vlan" and type(value) is int)
        if value is not None and not (of_its_type and re.fullmatch(_RAIL_KEYS[key], str(value), re.ASCII)):
            yield Finding(f"`rdma_rails` has the {key} {value!r}", "Correct it.")
            return
    if rail.get("vlan") is not None and (fabric != "roce" or not 1 <= int(rail["vlan"]) <= 4094):
        yield Finding(f"`rdma_rails` has the vlan {rail['vlan']}", "VLANs go from 1 to 4094, on RoCE only.")
    if rail.get("address") or rail.get("gateway"):
        yield from _rail_address(rail.get("address") or "", rail.get("gateway"), fabric)


def _rail_address(text: str, gateway: str | None, fabric: str) -> Iterator[Finding]:
    try:
        address = ipaddress.IPv4Interface(text)
        if fabric == "efa":
            yield Finding("`rdma_rails` gives an address, which EFA has no use for", "Remove it.")
        elif address.network.prefixlen == 32 or text != str(address):
            yield Finding(f"`rdma_rails` has the address {text}", "Give its subnet's prefix length, as in 10.1.0.5/24.")
        elif gateway and ipaddress.IPv4Address(gateway) not in address.network:
            yield Finding(f"`rdma_rails` has the gateway {gateway}, outside {address.network}", "Correct one of them.")
    except ValueError as error:
        yield Finding(f"`rdma_rails` has a bad address or gateway: {error}", "Write IPv4, as in 10.1.0.5/24.")


def _qos(it: Settings) -> Iterator[Finding]:
    for prefix in ("roce", "roce_cnp"):
        dscp, priority = it[f"{prefix}_dscp"], it[f"{prefix}_priority"]
        if not 0 <= dscp <= 63:
            yield Finding(f"`{prefix}_dscp` is {dscp}", "Write 0 to 63: the DSCP, not the ToS byte.")
        elif dscp // 8 != priority and not {"dscp", "qos"} & set(it["rdma_keep"]):
            message = f"`{prefix}_dscp` {dscp} belongs to priority {dscp // 8}, but `{prefix}_priority` is {priority}"
            yield Finding(message, "Make the priority the DSCP divided by 8, as the switches do.")
    if it["roce_priority"] == it["roce_cnp_priority"]:
        yield Finding(
            "`roce_cnp_priority` equals `roce_priority`", "Congestion notices need a queue that PFC does not pause."
        )
    if not 1280 <= it["roce_mtu"] <= 9978:
        yield Finding(f"`roce_mtu` is {it['roce_mtu']}", "Write 1280 to 9978.")
    elif it["roce_mtu"] == 4096:
        yield Finding("`roce_mtu` 4096 leaves RDMA only 2048, after its headers", "Write 4200 or more.")
    for kind, ports in it["roce_switch_ports"].items():
        listed = isinstance(ports, list) and all(re.fullmatch(r"[\w/,.-]+", str(port)) for port in ports)
        if kind not in ("cumulus", "sonic", "eos") or not listed:
            yield Finding(f"`roce_switch_ports` has {kind}: {ports!r}", "Map cumulus, sonic or eos to a list of ports.")


def _drivers(it: Settings) -> Iterator[Finding]:
    kind, version, gpu = it["rdma_driver_kind"], it["rdma_driver_version"], it["gpu_driver_version"]
    nvidias = kind in ("mlnx_ofed", "doca")
    if nvidias and not version:
        yield Finding(f"`rdma_driver_kind` is {kind}, but `rdma_driver_version` is not set", "Pin a version.")
    elif kind == "mlnx_ofed" and numbers(version)[:2] < OLDEST_OFED:
        yield Finding(f"`rdma_driver_version` is {version}", "MLNX_OFED must be 5.8 or later.")
    elif kind == "mlnx_ofed" and numbers(version)[:2] > NEWEST_OFED:
        yield Finding(
            f"`rdma_driver_version` is {version}", "MLNX_OFED ended with 24.10. Use `rdma_driver_kind: doca`."
        )
    elif kind == "mlnx_ofed" and "-" not in version:
        yield Finding(f"`rdma_driver_version` is {version}", "Give the whole version, such as 24.10-3.2.5.0.")
    if nvidias and it["rdma_fabric"] == "efa":
        yield Finding(f"`rdma_driver_kind` is {kind}, which has no EFA driver", "Use inbox or existing.")
    if it["rdma_driver_tarball"] and kind != "mlnx_ofed":
        yield Finding(
            f"`rdma_driver_tarball` is set, but `rdma_driver_kind` is {kind}", "Only mlnx_ofed has a tarball."
        )
    elif tarball := it["rdma_driver_tarball"]:
        if not it["rdma_driver_tarball_sha256"]:
            yield Finding("`rdma_driver_tarball_sha256` is not set", "Copy the checksum from NVIDIA's download page.")
        if "://" not in tarball and not os.path.isfile(tarball) and not it["bundle_sha256"]:
            yield Finding(
                f"`rdma_driver_tarball` names {tarball}, which is not on this machine", "Give an absolute path."
            )
    if not it["rdma_driver_update_firmware"] and any(
        "fw-update" in word for word in it["rdma_driver_installer_options"]
    ):
        yield Finding("`rdma_driver_installer_options` speaks of firmware", "Use `rdma_driver_update_firmware`.")
    if gpu and it["gpu_driver_modules"] == "open" and numbers(gpu)[:1] < (OLDEST_OPEN_GPU_DRIVER,):
        fix = "Use 560 or later, or the proprietary `gpu_driver_modules` with peermem."
        yield Finding(f"`gpu_driver_version` {gpu} has no nvidia-open package", fix)
    if gpu and it["gpu_driver_gpudirect"] == "dmabuf" and it["gpu_driver_modules"] != "open":
        yield Finding(
            "`gpu_driver_gpudirect` is dmabuf, which needs the open `gpu_driver_modules`", "Change one of them."
        )
    if gpu and it["gpu_driver_gpudirect"] == "peermem" and kind == "inbox":
        yield Finding("`gpu_driver_gpudirect` is peermem, but `rdma_driver_kind` is inbox", "Use dmabuf, or an OFED.")
