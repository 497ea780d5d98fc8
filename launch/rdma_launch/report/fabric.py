"""What a page shows of a fabric test: the verdict, the figures, heat maps and scaling plots."""

import collections
import math
import os
import statistics
from collections.abc import Callable, Sequence

from rdma_launch.fabric_test.result import FILE_NAME, TCP, Link, Result, median_gbps, read_result
from rdma_launch.report import words
from rdma_launch.report.compare import Row, figure_row, known, race, setbacks
from rdma_launch.report.plots import COLOURS, Cell, Cells, Curve, Key, Plot, Scale, draw, line_plot
from rdma_launch.report.summary import Tile, Verdict
from rdma_launch.run.folder import RunFolder

_SLOW, _FAILED = "#f5a623", "#c01818"
_PALE, _DEEP = (222, 235, 250), (23, 74, 160)
# A page takes this many cells and stays light; a map takes this many rows and stays readable.
_MOST_CELLS, _MOST_ROWS = 9000, 64
_LONGEST_LABEL = 10


class FabricTest:
    """Holds a result in the order that the page shows it: the worst first."""

    def __init__(self, result: Result) -> None:
        for entry in [*result.links, *result.all_reduce]:
            for name, value in vars(entry).items():
                if isinstance(value, float) and not math.isfinite(value):
                    setattr(entry, name, None)
        self.min_gbps, self.exclude = result.min_gbps, result.exclude
        self.network = "TCP" if result.mode == TCP else "Soft-RoCE" if result.soft_roce else "RDMA"
        self.links = sorted(result.links, key=lambda link: (link.problem is None, link.gbps or 0))
        self.nodes = list(dict.fromkeys([*result.nodes, *(end for it in self.links for end in (it.source, it.target))]))
        self.findings = sorted(result.findings, key=lambda it: (not it.is_error, it.severity != "warning"))
        self.all_reduce = sorted(result.all_reduce, key=lambda it: it.nodes)
        self.rails = sorted({link.rail for link in self.links})
        self.bad_links = [link for link in self.links if link.problem]
        self.rates = sorted(link.gbps for link in self.links if link.gbps is not None)
        self.median_gbps = median_gbps(self.links)
        self.bus_gbps = result.bus_gbps
        latencies_s = [link.latency_us / 1e6 for link in self.links if link.latency_us is not None]
        self.median_latency_s = statistics.median(latencies_s) if latencies_s else None


def read_fabric_test(folder: RunFolder) -> FabricTest | None:
    """Read a test's result. Return None for any other run, and for a test that has no result yet."""
    path = folder.path / FILE_NAME
    return FabricTest(read_result(path)) if os.path.exists(path) else None


def gbps(value: float | None) -> str:
    """Write a rate that may be missing."""
    return words.MISSING if value is None else words.rate(value, "Gb/s")


def fabric_verdict(test: FabricTest) -> Verdict:
    """Say what the test found: its worst problem, or how many pairs passed."""
    over = f"{words.count(len(test.nodes), 'node')}, over {test.network}"
    serious = [finding for finding in test.findings if finding.severity != "info"]
    remarks = [
        f"The all-reduce on {words.count(it.nodes, 'node')}: {it.problem}" for it in test.all_reduce if it.problem
    ]
    if test.exclude:
        remarks.append(f"Keep jobs off the bad nodes with --exclude={words.host_list(test.exclude)}")
    if serious:
        first = serious[0]
        tone = "bad" if first.is_error else "warning"
        headline = f"{words.count(len(serious), 'problem')} among {over}"
        return Verdict(tone, headline, words.sentence(first.message), first.fix, remarks)
    if not test.rates:
        return Verdict("warning", f"No link was measured among {over}", remarks=remarks)
    if test.bad_links:
        detail = f"{words.count(len(test.bad_links), 'transfer')} failed or ran slow, but no node or port is to blame."
        return Verdict("warning", f"No lasting fault among {over}", detail, remarks=remarks)
    pairs = len({frozenset((link.source, link.target)) for link in test.links})
    every = math.comb(len(test.nodes), 2)
    tested = (
        "Every pair was tested." if pairs >= every else f"{pairs:,} of {every:,} pairs were tested; --full tests all."
    )
    return Verdict("warning" if remarks else "good", f"No bad link among {over}", tested, remarks=remarks)


