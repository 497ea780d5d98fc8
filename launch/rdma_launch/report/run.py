"""All that a page shows of one run. Each part is read when it is first asked for: a sweep needs few of them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from rdma_launch.diagnose.runs import diagnose_run
from rdma_launch.report.nodes import Nodes, Setting, read_nodes
from rdma_launch.report.settings import job_settings, verl_settings
from rdma_launch.report.steps import Steps, read_steps
from rdma_launch.report.traffic import Usage, read_usage
from rdma_launch.run.folder import OUTPUT_LOG, TRAFFIC_LOG, RunFolder
from rdma_launch.run.record import ENDED, Record, now
from rdma_launch.run.submission import Submission
from rdma_launch.util.files import read_object, tail
from rdma_launch.util.secrets import excerpt

_LOG_LINES, _LOG_BYTES, _LONGEST_LINE = 40, 1 << 16, 600
_STEP_LINE = re.compile(r"[0-9:]{8} step +[0-9]+  (reward|loss)")

_PHASES = {
    "agents": "Agents and probe",
    "preflight": "RDMA preflight",
    "ray_head": "Ray's head",
    "ray_workers": "Ray's workers",
    "head": "First node's settings",
    "workers": "Other nodes' settings",
    "checks": "Remaining checks",
}


@dataclass
class Run:
    folder: RunFolder
    # The record, checked against Slurm.
    status: Record
    # What tells it from the other runs on the page.
    label: str

    @cached_property
    def plan(self) -> dict[str, Any]:
        return read_object(self.folder.plan)

    @cached_property
    def steps(self) -> Steps:
        return read_steps(self.folder)

    @cached_property
    def attempt(self) -> Record:
        """The last that got as far as its program, or else the last."""
        attempts: list[Record] = self.status["attempts"]
        return next((it for it in reversed(attempts) if "ready_at" in it), attempts[-1] if attempts else {"number": 0})

    @property
    def transport(self) -> Record:
        return {**self.status["transport"], **self.attempt.get("transport", {})}

    @cached_property
    def attempts_on_another_network(self) -> list[Record]:
        """The attempts whose steps stand, and went over TCP while the last went over RDMA, or the other way round."""
        trained = set(self.steps.known("attempt"))
        return [
            it
            for it in self.status["attempts"]
            if it["number"] in trained
            and {it.get("transport", {}).get("used"), self.transport["used"]} == {"rdma", "tcp"}
        ]

    @property
    def setback(self) -> str | None:
        """Say `diverged` or `failed` of a run whose figures must not be held up as better than another's."""
        if self.steps.divergence:
            return "diverged"
        return "failed" if self.status["state"] == "failed" else None

    @cached_property
    def nodes(self) -> Nodes:
        return read_nodes(self.attempt, self._logs)

    @cached_property
    def usages(self) -> list[Usage]:
        return read_usage(self._logs / TRAFFIC_LOG)

    @property
    def usage(self) -> Usage | None:
        """Of the links that carried the job."""
        return next((it for it in self.usages if it.kind == "tcp" or self.transport["used"] != "tcp"), None)

    @cached_property
    def startup(self) -> Startup:
        before = next((it for it in self.status["attempts"] if it["number"] == self.attempt["number"] - 1), None)
        return startup_of(self.attempt, before, self.status["submitted_at"])

    def seconds_of(self, attempt: Record) -> float | None:
        """Unknown for one whose supervisor was lost: its `ended_at` is only when that was noticed."""
        if attempt.get("exit_code") is not None:
            return seconds_between(attempt.get("started_at"), attempt.get("ended_at"))
        live = self.status["state"] == "running" and "ended_at" not in attempt
        return seconds_between(attempt.get("started_at"), now()) if live else None

    @property
    def seconds(self) -> float | None:
        known = [seconds for it in self.status["attempts"] if (seconds := self.seconds_of(it)) is not None]
        return sum(known) if known else None

    @property
    def node_count(self) -> int | None:
        return len(self.nodes.names) or self.plan.get("nodes")

    @property
    def network(self) -> str:
        used = self.transport["used"]
        if used == "rdma":
            return "Soft-RoCE" if self.nodes.soft_roce else "RDMA"
        return {"tcp": "TCP", "none": "None"}.get(used, "Not proven")

    @cached_property
    def diagnosis(self) -> list[Record]:
        """As the supervisor stored it. Where a run ended badly without one, from its logs."""
        stored: list[Record] = self.status["diagnosis"]
        if self.status["state"] not in ("failed", "cancelled") or (stored and not self.status["stale"]):
            return stored
        return [finding.to_json() for finding in diagnose_run(self.folder, status=self.status)]

    @cached_property
    def settings(self) -> dict[str, list[Setting]]:
        return {
            "Network": sorted(self.nodes.settings),
            "Job": job_settings(self.plan, queued=not Submission.read(self.folder).allocation),
            "VERL": verl_settings(self.plan, self.attempt.get("verl_overrides_changed", {})),
        }

    @cached_property
    def logs(self) -> dict[str, list[str]]:
        """The last lines of the job's log, and of the output on the node that is most likely to tell."""
        found = {"The job's log": [line for line in _last_lines(self.folder.job_log) if not _STEP_LINE.match(line)]}
        for last in self.status["attempts"][-1:]:
            named = [node for it in self.diagnosis for node in (it["node"], *it.get("hosts", ()))]
            for node in filter(last["nodes"].__contains__, [*named, last.get("head"), *last["nodes"]]):
                if output := _last_lines(self.folder.attempt(last["number"]) / node / OUTPUT_LOG):
                    found[f"The program's output on {node}"] = output
                    break
        return {title: lines[-_LOG_LINES:] for title, lines in found.items() if lines}

    @property
    def ended(self) -> bool:
        return self.status["state"] in ENDED

    @property
    def _logs(self) -> Path:
        return self.folder.attempt(self.attempt["number"])


