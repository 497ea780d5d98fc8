"""What was measured on the fabric: the results of `fabric test` and of `bench reward`."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rdma_launch.cli.views.terminal import Part, finding_lines, line, table
from rdma_launch.errors import name_some
from rdma_launch.fabric_test.result import HIGH_LATENCY, SLOW, TCP, Link, Result

_MOST_IN_FIGURES, _MOST_IN_MARKS = 10, 64
_UNTESTED = ("·", "dim")


def fabric_test_lines(result: Result, changes: Mapping[str, Any] | None) -> Iterator[Part]:
    """Yield a test's figures, its changes since an earlier test, its findings, and the nodes to exclude."""
    over = "TCP" if result.mode == TCP else "Soft-RoCE, which says nothing of hardware" if result.soft_roce else "RDMA"
    threshold = f", against {result.min_gbps:g} Gb/s" if result.min_gbps else ""
    yield f"{len(result.nodes)} nodes in {result.rounds} round(s){threshold}, over {over}", "bold"
    if result.links:
        yield from [*_matrix(result), "", *_rails(result.links)]
    if result.all_reduce:
        rows = [
            [str(it.nodes), it.tool, *map(_figure, (it.bus_gbps, it.p50_us, it.p99_us, it.jitter_us))]
            for it in result.all_reduce
        ]
        yield ""
        yield from table(["NODES", "ALL-REDUCE BY", "BUS Gb/s", "P50 µs", "P99 µs", "JITTER µs"], rows)
    if changes:
        yield ""
        yield from _changes(changes, result.mode)
    for it in result.findings:
        yield from finding_lines(it)
    yield ""
    if result.exclude:
        yield f"--exclude={','.join(result.exclude)}", "bold"
        yield f"  in a job file: sbatch: {{exclude: '{','.join(result.exclude)}'}}"
    else:
        yield "No fault was found." if result.ok else "No node can be blamed, so there is none to exclude.", "bold"


def _matrix(result: Result) -> Iterator[Part]:
    latest = {(link.source, link.target, link.rail): link for link in result.links}
    best_first = sorted(latest.values(), key=lambda link: (not link.problem, link.gbps or 0), reverse=True)
    worst = {(link.source, link.target): link for link in best_first}
    nodes, which = result.nodes, ""
    if len(nodes) > _MOST_IN_MARKS:
        failing = {node for pair, link in worst.items() if link.problem for node in pair}
        blamed = set(result.exclude)
        shown = set(sorted(failing, key=lambda node: (node not in blamed, node))[:_MOST_IN_MARKS])
        nodes, which = [node for node in nodes if node in shown], ", among nodes with a failure"
    if not nodes:
        return
    yield ""
    if len(nodes) <= _MOST_IN_FIGURES:
        yield f"Gb/s from row to column, on the worst rail{which}:"
        yield from table(["", *nodes], [[one, *(_in_figures(worst.get((one, it))) for it in nodes)] for one in nodes])
        return
    best = max(link.gbps or 0 for link in worst.values()) or 1
    yield f"From row to column, on the worst rail{which}. 0-9: tenths of {_figure(best)} Gb/s, s: slow, X: failed"
    width = max(map(len, nodes))
    yield " " * (width + 5) + "".join(f"{number:<10}" for number in range(1, len(nodes) + 1, 5)).rstrip(), "dim"
    for number, one in enumerate(nodes, 1):
        marks = [part for other in nodes for part in (" ", _as_mark(worst.get((one, other)), best))]
        yield line(f"{one:{width}} ", (f"{number:3}", "dim"), *marks)


def _in_figures(link: Link | None) -> Part:
    if link is None:
        return _UNTESTED
    if link.gbps is None:
        return "failed", "red"
    return (f"{_figure(link.gbps)}!", "yellow") if link.problem else _figure(link.gbps)


def _as_mark(link: Link | None, best: float) -> Part:
    if link is None:
        return _UNTESTED
    if link.problem:
        return ("s", "yellow") if link.problem in (SLOW, HIGH_LATENCY) else ("X", "red")
    return str(min(9, int(10 * (link.gbps or 0) / best))), "green"


def _rails(links: Sequence[Link]) -> Iterator[Part]:
    rows = []
    for rail in sorted({link.rail for link in links}):
        own = [link for link in links if link.rail == rail]
        speeds = [link.gbps for link in own if link.gbps is not None]
        latencies = [link.latency_us for link in own if link.latency_us is not None]
        figures = [_median(speeds), min(speeds, default=None), _median(latencies)]
        memory = ", ".join(sorted({link.memory for link in own}))
        rows.append([statistics.mode(link.source_port for link in own), memory, *map(_figure, figures)])
    return table(["RAIL", "MEMORY", "MEDIAN Gb/s", "LEAST Gb/s", "LATENCY µs"], rows)


def _changes(changes: Mapping[str, Any], mode: str) -> Iterator[Part]:
    modes = f" ({changes['earlier_mode']} -> {mode})" if changes["earlier_mode"] != mode else ""
    yield f"Since the earlier test{modes}:", "bold"
    yield f"  median link: {_change(changes['earlier_median_gbps'], changes['median_gbps'])}"
    for it in changes["all_reduce"]:
        yield f"  all-reduce on {it['nodes']} nodes: {_change(it['earlier_bus_gbps'], it['bus_gbps'])}"
    for way in ("slower", "faster"):
        if ports := [f"{it['node']} {it['port']} {_change(it['earlier_gbps'], it['gbps'])}" for it in changes[way]]:
            yield f"  {way}: {name_some(ports)}"
    yield from (f"  {way}: {message}" for way in ("new", "gone") for message in changes[way])


def _median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def _change(before: float | None, now: float | None) -> str:
    return f"{_figure(before)} -> {_figure(now)} Gb/s" + (f" ({now / before:.2f}x)" if before and now else "")


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def reward_bench_lines(results: Sequence[Mapping[str, Any]]) -> Iterator[Part]:
    """Yield a row for each transport, setting of RDMA and number of nodes, and then what `auto` chose."""
    figure_headings = ["P50 µs", "P99 µs", "JITTER µs", "FROM FIRST µs", "SMALL OP µs", "GB/S"]
    rows = []
    for result in results:
        case = [result["transport"], "on" if result["rdma"] else "off", result["nodes"]]
        if "skipped" in result:
            rows.append([*case, None, *(None for _ in figure_headings), f"skipped: {result['skipped']}"])
            continue
        times = [result["scores"][f"{name}_s"] for name in ("p50", "p99", "jitter", "from_first_p50")]
        figures = [seconds and f"{seconds * 1e6:.0f}" for seconds in [*times, result["small_operation_s"]]]
        verdict = f"missed: {', '.join(result['missed'])}" if result["missed"] else "ok"
        rows.append([*case, " ".join(result["routes"]), *figures, f"{result['gb_per_s']:.3g}", verdict])
    yield from table(["TRANSPORT", "RDMA", "NODES", "ROUTE", *figure_headings, "VERDICT"], rows)
    yield from dict.fromkeys(f"`auto` takes `{it['used']}`: {it['reason']}" for it in results if "used" in it)
