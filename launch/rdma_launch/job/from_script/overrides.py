"""The Hydra overrides on a script's command line."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from rdma_launch.job.from_script import gaps
from rdma_launch.job.from_script.findings import UNRESOLVED, Findings, Program
from rdma_launch.job.from_script.values import parse_value, plain_text
from rdma_launch.job.from_script.wrappers import OVERRIDE
from rdma_launch.job.placeholders import is_placeholder, placeholder
from rdma_launch.job.source import Value

_NAMES_A_PATH = re.compile(r"[._](path|dir|files)$")
_WORKERS_BY_UV = re.compile(r"""([\w.+]*\.runtime_env\.py_executable)=['"]?(\S*/)?uv\s""")


def without_uv(words: Sequence[str], program: Program, findings: Findings) -> list[str]:
    """Leave out the override that has Ray start each worker through uv."""
    kept = []
    for word in words:
        if found := _WORKERS_BY_UV.match(word):
            place = findings.place_of(found[1], program.place)
            findings.leave(place, "`py_executable`, which starts uv", "Ray's workers get the job's `python`.")
        else:
            kept.append(word)
    return kept


def parse_overrides(words: Sequence[str], program: Program, findings: Findings) -> dict[str, tuple[str, Value]]:
    """Each key's prefix and value. As in Hydra, the last one counts."""
    given: dict[str, tuple[str, Value]] = {}
    for word in filter(gaps.as_bash_sees, words):
        name, equals, text = word.partition("=")
        key, place = name.lstrip("+~"), findings.place_of(name, program.place)
        if not OVERRIDE.match(word):
            why = "it is no KEY=VALUE" if gaps.known(word) else gaps.why_unknown(word)
            findings.give_up(program.place, f"the trainer's argument `{gaps.as_written(word)}`: {why}")
            continue
        findings.watch(key, text)
        value = parse_value(text, place) if equals else Value("null", place)
        if value is None and gaps.known(text):
            why = findings.without_secrets(f"`{word}`: that cannot be read as one value of Hydra's")
            findings.notes.append(place.problem(why, "For several, see `submit --sweep`.", UNRESOLVED))
            value = placeholder(place, why)
        prefix = name.removesuffix(key)
        earlier = given[key][0] if key in given else ""
        given[key] = "++" if earlier and "~" not in prefix else prefix, value or Value(text, place)
    return given


def rebased(key: str, value: Value, program: Program) -> Value:
    if isinstance(value.content, list):
        return replace(value, content=[rebased(key, item, program) for item in value.content])
    path = value.content
    if not isinstance(path, str) or value.null or is_placeholder(value) or not path or not _NAMES_A_PATH.search(key):
        return value
    # A model's path may be a Hub id.
    may_be_an_id = re.search(r"model|tokenizer", key) and not path.startswith(".")
    is_file = not may_be_an_id or os.path.exists(program.folder / gaps.filled(path, ""))
    return plain_text(program.whole(path), value.place) if is_file else value
