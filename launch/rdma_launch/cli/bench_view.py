"""The reward benchmark's results, laid out for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rdma_launch.cli.listing import print_listing
from rdma_launch.run.record import Record


def show_reward_bench(results: Sequence[Record]) -> None:
    def row(result: Record) -> list[object]:
        case = [result["transport"], "on" if result["rdma"] else "off", result["nodes"]]
        if "skipped" in result:
            return [*case, *[None] * 7, f"skipped: {result['skipped']}"]
        times = [result["scores"][f"{name}_s"] for name in ("p50", "p99", "jitter", "from_first_p50")]
        times.append(result["small_operation_s"])
        verdict = f"missed: {', '.join(result['missed'])}" if result["missed"] else "ok"
        figures = [*(seconds and f"{seconds * 1e6:.0f}" for seconds in times), f"{result['gb_per_s']:.3g}"]
        return [*case, " ".join(result["routes"]), *figures, verdict]

    headings = [
        "TRANSPORT",
        "RDMA",
        "NODES",
        "ROUTE",
        "P50 µs",
        "P99 µs",
        "JITTER µs",
        "FROM FIRST µs",
        "SMALL OP µs",
        "GB/S",
        "VERDICT",
    ]
    print_listing(headings, list(map(row, results)))
    for choice in dict.fromkeys(f"`auto` takes `{it['used']}`: {it['reason']}" for it in results if "used" in it):
        print(choice)
