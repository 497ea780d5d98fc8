"""How fast a link must be: by the site's threshold, by its ports' own rate, and by the other nodes."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rdma_launch.fabric_test.problems import HIGH_LATENCY, SLOW
from rdma_launch.fabric_test.result import Link

# Headers cost a healthy link up to a tenth of its rate.
_SHARE_OF_RATE = 0.75
_LATENCY_FACTOR = 4


@dataclass(frozen=True)
class Limits:
    min_gbps: float | None
    # TCP and Soft-RoCE run on the CPU, so they vary far more than cards do, and a port's rate says nothing of them.
    hardware: bool

    @property
    def share_of_others(self) -> float:
        return 0.8 if self.hardware else 0.5

    @property
    def latency_slack_us(self) -> float:
        return 5 if self.hardware else 20_000


class Thresholds:
    """A limit that most links miss tells of no node, so it is reported once and judges no link."""

    def __init__(self, limits: Limits, pairs: Iterable[Sequence[Link]]) -> None:
        """`pairs` were measured under equal load; each is its two directions."""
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
        if link.problem or link.gbps is None:
            return
        if expected := self._missed(link.gbps, link.rate_gbps):
            link.problem, link.detail = SLOW, f"{link.gbps:.4g} Gb/s, where {expected}"
        elif (usual := self.usual_latency_us) and (link.latency_us or 0) > self._most_latency_us(usual):
            link.problem, link.detail = HIGH_LATENCY, f"{link.latency_us:.4g} µs, where others have {usual:.4g}"

    def _most_latency_us(self, usual: float) -> float:
        return _LATENCY_FACTOR * usual + self.limits.latency_slack_us

    def _missed(self, gbps: float, rate_gbps: float | None) -> str | None:
        if gbps < self.limits.share_of_others * (self.usual_gbps or 0):
            return f"others reach {self.usual_gbps:.4g}"
        if gbps < (self.limits.min_gbps or 0) and not self.most_miss_threshold:
            return f"the threshold is {self.limits.min_gbps:g}"
        if self.limits.hardware and gbps < _SHARE_OF_RATE * (rate_gbps or 0) and not self.most_miss_rate:
            return f"the ports' rate is {rate_gbps:g}"
        return None


def _upper_quartile(values: list[float]) -> float | None:
    """One bad node in three spoils more than half of the pairs, so the median will not do."""
    return sorted(values)[math.ceil(0.75 * (len(values) - 1))] if values else None
