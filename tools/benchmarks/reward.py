"""512 scores from 8 senders on lab nodes of their own, over TCP, through `rdma-launch bench reward`."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from labkit.lab import Lab

SENDERS = 8
_SCALING = (2, 4, 8, 16, 32)
_BASELINES = ("ray", "ray-call", "stock")


def run(repeats: int) -> dict[str, Any]:
    rounds = f"--rounds={100 * repeats}"
    ways = f"--transports=ucx,bare,collective,{','.join(_BASELINES)}"
    rows = {row["transport"]: row for row in _bench(SENDERS + 1, ways, rounds, f"--nodes={SENDERS + 1}")}
    sizes = [f"--nodes={senders + 1}" for senders in _SCALING]
    scaling = _bench(max(_SCALING) + 1, "--transports=ucx", rounds, *sizes)
    ours = rows["ucx"]["scores"]
    baseline = min(_BASELINES, key=lambda name: rows[name]["scores"]["p50_s"])
    return {
        "name": "reward",
        "unit": "s",
        "ours": ours["p50_s"],
        "baseline": rows[baseline]["scores"]["p50_s"],
        "ratio": round(rows[baseline]["scores"]["p50_s"] / ours["p50_s"], 1),
        "floor": rows["bare"]["scores"]["p50_s"],
        "p99_ratio": round(min(rows[name]["scores"]["p99_s"] for name in _BASELINES) / ours["p99_s"], 1),
        "baseline_is": baseline,
        "transport": rows["ucx"]["routes"],
        "small_operation_us": round(rows["ucx"]["small_operation_s"] * 1e6),
        "ways": {name: _figures(row) for name, row in rows.items()},
        "senders": {row["nodes"] - 1: _figures(row) for row in scaling},
    }


def _bench(nodes: int, *options: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, Lab.temporary(nodes=nodes, gpus=0) as lab:
        launcher = ["env", f"XDG_STATE_HOME={folder}", sys.executable, "-m", "rdma_launch"]
        printed = lab.run(*launcher, "bench", "reward", "--json", "--set=rdma=off", *options, cwd=Path(folder))
    results: list[dict[str, Any]] = json.loads(printed)["results"]
    return results


def _figures(row: dict[str, Any]) -> dict[str, float]:
    times = {
        name.removesuffix("_s") + "_us": round(value * 1e6) for name, value in row["scores"].items() if name != "rounds"
    }
    return {**times, "gb_per_s": round(row["gb_per_s"], 2)}
