"""The job file that a script becomes. Whatever goes into it is known, no secret, and valid."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rdma_launch.errors import InputError, Problem
from rdma_launch.job.from_script import gaps
from rdma_launch.job.from_script.findings import Findings
from rdma_launch.job.from_script.reader import GIVE_INPUTS
from rdma_launch.job.hydra import flatten, render
from rdma_launch.job.load import validated
from rdma_launch.job.model import Job
from rdma_launch.job.source import Place, Value

_PLAIN = re.compile(r"(?!-$)[\w./+~-][\w./+@=~-]*(:[\w./+@=~-]+)*", re.ASCII)


class Draft:
    def __init__(self, findings: Findings, script: Path) -> None:
        self.findings, self._script = findings, script
        # Under `section.key`, where it is in one.
        self.keys: dict[str, Value] = {}

    def can_carry(self, name: str, text: str, place: Place) -> bool:
        shown = f"`{name}`" if " " not in name else name
        if self.findings.is_secret(name, text):
            self.findings.leave(
                place, f"{shown}, which is or holds a secret", "Export it in your shell: the job inherits it."
            )
        elif not gaps.known(text):
            why = gaps.why_unknown(text)
            self.findings.leave(
                place, f"{shown}: {why}", GIVE_INPUTS if re.search("not (set|given)$", why) else "Fill it in."
            )
        else:
            return True
        return False

    def put(self, key: str, value: Value) -> bool:
        name = key.removeprefix("env.").removeprefix("verl.")
        if not all(self.can_carry(inner or name, text, value.place) for inner, text in _texts(value)):
            return False
        return self._put_if_valid(key, value)

    def put_list(self, key: str, items: Sequence[Value]) -> None:
        kept = [it for it in items if self.can_carry(f"an entry of `{key}`", str(it.content), it.place)]
        if kept:
            self._put_if_valid(key, Value(kept, kept[0].place))

    def take(self, key: str) -> str | None:
        return str(self.keys.pop(key).content) if key in self.keys else None

    def items(self, key: str) -> list[Value]:
        content = self.keys[key].content if key in self.keys else None
        return content if isinstance(content, list) else []

    @property
    def notes(self) -> list[Problem]:
        notes = [replace(it, message=self.findings.without_secrets(it.message)) for it in self.findings.notes]
        return sorted(dict.fromkeys(notes), key=lambda it: (it.severity != "left out", it.file, it.line or 0))

    def text(self) -> str:
        header = [f"Made from {self._script} by `rdma-launch init --from`."]
        if inherited := sorted(set(self.findings.inherited)):
            header.append(f"Read from the shell's environment: {', '.join(inherited)}.")
        header += [""] * bool(self.notes) + [f"{replace(it, fix='')}. {it.fix}" for it in self.notes]
        lines = [f"# {re.sub(r'[^ -~…]', '?', line)}".rstrip() for line in header]
        tree = _tree({"name": Value(self._script.stem or "job", Place("")), **self.keys})
        if "command" not in tree:
            tree.setdefault("verl", Value({}, Place("")))
        for key in filter(tree.__contains__, Job.model_fields):
            content = tree[key].content
            if isinstance(content, dict) and content:
                lines += [f"{key}:", *(f"  {_scalar(name)}: {_flow(item)}" for name, item in content.items())]
            elif isinstance(content, list):
                lines += [f"{key}:", *(f"  - {_flow(item)}" for item in content)]
            else:
                lines.append(f"{key}: {_flow(tree[key])}")
        return "\n".join(lines) + "\n"

    def _put_if_valid(self, key: str, value: Value) -> bool:
        """Tried in a job of its own, with what it may depend on."""
        needed = {name: it for name, it in self.keys.items() if name in ("container.image", "gpus_per_node")}
        trial = _tree({"name": Value("job", value.place), **needed, key: value})
        if "command" not in trial:
            trial.setdefault("verl", Value({}, value.place))
        try:
            validated(Value(trial, value.place), Path("/"))
            for override in flatten(trial.get("verl", Value({}, value.place))).values():
                render(override.value)
        except InputError as error:
            self.findings.leave(
                value.place, f"`{key}`", error.problems[0].fix.removeprefix("Remove it: ").removeprefix("Remove it.")
            )
            return False
        self.keys[key] = value
        return True


def _texts(value: Value, name: str = "") -> Iterator[tuple[str, str]]:
    """Each piece of text, with the nearest key above it."""
    if isinstance(value.content, str):
        yield name, value.content
    elif isinstance(value.content, list):
        yield from (it for item in value.content for it in _texts(item, name))
    else:
        for key, item in value.content.items():
            yield from [("", key), *_texts(item, key)]


def _tree(keys: dict[str, Value]) -> dict[str, Value]:
    tree: dict[str, Value] = {}
    for key, value in keys.items():
        section, _, name = key.partition(".")
        inner = tree.setdefault(section, Value({}, value.place)).content
        if name and isinstance(inner, dict):
            inner[name] = value
        else:
            tree[section] = value
    return tree


def _flow(value: Value) -> str:
    if isinstance(value.content, list):
        return f"[{', '.join(map(_flow, value.content))}]"
    if isinstance(value.content, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_flow(item)}" for key, item in value.content.items()) + "}"
    return _scalar(value.content, value.quoted or (value.null and value.content != "null"))


def _scalar(text: str, quoted: bool = False) -> str:
    return text if _PLAIN.fullmatch(text) and not quoted else json.dumps(text, ensure_ascii=not text.isprintable())
