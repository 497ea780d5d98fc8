"""Everything that the supervisor writes: run.json, the job's log, the nodes' logs and the metrics."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from rdma_launch.run.folder import FABRIC_REPORT, RunFolder, append, write_json
from rdma_launch.run.metrics import MetricsWriter, describe
from rdma_launch.run.record import ENDED, now, read_record
from rdma_launch.supervisor.outcome import Outcome
from rdma_launch.supervisor.transport import Transport


class Journal:
    """A write that fails is reported once and never ends the training."""

    def __init__(self, folder: RunFolder, job_id: str | None) -> None:
        self.folder = folder
        self._record = read_record(folder)
        self.attempt = len(self._record["attempts"]) + 1
        self._current: dict[str, Any] = {"number": self.attempt, "job_id": job_id, "started_at": now(), "nodes": {}}
        self._record["attempts"].append(self._current)
        self._record.update(state="running", job_id=job_id, exit_code=None, reason=None, fix=None, interrupted=False)
        self._metrics = MetricsWriter(folder, self.attempt)
        self._say_lock = threading.Lock()
        self._write_failed = False
        self._save()

    def say(self, text: str) -> None:
        with self._say_lock, contextlib.suppress(OSError):
            print(f"{time.strftime('%H:%M:%S')} {text}", flush=True)

    def log(self, node: str, name: str, data: bytes) -> None:
        with self._writing():
            append(self.folder.attempt(self.attempt) / node / name, data)

    def metrics(self, line: bytes) -> None:
        with self._writing():
            if step := self._metrics.add(line):
                self.say(describe(step))

    def node_configured(self, node: str, summary: dict[str, Any], probe: dict[str, Any]) -> None:
        self._current["nodes"][node] = summary
        with self._writing():
            write_json(self.folder.attempt(self.attempt) / node / FABRIC_REPORT, probe)

    def transport(self, transport: Transport) -> None:
        self._record["transport"].update(used=transport.used, reason=transport.reason)
        self._save()

    def note(self, **fields: Any) -> None:
        self._current.update(fields)
        self._save()

    def finish(self, outcome: Outcome) -> None:
        self.say(outcome.state + (f": {outcome.reason}" if outcome.reason else ""))
        ending = {"exit_code": outcome.exit_code, "reason": outcome.reason}
        self._current.update(ending, ended_at=now())
        self._record.update(ending, state=outcome.state, fix=outcome.fix, interrupted=outcome.interrupted)
        if outcome.state not in ENDED:
            self._record["exit_code"] = None
        self._save()

    def _save(self) -> None:
        with self._writing():
            write_json(self.folder.record, self._record)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._write_failed:
                self.say(f"warning: cannot write to the run folder: {error}")
            self._write_failed = True
