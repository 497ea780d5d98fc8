"""A fabric test's results, and the verdict on them."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Callable

from rdma_launch.fabric_test.result import FILE_NAME, TCP, Result, read_result
from rdma_launch.report import words
from rdma_launch.report.compare import Row, figure_row, known, race, setbacks
from rdma_launch.report.verdict import Tile, Verdict
from rdma_launch.run.folder import RunFolder


class FabricTest:
    """A result in the order that the page shows it: the worst first."""

    def __init__(self, result: Result) -> None:
        for entry in [*result.links, *result.all_reduce]:
            fields = vars(entry)
            fields.update(
                {name: None for name, it in fields.items() if isinstance(it, float) and not math.isfinite(it)}
            )
        self.min_gbps, self.exclude = result.min_gbps, result.exclude
        self.network = "TCP" if result.mode == TCP else "Soft-RoCE" if result.soft_roce else "RDMA"
        self.links = sorted(result.links, key=lambda link: (link.problem is None, link.gbps or 0))
        self.nodes = list(dict.fromkeys([*result.nodes, *(end for it in self.links for end in (it.source, it.target))]))
        self.findings = sorted(result.findings, key=lambda it: (it.severity != "error", it.severity != "warning"))
        self.all_reduce = sorted(result.all_reduce, key=lambda it: it.nodes)
        self.rails = sorted({link.rail for link in self.links})
        self.bad_links = [link for link in self.links if link.problem]
        self.rates = sorted(link.gbps for link in self.links if link.gbps is not None)
        self.median_gbps = statistics.median(self.rates) if self.rates else None
        latencies_s = [link.latency_us / 1e6 for link in self.links if link.latency_us is not None]
        self.median_latency_s = statistics.median(latencies_s) if latencies_s else None


def read_fabric_test(folder: RunFolder) -> FabricTest | None:
    """None for any other run, and for a test that has no result yet."""
    path = folder.path / FILE_NAME
    return FabricTest(read_result(path)) if os.path.exists(path) else None


def gbps(value: float | None) -> str:
    return words.MISSING if value is None else words.rate(value, "Gb/s")


def fabric_verdict(test: FabricTest) -> Verdict:
    over = f"{words.count(len(test.nodes), 'node')}, over {test.network}"
    serious = [finding for finding in test.findings if finding.severity != "info"]
    remarks = [
        f"The all-reduce on {words.count(it.nodes, 'node')}: {it.problem}" for it in test.all_reduce if it.problem
    ]
    if test.exclude:
        remarks.append(f"Keep jobs off the bad nodes with --exclude={words.host_list(test.exclude)}")
    if serious:
        first = serious[0]
        tone = "bad" if first.severity == "error" else "warning"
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
    floor = f"; at least {gbps(test.min_gbps)} wanted" if test.min_gbps else ""
    memory = " and ".join(sorted({link.memory for link in test.links})).replace("gpu", "GPU")
    tiles = [
        Tile("Network", test.network, f"{words.count(len(test.rails), 'rail')}{f', {memory} memory' * bool(memory)}"),
        Tile("Transfers", f"{len(test.links):,}", f"{len(test.bad_links):,} failed or slow"),
        Tile("Median link", gbps(test.median_gbps), f"over {test.network}"),
        Tile("Slowest link", gbps(min(test.rates, default=None)), f"that carried data{floor}"),
        Tile("Latency", words.duration(test.median_latency_s), f"median, over {test.network}"),
    ]
    for largest in [it for it in test.all_reduce if it.bus_gbps is not None][-1:]:
        tiles.append(Tile("All-reduce", gbps(largest.bus_gbps), f"bus rate on {words.count(largest.nodes, 'node')}"))
    return [tile for tile in tiles if tile.value != words.MISSING]


def fabric_comparison(first: FabricTest, second: FabricTest) -> Verdict:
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
    def row(name: str, of: Callable[[FabricTest], float | None], text: Callable[[float | None], str]) -> Row:
        return figure_row(name, of(first), of(second), text)

    ours, theirs = ({it.nodes: it.bus_gbps for it in test.all_reduce} for test in (first, second))
    sizes = sorted({*ours, *theirs})
    return known(
        [
            Row("Network", first.network, second.network),
            row("Nodes", lambda test: len(test.nodes), words.number),
            row("Failed or slow transfers", lambda test: len(test.bad_links), words.number),
            row("Median link", lambda test: test.median_gbps, gbps),
            row("Slowest link", lambda test: min(test.rates, default=None), gbps),
            row("Latency, median", lambda test: test.median_latency_s, words.duration),
            *(
                figure_row(f"All-reduce on {words.count(it, 'node')}", ours.get(it), theirs.get(it), gbps)
                for it in sizes
            ),
        ]
    )
