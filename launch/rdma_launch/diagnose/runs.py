"""The diagnosis of a run: what its supervisor saw, joined with what its logs say."""

from __future__ import annotations

import contextlib
import io
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rdma_launch.causes import CAUSES, ENDED_BY_SLURM, NODE, PROGRAM_ERROR, RAY_DIED, START_FAILED, UNKNOWN, Cause
from rdma_launch.diagnose.finding import Finding
from rdma_launch.diagnose.ranking import diagnose
from rdma_launch.diagnose.reading import Log
from rdma_launch.errors import InputError
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.index import log_files
from rdma_launch.run.record import AttemptRecord, Record, read_record
from rdma_launch.run.secrets import redactor_for
from rdma_launch.util.files import tail

_OVER_TCP = ("socket-fallback", "rdma-userspace-missing")
_JOB_LOG_BYTES = 8 << 20
_HURRIED_BYTES = 64 << 20
# What the supervisor says is on record already, and it quotes earlier errors. It also passes on what srun says.
_SUPERVISOR_SAYS = re.compile(rb"(?m)^\d\d:\d\d:\d\d (?!srun: |slurmstepd|\S+ error: \*\*\*).*")


def diagnose_run(folder: RunFolder, attempt: int | None = None, status: Record | None = None) -> list[Finding]:
    """Of the last attempt, unless one is given. Only a `status` knows how a run ended whose supervisor was lost."""
    record = status or read_record(folder)
    attempts = record["attempts"]
    if attempt is not None and not 0 < attempt <= len(attempts):
        raise InputError.of(f"this run has had {len(attempts)} attempt(s), not {attempt}", "Leave --attempt out.")
    number = attempt or len(attempts)
    ending = {**(attempts[number - 1] if attempts else {}), **({} if number < len(attempts) else _last_word(record))}
    nodes = ending.get("nodes", {})
    found = read_attempt(folder, number, {name: it.get("address") for name, it in nodes.items()}, ending.get("cause"))
    redactor = redactor_for(folder)
    return [finding.redacted(redactor) for finding in join(ending, found, record["transport"].get("requested"))]


def read_attempt(
    folder: RunFolder,
    number: int,
    addresses: Mapping[str, str | None],
    cause: str | None,
    deadline: float = math.inf,
) -> list[Finding]:
    """What the logs alone say. With a deadline, long logs are read in part, and the last may not be reached."""

    def logs() -> Iterator[Log]:
        # Ray's daemons complain whenever they are killed, so they are heard only if the program is not to blame.
        kinds = ["output", "nccl", *["ray"] * (cause in (START_FAILED, RAY_DIED))] if number else []
        for path in (path for kind in kinds for path in log_files(folder, kind, attempt=number).values()):
            if time.monotonic() < deadline:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    host = path.relative_to(folder.attempt(number)).parts[0]
                    yield Log(_inside(folder, path), file, host, _HURRIED_BYTES * (deadline < math.inf))
        yield _job_log(folder, number)

    return diagnose(logs(), addresses)


def join(ending: AttemptRecord, found: Sequence[Finding], rdma: str | None) -> list[Finding]:
    """`ending` is an attempt as run.json has it. What the supervisor saw for itself outranks any log."""
    cause = ending.get("cause")
    slow = [it for it in found if not it.fatal and not (rdma == "off" and it.cause in _OVER_TCP)]
    transport = ending.get("transport", {})
    if transport.get("used") == "tcp" and rdma != "off" and not any(it.cause in _OVER_TCP for it in slow):
        # The rule's own fix is NCCL's.
        fixes = {it["reason"]: it["fix"] for it in ending.get("weight_sync", ())}
        slow.append(_recorded(_OVER_TCP[0], transport["reason"], fixes.get(transport["reason"]), fatal=False))
    fatal = [it for it in found if it.fatal]
    if "ended_at" not in ending and not cause:
        return [*fatal, *slow]
    if ending.get("exit_code") == 0:
        return slow
    # The supervisor would have named any RDMA error from before it began to kill the job.
    fatal = [it for it in fatal if it.cause == cause or not CAUSES[it.cause].of_rdma]
    known = [it for it in fatal if it.cause != UNKNOWN]
    if not cause:
        # People cancel a job that is stuck.
        return [*(it for it in known if it.cause != ENDED_BY_SLURM), *slow]
    reason, fix, blamed = ending.get("reason") or cause, ending.get("fix"), [*ending.get("blamed", ())]
    if cause in (PROGRAM_ERROR, START_FAILED):
        if known:
            return [*known, *slow]
        cause = UNKNOWN
    lead = _recorded(cause, reason, fix)
    if same := next((it for it in [*fatal, *slow] if it.cause == cause), None):
        lead = replace(same, fatal=True, summary=lead.summary if cause == UNKNOWN else same.summary)
    if len(blamed) == 1 and len(ending.get("nodes") or [None, None]) > 1:
        lead = replace(lead, node=blamed[0], hosts=blamed, blame=NODE)
    return [lead, *(it for it in [*known, *slow] if it.cause != cause)]


def _last_word(record: Record) -> Record:
    if record["state"] != "failed":
        return {}
    return {"cause": record["cause"] or PROGRAM_ERROR, "reason": record["reason"], "fix": record["fix"]}


def _recorded(cause: str, reason: str, fix: str | None = None, fatal: bool = True) -> Finding:
    known = CAUSES.get(cause, Cause())
    says = known.says if known.says and cause != ENDED_BY_SLURM else f"{reason.rstrip('.')}."
    fix = fix or known.fix or "See `logs` and `logs --job`."
    return Finding(cause, None, [reason], fix, says, known.blame, fatal, places=["run.json"])


def _job_log(folder: RunFolder, number: int) -> Log:
    """This attempt's part, on the lines where it stands."""
    text = tail(folder.job_log, _JOB_LOG_BYTES)
    start = max(text.find(b" attempt %d starts on " % number), 0) if number > 1 else 0
    part = text[start:].partition(b" attempt %d starts on " % (number + 1))[0]
    lines = b"\n" * text.count(b"\n", 0, start) + _SUPERVISOR_SAYS.sub(b"", part)
    log = Log(_inside(folder, folder.job_log), io.BytesIO(lines))
    log.flaw = "its start was skipped" if len(text) == _JOB_LOG_BYTES else None
    return log


def _inside(folder: RunFolder, path: Path) -> str:
    return str(path.relative_to(folder.path))
