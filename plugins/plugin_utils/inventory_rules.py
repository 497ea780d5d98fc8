"""Contradictions in a host's variables. They are found before the host is contacted."""

from __future__ import annotations

import ipaddress
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..module_utils.drivers.catalogue import NEWEST_OFED, OLDEST_OFED, OLDEST_OPEN_GPU_DRIVER
from ..module_utils.operating_system import numbers
from ..module_utils.rdma_launch.errors import InputError, Problem, suggest
from ..module_utils.rdma_launch.site_file import FABRICS, parse_site
from .host import Host
from .variables import Settings

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_WORD = r"[^\s#\"'\\]+"
_SHA256 = r"[0-9a-fA-F]{64}"
_FINGERPRINT = r"([0-9a-fA-F] *){40}"
_PACKAGE = r"[A-Za-z0-9][A-Za-z0-9_.+=:~-]*"
_PORT = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
# What goes into a configuration file or onto a command line must stay one value there.
_FORMS = {
    "rdma_node_name": (NAME, "a host name"),
    "rdma_driver_version": (r"[0-9][0-9a-z.+~-]*", "a version"),
    "rdma_driver_repository": (rf"\w+:{_WORD}", "a URL"),
    "rdma_driver_package": (_PACKAGE, "a package's name"),
    "rdma_driver_extra_packages": (_PACKAGE, "a package's name"),
    "rdma_driver_key_fingerprints": (_FINGERPRINT, "40 hex digits"),
    "rdma_driver_tarball_sha256": (_SHA256, "64 hex digits"),
    "gpu_driver_version": (r"[0-9]{3}\.[0-9]+(\.[0-9]+)?", "a whole version, such as 580.95.05"),
    "gpu_driver_repository": (rf"\w+:{_WORD}", "a URL"),
    "gpu_driver_extra_packages": (_PACKAGE, "a package's name"),
    "gpu_driver_key_fingerprints": (_FINGERPRINT, "40 hex digits"),
    "bundle_sha256": (_SHA256, "64 hex digits"),
    "container_runtime_packages": (_PACKAGE, "a package's name"),
    "firewall_extra_ports": (rf"(tcp|udp)/{_PORT}(-{_PORT})?", "tcp/PORT or udp/FIRST-LAST"),
    "rdma_batches": (r"[1-9][0-9]*%?", "a count or a percentage"),
    "slurm_cluster_name": (r"[a-z][a-z0-9_-]{0,39}", "a short name in lower case"),
    "time_sync_servers": (r"[\w.:-]+", "a host name or an address"),
    "shared_folder_path": (r"(/\w[\w.-]*)+", "an absolute path of letters, digits and `._-`"),
    "shared_folder_source": (r"[\w.-]+:/[\w./-]*", "SERVER:/PATH"),
    "shared_folder_mount_options": (r"[\w=.,:-]+", "options with commas between them"),
    "runtime_verl_requirements": (r"[^\r\n]+", "one line"),
    "runtime_verl_extra_requirements": (r"[^\r\n]+", "one line"),
}
_RAIL_KEYS = {"interface": r"[\w][\w.-]{0,14}", "hca": r"\w[\w.-]*(:[0-9]+)?", "address": _WORD, "vlan": r"[0-9]{1,4}", "gateway": _WORD}


def group_problems(groups: Mapping[str, Sequence[str]], settings: Settings) -> Iterator[Problem]:
    if not groups.get("compute"):
        yield Problem("the group `compute` has no host", "List the nodes there, as in inventory/roce/hosts.yml.")
    controllers = groups.get("controller", [])
    needs = [name for name in ("slurm_enabled", "time_sync_enabled") if settings[name]]
    needs += ["shared_folder_path"] if settings["shared_folder_path"] and not settings["shared_folder_source"] else []
    if needs and len(controllers) != 1:
        fix = "List one host there. If the site has Slurm already, set `slurm_enabled: false`."
        yield Problem(f"the group `controller` has {len(controllers) or 'no'} hosts, but `{needs[0]}` needs one", fix)
    for partition in settings["slurm_partitions"] if settings["slurm_enabled"] else []:
        if not set(groups.get(partition["group"], [])) & set(groups.get("compute") or [None]) and groups.get("compute"):
            message = f"`slurm_partitions` names the group `{partition['group']}`, which has no compute host"
            yield Problem(message, suggest(partition["group"], groups))


