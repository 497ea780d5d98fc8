"""`$(...)` is never run. Two kinds can be worked out by reading; any other leaves a gap."""

from __future__ import annotations

import os
import re
from pathlib import Path

from rdma_launch.job.from_script.findings import Findings
from rdma_launch.job.from_script.gaps import COMPUTED, gap, known
from rdma_launch.job.from_script.syntax import Assignment, Chain, Command, Simple, Substitution
from rdma_launch.job.from_script.words import Words
from rdma_launch.job.source import Place


def substituted(it: Substitution, words: Words, folder: Path, findings: Findings, place: Place) -> str:
    def fields(command: Command | None) -> list[str]:
        plain = command.words if isinstance(command, Simple) else []
        return [text for text in words.fields([w for w in plain if not isinstance(w, Assignment)]) if text != "--"]

    name = re.match(r"\s*([\w./-]{0,40})", it.source)
    shown = f"`$({name[1] if name else ''} …)`"
    match it.body.commands:
        case [Chain(Chain(_, "&&", Simple() as then), "||", otherwise)] if (said := fields(otherwise))[:1] == ["echo"]:
            findings.assume(place, f"{shown} is not run: its test is taken to fail, which gives `{' '.join(said[1:])}`")
            # The kit runs on no NPU, so a test for one does fail.
            if fields(then) == ["echo", "npu"] or not findings.guess(place):
                return " ".join(said[1:])
        case [Chain(first, "&&", second)] | [first, second]:
            match fields(first), fields(second):
                case ["cd", path], ["pwd", *_] if known(path):
                    return os.path.abspath(folder / path)
        case [only]:
            match fields(only):
                case ["pwd"]:
                    return str(folder)
                case ["dirname", path] if known(path):
                    return os.path.dirname(path.rstrip("/")) or "."
                case ["basename", path, *suffix] if known(path):
                    return os.path.basename(path.rstrip("/")).removesuffix("".join(suffix))
                case ["realpath", path] | ["readlink", "-f", path] if known(path):
                    return os.path.realpath(folder / path)
    return gap(COMPUTED, shown)
