"""Which host runs which of monitoring's services, and who may reach each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network
from typing import Any

from .networks import Members, cluster_subnets, networks
from .variables import Settings

SERVICES = ("node_exporter", "prometheus", "grafana")


def services_of(host: str, groups: Sequence[str], it: Settings) -> dict[str, int]:
    """Return the services that this host runs, each with its port."""
    wanted = SERVICES if _is_server(host, groups, it) else ["node_exporter"]
    return {name: it[f"{name}_port"] for name in wanted if it[f"{name}_enabled"]}


def _is_server(host: str, groups: Sequence[str], it: Settings) -> bool:
    return bool(host == it["monitoring_server"] if it["monitoring_server"] else "controller" in groups)


def scraper_is_unknown(it: Settings) -> bool:
    """Say whether the site's own Prometheus scrapes our node_exporter from an address that the inventory leaves out."""
    return it["node_exporter_enabled"] and not it["prometheus_enabled"] and not it["monitoring_networks"]


def scrapers(members: Members, it: Settings) -> list[str]:
    """List who may reach node_exporter."""
    servers = {host: member for host, member in members.items() if _is_server(host, member["parts"], it)}
    # A Prometheus that is not named is on one of these, and would be blinded.
    anywhere = [*cluster_subnets(members), *it["rdma_networks"]] if scraper_is_unknown(it) else []
    return networks(servers, [*it["monitoring_networks"], *anywhere])


def grafana_visitors(members: Members, host: str, it: Settings) -> list[str]:
    """List who may reach Grafana's login page, by subnets, since the list is part of its unit."""
    return networks(
        {host: members[host]}, [*cluster_subnets(members), *it["rdma_networks"], *it["monitoring_networks"]]
    )


def prometheus_address(member: Mapping[str, Any], it: Settings) -> str:
    """Return where Prometheus listens: on loopback, unless the inventory names someone who may read it."""
    return str(member["address"]) if it["monitoring_networks"] else "127.0.0.1"


def monitoring_openings(members: Members, host: str, it: Settings) -> dict[str, list[str]]:
    """Return the networks that the firewall opens each of this host's services to, by port."""
    watchers = [str(IPv4Network(each)) for each in it["monitoring_networks"]]
    return {
        f"tcp/{port}": scrapers(members, it) if name == "node_exporter" else watchers
        for name, port in services_of(host, members[host]["parts"], it).items()
    }
