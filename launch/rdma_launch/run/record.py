"""run.json: the state of a run. Fields may be added; none is ever renamed or removed."""

from __future__ import annotations

import json
from datetime import datetime, timezone
from typing import Any

from rdma_launch.errors import InputError
from rdma_launch.run.folder import RunFolder

FORMAT = 1
ENDED = ("completed", "failed", "cancelled")
CANCELLED_EXIT_CODE = 143

Record = dict[str, Any]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def new_record(name: str, rdma: str) -> Record:
    return {
        "format": FORMAT,
        "name": name,
        "state": "pending",
        "exit_code": None,
        "reason": None,
        "fix": None,
        "job_id": None,
        "submitted_at": now(),
        "interrupted": False,
        "transport": {"requested": rdma, "used": "unknown", "reason": "the job has not started"},
        "attempts": [],
    }


def is_final(record: Record) -> bool:
    """Whether nothing that Slurm could say would change it."""
    return record["state"] in ENDED and not record["interrupted"]


def read_record(folder: RunFolder) -> Record:
    file = str(folder.record)
    try:
        record = json.loads(folder.record.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError.of(f"cannot read the run's record: {error}", "Check the run folder.", file) from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int) or "state" not in record:
        raise InputError.of("this is not a run record", "Give a folder that `submit` made.", file)
    if record["format"] > FORMAT:
        raise InputError.of(f"format {record['format']} is from a newer release", "Upgrade rdma-launch.", file)
    return {**new_record(folder.path.name, "prefer"), "submitted_at": None, **record}
