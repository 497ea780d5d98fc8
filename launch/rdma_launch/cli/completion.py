"""What the Tab key offers, and how shells ask for it. It never asks Slurm, and never reports a fault."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
from click.shell_completion import BashComplete, CompletionItem, ZshComplete, add_completion_class, split_arg_string

from rdma_launch.errors import LaunchError

# Bash puts a completion on the command line as it is, and names are users' text.
_NEEDS_NO_QUOTES = re.compile(r"[\w.+/=][\w.+/=-]*")


def runs(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offer the names and job ids of runs, the newest first, or else a path."""
    from rdma_launch.run.index import known_records
    from rdma_launch.run.submission import Submission
    from rdma_launch.run.sweep import is_sweep, read_sweep

    def words() -> Iterator[object]:
        for folder, record in known_records().items():
            if is_sweep(folder.path.parent):
                with contextlib.suppress(LaunchError):
                    sweep = read_sweep(folder.path.parent)
                    yield from (sweep.name, sweep.label)
            yield from (record["name"], Submission.read(folder).label)

    return _starting_with(typed, words() if "/" not in typed else ()) or [CompletionItem(typed, type="file")]


def recipes(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offer the recipes' names."""
    from rdma_launch import recipes

    return _starting_with(typed, recipes.recipes())


def assignments(context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offer job keys a part at a time: `timeouts.`, `timeouts.start=`, and a value where there are few."""
    from rdma_launch.job.schema import job_schema

    def next_part(word: str) -> str:
        return word[: len(typed)] + re.split(r"(?<=[.=])", word[len(typed) :])[0]

    words = [*_assignments_of(job_schema(), ""), *_keys_in_job_file(context)]
    return _starting_with(typed, (next_part(word) for word in words if word.startswith(typed) and word != typed))


def _assignments_of(schema: dict[str, Any], above: str) -> Iterator[str]:
    for name, key in schema["properties"].items():
        form = key.get("anyOf", [key])[0]
        if "properties" in form:
            yield from _assignments_of(form, f"{above}{name}.")
        elif form.get("type") == "object":
            yield f"{above}{name}."
        else:
            values = ["true", "false"] if form.get("type") == "boolean" else form.get("enum", [""])
            yield from (f"{above}{name}={value}" for value in values)


def _keys_in_job_file(context: click.Context) -> Iterator[str]:
    """Yield the keys that the job states. VERL's others cannot be known without it, and are changed less often."""
    from rdma_launch.job.source import read_file
    from rdma_launch.verl.overrides import flatten

    # While an option lacks its value, click leaves the arguments unparsed.
    for path in (Path(os.path.expanduser(it)) for it in [context.params.get("job"), *context.args] if it):
        with contextlib.suppress(LaunchError):
            job = read_file(path).content if os.path.isfile(path) else None
            for section in ("verl", "env", "sbatch"):
                if isinstance(job, dict) and section in job and isinstance(keys := job[section].content, dict):
                    names = flatten(job[section]) if section == "verl" else keys
                    yield from (f"{section}.{name}=" for name in names)


def _starting_with(typed: str, words: Iterable[object]) -> list[CompletionItem]:
    fitting = (it for it in words if isinstance(it, str) and it.startswith(typed) and _NEEDS_NO_QUOTES.fullmatch(it))
    return [CompletionItem(word) for word in dict.fromkeys(fitting)]


class _Bash(BashComplete):
    source_template = """\
%(complete_func)s() {
    local kind word
    while IFS=, read -r kind word; do
        if [[ $kind == plain ]]; then
            [[ $COMP_WORDBREAKS == *=* && $word == *=?* ]] && word=${word#*=}
            [[ $word == *[=.] ]] && compopt -o nospace
            COMPREPLY+=("$word")
        elif [[ $kind ]]; then
            compopt -o default
        fi
    done < <(COMP_TYPED=${COMP_LINE:0:COMP_POINT} %(complete_var)s=bash_complete "${1/#\\~/$HOME}")
}
complete -o nosort -F %(complete_func)s %(prog_name)s
"""

    def get_completion_args(self) -> tuple[list[str], str]:
        """Split the typed line itself, since bash's own words break at each `=` and `:`."""
        # With a mark at the cursor, an empty last word is a word too.
        _, *words, last = split_arg_string(os.environ["COMP_TYPED"] + "^")
        return words, last[:-1]


class _Zsh(ZshComplete):
    source_template = ZshComplete.source_template.replace(
        "compadd -U -V unsorted -a completions",
        "compadd -U -V unsorted -S '' -- ${(M)completions:#*[=.]}\n"
        "        compadd -U -V unsorted -- ${completions:#*[=.]}",
    )


def register_shells() -> None:
    """Make click's completion for bash and zsh understand KEY=VALUE. Its own serves fish."""
    add_completion_class(_Bash)
    add_completion_class(_Zsh)