def variable_problems(host: Host) -> Iterator[Problem]:
    it = host.settings
    for name, (pattern, form) in _FORMS.items():
        for value in it[name] if isinstance(it[name], list) else [it[name]]:
            if value is not None and not re.fullmatch(pattern, str(value), re.ASCII):
                yield Problem(f"`{name}` has {value!r}", f"Write {form}.")
    if it["rdma_fabric"] not in FABRICS:
        yield Problem(f"`rdma_fabric` is {it['rdma_fabric'] or 'not set'}", suggest(it["rdma_fabric"] or "", FABRICS))
    elif "fabric" in host.parts:
        yield from _rails(host)
        yield from _qos(it) if it["rdma_fabric"] == "roce" else ()
        yield from _drivers(it)
    yield from _networks(it)
    yield from _slurm(it)
    yield from _sources(it)
    yield from _runtime(it)


def _rails(host: Host) -> Iterator[Problem]:
    fabric = host.settings["rdma_fabric"]
    if problems := [problem for entry in host.settings["rdma_rails"] for problem in _rail_form(entry, fabric)]:
        yield from problems
        return
    for key in ("interface", "hca", "address"):
        values = [value for rail in host.rails if (value := getattr(rail, key))]
        for value in sorted({value for value in values if values.count(value) > 1}):
            yield Problem(f"`rdma_rails` has the {key} {value} twice", "List each rail once.")
    if host.settings["roce_soft"] and fabric == "roce" and not (host.rails and all(it.interface for it in host.rails)):
        yield Problem("`roce_soft` needs each rail's interface", "Name them in `rdma_rails`.")
    if fabric == "infiniband" and any(rail.address for rail in host.rails) and not host.settings["infiniband_ipoib"]:
        yield Problem("`rdma_rails` gives addresses, but `infiniband_ipoib` is false", "Set it to true.")
    if "subnet_manager" in host.parts and fabric != "infiniband":
        yield Problem(f"it is in the group `subnet_manager`, but `rdma_fabric` is {fabric}", "Take it out of the group.")


def _rail_form(entry: object, fabric: str) -> Iterator[Problem]:
    rail = {"interface" if fabric == "roce" else "hca": entry} if isinstance(entry, str) else entry
    if not isinstance(rail, Mapping) or not (rail.get("interface") or rail.get("hca")):
        yield Problem(f"`rdma_rails` has {entry!r}", "Write a name, or a mapping with `interface` or `hca`.")
        return
    for key, value in rail.items():
        if key not in _RAIL_KEYS:
            yield Problem(f"`rdma_rails` has the key `{key}`", suggest(str(key), _RAIL_KEYS))
            return
        of_its_type = isinstance(value, str) or (key == "vlan" and type(value) is int)
        if value is not None and not (of_its_type and re.fullmatch(_RAIL_KEYS[key], str(value), re.ASCII)):
            yield Problem(f"`rdma_rails` has the {key} {value!r}", "Correct it.")
            return
    if rail.get("vlan") is not None and (fabric != "roce" or not 1 <= int(rail["vlan"]) <= 4094):
        yield Problem(f"`rdma_rails` has the vlan {rail['vlan']}", "VLANs go from 1 to 4094, on RoCE only.")
    if rail.get("address") or rail.get("gateway"):
        yield from _rail_address(rail.get("address") or "", rail.get("gateway"), fabric)


def _rail_address(text: str, gateway: str | None, fabric: str) -> Iterator[Problem]:
    try:
        address = ipaddress.IPv4Interface(text)
        if fabric == "efa":
            yield Problem("`rdma_rails` gives an address, which EFA has no use for", "Remove it.")
        elif address.network.prefixlen == 32 or text != str(address):
            yield Problem(f"`rdma_rails` has the address {text}", "Give its subnet's prefix length, as in 10.1.0.5/24.")
        elif gateway and ipaddress.IPv4Address(gateway) not in address.network:
            yield Problem(f"`rdma_rails` has the gateway {gateway}, outside {address.network}", "Correct one of them.")
    except ValueError as error:
        yield Problem(f"`rdma_rails` has a bad address or gateway: {error}", "Write IPv4, as in 10.1.0.5/24.")


