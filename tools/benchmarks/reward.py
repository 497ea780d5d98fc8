"""512 scores from 8 senders on lab nodes of their own, over TCP, through `rdma-launch bench reward`."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from labkit.lab import Lab

SENDERS = 8
_SCALING = (2, 4, 8, 16, 32)
_BASELINES = ("ray", "ray-call", "stock")


def run(repeats: int) -> dict[str, Any]:
    """Measure `tcp` and the bare socket in turns, `repeats` times, since the machine's speed drifts."""
    ways = ",".join([*["tcp", "socket"] * repeats, "ucx", "collective", *_BASELINES])
    rows = _bench(SENDERS + 1, f"--transports={ways}", f"--nodes={SENDERS + 1}")
    figures = {name: _figures([row for row in rows if row["transport"] == name]) for name in ways.split(",")}
    scaling = _bench(max(_SCALING) + 1, "--transports=tcp", *(f"--nodes={senders + 1}" for senders in _SCALING))
    ours, floor = figures["tcp"], figures["socket"]

    def against_baselines(figure: str) -> float:
        return round(min(figures[name][figure] for name in _BASELINES) / ours[figure], 1)

    baseline = min(_BASELINES, key=lambda name: figures[name]["p50_us"])
    return {
        "name": "reward",
        "unit": "s",
        "ours": ours["p50_us"] / 1e6,
        "baseline": figures[baseline]["p50_us"] / 1e6,
        "ratio": against_baselines("p50_us"),
        "floor": floor["p50_us"] / 1e6,
        "over_floor": round(ours["p50_us"] / floor["p50_us"], 2),
        "p99_ratio": against_baselines("p99_us"),
        "from_first_ratio": against_baselines("from_first_p50_us"),
        "from_first_over_floor": round(ours["from_first_p50_us"] / floor["from_first_p50_us"], 2),
        "baseline_is": baseline,
        "transport": rows[0]["routes"],
        "small_operation_us": next(round(row["small_operation_s"] * 1e6) for row in rows if row["transport"] == "ucx"),
        "ways": figures,
        "senders": {row["nodes"] - 1: _figures([row]) for row in scaling},
    }


def _bench(nodes: int, *options: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, Lab.temporary(nodes=nodes, gpus=0) as lab:
        launcher = ["env", f"XDG_STATE_HOME={folder}", sys.executable, "-m", "rdma_launch"]
        printed = lab.run(*launcher, "bench", "reward", "--json", "--set=rdma=off", *options, cwd=Path(folder))
    results: list[dict[str, Any]] = json.loads(printed)["results"]
    return results


def _figures(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Return the medians over these measurements of one way."""
    times = {
        name.removesuffix("_s") + "_us": round(statistics.median(row["scores"][name] for row in rows) * 1e6)
        for name in rows[0]["scores"]
        if name != "rounds"
    }
    return {**times, "gb_per_s": round(statistics.median(row["gb_per_s"] for row in rows), 2)}