def fabric_tiles(test: FabricTest) -> list[Tile]:
    """Return those of the main figures that the test has."""
    floor = f"; at least {gbps(test.min_gbps)} wanted" if test.min_gbps else ""
    memory = " and ".join(sorted({link.memory for link in test.links})).replace("gpu", "GPU")
    tiles = [
        Tile(
            "Network",
            test.network,
            f"{words.count(len(test.rails), 'rail')}" + (f", {memory} memory" if memory else ""),
        ),
        Tile("Transfers", f"{len(test.links):,}", f"{len(test.bad_links):,} failed or slow"),
        Tile("Median link", gbps(test.median_gbps), f"over {test.network}"),
        Tile("Slowest link", gbps(min(test.rates, default=None)), f"that carried data{floor}"),
        Tile("Latency", words.duration(test.median_latency_s), f"median, over {test.network}"),
    ]
    for largest in [it for it in test.all_reduce if it.bus_gbps is not None][-1:]:
        tiles.append(Tile("All-reduce", gbps(largest.bus_gbps), f"bus rate on {words.count(largest.nodes, 'node')}"))
    return [tile for tile in tiles if tile.value != words.MISSING]


def fabric_comparison(first: FabricTest, second: FabricTest) -> Verdict:
    """Say which test's median link is faster, unless either had transfers that failed."""
    ours, theirs = first.median_gbps, second.median_gbps
    if not ours or not theirs:
        return Verdict("neutral", "The tests have no rates to compare")
    detail = f"The median link carries {gbps(ours)} in A and {gbps(theirs)} in B."
    remarks = [] if set(first.nodes) == set(second.nodes) else ["They ran on different nodes."]
    # The median leaves out the links that carried nothing.
    if broken := setbacks(_dead_links(first), _dead_links(second)):
        return Verdict("warning", broken, detail, remarks=remarks)
    return Verdict("neutral", race((first.network, second.network), 1 / ours, 1 / theirs), detail, remarks=remarks)


def _dead_links(test: FabricTest) -> str | None:
    dead = sum(link.gbps is None for link in test.bad_links)
    return f"has {words.count(dead, 'failed transfer')}" if dead else None


def fabric_figures(first: FabricTest, second: FabricTest) -> list[Row]:
    """Return the two tests' main figures."""

    def row(name: str, of: Callable[[FabricTest], float | None], text: Callable[[float | None], str]) -> Row:
        return figure_row(name, of(first), of(second), text)

    rows = [
        Row("Network", first.network, second.network),
        row("Nodes", lambda test: len(test.nodes), words.number),
        row("Failed or slow transfers", lambda test: len(test.bad_links), words.number),
        row("Median link", lambda test: test.median_gbps, gbps),
        row("Slowest link", lambda test: min(test.rates, default=None), gbps),
        row("Latency, median", lambda test: test.median_latency_s, words.duration),
    ]
    for size in sorted({*first.bus_gbps, *second.bus_gbps}):
        name = f"All-reduce on {words.count(size, 'node')}"
        rows.append(figure_row(name, first.bus_gbps.get(size), second.bus_gbps.get(size), gbps))
    return known(rows)


