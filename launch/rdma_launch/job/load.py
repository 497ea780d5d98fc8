"""From a job file and `--set` to a validated job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rdma_launch.errors import InputError, Problem
from rdma_launch.job import hydra
from rdma_launch.job.assignments import assign, put
from rdma_launch.job.defaults import read_defaults
from rdma_launch.job.dump import dump
from rdma_launch.job.explain import explain
from rdma_launch.job.model import OPTIONAL_OWN_OPTIONS, Job
from rdma_launch.job.placeholders import refuse_placeholders
from rdma_launch.job.secrets import as_stored, holders_of_secrets, with_marks_filled, with_secrets_withheld
from rdma_launch.job.source import Place, Value, read_file
from rdma_launch.job.staged import with_staged_data, with_staged_image
from rdma_launch.slurm.shapes import gpus_in_gres
from rdma_launch.withheld import MARK

_ONE_EACH = "Submit a job for each value, with --set."


@dataclass(frozen=True)
class LoadedJob:
    job: Job
    verl: hydra.Overrides
    source: Value
    folder: Path
    # On a resume, the keys of VERL that differ from those of the job that saved the checkpoint.
    changed_since_checkpoint: tuple[str, ...] = ()

    def place(self, *path: str | int) -> Place:
        return self.source.find(*path).place

    def as_yaml(self) -> str:
        """The job with `--set` applied, and its secrets withheld. It means the same when it is read again."""
        return dump(as_stored(self.source))


class FaultyJob(InputError):
    """`rest` is the job without its faulty keys, where that makes one, so that other checks can still speak."""

    rest: LoadedJob | None = None


def load_job(
    path: Path, assignments: Sequence[str] = (), swept: Mapping[str, str] | None = None, defaults: bool = True
) -> LoadedJob:
    """Load a job. Without `defaults` it is a run's own copy, which has them filled in."""
    source = read_file(path)
    if not isinstance(source.content, dict):
        what = "the job file is empty" if source.null else "a job file is a mapping of keys to values"
        raise source.place.error(what, "`rdma-launch init` writes one.")
    for assignment in assignments:
        assign(source.content, assignment)
    for key, text in (swept or {}).items():
        assign(source.content, f"{key}={text}", "--sweep")
    if defaults:
        read_defaults().fill_in(source.content)
    refuse_placeholders(source)
    source = with_marks_filled(source, {**_default_variables(), **os.environ})
    source = with_secrets_withheld(source, except_in=None if defaults else str(path))
    for value, _ in holders_of_secrets(source):
        if value.place.file.startswith("--sweep "):
            raise value.place.error("a secret cannot be swept, since a sweep's values name its points", _ONE_EACH)
    return validated(source, Path(os.path.abspath(path)).parent)


def _default_variables() -> dict[str, str]:
    """A secret in the user's defaults need not be exported too."""
    env = read_defaults().job_keys.get("env")
    given = env.content if env and isinstance(env.content, dict) else {}
    texts = {name: it.content for name, it in given.items() if isinstance(it.content, str)}
    return {name: text for name, text in texts.items() if not MARK.search(text)}


def with_keys(loaded: LoadedJob, texts: Mapping[str, str]) -> LoadedJob:
    """The same job with some plain text of ours, under keys such as `name` and `env.NAME`."""
    assert isinstance(loaded.source.content, dict)
    root = dict(loaded.source.content)
    for key, text in texts.items():
        put(root, key, Value(text, loaded.place(), quoted=True))
    return validated(Value(root, loaded.place()), loaded.folder)


def validated(source: Value, folder: Path) -> LoadedJob:
    assert isinstance(source.content, dict)
    keys = {key: _plain(item, key) for key, item in source.content.items() if not item.null}

    def loaded_from(keys: dict[str, Any]) -> LoadedJob:
        job = Job.model_validate(keys)
        verl = hydra.flatten(source.find("verl")) if job.verl is not None else {}
        return LoadedJob(job, verl, source, folder)

    try:
        loaded = loaded_from(keys)
    except ValidationError as error:
        faulty = FaultyJob(*explain(error.errors(), source))
        bad_keys = {detail["loc"][0] for detail in error.errors()}
        with contextlib.suppress(ValidationError, InputError):
            faulty.rest = loaded_from({"name": "job", **{key: keys[key] for key in keys.keys() - bad_keys}})
        raise faulty from None
    if problems := list(_contradictions(loaded)):
        faulty = FaultyJob(*problems)
        faulty.rest = loaded
        raise faulty
    return with_staged(loaded)


def with_staged(loaded: LoadedJob) -> LoadedJob:
    """With what `fetch` has brought. Its source stays as it was written."""
    return LoadedJob(
        with_staged_image(loaded.job, loaded.folder), with_staged_data(loaded.verl), loaded.source, loaded.folder
    )


def _plain(value: Value, section: str) -> Any:
    if section == "setup" and isinstance(value.content, str):
        return [value.content]
    return _strip(value, section)


def _strip(value: Value, section: str) -> Any:
    if isinstance(value.content, dict):
        return {key: _strip(item, section) for key, item in value.content.items()}
    if isinstance(value.content, list):
        return [_strip(item, section) for item in value.content]
    # An sbatch option with nothing after it is a flag.
    return "true" if section == "sbatch" and value.null else value.content


def _contradictions(loaded: LoadedJob) -> Iterator[Problem]:
    job, place = loaded.job, loaded.place
    named = [key for key in ("entry", "config") if getattr(job, key)]
    if job.verl is None and named:
        fix = "Remove it: a `command` is run as it is." if job.command else "Add `verl`, if only as `verl: {}`."
        yield place(named[0]).problem(f"`{named[0]}` is for a `verl` job", fix)
    elif job.verl is None and job.command is None:
        yield place().problem("the job has nothing to run", "Add `verl` (VERL's keys) or `command` (a program).")
    if job.verl is not None and job.command is not None:
        yield place("command").problem("both `verl` and `command` are given", "Keep one.")
    if job.verl is not None and job.runner == "none":
        yield place("runner").problem("`verl` runs on Ray", "Remove `runner`, or write `torchrun` for the SFT trainer.")
    if job.verl is not None and "VERL_FILE_LOGGER_PATH" in job.env:
        fix = "Remove it: that file is logs/attempt-N/verl-metrics.jsonl in the run folder."
        yield place("env", "VERL_FILE_LOGGER_PATH").problem("the launcher sets VERL_FILE_LOGGER_PATH", fix)
    if job.gpu_type and not job.gpus_per_node:
        yield place("gpu_type").problem("`gpu_type` is given, but no GPUs", "Set `gpus_per_node`.")
    if gpus_in_gres(job.sbatch.get("gres", "")) not in (0, job.gpus_per_node):
        yield place("sbatch", "gres").problem("`gres` has another number of GPUs", "Give it in `gpus_per_node` too.")
    for option, fix in OPTIONAL_OWN_OPTIONS.items():
        if job.sbatch.get(option, "false").lower() != "false":
            yield place("sbatch", option).problem(f"`sbatch.{option}` can only be false, to leave it out", fix)
    if job.reward_transport not in ("auto", "stock") and job.verl is not None and job.runner == "torchrun":
        yield place("reward_transport").problem("the SFT trainer has no rewards", "Remove `reward_transport`.")
    if job.reward_transport not in ("auto", "stock") and job.verl is None:
        fix = "Remove it. A `command` chooses for itself, with `rdma_launch.reward`."
        yield place("reward_transport").problem("`reward_transport` is for a `verl` job", fix)
