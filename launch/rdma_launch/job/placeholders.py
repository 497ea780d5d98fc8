"""What `init --from` writes where it could not work a value out. A job that still has one is refused."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rdma_launch.errors import InputError, Problem
from rdma_launch.job.source import Place, Value

# The job file's list of those that belong to no key.
UNRESOLVED_KEY = "unresolved"
_PLACEHOLDER = re.compile(r"<fill in: (.*)>", re.DOTALL)


def placeholder(place: Place, why: str) -> Value:
    """Return one for what a script has at that place."""
    where = ":".join(str(part) for part in (place.file, place.line) if part)
    return Value(f"<fill in: {where}: {why}>", place, quoted=True)


def is_placeholder(value: Value) -> bool:
    return isinstance(value.content, str) and bool(_PLACEHOLDER.fullmatch(value.content))


def refuse_placeholders(job: Value) -> None:
    if problems := list(_problems(job, "")):
        raise InputError(*problems)


def _problems(value: Value, key: str) -> Iterator[Problem]:
    if isinstance(value.content, dict):
        for name, item in value.content.items():
            yield from _problems(item, f"{key}.{name}" if key else name)
    elif isinstance(value.content, list):
        for item in value.content:
            yield from _problems(item, key)
    elif (found := _PLACEHOLDER.fullmatch(value.content)) and key == UNRESOLVED_KEY:
        fix = "Add what the job needs of it, and remove this entry."
        yield value.place.problem(f"`init --from` did not understand a part of the script ({found[1]})", fix)
    elif found:
        fix = "Write the value here, or remove it if the job can do without."
        yield value.place.problem(f"`{key}` is not filled in ({found[1]})", fix)
