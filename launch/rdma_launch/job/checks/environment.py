"""The job's Python, and VERL's keys against the VERL that it holds."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rdma_launch
from rdma_launch.agent.helper_protocol import answer_in, encode_order, helper_command
from rdma_launch.errors import Problem
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.python import JobPython, job_python
from rdma_launch.job.resolve import Target
from rdma_launch.job.verl import verl_launch
from rdma_launch.run.folder import RunFolder

_TIMEOUT_S = 30
_CHANGES_PACKAGES = r"\bpip|\buv\b|PYTHONPATH"
_CHANGES_PYTHON = rf"{_CHANGES_PACKAGES}|activate|\bsource\b|(^|[\s;&])\.\s|\b(module|ml|spack)\b|conda|mamba|PATH"
# Guides in wide use give these. No VERL has had them, so they need none to be found.
_FROM_GUIDES = {
    r"actor_rollout_ref\.strategy": "Write `actor_rollout_ref.actor.strategy`, and `critic.strategy` for the critic.",
    r"(.*\.)?fsdp(_config)?\.comm_backend": "Remove it: FSDP always uses NCCL. For RDMA, write `rdma: require`.",
}


class _OutOfReach(Exception):
    def __init__(self, message: str, fix: str) -> None:
        self.message, self.fix = message, fix


def environment_problems(loaded: LoadedJob, target: Target, sizes: bool) -> Iterator[Problem]:
    job, python = loaded.job, job_python(loaded, target.site)
    guides = {key: fix for key in loaded.verl for pattern, fix in _FROM_GUIDES.items() if re.fullmatch(pattern, key)}
    for key, fix in guides.items():
        yield loaded.verl[key].value.place.problem(f"VERL has no key `{key}`, though some guides give it", fix)
    changes = _CHANGES_PACKAGES if python.source == "job" else _CHANGES_PYTHON
    certain = not any(re.search(changes, line) for line in job.setup)
    try:
        answer = _ask(loaded, target, python)
    except _OutOfReach as error:
        # On a cluster the nodes may have what this host lacks, and `setup` may provide it anywhere.
        if not job.setup:
            yield loaded.place("python").problem(error.message, error.fix, "error" if target.local else "warning")
        answer = {"unchecked": error.message, "problems": []}
    if job.verl is not None and (answer["unchecked"] or not certain):
        why = answer["unchecked"] or "`setup` may change the environment"
        message = f"VERL's keys cannot be checked here ({why}), so they are checked when the job starts"
        yield loaded.place("verl").problem(
            message, "To check them now, set `python` to the job's environment.", "warning"
        )
    for found in answer["problems"]:
        given = [key for key in found["keys"] if key in loaded.verl]
        if not guides.keys() & given and (sizes or found["cause"] == "unknown-config-key"):
            place = loaded.verl[given[0]].value.place if given else loaded.place("verl")
            yield place.problem(
                found["message"], found["fix"], found["severity"] if certain and job.preflight else "warning"
            )


def _ask(loaded: LoadedJob, target: Target, python: JobPython) -> dict[str, Any]:
    job = loaded.job
    if not shutil.which(python.path):
        raise _OutOfReach(f"there is no Python at {python.path}", "Set `python` to an environment's bin/python.")
    modules = ["ray"] * (job.runner == "ray") + ["verl", "transfer_queue"] * (job.verl is not None)
    if not modules:
        return {"unchecked": None, "problems": []}
    overrides = verl_launch(loaded, RunFolder(Path("/run-folder"))).texts if job.verl is not None else None
    order = encode_order("check", modules=modules, overrides=overrides, given=list(loaded.verl))
    command = helper_command(python.path, Path(rdma_launch.__file__).parents[1], "rdma_launch.preflight.verl_config")
    env = {**os.environ, **target.site.env, **job.env}
    try:
        done = subprocess.run(command, input=order, env=env, cwd=loaded.folder, capture_output=True, timeout=_TIMEOUT_S)
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        raise _OutOfReach(f"{python.path} gave no answer in {_TIMEOUT_S} s", "Try again.") from None
    except OSError as error:
        raise _OutOfReach(f"{python.path} does not run: {error.strerror}", "Set `python` to one that does.") from None
    answer = next(filter(None, map(answer_in, done.stdout.splitlines())), None)
    if answer is None:
        raise _OutOfReach(f"{python.path} does not run: {said}", "Set `python` to one that does, 3.9 or later.")
    if answer["lacking"]:
        fix = "Set `python` to an environment that has them, or install this package's `verl` extra."
        raise _OutOfReach(f"{python.path} lacks {', '.join(answer['lacking'])}", fix)
    return answer
