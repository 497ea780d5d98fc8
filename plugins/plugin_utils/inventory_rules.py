"""Contradictions in a host's variables. They are found before the host is contacted."""

from __future__ import annotations

import ipaddress
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from ..module_utils.ledger import SLURM_FILES
from ..module_utils.rdma_launch.errors import InputError, suggest
from ..module_utils.rdma_launch.findings import Finding
from ..module_utils.rdma_launch.site_file import FABRICS, parse_site
from .fabric_rules import fabric_problems
from .health import health_problems
from .host import GROUPS, KEEPABLE_SETTINGS, Host
from .monitoring import SERVICES, services_of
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
    "rdma_replace_files": (r"/.+", "an absolute path"),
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
    "container_runtime_folder": (r"(/\w[\w.-]*)+", "an absolute path of letters, digits and `._-`"),
    "firewall_extra_ports": (rf"(tcp|udp)/{_PORT}(-{_PORT})?", "tcp/PORT or udp/FIRST-LAST"),
    "rdma_batches": (r"[1-9][0-9]*%?", "a count or a percentage"),
    "slurm_cluster_name": (r"[a-z][a-z0-9_-]{0,39}", "a short name in lower case"),
    "time_sync_servers": (r"[\w.:-]+", "a host name or an address"),
    "shared_folder_path": (r"(/\w[\w.-]*)+", "an absolute path of letters, digits and `._-`"),
    "shared_folder_source": (r"[\w.-]+:/[\w./-]*", "SERVER:/PATH"),
    "shared_folder_mount_options": (r"[\w=.,:-]+", "options with commas between them"),
    "monitoring_textfile_folder": (r"(/\w[\w.-]*)+", "an absolute path of letters, digits and `._-`"),
    "monitoring_interval_s": (r"[1-9]|[12][0-9]|30", "1 to 30"),
    **{f"{name}_port": (_PORT, "a port") for name in SERVICES},
    "prometheus_retention": (r"[1-9][0-9]*[hdwy]", "a time, such as 30d"),
    "prometheus_alertmanagers": (rf"[0-9]{{1,3}}(\.[0-9]{{1,3}}){{3}}:{_PORT}", "an IPv4 address and a port"),
    "grafana_repository": (rf"\w+:{_WORD}", "a URL"),
    "grafana_key_fingerprints": (_FINGERPRINT, "40 hex digits"),
    "runtime_verl_requirements": (r"[^\r\n]+", "one line"),
    "runtime_verl_extra_requirements": (r"[^\r\n]+", "one line"),
}


def inventory_problems(
    host: Host, unreadable: Mapping[str, Finding], groups: Mapping[str, Sequence[str]] | None
) -> list[Finding]:
    """List all that is wrong with a host's variables, and with the groups if they are given."""
    found = list(variable_problems(host))
    found += [*group_problems(groups, host.settings), *bundle_problems(host.settings)] if groups is not None else []
    # What could not be read stands at its default, and may contradict the rest for that reason alone.
    return [*unreadable.values(), *(it for it in found if not any(f"`{name}`" in it.message for name in unreadable))]


def group_problems(groups: Mapping[str, Sequence[str]], settings: Settings) -> Iterator[Finding]:
    if not groups.get("compute"):
        yield Finding("the group `compute` has no host", "List the nodes there, as in inventory/roce/hosts.yml.")
    controllers = groups.get("controller", [])
    needs = [name for name in ("slurm_enabled", "time_sync_enabled") if settings[name]]
    needs += ["shared_folder_path"] if settings["shared_folder_path"] and not settings["shared_folder_source"] else []
    if needs and len(controllers) != 1:
        fix = "List one host there. If the site has Slurm already, set `slurm_enabled: false`."
        yield Finding(f"the group `controller` has {len(controllers) or 'no'} hosts, but `{needs[0]}` needs one", fix)
    members = [host for group in GROUPS for host in groups.get(group, [])]
    server = settings["monitoring_server"]
    if settings["prometheus_enabled"] and server and server not in members:
        yield Finding(f"`monitoring_server` is {server}, which is not in the cluster", suggest(server, members))
    elif settings["prometheus_enabled"] and not server and len(controllers) != 1:
        yield Finding("Prometheus has no host", "Set `monitoring_server`, or `prometheus_enabled: false`.")
    for partition in settings["slurm_partitions"] if settings["slurm_enabled"] else []:
        if groups.get("compute") and set(groups["compute"]).isdisjoint(groups.get(partition["group"], [])):
            message = f"`slurm_partitions` names the group `{partition['group']}`, which has no compute host"
            yield Finding(message, suggest(partition["group"], groups))


def variable_problems(host: Host) -> Iterator[Finding]:
    it = host.settings
    for name, (pattern, form) in _FORMS.items():
        for value in it[name] if isinstance(it[name], list) else [it[name]]:
            if value is not None and not re.fullmatch(pattern, str(value), re.ASCII):
                yield Finding(f"`{name}` has {value!r}", f"Write {form}.")
    if it["rdma_fabric"] not in FABRICS:
        yield Finding(f"`rdma_fabric` is {it['rdma_fabric'] or 'not set'}", suggest(it["rdma_fabric"] or "", FABRICS))
    elif "fabric" in host.parts:
        yield from fabric_problems(host)
    yield from _kept(it)
    yield from _networks(it)
    yield from _slurm(it)
    yield from _sources(it)
    yield from _runtime(it)
    yield from _monitoring(host)
    yield from health_problems(it)


