"""The `nodes` command."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from rdma_launch.cli import options, refresh
from rdma_launch.cli.listing import local_time, print_json_listing, print_listing
from rdma_launch.cli.views.terminal import Coloured
from rdma_launch.slurm.formats import fold_names

if TYPE_CHECKING:
    from rdma_launch.run.record import Record

_WIDEST_LIST = 32
_HEALTH_COLOURS = {"ok": "green", "faulty": "red", "suspect": "yellow", "recovering": "yellow", "unknown": "yellow"}


@click.command()
@click.argument("names", required=False)
@click.option("-p", "--partition", help="Only these partitions' nodes, with commas between.")
@refresh.watch_options
@options.as_json
def nodes(names: str | None, partition: str | None, watch: bool, interval: float, as_json: bool) -> None:
    """Show the nodes: state, free GPUs, fabric health and drain reasons. NAMES is a list such as gpu[01-08]."""
    from rdma_launch.cli.node_status import node_statuses, totals

    def show() -> bool:
        found = node_statuses(names, partition)
        if as_json:
            print_json_listing("nodes", found, totals=totals(found))
        else:
            click.echo(_summary(totals(found)))
            _show_alike_together(found)
        return False

    refresh.show(show, watch, interval, as_json)


def _summary(whole: Record) -> str:
    parts = [f"{whole['in_service']} of {whole['nodes']} nodes in service"]
    parts += [f"{whole['free_gpus']} of {whole['gpus']} GPUs free"] * bool(whole["gpus"])
    levels = ", ".join(f"{count} {level}" for level, count in whole["health"].items())
    checked = set(whole["health"]) != {"unchecked"}
    return "; ".join([*parts, f"fabric: {levels}" if checked else "no health check reports here"]) + "."


def _show_alike_together(found: list[Record]) -> None:
    groups: dict[tuple[object, ...], list[str]] = {}
    # What needs a look comes first, so that it is on the screen.
    for node in sorted(found, key=lambda node: node["in_service"] and node["health"] in ("ok", "unchecked")):
        groups.setdefault(_row(node), []).append(node["name"])
    rows = [(name, *row) for row, names in groups.items() for name in _short_lists(names)]
    print_listing(["NODES", "PARTITIONS", "STATE", "FREE GPUS", "FABRIC", "HEALTH", "DETAIL"], rows)


def _short_lists(names: list[str]) -> list[str]:
    folded, half = fold_names(names), len(names) // 2
    fits = len(folded) <= _WIDEST_LIST or not half
    return [folded] if fits else [*_short_lists(names[:half]), *_short_lists(names[half:])]


def _row(node: Record) -> tuple[object, ...]:
    kinds = f" {','.join(node['gpu_types'])}".rstrip()
    who = f" ({node['reason_by']}, {local_time(node['reason_at'])})" if node["reason_at"] else ""
    detail = node["health_detail"] if (node["health_detail"] or "") not in (node["reason"] or "") else None
    return (
        ",".join(node["partitions"]),
        Coloured(node["state"] + "*" * (not node["responding"]), None if node["in_service"] else "red"),
        f"{node['free_gpus']}/{node['gpus']}{kinds}" if node["gpus"] else None,
        node["fabric"],
        None if node["health"] == "unchecked" else Coloured(node["health"], _HEALTH_COLOURS.get(node["health"])),
        "; ".join(filter(None, [node["reason"] and node["reason"] + who, detail])),
    )
