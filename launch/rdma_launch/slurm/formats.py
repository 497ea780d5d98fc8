"""Slurm's ways of writing times, sizes, `#SBATCH` lines, host lists and GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import Optional

_TIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,7})(?::([0-9]{1,4}))?(?::([0-9]{1,4}))?")
_MIB_PER = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}
_GPUS = re.compile(r"(?:gres[/:])?gpu(?::(?![0-9]+$)([^:]*))??(?::no_consume)?(?::([0-9]{1,6}))?")

# None is an option that takes no value.
Options = Mapping[str, Optional[str]]


def parse_time(text: str) -> int:
    """Read a time limit as seconds, where 0 is no limit. Without days, `12:00` is minutes and seconds."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    found = _TIME.fullmatch(text)
    if not found:
        raise ValueError("Write HOURS:MINUTES:SECONDS (4:00:00), DAYS-HOURS (2-12) or minutes (90).")
    days, *rest = found.groups()
    parts = [int(part) for part in rest if part is not None]
    scales = (3600, 60, 1) if days is not None or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * scale for part, scale in zip(parts, scales))


def parse_time_left_s(text: str) -> int | None:
    """Read squeue's remaining time as seconds, or as None for a job with no limit."""
    if text == "INVALID":  # The limit has passed.
        return 0
    try:
        return parse_time(text) if text[:1].isdigit() else None
    except ValueError:
        return None


def format_time(seconds: int) -> str:
    """Write a duration as squeue does, but always with the hours."""
    days, hours, minutes = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60
    return (f"{days}-{hours:02}" if days else str(hours)) + f":{minutes:02}:{seconds % 60:02}"


def parse_moment(text: str) -> str | None:
    """Turn Slurm's local time into UTC, and its words for none (N/A, Unknown, None) into None."""
    try:
        return datetime.fromisoformat(text).astimezone(timezone.utc).isoformat() if text[:1].isdigit() else None
    except (ValueError, OverflowError):
        return None


def parse_memory(text: str) -> int:
    """Read a size as MiB, where 0 is all of a node's memory."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?(?:([KMGT])(?:I?B)?)?", text.upper())
    if not found:
        raise ValueError("Write a size such as 64G or 500M, or 0 for all of the node's memory.")
    return -int(-float(found[1]) * _MIB_PER[found[2] or ""] // 1)


def uncarriable(value: str) -> str | None:
    """Say why Slurm cannot carry this text in an option, if it cannot."""
    if found := re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", value):
        return "a line break" if found[0] in "\r\n\u2028\u2029" else f"the character {found[0]!a}"
    return None


def arguments(options: Options) -> list[str]:
    """Write the options as words for sbatch's command line."""
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def directives(options: Options) -> list[str]:
    """Write the options as `#SBATCH` lines."""
    quoted = {name: None if value is None else _quote(value) for name, value in options.items()}
    return [f"#SBATCH {argument}" for argument in arguments(quoted)]


def file_pattern(path: str) -> str:
    """Escape a path for --output, where `%` would start a pattern."""
    return path.replace("%", "%%")


def _quote(value: str) -> str:
    """Quote a value by sbatch's rules, which are not the shell's: a backslash escapes, also inside quotes."""
    if why := uncarriable(value):
        raise ValueError(f"Slurm cannot carry {why}")
    if re.fullmatch(r"[A-Za-z0-9_@%+=:,./-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def fold_names(names: Iterable[str]) -> str:
    """Fold names into a host list that Slurm's commands take, such as `gpu[01-03,07],head`."""
    numbers: dict[str, list[str]] = {}
    plain = []
    for name in names:
        if found := re.fullmatch(r"(.*?)([0-9]+)", name):
            numbers.setdefault(found[1], []).append(found[2])
        else:
            plain.append(name)
    folded = [f"{stem}[{_spans(it)}]" if len(it) > 1 else stem + it[0] for stem, it in numbers.items()]
    return ",".join([*folded, *plain])


def _spans(numbers: list[str]) -> str:
    spans: list[list[str]] = []
    for number in sorted(numbers, key=lambda number: (len(number), number)):
        # A span's numbers are all padded to the width of its first.
        if spans and number == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    return ",".join("-".join(span) for span in spans)


def gpus_in_gres(gres: str, gpu_type: str | None = None) -> int:
    """Count the GPUs in `gpu:a100:8(S:0-1),nic:4`. A count of 1 may be left out, and a type can read `(null)`."""
    found = map(_GPUS.fullmatch, re.sub(r"\([^()]*\)", "", gres).split(","))
    return sum(int(it[2] or 1) for it in found if it and gpu_type in (None, it[1]))
