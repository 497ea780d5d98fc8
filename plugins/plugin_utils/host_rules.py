"""Where a host is not what its variables suppose. Found before any host is changed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..module_utils.drivers.catalogue import NAMES, unsupported_kernel, unsupported_system
from ..module_utils.ledger import SLURM_CONF
from ..module_utils.operating_system import STOCK_KERNELS, System
from ..module_utils.rdma_launch.errors import suggest
from ..module_utils.rdma_launch.findings import Finding
from ..module_utils.rdma_launch.host.policy import KEEPABLE
from .claims import replaceable
from .host import Facts, Host
from .inventory_rules import NAME
from .monitoring import services_of
from .shared_folder import shared_folder_problems


def host_problems(host: Host, facts: Facts, installing: bool = True) -> Iterator[Finding]:
    """Verification and rollback are for a cluster with faults, so a dead card must not stop them."""
    it, system, member = host.settings, System(**facts["system"]), host.member(facts)
    if system.name not in STOCK_KERNELS:
        yield Finding(f"{system.distribution} {system.version} is not supported", f"Use {', '.join(STOCK_KERNELS)}.")
        return
    own = [address.partition("/")[0] for each in facts["interfaces"].values() for address in each["addresses"]]
    if member["address"] not in own:
        message = f"`rdma_address` is {member['address'] or 'unset'}, but the host has {', '.join(own)}"
        yield Finding(message, "Give an address that other nodes reach.")
    if not installing:
        return
    if not all(re.fullmatch(NAME, name) for name in member["names"]) or "localhost" in member["names"]:
        yield Finding(f"its names are {', '.join(member['names'])}", "Give it a host name of its own (hostnamectl).")
    for name, conflict in facts["account_conflicts"].items():
        variable = "slurm_uid" if name == "slurm" else "accounts_users"
        yield Finding(conflict, f"Ids must match on all hosts: correct `{variable}`, or renumber the account by hand.")
    yield from _sites_slurm(host, facts["slurm"]) if it["slurm_enabled"] else ()
    if it["runtime_verl"] and system.name == "debian13" and not it["runtime_verl_python"]:
        yield Finding("`runtime_verl` needs Python 3.11 or 3.12, and Debian 13 has 3.13", "Set `runtime_verl_python`.")
    chosen = it["runtime_verl_python"] or it["runtime_verl_requirements"]
    if it["runtime_verl"] and system.name == "ubuntu22.04" and not chosen:
        message = "`runtime_verl` needs Python 3.11 or 3.12, and Ubuntu 22.04 has 3.10"
        yield Finding(message, "Set `runtime_verl_python`, or pins of your own in `runtime_verl_requirements`.")
    yield from _monitoring(host, facts)
    yield from shared_folder_problems(it, host.groups, facts["shared_folder"])
    if "fabric" in host.parts:
        yield from _rails(host, facts)
        yield from _kept_pfc(host, facts)
        yield from _drivers(host, facts, system)


def _sites_slurm(host: Host, slurm: Facts) -> Iterator[Finding]:
    """A slurm.conf in the usual place is a file like any other, which the operator may let us replace."""
    keep = "Keep that Slurm with `slurm_enabled: false`"
    runs = slurm["slurmd"] or slurm["slurmctld"]
    if runs and slurm["environment"].get("PATH"):
        where = slurm["environment"]["PATH"].partition(":")[0]
        yield Finding(f"it runs the site's own Slurm, from {where}", f"{keep}, or stop it.")
    elif runs and (conf := slurm["environment"].get("SLURM_CONF", SLURM_CONF)) != SLURM_CONF:
        yield Finding(f"it runs the site's own Slurm, with {conf}", f"{keep}, or stop it.")
    elif runs and not slurm["conf_checksum"] and not slurm["ours"]:
        yield Finding("it runs the site's own Slurm, which has no slurm.conf here", f"{keep}, or stop it.")
    elif slurm["busy"] and not slurm["ours"] and SLURM_CONF in replaceable(host.settings):
        yield Finding("jobs of the site's own Slurm run on it", f"{keep}, or drain the node and wait for them.")


def _kept_pfc(host: Host, facts: Facts) -> Iterator[Finding]:
    """Jobs are given `roce_dscp`. Where PFC stays as it is, that must be a class which the site keeps lossless."""
    dscp, kept = host.settings["roce_dscp"], (host.policy or {}).get("keep", ())
    for name, found in facts["kept_qos"].items():
        mapped = (found["dscp_map"] or {}) if "dscp" in kept else {}
        priority = mapped.get(str(dscp), host.settings["roce_priority"])
        if "pfc" in kept and found["pfc"] and priority not in found["pfc"]:
            lossless = ", ".join(map(str, found["pfc"]))
            message = f"{name} keeps its PFC on priority {lossless}, but `roce_dscp` {dscp} puts jobs on {priority}"
            yield Finding(
                message, "Set `roce_priority` and `roce_dscp` to the site's; playbooks/discover.yml drafts them."
            )


def _monitoring(host: Host, facts: Facts) -> Iterator[Finding]:
    for name, port in services_of(host.name, host.groups, host.settings).items():
        fix = f"If the site has its own, set `{name}_enabled: false`."
        if name not in facts["monitoring_in_place"] and port in facts["listening_ports"]:
            yield Finding(f"port {port}, for {name}, is in use", f"{fix} If not, change `{name}_port`.")
        elif name == "grafana" and facts["foreign_grafana"]:
            yield Finding("it has a Grafana database that these roles did not make, with its own password", fix)


def _rails(host: Host, facts: Facts) -> Iterator[Finding]:
    it, interfaces = host.settings, facts["interfaces"]
    roce = it["rdma_fabric"] == "roce"
    # IPoIB's interfaces, and those of a card with no driver yet, come later.
    may_appear = facts["cards_without_interface"] or not roce
    for rail in host.rails:
        if rail.interface and rail.interface not in interfaces and not may_appear:
            yield Finding(
                f"`rdma_rails` names the interface {rail.interface}, which it lacks",
                suggest(rail.interface, interfaces),
            )
        elif rail.interface in facts["management"] and (rail.address or rail.vlan):
            message = f"`rdma_rails` gives an address or a VLAN to {rail.interface}, the management interface"
            yield Finding(message, "Remove them: that interface keeps the settings it has.")
    all_kept = set((host.policy or {}).get("keep", ())) == set(KEEPABLE)
    if roce and not it["rdma_allow_management_rail"] and not all_kept:
        for name in sorted(set(facts["rail_interfaces"]) & set(facts["management"])):
            fix = "Take it out, or accept a short cut of SSH with `rdma_allow_management_rail: true`."
            yield Finding(f"`rdma_rails` names {name}, the management interface", fix)
    if it["runtime_interface"] and it["runtime_interface"] not in [*interfaces, *(rail.carrier for rail in host.rails)]:
        message = f"`runtime_interface` names {it['runtime_interface']}, which it lacks"
        yield Finding(message, suggest(it["runtime_interface"], interfaces))


def _drivers(host: Host, facts: Facts, system: System) -> Iterator[Finding]:
    it, kind = host.settings, host.settings["rdma_driver_kind"]
    if kind == "inbox" and facts["ofed"]:
        yield Finding("`rdma_driver_kind` is inbox, but it has an OFED", "Say `existing`, `mlnx_ofed` or `doca`.")
    if kind in NAMES and (why := unsupported_system(kind, it["rdma_driver_version"], system)):
        yield Finding(why, "Change `rdma_driver_kind` or `rdma_driver_version`.")
    if (kind in NAMES or host.installs_gpu_driver(facts)) and (
        why := unsupported_kernel(system, it["rdma_driver_kernels"])
    ):
        fix = (
            "Boot the system's own kernel. If NVIDIA's release notes list this series, add it to `rdma_driver_kernels`."
        )
        yield Finding(why, fix)
