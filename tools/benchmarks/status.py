"""`status` and `nodes` on a large cluster: a real controller with 1,000 nodes that have no slurmd, and 5,000 runs."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from labkit.lab import Lab
from rdma_launch.run.record import new_record

JOBS, NODES = 5000, 1000
_STEPS = 20
# A run knows its job by this, in the name of the job's script.
_MARK = "rl-0123456789abcdef"


def run(repeats: int) -> dict[str, Any]:
    """Time both commands against plain `squeue` and `sinfo --Node`."""
    with tempfile.TemporaryDirectory() as name, Lab.temporary(nodes=1) as lab:
        folder = Path(name)
        _add_nodes(lab)
        (folder / f"{_MARK}.sbatch").write_text("#!/bin/sh\n")
        submit = f"for n in $(seq {JOBS}); do sbatch --parsable -p large -o /dev/null {_MARK}.sbatch; done"
        for job_id in lab.run("sh", "-c", submit, cwd=folder).split():
            _make_run(folder, job_id)
        launcher = ["env", f"XDG_STATE_HOME={folder}", sys.executable, "-m", "rdma_launch"]
        commands = {
            "baseline": ["squeue"],
            "ours": [*launcher, "status"],
            "ours_json": [*launcher, "status", "--json"],
            "ours_one_run": [*launcher, "status", job_id],
            "sinfo": ["sinfo", "--Node"],
            "nodes": [*launcher, "nodes"],
            "floor": [*launcher, "--version"],
        }
        runs = json.loads(lab.run(*commands["ours_json"], cwd=folder))["runs"]
        assert [(it["slurm_state"], it["step"]) for it in runs] == [("PENDING", _STEPS)] * JOBS
        assert len(json.loads(lab.run(*commands["nodes"], "--json"))["nodes"]) == NODES
        samples: dict[str, list[float]] = {side: [] for side in commands}
        for _ in range(repeats):
            for side, words in commands.items():
                command = lab.command(words, cwd=folder)
                started = time.monotonic()
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
                samples[side].append(time.monotonic() - started)
    times = {side: round(statistics.median(seconds), 3) for side, seconds in samples.items()}
    return {
        "name": "status",
        "unit": "s",
        "jobs": JOBS,
        "node_count": NODES,
        **times,
        "ratio": round(times["baseline"] / times["ours"], 2),
        "added_s": round(max(times["ours"], times["ours_json"]) - times["baseline"], 2),
        "nodes_added_s": round(times["nodes"] - times["sinfo"], 2),
    }


def _add_nodes(lab: Lab) -> None:
    """Add cloud nodes, which the controller does not try to reach, in a partition that starts no job."""
    with open(lab.folder / "slurm.conf", "a") as conf:
        conf.write(
            f"NodeName=g[2-{NODES}] CPUs=128 RealMemory=1000000 Gres=gpu:8 Features=roce State=CLOUD\n"
            f"PartitionName=large Nodes=g[2-{NODES}] State=DOWN\n"
            "PrivateData=cloud\nSuspendProgram=/bin/true\nResumeProgram=/bin/true\n"
        )
    lab.stop_controller()
    lab.run("slurmctld")


def _make_run(folder: Path, job_id: str) -> None:
    """Write the costliest kind of run: it has trained on eight nodes, and waits for its next attempt."""
    path = folder / "runs" / f"run-{job_id}"
    path.mkdir(parents=True)
    proof = {"networks": ["IB"], "hcas": [f"mlx5_{n}:1" for n in range(8)], "gpudirect": True}
    nodes = {f"g{n}": {"address": f"10.0.0.{n}", "ports": [11000, 11249], "proof": proof} for n in range(2, 10)}
    record = {**new_record(path.name, "prefer"), "attempts": [{"number": 1, "job_id": job_id, "nodes": nodes}]}
    (path / "run.json").write_text(json.dumps(record, indent=2))
    (path / "submission.json").write_text(json.dumps({"job_id": job_id, "mark": _MARK}, indent=2))
    logged = {f"group/metric_{n}/mean": 1 / (n + 3) for n in range(80)}
    steps = (json.dumps({"step": step + 1, "reward": 0.5, "verl": logged}) + "\n" for step in range(_STEPS))
    (path / "metrics.jsonl").write_text("".join(steps))
    links = folder / "rdma-launch/runs"
    links.mkdir(parents=True, exist_ok=True)
    (links / job_id.zfill(24)).symlink_to(path)
