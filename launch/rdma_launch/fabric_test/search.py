"""Which pairs to test on one rail, round by round, and how fast a link must be to pass. Measures nothing itself.

A survey tests every node once, or with `full` every pair. A node is good once it has passed with anyone. Up to three
more rounds pair each other node with good ones, and repeat the pairs that failed between two good nodes.
"""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rdma_launch.fabric_test.result import HIGH_LATENCY, SLOW, Link

# Headers cost a healthy link up to a tenth of its rate.
_SHARE_OF_RATE = 0.75
_LATENCY_FACTOR = 4

Pair = tuple[str, str]

MOST_RETEST_ROUNDS = 3
ENOUGH_FAILURES = 3
# With so few nodes, one round gives too few figures to compare.
_ALWAYS_FULL_UP_TO = 4


@dataclass(frozen=True)
class Limits:
    """Holds what is asked of links before any is measured."""

    min_gbps: float | None
    # TCP and Soft-RoCE run on the CPU, so they vary far more than cards do, and a port's rate says nothing of them.
    hardware: bool

    @property
    def share_of_others(self) -> float:
        return 0.8 if self.hardware else 0.5


class Thresholds:
    """Judges links by the site's threshold, their ports' rate, and `pairs`, which were measured under equal load.

    A limit that most links miss tells of no node, so it is reported once and judges no link.
    """

    def __init__(self, limits: Limits, pairs: Iterable[Sequence[Link]]) -> None:
        self.limits = limits
        working = [pair for pair in pairs if all(link.gbps is not None for link in pair)]
        slower = [min(pair, key=lambda link: link.gbps or 0) for pair in working]
        self.usual_gbps = _upper_quartile([link.gbps or 0 for link in slower])
        self.usual_share = _upper_quartile([(it.gbps or 0) / it.rate_gbps for it in slower if it.rate_gbps])
        latencies = [link.latency_us for pair in working for link in pair if link.latency_us is not None]
        self.usual_latency_us = statistics.median_low(latencies) if latencies else None

    @property
    def most_miss_threshold(self) -> bool:
        return self.usual_gbps is not None and self.usual_gbps < (self.limits.min_gbps or 0)

    @property
    def most_miss_rate(self) -> bool:
        return self.limits.hardware and self.usual_share is not None and self.usual_share < _SHARE_OF_RATE

    def mark(self, link: Link) -> None:
        """Give the link a problem if it is slow, or has a high latency."""
        if link.problem or link.gbps is None:
            return
        slack_us = 5 if self.limits.hardware else 20_000
        if expected := self._missed(link.gbps, link.rate_gbps):
            link.problem, link.detail = SLOW, f"{link.gbps:.4g} Gb/s, where {expected}"
        elif (usual := self.usual_latency_us) and (link.latency_us or 0) > _LATENCY_FACTOR * usual + slack_us:
            link.problem, link.detail = HIGH_LATENCY, f"{link.latency_us:.4g} µs, where others have {usual:.4g}"

    def _missed(self, gbps: float, rate_gbps: float | None) -> str | None:
        if gbps < self.limits.share_of_others * (self.usual_gbps or 0):
            return f"others reach {self.usual_gbps:.4g}"
        if gbps < (self.limits.min_gbps or 0) and not self.most_miss_threshold:
            return f"the threshold is {self.limits.min_gbps:g}"
        if self.limits.hardware and gbps < _SHARE_OF_RATE * (rate_gbps or 0) and not self.most_miss_rate:
            return f"the ports' rate is {rate_gbps:g}"
        return None


def _upper_quartile(values: list[float]) -> float | None:
    """Return the upper quartile. One bad node in three spoils over half of the pairs, so the median will not do."""
    return sorted(values)[math.ceil(0.75 * (len(values) - 1))] if values else None


def survey_rounds(nodes: Sequence[str], full: bool) -> list[list[Pair]]:
    """Return the rounds that test every node once, or with `full` every pair."""
    if full or len(nodes) <= _ALWAYS_FULL_UP_TO:
        return _all_pairs(nodes)
    # Neighbours by name often share a leaf switch, so their traffic would never test the spine.
    half = len(nodes) // 2
    return [list(zip(nodes[:half], nodes[-half:]))]


