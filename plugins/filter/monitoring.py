"""Filters that monitoring's roles use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..plugin_utils.monitoring import (
    grafana_visitors,
    monitoring_openings,
    prometheus_address,
    scraper_is_unknown,
    scrapers,
)

_UNIT = """\
[Unit]
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
Restart=on-failure
RestartSec=5"""


def scrape_targets(members: Mapping[str, Any], port: int) -> list[dict[str, Any]]:
    """List the members for Prometheus's file_sd. A node goes by its name in Slurm."""
    return [{"targets": [f"{it['address']}:{port}"], "labels": {"instance": it["name"]}} for it in members.values()]


def fenced_unit(peers: Sequence[str]) -> str:
    """Begin a service's drop-in. If peers are given, systemd drops its traffic with any other host."""
    fence = ["IPAddressDeny=any", f"IPAddressAllow=localhost {' '.join(peers)}"] if peers else []
    return "\n".join([_UNIT, *fence])


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        access = (grafana_visitors, monitoring_openings, prometheus_address, scraper_is_unknown, scrapers)
        return {it.__name__: it for it in (scrape_targets, fenced_unit, *access)}