def _last_lines(path: Path) -> list[str]:
    """Of a progress bar, only what a terminal would show last."""
    end = tail(path, _LOG_BYTES)
    text = end.decode(errors="replace")
    text = excerpt(text, int(len(end) == _LOG_BYTES), len(text))
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [line if len(line) <= _LONGEST_LINE else f"{excerpt(line, 0, _LONGEST_LINE)} …" for line in lines if line]


@dataclass(frozen=True)
class Startup:
    # Before the phases. Earlier releases did not record where the queue ended and `setup` began.
    queued_s: float | None
    phases: dict[str, float]

    @property
    def total_s(self) -> float | None:
        return sum(self.phases.values()) if self.phases else None


def startup_of(attempt: Record, before: Record | None, submitted_at: str | None) -> Startup:
    waiting_since = before.get("ended_at") if before else submitted_at
    started, ready, script = (attempt.get(key) for key in ("started_at", "ready_at", "script_started_at"))
    # A retry in the same allocation has no queue and no `setup`: its script is older than the attempt before.
    own_script = script and (not before or seconds_between(before.get("started_at"), script))
    phases = {"Script and setup": seconds_between(script, started) if own_script else None}
    measured = attempt.get("startup_s") or {}
    whole = seconds_between(started, ready)
    if measured:
        phases.update({_PHASES.get(name, name): seconds for name, seconds in measured.items()})
        # Starting srun comes before the first timer.
        phases[_PHASES["agents"]] = measured["agents"] + max(0.0, (whole or 0) - sum(measured.values()))
    elif whole is not None:
        preflight = attempt.get("preflight", {}).get("seconds")
        phases.update({_PHASES["preflight"]: preflight, "Bringing the nodes up": max(0.0, whole - (preflight or 0))})
    if (first := attempt.get("first_step")) and (until := seconds_between(ready, first["ended_at"])) is not None:
        own_s = first["seconds"] if isinstance(first["seconds"], int | float) else 0
        phases[f"Program, until step {first['step']}"] = max(0.0, until - own_s)
    queued_s = seconds_between(waiting_since, script or started) if own_script or not script else None
    return Startup(queued_s, {name: seconds for name, seconds in phases.items() if seconds is not None})


def seconds_between(start: str | None, end: str | None) -> float | None:
    """Never negative, though the login node's clock may be ahead of the nodes'."""
    if not start or not end:
        return None
    return max(0.0, (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds())
