"""What the checks cost: `check` before the queue, and the preflight in the allocation. Both run in the lab."""

import json
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from labkit.lab import Lab

_JOB = Path(__file__).resolve().parents[2] / "examples/qwen2-7b-grpo/job.yaml"


def run_check(repeats: int) -> dict[str, Any]:
    """The baseline is the quickest way to have VERL itself judge the keys: printing its config."""
    with tempfile.TemporaryDirectory() as folder, Lab.temporary(nodes=1, gpus=8) as lab:
        job = [str(_JOB), "--set=nodes=1"]
        command = json.loads(lab.run(*_launcher(folder), "render", *job, "--json"))["command"]
        sides = {"ours": [*_launcher(folder), "check", *job], "baseline": [sys.executable, *command[1:], "--cfg=job"]}
        samples: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(repeats):
            for name, words in sides.items():
                started = time.monotonic()
                lab.run(*words, cwd=Path(folder))
                samples[name].append(time.monotonic() - started)
    return _result("check", samples)


def run_preflight(repeats: int) -> dict[str, Any]:
    """From the attempt's start until the program may run, on two nodes with eight stand-in rails each."""
    results = {}
    with tempfile.TemporaryDirectory() as folder, Lab.temporary(gpus=0, hcas=8) as lab:
        for runner in ("ray", "none"):
            samples: dict[str, list[float]] = {"ours": [], "baseline": []}
            for _ in range(repeats):
                for name, seconds in samples.items():
                    job = {"name": name, "nodes": 2, "runner": runner, "command": ["true"], "preflight": name == "ours"}
                    Path(folder, "job.yaml").write_text(json.dumps({**job, "rdma": "require"}))
                    printed = lab.run(*_launcher(folder), "submit", "job.yaml", "--wait", "--json", cwd=Path(folder))
                    (attempt,) = json.loads(printed)["attempts"]
                    started, ready = (datetime.fromisoformat(attempt[key]) for key in ("started_at", "ready_at"))
                    seconds.append((ready - started).total_seconds())
            result = _result("preflight", samples)
            results[runner] = {**result, "added_s": round(result["ours"] - result["baseline"], 2)}
    return {**results["ray"], "added_without_ray_s": results["none"]["added_s"]}


def _launcher(folder: str) -> list[str]:
    return ["env", f"XDG_STATE_HOME={folder}", sys.executable, "-m", "rdma_launch"]


def _result(name: str, samples: dict[str, list[float]]) -> dict[str, Any]:
    ours, baseline = (statistics.median(samples[side]) for side in ("ours", "baseline"))
    times = {"ours": round(ours, 2), "baseline": round(baseline, 2), "ratio": round(baseline / ours, 2)}
    return {
        "name": name,
        "unit": "s",
        **times,
        "samples": {side: [round(s, 2) for s in it] for side, it in samples.items()},
    }
