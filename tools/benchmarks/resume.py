"""The supervisor's peak memory when a run of 20,000 steps is resumed. The baseline is a run of 20 steps.

A ratio of 1 is memory that does not grow with the steps so far. Both of VERL's loggers wrote the earlier steps, and
every tenth has a validation. The resumed program goes back five steps, as from a checkpoint.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.made_up import logged_steps
from rdma_launch.run.folder import CONSOLE_METRICS, VERL_METRICS, RunFolder
from rdma_launch.util.files import open_private

_STEPS = {"ours": 20_000, "baseline": 20}
_PROGRAM = """
import json, os, re, sys, time
if os.environ["RDMA_LAUNCH_ATTEMPT"] == "1":
    sys.exit(3)
step = int(sys.argv[1]) - 5
with open(os.environ["VERL_FILE_LOGGER_PATH"], "w") as file:
    print(json.dumps({"step": step, "data": {"val-core/acc": 0.5}}), file=file)
    print(json.dumps({"step": step + 1, "data": {"critic/score/mean": 0.5}}), file=file)
while f"step {step + 1:>3}  reward" not in open("run/job.log").read():
    time.sleep(0.05)
supervisor = json.load(open("run/submission.json"))["pid"]
peak_kib = int(re.search(r"VmHWM:\\s+([0-9]+)", open(f"/proc/{supervisor}/status").read())[1])
ticks = open(f"/proc/{supervisor}/stat").read().rpartition(")")[2].split()[11:13]
json.dump([peak_kib / 1024, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")], open("measured.json", "w"))
"""


def run(repeats: int) -> dict[str, Any]:
    samples = [{side: _resume(steps) for side, steps in _STEPS.items()} for _ in range(repeats)]
    ours, baseline = (statistics.median(it[side][0] for it in samples) for side in _STEPS)
    return {
        "name": "resume",
        "unit": "MiB",
        "ours": round(ours, 1),
        "baseline": round(baseline, 1),
        "ratio": round(baseline / ours, 2),
        "supervisor_cpu_s": {side: round(statistics.median(it[side][1] for it in samples), 1) for side in _STEPS},
    }


def _resume(steps: int) -> list[float]:
    """Return the supervisor's peak memory in MiB, and its CPU time until the first new step is written."""
    with tempfile.TemporaryDirectory() as name:
        home, folder = Path(name), RunFolder(Path(name, "run"))
        command = [sys.executable, "-c", _PROGRAM, str(steps)]
        (home / "job.yaml").write_text(json.dumps({"name": "resume", "runner": "none", "command": command}))

        def launcher(*arguments: str, expect: int) -> None:
            env = {**os.environ, "XDG_STATE_HOME": name}
            line = [sys.executable, "-m", "rdma_launch", *arguments]
            done = subprocess.run(line, cwd=home, env=env, capture_output=True, text=True, timeout=600)
            if done.returncode != expect:
                raise RuntimeError(done.stdout + done.stderr)

        launcher("submit", "job.yaml", "--local", "--run-dir=run", expect=3)
        for source in (VERL_METRICS, CONSOLE_METRICS):
            with open_private(folder.attempt(1) / source) as file:
                for step, data in enumerate(logged_steps(steps), 1):
                    validation = {} if step % 10 else {"val-core/acc": step / steps}
                    file.write(json.dumps({"step": step, "data": {**data, **validation}}).encode() + b"\n")
        launcher("resume", "run", "--saved-elsewhere", expect=0)
        with open(folder.metrics, "rb") as file:
            if sum(1 for _ in file) != steps - 4:
                raise RuntimeError("metrics.jsonl does not have each step once")
        measured: list[float] = json.loads((home / "measured.json").read_text())
        return measured
