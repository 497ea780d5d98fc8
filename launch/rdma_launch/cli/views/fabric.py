"""A fabric test's result, laid out for a terminal."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rdma_launch.cli.listing import print_listing
from rdma_launch.cli.views.terminal import BOLD, DIM, Coloured, print_finding, print_line
from rdma_launch.errors import name_some
from rdma_launch.fabric_test.problems import HIGH_LATENCY, SLOW
from rdma_launch.fabric_test.result import TCP, Link, Result

_MOST_IN_FIGURES, _MOST_IN_MARKS = 10, 64


def show_result(result: Result, changes: Mapping[str, Any] | None) -> None:
    over = "TCP" if result.mode == TCP else "Soft-RoCE, which says nothing of hardware" if result.soft_roce else "RDMA"
    threshold = f", against {result.min_gbps:g} Gb/s" if result.min_gbps else ""
    _say(f"{len(result.nodes)} nodes in {result.rounds} round(s){threshold}, over {over}", BOLD)
    if result.links:
        _show_matrix(result)
        _show_rails(result.links)
    if result.all_reduce:
        _say()
        rows = [
            (it.nodes, it.tool, *map(_figure, (it.bus_gbps, it.p50_us, it.p99_us, it.jitter_us)))
            for it in result.all_reduce
        ]
        print_listing(["NODES", "ALL-REDUCE BY", "BUS Gb/s", "P50 µs", "P99 µs", "JITTER µs"], rows)
    if changes:
        _show_changes(changes, result.mode)
    for it in result.findings:
        print_finding(it)
    _say()
    if result.exclude:
        _say(f"--exclude={','.join(result.exclude)}", BOLD)
        _say(f"  in a job file: sbatch: {{exclude: '{','.join(result.exclude)}'}}")
    else:
        _say("No fault was found." if result.ok else "No node can be blamed, so there is none to exclude.", BOLD)


def _show_matrix(result: Result) -> None:
    latest = {(link.source, link.target, link.rail): link for link in result.links}
    worst: dict[tuple[str, str], Link] = {}
    for link in sorted(latest.values(), key=lambda link: (not link.problem, link.gbps or 0), reverse=True):
        worst[link.source, link.target] = link
    nodes, which = result.nodes, ""
    if len(nodes) > _MOST_IN_MARKS:
        failing = {node for pair, link in worst.items() if link.problem for node in pair}
        blamed = set(result.exclude)
        shown = set(sorted(failing, key=lambda node: (node not in blamed, node))[:_MOST_IN_MARKS])
        nodes, which = [node for node in nodes if node in shown], ", among nodes with a failure"
    if not nodes:
        return
    if len(nodes) <= _MOST_IN_FIGURES:
        _say(f"\nGb/s from row to column, on the worst rail{which}:")
        print_listing(["", *nodes], [[one, *(_in_figures(worst.get((one, it))) for it in nodes)] for one in nodes])
        return
    best = max(link.gbps or 0 for link in worst.values()) or 1
    _say(f"\nFrom row to column, on the worst rail{which}. 0-9: tenths of {_figure(best)} Gb/s, s: slow, X: failed")
    width = max(map(len, nodes))
    _say(" " * (width + 5) + "".join(f"{number:<10}" for number in range(1, len(nodes) + 1, 5)).rstrip(), DIM)
    for number, one in enumerate(nodes, 1):
        marks = [part for other in nodes for part in (" ", _as_mark(worst.get((one, other)), best))]
        print_line(f"{one:{width}} ", Coloured(f"{number:3}", DIM), *marks)


def _in_figures(link: Link | None) -> Coloured:
    if link is None:
        return Coloured("·", DIM)
    if link.gbps is None:
        return Coloured("failed", "red")
    return Coloured(f"{_figure(link.gbps)}!", "yellow") if link.problem else Coloured(_figure(link.gbps), None)


def _as_mark(link: Link | None, best: float) -> Coloured:
    if link is None:
        return Coloured("·", DIM)
    if link.problem:
        return Coloured("s", "yellow") if link.problem in (SLOW, HIGH_LATENCY) else Coloured("X", "red")
    return Coloured(str(min(9, int(10 * (link.gbps or 0) / best))), "green")


def _show_rails(links: Sequence[Link]) -> None:
    rows = []
    for rail in sorted({link.rail for link in links}):
        own = [link for link in links if link.rail == rail]
        speeds = [link.gbps for link in own if link.gbps is not None]
        latencies = [link.latency_us for link in own if link.latency_us is not None]
        figures = [_median(speeds), min(speeds, default=None), _median(latencies)]
        memory = ", ".join(sorted({link.memory for link in own}))
        rows.append([statistics.mode(link.source_port for link in own), memory, *map(_figure, figures)])
    _say()
    print_listing(["RAIL", "MEMORY", "MEDIAN Gb/s", "LEAST Gb/s", "LATENCY µs"], rows)


def _show_changes(changes: Mapping[str, Any], mode: str) -> None:
    modes = f" ({changes['earlier_mode']} -> {mode})" if changes["earlier_mode"] != mode else ""
    _say(f"\nSince the earlier test{modes}:", BOLD)
    _say(f"  median link: {_change(changes['earlier_median_gbps'], changes['median_gbps'])}")
    for it in changes["all_reduce"]:
        _say(f"  all-reduce on {it['nodes']} nodes: {_change(it['earlier_bus_gbps'], it['bus_gbps'])}")
    for way in ("slower", "faster"):
        if ports := [f"{it['node']} {it['port']} {_change(it['earlier_gbps'], it['gbps'])}" for it in changes[way]]:
            _say(f"  {way}: {name_some(ports)}")
    for way in ("new", "gone"):
        for message in changes[way]:
            _say(f"  {way}: {message}")


def _median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def _change(before: float | None, now: float | None) -> str:
    return f"{_figure(before)} -> {_figure(now)} Gb/s" + (f" ({now / before:.2f}x)" if before and now else "")


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _say(text: str = "", style: str | None = None) -> None:
    if text.startswith("\n"):
        print_line()
    print_line(Coloured(text.removeprefix("\n"), style))
