"""Where everything lies in a run folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

OUTPUT_LOG = "output.log"
RAY_START_LOG = "ray-start.log"
VERL_METRICS = "verl-metrics.jsonl"
CONSOLE_METRICS = "console-metrics.jsonl"
# Holds the step from which the metrics of this attempt, and of those before it, were superseded.
REWOUND = "superseded-from-step.txt"
FABRIC_REPORT = "fabric.json"
PROOF_REPORT = "proof.json"
TRAFFIC_LOG = "traffic.jsonl"
STACKS_LOG = "stacks.txt"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def submission(self) -> Path:
        return self.path / "submission.json"

    @property
    def job(self) -> Path:
        return self.path / "job.yaml"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def kit(self) -> Path:
        return self.path / "kit.zip"

    @property
    def job_log(self) -> Path:
        return self.path / "job.log"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def validation(self) -> Path:
        return self.path / "validation.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def reserve(self) -> Path:
        return self.path / ".reserve"

    @property
    def heartbeat(self) -> Path:
        return self.path / ".heartbeat"

    def submitted_script(self, mark: str) -> Path:
        return self.path / "submitted" / f"{mark}.sbatch"

    def superseded(self, attempt: int) -> Path:
        return self.path / "superseded" / f"before-attempt-{attempt}"

    def attempt(self, number: int) -> Path:
        return self.path / "logs" / f"attempt-{number}"
