"""How busy the links were during an attempt, from its traffic.jsonl."""

import contextlib
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import NotRequired, TypedDict

from rdma_launch.report.steps import Figure, Finite, lines

TARGET_PERCENT = 80
_MOST_POINTS = 100
_Seconds = Annotated[Finite, Field(gt=0)]


class _Window(TypedDict, total=False):
    rate_gbps: Figure
    bytes: Figure
    packets: Figure
    peak_gbps: Figure


class _Report(TypedDict):
    node: str
    at_s: _Seconds
    seconds: _Seconds
    rdma: NotRequired[_Window]
    tcp: NotRequired[_Window]


_REPORT = TypeAdapter(_Report)
# When it ended, how long it was, the mean, and the busiest second.
_Sample = tuple[float, float, float, float]


@dataclass(frozen=True)
class Usage:
    """Says how busy one kind of link was. Each node's links of that kind count together."""

    kind: str  # rdma or tcp
    # `%` of the links' rate where it is known, or `Gb/s`; `packets/s` on Soft-RoCE, which counts no bytes.
    unit: str
    times_s: list[float]
    # Over the nodes: their mean, and the busiest one's busiest second.
    means: list[float | None]
    peaks: list[float | None]
    mean_by_node: dict[str, float]

    @property
    def mean(self) -> float:
        return sum(self.mean_by_node.values()) / len(self.mean_by_node)

    @property
    def peak(self) -> float:
        return max(peak for peak in self.peaks if peak is not None)


def read_usage(path: Path) -> list[Usage]:
    """Return a usage for each kind of link and unit, leaving out damaged lines."""
    samples: dict[tuple[str, str], dict[str, list[_Sample]]] = defaultdict(lambda: defaultdict(list))
    for line in lines(path):
        with contextlib.suppress(ValidationError):
            report = _REPORT.validate_json(line)
            end, seconds = report["at_s"], report["seconds"]
            for kind, window in (("rdma", report.get("rdma")), ("tcp", report.get("tcp"))):
                if window and (figures := _in_unit(kind, window, seconds)):
                    samples[kind, figures[0]][report["node"]].append((end, seconds, figures[1], figures[2]))
    return [_usage(kind, unit, by_node) for (kind, unit), by_node in sorted(samples.items())]


def _in_unit(kind: str, window: _Window, seconds: float) -> tuple[str, float, float] | None:
    if "bytes" not in window:
        return ("packets/s", window["packets"] / seconds, window["packets"] / seconds) if "packets" in window else None
    # The last report may cover a moment only, which would overstate its rate.
    peak = window.get("peak_gbps", 0.0)
    mean = min(window["bytes"] * 8e-9 / seconds, peak)
    rate = window.get("rate_gbps")
    return ("%", 100 * mean / rate, 100 * peak / rate) if kind == "rdma" and rate else ("Gb/s", mean, peak)


def _usage(kind: str, unit: str, by_node: dict[str, list[_Sample]]) -> Usage:
    duration = max(max(samples)[0] for samples in by_node.values())
    count = min(_MOST_POINTS, math.ceil(duration))
    width = duration / count
    amounts, covered, peaks = [0.0] * count, [0.0] * count, [0.0] * count
    for samples in by_node.values():
        for end, seconds, mean, peak in samples:
            start = max(0.0, end - seconds)
            for index in range(int(start / width), min(count, math.ceil(end / width))):
                overlap = min(end, (index + 1) * width) - max(start, index * width)
                amounts[index] += mean * overlap
                covered[index] += overlap
                if peak > peaks[index]:
                    peaks[index] = peak
    return Usage(
        kind,
        unit,
        times_s=[(index + 0.5) * width for index in range(count)],
        means=[amount / seconds if seconds > 0 else None for amount, seconds in zip(amounts, covered, strict=True)],
        peaks=[peak if seconds > 0 else None for peak, seconds in zip(peaks, covered, strict=True)],
        mean_by_node={
            node: sum(it[1] * it[2] for it in samples) / sum(it[1] for it in samples)
            for node, samples in by_node.items()
        },
    )
