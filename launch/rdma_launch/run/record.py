"""run.json: the state of a run. Fields may be added; none is ever renamed or removed."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any, Union

from rdma_launch.errors import InputError, refuse_newer_format
from rdma_launch.run.folder import RunFolder

# The types of a plain value; a test of one; a list with the shape of its items; or a mapping with those of its keys.
Shape = Union[tuple[type, ...], Callable[[Any], bool], list[Any], dict[str, Any]]
NULL = type(None)


FORMAT = 1
ENDED = ("completed", "failed", "cancelled")
CANCELLED_EXIT_CODE = 143
NODE_FAILURE = "node-failure"
ENDED_BY_SLURM = "slurm-ended-job"
PROGRAM_ERROR = "program-error"
RAY_DIED = "ray-died"
START_FAILED = "start-failed"
RESUME = "`rdma-launch resume` goes on from the last checkpoint."

Record = dict[str, Any]

_ENDING = {"exit_code": (int, NULL), **dict.fromkeys(("job_id", "reason", "fix", "cause"), (str, NULL))}
_TRANSPORT = dict.fromkeys(("requested", "used", "reason"), (str,))


def misfit(value: Any, shape: Shape) -> str | None:
    """The path of the first value that does not fit. A key may be absent, and keys that `shape` lacks are free."""
    if isinstance(shape, dict):
        if type(value) is not dict:
            return ""
        for key, inner in shape.items():
            # Plain values are tested in place: `status` reads thousands of records.
            if key not in value or (type(inner) is tuple and type(value[key]) in inner):
                continue
            if (below := misfit(value[key], inner)) is not None:
                return f".{key}{below}"
        return None
    if isinstance(shape, list):
        if type(value) is not list:
            return ""
        for index, item in enumerate(value):
            if (below := misfit(item, shape[0])) is not None:
                return f"[{index}]{below}"
        return None
    fits = type(value) in shape if isinstance(shape, tuple) else shape(value)
    return None if fits else ""


def is_moment(value: Any) -> bool:
    """Or null."""
    try:
        return value is None or datetime.fromisoformat(value).tzinfo is not None
    except (TypeError, ValueError):
        return False


_ATTEMPT = {
    **_ENDING,
    **dict.fromkeys(("script_started_at", "started_at", "ready_at", "ended_at"), is_moment),
    **dict.fromkeys(("nodes", "startup_s"), (dict,)),
    "number": (int,),
    "head": (str,),
    "blamed": [(str,)],
    "checkpoint_dir": (str, NULL),
    "transport": _TRANSPORT,
}
_SHAPE = {
    **_ENDING,
    "name": (str,),
    "state": ("pending", "running", *ENDED).__contains__,
    "submitted_at": is_moment,
    "diagnosis": [(dict,)],
    "transport": _TRANSPORT,
    "recovery": {"retries": (int,), "used": (int,), "excluded_nodes": [(str,)], "rdma_errors": (int,)},
    "attempts": [_ATTEMPT],
    "checkpoint_dir": (str, NULL),
    "began_with": (int,),
    "going_back": lambda it: it is None or misfit(it, {"step": (int,), "own_checkpoint": (int, NULL)}) is None,
    "expendable_checkpoints": [(int,)],
}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def new_recovery(retries: int, excluded_nodes: Sequence[str] = ()) -> dict[str, Any]:
    return {"retries": retries, "used": 0, "excluded_nodes": [*excluded_nodes], "rdma_errors": 0, "tcp_because": None}


def new_record(name: str, rdma: str, retries: int = 0) -> Record:
    return {
        "format": FORMAT,
        "name": name,
        "state": "pending",
        "exit_code": None,
        "reason": None,
        "fix": None,
        "cause": None,
        "diagnosis": [],
        "job_id": None,
        "submitted_at": now(),
        "interrupted": False,
        "transport": {"requested": rdma, "used": "unknown", "reason": "the job has not started"},
        "recovery": new_recovery(retries),
        "attempts": [],
        # The user's own folder for checkpoints, if the job has one.
        "checkpoint_dir": None,
        # The first attempt since the run last went back.
        "began_with": 1,
        # What `resume` asked for, until an attempt has done it.
        "going_back": None,
        # The steps that only the kit wanted saved.
        "expendable_checkpoints": [],
    }


def close_lost_attempt(record: Record) -> bool:
    """Whether the last attempt had no end on record, as when its supervisor's node died."""
    last = record["attempts"][-1] if record["attempts"] else None
    if not last or "ended_at" in last:
        return False
    reason = f"its supervisor, on {last.get('head', 'the first node')}, was lost"
    last.update(exit_code=None, reason=reason, cause=NODE_FAILURE, blamed=[], ended_at=now())
    return True


def is_final(record: Record) -> bool:
    """Whether nothing that Slurm could say would change it."""
    return record["state"] in ENDED and not record["interrupted"]


def read_record(folder: RunFolder) -> Record:
    file = str(folder.record)
    try:
        with open(file, "rb", buffering=0) as stored:
            record = json.loads(stored.read())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError.of(f"cannot read the run's record: {error}", "Check the run folder.", file) from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int) or "state" not in record:
        raise InputError.of("this is not a run record", "Give a folder that `submit` made.", file)
    refuse_newer_format(record["format"], FORMAT, file)
    if (path := misfit(record, _SHAPE)) is not None:
        raise InputError.of(f"`{path[1:]}` has a value that a run's record never has", "Undo the edit.", file)
    blank = new_record(folder.path.name, "prefer")
    sections = {key: {**blank[key], **record.get(key, {})} for key in ("transport", "recovery")}
    for number, attempt in enumerate(record.get("attempts", ()), 1):
        attempt.setdefault("number", number)
        attempt.setdefault("nodes", {})
    return {**blank, "submitted_at": None, **record, **sections}