def _all_pairs(nodes: Sequence[str]) -> list[list[Pair]]:
    """Pair all nodes as a tournament does: one seat stays, and the others move round."""
    seats = [*nodes, ""] if len(nodes) % 2 else [*nodes]
    rounds = []
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats))
        rounds.append([(one, other) for one, other in facing if one and other])
        seats.insert(1, seats.pop())
    return [pairs for pairs in rounds if pairs]


class Search:
    """Chooses one rail's pairs, from the results so far."""

    def __init__(self, nodes: Sequence[str], full: bool, limits: Limits) -> None:
        self.nodes, self._limits = list(nodes), limits
        self._survey = survey_rounds(nodes, full)
        self.most_rounds = len(self._survey) + (MOST_RETEST_ROUNDS if len(nodes) > _ALWAYS_FULL_UP_TO else 1)
        self._rounds = 0
        # For each node and partner: the tests of that pair, each with its two directions.
        self.tests: dict[str, dict[str, list[Sequence[Link]]]] = {node: {} for node in nodes}
        self.thresholds = Thresholds(limits, [])

    def next_pairs(self) -> list[Pair]:
        """Return the next round's pairs, of which no two share a node. There are none once the search is over."""
        if self._rounds < len(self._survey):
            return self._survey[self._rounds]
        return list(self._retests()) if self._rounds < self.most_rounds else []

    def add_round(self, results: Sequence[Sequence[Link]]) -> None:
        """Take both directions of each of the round's pairs, and judge them once the survey is complete."""
        for links in results:
            one, other = links[0].source, links[0].target
            self.tests[other][one] = self.tests[one].setdefault(other, [])
            self.tests[one][other].append(links)
        self._rounds += 1
        if self._rounds == len(self._survey):
            results = [test for one, other in self.pairs() for test in self.tests[one][other]]
            self.thresholds = Thresholds(self._limits, results)
        if self._rounds >= len(self._survey):
            for links in results:
                for link in links:
                    self.thresholds.mark(link)

    def pairs(self) -> list[Pair]:
        """List each pair that has been tested, once."""
        return [(one, other) for one in self.nodes for other in self.tests[one] if one < other]

    def passed(self, one: str, other: str) -> bool:
        """Say whether any test of the pair had no problem."""
        return any(not any(link.problem for link in test) for test in self.tests[one][other])

    def good_nodes(self) -> set[str]:
        """Return the nodes that have passed with some partner."""
        return {node for node in self.nodes if any(self.passed(node, other) for other in self.tests[node])}

    def failing_links(self, good: set[str]) -> list[Pair]:
        """List the pairs of good nodes that have never passed."""
        return [pair for pair in self.pairs() if good.issuperset(pair) and not self.passed(*pair)]

    def _retests(self) -> Iterator[Pair]:
        good = self.good_nodes()
        doubtful = sorted(self.failing_links(good), key=lambda pair: len(self.tests[pair[0]][pair[1]]))
        bad_links = collections.Counter(node for pair in doubtful for node in pair)
        good_met = {node: len(good.intersection(self.tests[node])) for node in self.nodes if node not in good}
        suspects = sorted((node for node in good_met if good_met[node] < ENOUGH_FAILURES), key=good_met.__getitem__)
        # One pass may be luck, so an end of a bad link meets a further partner before the link is blamed.
        unproven = [it for it, bad in bad_links.items() if bad < ENOUGH_FAILURES and len(self.tests[it]) - bad < 2]
        # The best partners come first: good, and not needed for a link of their own.
        free = dict.fromkeys([*sorted((it for it in self.nodes if it in good), key=bad_links.__contains__), *suspects])
        for node in (*suspects, *unproven):
            if node in free and (partner := self._partner(node, free, again=node not in good)):
                del free[node], free[partner]
                yield node, partner
        for one, other in doubtful:
            if one in free and other in free and len(self.tests[one][other]) < ENOUGH_FAILURES:
                del free[one], free[other]
                yield one, other

    def _partner(self, node: str, free: dict[str, None], again: bool) -> str | None:
        """Return a new partner; failing that, with `again`, one to try a second time."""
        tried = self.tests[node]
        others = [other for other in free if other != node]
        counts = (0, 1) if again else (0,)
        return next((it for times in counts for it in others if len(tried.get(it, ())) == times), None)
