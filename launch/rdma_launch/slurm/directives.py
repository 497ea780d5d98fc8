"""sbatch options as `#SBATCH` lines."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Optional

# None is an option that takes no value.
Options = Mapping[str, Optional[str]]


def uncarriable(value: str) -> str | None:
    """Why Slurm cannot carry this text in an option, if it cannot."""
    if found := re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", value):
        return "a line break" if found[0] in "\r\n\u2028\u2029" else f"the character {found[0]!a}"
    return None


def arguments(options: Options) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def directives(options: Options) -> list[str]:
    quoted = {name: None if value is None else _quote(value) for name, value in options.items()}
    return [f"#SBATCH {argument}" for argument in arguments(quoted)]


def file_pattern(path: str) -> str:
    return path.replace("%", "%%")


def _quote(value: str) -> str:
    """sbatch has its own rules, not the shell's: a backslash escapes, also inside quotes."""
    if why := uncarriable(value):
        raise ValueError(f"Slurm cannot carry {why}")
    if re.fullmatch(r"[A-Za-z0-9_@%+=:,./-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