def _kept(it: Settings) -> Iterator[Finding]:
    for entry in it["rdma_keep"]:
        if entry in SLURM_FILES:
            yield Finding(f"`rdma_keep` has {entry}", "Slurm is kept as a whole, with `slurm_enabled: false`.")
        elif entry in it["rdma_replace_files"]:
            yield Finding(f"`rdma_keep` and `rdma_replace_files` both have {entry}", "Take it out of one.")
        elif not entry.startswith("/") and entry not in KEEPABLE_SETTINGS:
            yield Finding(
                f"`rdma_keep` has {entry!r}, which is no setting or absolute path", suggest(entry, KEEPABLE_SETTINGS)
            )


def _networks(it: Settings) -> Iterator[Finding]:
    for name in ("rdma_networks", "monitoring_networks", "rdma_address"):
        for value in it[name] if isinstance(it[name], list) else filter(None, [it[name]]):
            try:
                if not ipaddress.IPv4Network(value).prefixlen:
                    yield Finding(f"`{name}` has {value}, which is everyone", "List the cluster's own networks.")
            except ValueError as error:
                yield Finding(f"`{name}` cannot be used: {error}", "Write IPv4, as in 10.0.0.0/24.")


def _slurm(it: Settings) -> Iterator[Finding]:
    if it["slurm_accounting_enabled"] and not it["slurm_enabled"]:
        yield Finding(
            "`slurm_accounting_enabled` needs `slurm_enabled`", "Set up accounting with the site's own Slurm."
        )
    pairs = [(name, key, value) for name in ("slurm_settings", "slurm_node_options") for key, value in it[name].items()]
    for partition in it["slurm_partitions"]:
        pairs += [("slurm_partitions", key, value) for key, value in (partition["options"] or {}).items()]
        if not re.fullmatch(NAME, partition["name"]):
            yield Finding(f"`slurm_partitions` has the name {partition['name']!r}", "Use letters, digits and `._-`.")
    for name, key, value in pairs:
        if (
            not re.fullmatch(r"[A-Za-z]\w*", str(key))
            or isinstance(value, (list, dict))
            or re.search(r'[\r\n"\\]', str(value))
        ):
            yield Finding(
                f"`{name}` has {key}: {value!r}", "Give Slurm's keys, each with one line of text and no quote."
            )
        elif (
            "time" in str(key).lower()
            and "timeout" not in str(key).lower()
            and name == "slurm_partitions"
            and type(value) is int
        ):
            # YAML reads 4:00:00 as 14400, which Slurm would take for minutes.
            yield Finding(f"`{name}` has {key} as the number {value}", 'Put times in quotes, as in "4:00:00".')
    for user in it["accounts_users"]:
        if not re.fullmatch(r"[a-z_][\w.-]{0,31}", user["name"], re.ASCII) or user["uid"] < 1:
            yield Finding(
                f"`accounts_users` has {user['name']!r} with the id {user['uid']}",
                "Give a login name and an id above 0.",
            )
    for key in ("name", "uid"):
        if len({user[key] for user in it["accounts_users"]}) < len(it["accounts_users"]):
            yield Finding(f"`accounts_users` has one {key} twice", "Give each user their own.")


def _monitoring(host: Host) -> Iterator[Finding]:
    it = host.settings
    if it["grafana_enabled"] and not it["prometheus_enabled"]:
        yield Finding("`grafana_enabled` needs `prometheus_enabled`", "Import the dashboards into the site's Grafana.")
    for name in ("node_exporter_enabled", "prometheus_enabled"):
        if it[name] and not it["monitoring_enabled"]:
            yield Finding(f"`{name}` needs `monitoring_enabled`", "Set that too.")
    ports = services_of(host.name, host.groups, it)
    if len(set(ports.values())) < len(ports):
        yield Finding(f"two of {', '.join(ports)} have the same port", "Give each its own.")
    password = it["grafana_admin_password"]
    if password is not None and not re.fullmatch(r"\S.{10,}\S", password):
        fix = "Give one line of 12 characters or more, or leave it out to get a random one."
        yield Finding("`grafana_admin_password` is too short, or has space at an end", fix)


def _sources(it: Settings) -> Iterator[Finding]:
    if it["rdma_only_mirrors"] and not it["rdma_mirrors"]:
        yield Finding("`rdma_only_mirrors` is set, but `rdma_mirrors` is empty", "List the mirrors.")
    for mirror in it["rdma_mirrors"]:
        words = [mirror["url"], mirror["suite"] or "./", *(mirror["components"] or "").split(" ")]
        if ":" not in mirror["url"] or not all(re.fullmatch(_WORD, word) for word in filter(None, words)):
            yield Finding(
                "`rdma_mirrors` has an entry that is no URL, suite and components", "Remove stray characters."
            )


def bundle_problems(it: Settings) -> Iterator[Finding]:
    if it["bundle_file"] and not os.path.isfile(it["bundle_file"]):
        yield Finding(
            f"`bundle_file` names {it['bundle_file']}, which is not on this machine", "Run playbooks/bundle.yml."
        )
    elif it["bundle_file"] and not it["bundle_sha256"]:
        yield Finding("`bundle_sha256` is not set", "Set it to what playbooks/bundle.yml printed.")


def _runtime(it: Settings) -> Iterator[Finding]:
    if it["runtime_verl"] and it["runtime_python"]:
        yield Finding("`runtime_verl` and `runtime_python` each give jobs their default", "Keep one.")
    keys = {key: f"runtime_{key}" for key in ("env", "interface", "python", "cpus_per_gpu", "memory_per_gpu_mib")}
    for key, name in {**keys, "min_rate_gbps": "rdma_min_rate_gbps"}.items():
        try:
            parse_site(json.dumps({key: it[name]}, default=str), "")
        except InputError as error:
            yield Finding(f"`{name}` cannot be used", error.problems[0].fix)