def heat_maps(test: FabricTest, top_gbps: float) -> list[Plot]:
    """Plot each rail's links. With many nodes, a cell stands for a block of pairs and shows the worst of them."""
    if not test.links:
        return []
    rows = max(8, min(_MOST_ROWS, math.isqrt(_MOST_CELLS // len(test.rails))))
    block = math.ceil(len(test.nodes) / rows)
    place = {node: index // block for index, node in enumerate(test.nodes)}
    worst: dict[int, dict[tuple[int, int], Link]] = {rail: {} for rail in test.rails}
    for link in test.links:  # The worst come first.
        worst[link.rail].setdefault((place[link.target], place[link.source]), link)
    firsts = test.nodes[::block]
    x_scale = Scale(0, len(firsts), _labels(firsts, 5))
    y_scale = Scale(len(firsts), 0, _labels(firsts, 16))
    plots = []
    for rail, links in worst.items():
        cells = [Cell(x, y, x + 1, y + 1, _colour(it, top_gbps), _tooltip(it)) for (x, y), it in links.items()]
        port = collections.Counter(link.source_port for link in links.values()).most_common(1)[0][0]
        title = f"Rail {rail}, {port} ({test.network})" if port else f"Rail {rail} ({test.network})"
        svg = draw(title, [(cells, Cells())], x_scale, y_scale, "from the row's node to the column's", height=440)
        plots.append(Plot(title, svg, note=f"A cell shows the worst of {block} by {block} nodes." if block > 1 else ""))
    return plots


def heat_legend(top_gbps: float) -> list[Key]:
    """Return the keys to the heat maps' colours."""
    shades = [Key(gbps(top_gbps * share), _shade(share)) for share in (0.25, 0.5, 0.75, 1) if top_gbps]
    return [*shades, Key("slow", _SLOW), Key("failed", _FAILED)]


def scaling_plots(tests: Sequence[FabricTest]) -> list[Plot]:
    """Plot the all-reduce's rate and latency by its size. Sizes double, so they are spaced by their logarithm."""
    sizes = {math.log2(it.nodes): f"{it.nodes:,}" for test in tests for it in test.all_reduce if it.nodes > 0}
    if not sizes:
        return []
    span = max(sizes) - min(sizes)
    # The last size may be next to a power of two.
    ticks = {x: text for x, text in sizes.items() if x == max(sizes) or max(sizes) - x > span / 12}
    x_scale = Scale(min(sizes) - 0.3, max(sizes) + 0.3, ticks)

    def curves(field: str, name: str = "", dashed: bool = False) -> list[Curve]:
        found = []
        for side, test, colour in zip(("A: ", "B: ") if len(tests) > 1 else ("",), tests, COLOURS, strict=False):
            results = [it for it in test.all_reduce if it.nodes > 0]
            label = f"{side}{test.network} {name}".strip()
            xs, ys = [math.log2(it.nodes) for it in results], [getattr(it, field) for it in results]
            found.append(Curve(label, xs, ys, colour, dashed))
        return found

    networks = " and ".join(dict.fromkeys(test.network for test in tests))
    titles = {
        f"All-reduce over {networks}: bus rate (Gb/s)": curves("bus_gbps"),
        f"All-reduce over {networks}: latency (µs)": [*curves("p50_us", "p50"), *curves("p99_us", "p99", dashed=True)],
    }
    plots = [
        line_plot(title, it, x_name="nodes", x_scale=x_scale, x_text=lambda x: f"{sizes[x]} nodes", from_zero=True)
        for title, it in titles.items()
    ]
    return list(filter(None, plots))


def _labels(names: Sequence[str], most: int) -> dict[float, str]:
    """Label at most about `most` of the rows. A long name keeps its end, where its number is."""
    short = [name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}" for name in names]
    if max(map(len, short)) <= 4:
        most = max(most, 8)
    return {index + 0.5: short[index] for index in range(0, len(short), math.ceil(len(short) / most))}


def _colour(link: Link, top_gbps: float) -> str:
    if link.gbps is None:
        return _FAILED if link.problem else _shade(0)
    return _SLOW if link.problem else _shade(link.gbps / top_gbps if top_gbps else 0)


def _shade(share: float) -> str:
    return "#" + "".join(f"{round(a + (b - a) * max(0, share)):02x}" for a, b in zip(_PALE, _DEEP, strict=True))


def _tooltip(link: Link) -> str:
    latency = [] if link.latency_us is None else [words.duration(link.latency_us / 1e6)]
    return f"{link.source} to {link.target}: {', '.join([gbps(link.gbps), *latency, *filter(None, [link.problem])])}"
