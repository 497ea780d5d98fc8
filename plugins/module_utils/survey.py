"""What the playbooks need to know of a host before they change it."""

from __future__ import annotations

import contextlib
import grp
import json
import os
import pwd
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .blocks import without_block
from .ledger import KIT, MUNGE_KEY, SITE_FILE, SLURM_CONF, Ledger, checksum, our_part
from .operating_system import System
from .rdma_launch.host.system import attempt, run, steps_run_here
from .rdma_launch.util.files import entries, read
from .slurm_node import daemon, slurm_environment

MELLANOX = "0x15b3"
_NET = Path("/sys/class/net")
_MONITORING_MARKS = {
    "collector": "rdma-launch-metrics.service",
    "node_exporter": "prometheus-node-exporter.service.d/rdma-launch.conf",
    "prometheus": "prometheus.service.d/rdma-launch.conf",
    "grafana": "grafana-server.service.d/rdma-launch.conf",
}


def interfaces() -> dict[str, dict[str, Any]]:
    return {
        link["ifname"]: {
            "addresses": [f"{it['local']}/{it['prefixlen']}" for it in link["addr_info"] if it["family"] == "inet"],
            "lower": _lower(link["ifname"]),
            "mellanox": read(_NET / link["ifname"] / "device/vendor") == MELLANOX,
        }
        for link in json.loads(run("ip", "-json", "address", "show"))
    }


def _lower(name: str) -> list[str]:
    """The interfaces below a bond, a bridge or a VLAN."""
    below = [path.name.removeprefix("lower_") for path in entries(_NET / name) if path.name.startswith("lower_")]
    return [*below, *(lower for each in below for lower in _lower(each))]


def management(interfaces: Mapping[str, Any]) -> list[str]:
    """Name the interfaces of our own connection and of the default route, with those below them."""
    ours = f"{ssh_address()}/"
    top = [name for name, it in interfaces.items() if any(address.startswith(ours) for address in it["addresses"])]
    top = [name for name in (*top, default_interface()) if name and name in interfaces and name != "lo"]
    return sorted({name for each in top for name in (each, *interfaces[each]["lower"])})


def default_interface() -> str | None:
    routes = json.loads(run("ip", "-json", "-4", "route", "show", "default") or "[]")
    routes.sort(key=lambda route: route.get("metric", 0))
    return str(routes[0].get("dev")) if routes else None


def ssh_address() -> str | None:
    """The address that we came in on. sudo drops the variable, so look among our ancestors."""
    pid = os.getpid()
    while pid > 1:
        if found := re.search(r"SSH_CONNECTION=\S+ \S+ (\S+)", read(Path(f"/proc/{pid}/environ")) or ""):
            return found[1]
        parent = re.search(r"PPid:\s*([0-9]+)", read(Path(f"/proc/{pid}/status")) or "")
        pid = int(parent[1]) if parent else 0
    return None


def host_names() -> list[str]:
    """The short name first, then those under which the hosts file knew it before we wrote there."""
    name = socket.gethostname()
    short = name.partition(".")[0]
    text = without_block(read(Path("/etc/hosts")) or "")
    words = [word for line in text.splitlines() for word in line.partition("#")[0].split()[1:]]
    return list(dict.fromkeys([short, name, *(word for word in words if word.startswith(f"{short}."))]))


def hardware() -> dict[str, int]:
    folders = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology")
    cpus = [(read(it / "physical_package_id"), read(it / "thread_siblings_list")) for it in folders]
    sockets, cores = len({cpu[0] for cpu in cpus}) or 1, len(set(cpus)) or 1
    regular = len(cpus) % cores == 0 and cores % sockets == 0
    total = re.search(r"MemTotal:\s*([0-9]+)", read(Path("/proc/meminfo")) or "")
    return {
        "sockets": sockets if regular else 1,
        "cores_per_socket": cores // sockets if regular else len(cpus),
        "threads_per_core": max(len(cpus) // cores, 1) if regular else 1,
        "memory_mib": int(total[1]) // 1024 if total else 0,
    }


def cards_without_interface() -> int:
    """Their interfaces appear only with the driver."""
    cards = [it for it in entries(Path("/sys/bus/pci/devices")) if read(it / "vendor") == MELLANOX]
    return sum((read(it / "class") or "").startswith("0x02") and not entries(it / "net") for it in cards)


def devices_have_kernel_names() -> bool:
    """rdma-core's udev rule would rename mlx5_0 to rocep…s0 at the next boot."""
    names = [it.name for it in entries(Path("/sys/class/infiniband")) if (it / "device").exists()]
    return bool(names) and not any(re.match(r"(ib|roce|rdma|iw|opa)[opPsx][0-9]", name) for name in names)


def account_conflict(name: str, uid: int, gid: int) -> str | None:
    with contextlib.suppress(KeyError):
        if (found := pwd.getpwnam(name).pw_uid) != uid:
            return f"user {name} has the id {found}, not {uid}"
        return None
    with contextlib.suppress(KeyError):
        return f"the id {uid} is user {pwd.getpwuid(uid).pw_name}'s, not {name}'s"
    with contextlib.suppress(KeyError):
        if (found := grp.getgrnam(name).gr_gid) != gid:
            return f"group {name} has the id {found}, not {gid}"
    return None


def listening_ports() -> list[int]:
    tables = "\n".join(read(Path("/proc/net", name)) or "" for name in ("tcp", "tcp6"))
    return sorted({int(port, 16) for port in re.findall(r": \w+:(\w{4}) \w+:0000 0A ", tables)})


def monitoring_in_place() -> list[str]:
    """The services that these roles have set up."""
    return [name for name, mark in _MONITORING_MARKS.items() if os.path.exists(f"/etc/systemd/system/{mark}")]


def slurm(ledger: Ledger) -> dict[str, Any]:
    conf, key = (our_part(path, False) for path in (SLURM_CONF, MUNGE_KEY))
    query = ["rpm", "--query", "--queryformat=%{VERSION}", "slurm"]
    if System.here().family == "debian":
        query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Version}", "slurm-client"]
    release = re.match(r"(?:installed )?([0-9]+\.[0-9]+)", attempt(query).stdout)
    return {
        "slurmd": daemon("slurmd") is not None,
        "slurmctld": daemon("slurmctld") is not None,
        "busy": steps_run_here(),
        "environment": slurm_environment(),
        "release": release[1] if release else None,
        "ours": SLURM_CONF in ledger.files,
        "conf_checksum": conf and checksum(conf),
        "key": key and checksum(key),
    }


def what_jobs_rely_on(ledger: Ledger) -> list[str]:
    """Name those of our parts, besides Slurm, without which a job would fail."""
    started = [name for name, found in ledger.services.items() if not found["active"]]
    there = {
        "the subnet manager": any(name.startswith("opensm") for name in started),
        "the verbs libraries": any("ibverbs" in name for name in ledger.packages),
        "the shared folder": any(path.endswith((".mount", ".exports")) for path in ledger.files),
        "the VERL environment": any(KIT.parent.glob("verl-*")),
        "the container runtime": "containers" in ledger.packages.values()
        or "/etc/slurm/plugstack.conf" in ledger.files,
    }
    return [what for what, found in there.items() if found]


def site_file(ledger: Ledger) -> dict[str, Any]:
    """Read the site file, if it is ours. Someone's edit may have made it other than JSON."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(read(Path(SITE_FILE)) or "")) if SITE_FILE in ledger.files else {}
    return {}


def first_local_port() -> int:
    return int((read(Path("/proc/sys/net/ipv4/ip_local_port_range")) or "32768").split()[0])