def _qos(it: Settings) -> Iterator[Problem]:
    for prefix in ("roce", "roce_cnp"):
        dscp, priority = it[f"{prefix}_dscp"], it[f"{prefix}_priority"]
        if not 0 <= dscp <= 63:
            yield Problem(f"`{prefix}_dscp` is {dscp}", "Write 0 to 63: the DSCP, not the ToS byte.")
        elif dscp // 8 != priority:
            message = f"`{prefix}_dscp` {dscp} belongs to priority {dscp // 8}, but `{prefix}_priority` is {priority}"
            yield Problem(message, "Make the priority the DSCP divided by 8, as the switches do.")
    if it["roce_priority"] == it["roce_cnp_priority"]:
        yield Problem("`roce_cnp_priority` equals `roce_priority`", "Congestion notices need a queue that PFC does not pause.")
    if not 1280 <= it["roce_mtu"] <= 9978:
        yield Problem(f"`roce_mtu` is {it['roce_mtu']}", "Write 1280 to 9978.")
    elif it["roce_mtu"] == 4096:
        yield Problem("`roce_mtu` 4096 leaves RDMA only 2048, after its headers", "Write 4200 or more.")
    for kind, ports in it["roce_switch_ports"].items():
        listed = isinstance(ports, list) and all(re.fullmatch(r"[\w/,.-]+", str(port)) for port in ports)
        if kind not in ("cumulus", "sonic", "eos") or not listed:
            yield Problem(f"`roce_switch_ports` has {kind}: {ports!r}", "Map cumulus, sonic or eos to a list of ports.")


def _drivers(it: Settings) -> Iterator[Problem]:
    kind, version, gpu = it["rdma_driver_kind"], it["rdma_driver_version"], it["gpu_driver_version"]
    nvidias = kind in ("mlnx_ofed", "doca")
    if nvidias and not version:
        yield Problem(f"`rdma_driver_kind` is {kind}, but `rdma_driver_version` is not set", "Pin a version.")
    elif kind == "mlnx_ofed" and numbers(version)[:2] < OLDEST_OFED:
        yield Problem(f"`rdma_driver_version` is {version}", "MLNX_OFED must be 5.8 or later.")
    elif kind == "mlnx_ofed" and numbers(version)[:2] > NEWEST_OFED:
        yield Problem(f"`rdma_driver_version` is {version}", "MLNX_OFED ended with 24.10. Use `rdma_driver_kind: doca`.")
    elif kind == "mlnx_ofed" and "-" not in version:
        yield Problem(f"`rdma_driver_version` is {version}", "Give the whole version, such as 24.10-3.2.5.0.")
    if nvidias and it["rdma_fabric"] == "efa":
        yield Problem(f"`rdma_driver_kind` is {kind}, which has no EFA driver", "Use inbox or existing.")
    if it["rdma_driver_tarball"] and kind != "mlnx_ofed":
        yield Problem(f"`rdma_driver_tarball` is set, but `rdma_driver_kind` is {kind}", "Only mlnx_ofed has a tarball.")
    elif tarball := it["rdma_driver_tarball"]:
        if not it["rdma_driver_tarball_sha256"]:
            yield Problem("`rdma_driver_tarball_sha256` is not set", "Copy the checksum from NVIDIA's download page.")
        if "://" not in tarball and not os.path.isfile(tarball) and not it["bundle_sha256"]:
            yield Problem(f"`rdma_driver_tarball` names {tarball}, which is not on this machine", "Give an absolute path.")
    if not it["rdma_driver_update_firmware"] and any("fw-update" in word for word in it["rdma_driver_installer_options"]):
        yield Problem("`rdma_driver_installer_options` speaks of firmware", "Use `rdma_driver_update_firmware`.")
    if gpu and it["gpu_driver_modules"] == "open" and numbers(gpu)[:1] < (OLDEST_OPEN_GPU_DRIVER,):
        fix = "Use 560 or later, or the proprietary `gpu_driver_modules` with peermem."
        yield Problem(f"`gpu_driver_version` {gpu} has no nvidia-open package", fix)
    if gpu and it["gpu_driver_gpudirect"] == "dmabuf" and it["gpu_driver_modules"] != "open":
        yield Problem("`gpu_driver_gpudirect` is dmabuf, which needs the open `gpu_driver_modules`", "Change one of them.")
    if gpu and it["gpu_driver_gpudirect"] == "peermem" and kind == "inbox":
        yield Problem("`gpu_driver_gpudirect` is peermem, but `rdma_driver_kind` is inbox", "Use dmabuf, or an OFED.")


