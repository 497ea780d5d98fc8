"""Everything that the supervisor writes in one attempt: run.json, the job's log, the nodes' logs and the metrics."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from rdma_launch.run.folder import CONSOLE_METRICS, VERL_METRICS, RunFolder
from rdma_launch.run.metrics import (
    MetricsWriter,
    PrintedSteps,
    Row,
    Step,
    describe,
    lost_before_logging,
    parse_step,
    parse_validation,
)
from rdma_launch.run.record import ENDED, Record, close_lost_attempt, now, read_record
from rdma_launch.run.secrets import SecretWatch, redacted_record
from rdma_launch.run.writing import append, write_json
from rdma_launch.slurm.allocation import own_job_id
from rdma_launch.supervisor.disk import Disk
from rdma_launch.supervisor.display import Display, figures_of
from rdma_launch.supervisor.outcome import Outcome
from rdma_launch.supervisor.transport import Transport

_SIGNS_OF_TRAINING = {"reward_transport", "resumed_step", "checkpoint_step"}


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        job_id: str | None,
        nodes: int,
        record: Record | None = None,
        display: Display | None = None,
    ) -> None:
        self.folder = folder
        self.secrets = SecretWatch(folder)
        self._say_lock = threading.Lock()
        self.record = record or read_record(folder)
        self._nodes = nodes
        self.recovery: dict[str, Any] = self.record["recovery"]
        if close_lost_attempt(self.record):
            self.recovery["used"] = min(self.recovery["used"] + 1, self.recovery["retries"])
        self.attempt = len(self.record["attempts"]) + 1
        self._current: dict[str, Any] = {"number": self.attempt, "job_id": job_id, "started_at": now(), "nodes": {}}
        self.record["attempts"].append(self._current)
        self.record.update(state="running", job_id=job_id, exit_code=None, interrupted=False)
        self.record.update(reason=None, fix=None, cause=None, diagnosis=[])
        self._metrics = MetricsWriter()
        self._printed = PrintedSteps()
        self._warned_of_restart = False
        # For each logger: how often its numbering has gone back, and its last step.
        self._reached = dict.fromkeys((VERL_METRICS, CONSOLE_METRICS), (0, -1))
        self.disk = Disk(folder, (1 << 20) + 1024 * nodes * self.attempt, self.warn)
        self._display = display or Display(job_id if job_id == own_job_id() else None)
        requested = self.record["transport"]["requested"]
        self._display.begin_attempt(self.record["name"], requested=requested, nodes=nodes, attempt=self.attempt)
        self._save()

    def of_next_attempt(self) -> Journal:
        return Journal(self.folder, self.record["job_id"], self._nodes, self.record, self._display)

    def say(self, text: str) -> None:
        with self._say_lock, contextlib.suppress(OSError):
            print(f"{time.strftime('%H:%M:%S')} {self.secrets.redactor.text(text)}", flush=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def log(self, node: str, name: str, data: bytes) -> None:
        self.disk.write(lambda: self.secrets.append(self.folder.attempt(self.attempt) / node / name, data), len(data))

    def report(self, node: str, name: str, content: dict[str, Any]) -> None:
        self.disk.write(lambda: write_json(self.folder.attempt(self.attempt) / node / name, content))

    def metrics(self, line: bytes, recovered: bool = False) -> None:
        """A recovered step comes from the checkpoint, and counts only if this run trained it and never logged it."""
        step = parse_step(line, self.attempt)
        if recovered and not (step and lost_before_logging(self.folder, step["step"], self.record["attempts"][:-1])):
            return
        self._keep_metrics(VERL_METRICS, line, step, parse_validation(line, self.attempt))

    def printed_metrics(self, node: str, line: bytes) -> None:
        """Takes a line of VERL's console logger, in the form of its `file` logger."""
        step, validation = parse_step(line, self.attempt), parse_validation(line, self.attempt)
        newest = self._printed.newest
        if step and not self._printed.admit(node, step["step"], line):
            return
        if validation and not step and not self._printed.admit_validation(node, validation["step"], line):
            return
        if step and step["step"] < newest and not self._warned_of_restart:
            self._warned_of_restart = True
            kept = (self.folder.attempt(self.attempt) / CONSOLE_METRICS).relative_to(self.folder.path)
            self.say(f"the steps go back from {newest} to {step['step']}: metrics.jsonl follows, and {kept} keeps all")
        self._keep_metrics(CONSOLE_METRICS, line, step, validation)

    def _keep_metrics(self, source: str, line: bytes, step: Step | None, validation: Row | None) -> None:
        self.disk.write(lambda: append(self.folder.attempt(self.attempt) / source, line + b"\n"), len(line))
        self.disk.write(lambda: self._metrics.add(self.folder, source, step, validation))
        if not step:
            return
        furthest, (restarts, last) = max(self._reached.values()), self._reached[source]
        self._reached[source] = (restarts + 1 if step["step"] <= last else restarts, step["step"])
        if self._reached[source] > furthest:
            self.say(describe(step))
            self._display.progress(**figures_of(step))

    def node(self, name: str, **fields: Any) -> None:
        self._current["nodes"].setdefault(name, {}).update(fields)

    def transport(self, transport: Transport) -> None:
        self.record["transport"].update(used=transport.used, reason=transport.reason)
        self._display.transport(transport.used)
        self.note(transport={"used": transport.used, "reason": transport.reason})

    def note(self, **fields: Any) -> None:
        self._current.update(fields)
        if not _SIGNS_OF_TRAINING.isdisjoint(fields):
            self._display.progress()
        self._save()

    def store(self, **fields: Any) -> None:
        """Change the run's record, and raise OSError unless that has reached the disk."""
        if any(self.record[name] != value for name, value in fields.items()):
            self.record.update(fields)
            self._write_record()

    def finish(self, outcome: Outcome) -> None:
        """With a state that is no end, the run goes on in another attempt."""
        word = outcome.state if outcome.state in ENDED else f"attempt {self.attempt} ended"
        self.say(word + (f": {outcome.reason}" if outcome.reason else ""))
        ending = {"exit_code": outcome.exit_code, "reason": outcome.reason, "cause": outcome.cause}
        self._current.update(ending, blamed=list(outcome.blamed), ended_at=now())
        self.record.update(ending, state=outcome.state, fix=outcome.fix, interrupted=outcome.interrupted)
        self.record["diagnosis"] = self._current.get("diagnosis", [])
        if outcome.state not in ENDED:
            self.record["exit_code"] = None
        self.disk.write_last(self._write_record)

    def _save(self) -> None:
        self.disk.write(self._write_record, is_repeated=True)

    def _write_record(self) -> None:
        write_json(self.folder.record, redacted_record(self.record, self.secrets.redactor))
