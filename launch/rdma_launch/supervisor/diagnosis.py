"""An attempt's diagnosis, as the supervisor makes it: once, in bounded time, and never at the cost of the result."""

from __future__ import annotations

import time
import traceback

from rdma_launch.diagnose.finding import Finding
from rdma_launch.diagnose.runs import join, read_attempt
from rdma_launch.run.plan import Plan
from rdma_launch.run.record import Record
from rdma_launch.supervisor.journal import Journal
from rdma_launch.supervisor.outcome import Outcome
from rdma_launch.supervisor.stop_signal import StopSignal

_PATIENCE_S = 20.0
# Of the 30 s from Slurm's signal to its SIGKILL.
_DONE_AFTER_SIGNAL_S = 25.0


class Diagnosis:
    def __init__(self, plan: Plan, journal: Journal, stop: StopSignal) -> None:
        self._plan, self._journal, self._stop = plan, journal, stop
        # Each node's address, and the transport, as far as the attempt got.
        self.addresses: dict[str, str | None] = {}
        self.transport: Record = {}
        self.weight_sync: list[Record] = []
        self._found: list[Finding] | None = None

    def of_logs(self, outcome: Outcome) -> list[Finding]:
        if self._found is None:
            self._found = []
            deadline = time.monotonic() + _PATIENCE_S
            if self._stop.received_at:
                deadline = min(deadline, self._stop.received_at + _DONE_AFTER_SIGNAL_S)
            journal = self._journal
            try:
                found = read_attempt(journal.folder, journal.attempt, self.addresses, outcome.cause, deadline)
                self._found = [finding.redacted(journal.secrets.redactor) for finding in found]
            except Exception:
                traceback.print_exc()
        return self._found

    def put_on_record(self, outcome: Outcome) -> None:
        nothing_to_find = outcome.state == "completed" and self._plan.nodes == 1
        ending = {**vars(outcome), "ended_at": None, "nodes": self.addresses, "transport": self.transport}
        ending["weight_sync"] = self.weight_sync
        findings = join(ending, [] if nothing_to_find else self.of_logs(outcome), self._plan.rdma)
        self._journal.note(diagnosis=[finding.to_json() for finding in findings])
        # The rest is said with the outcome, or was said when it was seen.
        for finding in findings:
            if finding.fatal and finding.evidence != [outcome.reason]:
                heading, *rest = finding.lines()
                for line in (f"diagnosis: {heading}", *rest):
                    self._journal.say(line)