def _networks(it: Settings) -> Iterator[Problem]:
    for name, values in [("rdma_networks", it["rdma_networks"]), ("rdma_address", filter(None, [it["rdma_address"]]))]:
        for value in values:
            try:
                if not ipaddress.IPv4Network(value).prefixlen:
                    yield Problem(f"`{name}` has {value}, which is everyone", "List the cluster's own networks.")
            except ValueError as error:
                yield Problem(f"`{name}` cannot be used: {error}", "Write IPv4, as in 10.0.0.0/24.")


def _slurm(it: Settings) -> Iterator[Problem]:
    if it["slurm_accounting_enabled"] and not it["slurm_enabled"]:
        yield Problem("`slurm_accounting_enabled` needs `slurm_enabled`", "Set up accounting with the site's own Slurm.")
    pairs: list[tuple[str, Any, Any]] = [(name, *pair) for name in ("slurm_settings", "slurm_node_options") for pair in it[name].items()]
    for partition in it["slurm_partitions"]:
        pairs += [("slurm_partitions", *pair) for pair in (partition["options"] or {}).items()]
        if not re.fullmatch(NAME, partition["name"]):
            yield Problem(f"`slurm_partitions` has the name {partition['name']!r}", "Use letters, digits and `._-`.")
    for name, key, value in pairs:
        if not re.fullmatch(r"[A-Za-z]\w*", str(key)) or isinstance(value, (list, dict)) or re.search(r'[\r\n"\\]', str(value)):
            yield Problem(f"`{name}` has {key}: {value!r}", "Give Slurm's keys, each with one line of text and no quote.")
        elif "time" in str(key).lower() and "timeout" not in str(key).lower() and name == "slurm_partitions" and type(value) is int:
            # YAML reads 4:00:00 as 14400, which Slurm would take for minutes.
            yield Problem(f"`{name}` has {key} as the number {value}", 'Put times in quotes, as in "4:00:00".')
    for user in it["accounts_users"]:
        if not re.fullmatch(r"[a-z_][\w.-]{0,31}", user["name"], re.ASCII) or user["uid"] < 1:
            yield Problem(f"`accounts_users` has {user['name']!r} with the id {user['uid']}", "Give a login name and an id above 0.")
    for key in ("name", "uid"):
        if len({user[key] for user in it["accounts_users"]}) < len(it["accounts_users"]):
            yield Problem(f"`accounts_users` has one {key} twice", "Give each user their own.")


def _sources(it: Settings) -> Iterator[Problem]:
    if it["rdma_only_mirrors"] and not it["rdma_mirrors"]:
        yield Problem("`rdma_only_mirrors` is set, but `rdma_mirrors` is empty", "List the mirrors.")
    for mirror in it["rdma_mirrors"]:
        words = [mirror["url"], mirror["suite"] or "./", *(mirror["components"] or "").split(" ")]
        if ":" not in mirror["url"] or not all(re.fullmatch(_WORD, word) for word in filter(None, words)):
            yield Problem("`rdma_mirrors` has an entry that is no URL, suite and components", "Remove stray characters.")


def bundle_problems(it: Settings) -> Iterator[Problem]:
    if it["bundle_file"] and not os.path.isfile(it["bundle_file"]):
        yield Problem(f"`bundle_file` names {it['bundle_file']}, which is not on this machine", "Run playbooks/bundle.yml.")
    elif it["bundle_file"] and not it["bundle_sha256"]:
        yield Problem("`bundle_sha256` is not set", "Set it to what playbooks/bundle.yml printed.")


def _runtime(it: Settings) -> Iterator[Problem]:
    if it["runtime_verl"] and it["runtime_python"]:
        yield Problem("`runtime_verl` and `runtime_python` each give jobs their default", "Keep one.")
    keys = {key: f"runtime_{key}" for key in ("env", "interface", "python", "cpus_per_gpu", "memory_per_gpu_mib")}
    for key, name in {**keys, "min_rate_gbps": "rdma_min_rate_gbps"}.items():
        try:
            parse_site(json.dumps({key: it[name]}, default=str), "")
        except InputError as error:
            yield Problem(f"`{name}` cannot be used", error.problems[0].fix)
