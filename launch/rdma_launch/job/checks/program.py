"""The job file's `runner` and `profile`, and the secrets that its program will need."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rdma_launch.agent.environment import NO_KEY_FIX, OFFLINE_FOR_NO_KEY, wandb_would_prompt
from rdma_launch.findings import Finding
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.planned_secrets import withhold
from rdma_launch.job.resolve import Target
from rdma_launch.job.secrets import NOT_STORED
from rdma_launch.util.secrets import LOGINS, MARK
from rdma_launch.util.values import Place
from rdma_launch.verl.job_rules import profile_problems
from rdma_launch.verl.launch import needs_wandb_key, overrides_for
from rdma_launch.verl.overrides import LOGGER_KEY


def program_problems(loaded: LoadedJob, target: Target) -> Iterator[Finding]:
    job = loaded.job
    start = (job.command or [""])[:3]
    if job.runner == "torchrun" and (os.path.basename(start[0]) == "torchrun" or "torch.distributed.run" in start):
        fix = "Give only your program, as in [python, train.py]."
        yield loaded.place("command").problem("`runner: torchrun` starts torchrun itself", fix)
    if job.is_verl:
        yield from profile_problems(loaded.verl_job)
    elif job.profile:
        for key in sorted(job.profile.model_fields_set - {"tool"}):
            fix = "Remove it: a `command` chooses what to record, and writes to $RDMA_LAUNCH_PROFILE_DIR."
            yield loaded.place("profile", key).problem(f"`profile.{key}` is for a `verl` job", fix)
    yield from _secrets(loaded, target)
    needs_key = job.is_verl and needs_wandb_key(overrides_for(loaded.verl_job, Path("/run-folder")))
    if needs_key and not job.setup and wandb_would_prompt(loaded.variables(target.site)):
        yield loaded.verl_job.problem(LOGGER_KEY, OFFLINE_FOR_NO_KEY, NO_KEY_FIX, "warning")


def sweep_problems(loaded: LoadedJob, target: Target, runs: int) -> Iterator[Finding]:
    name = "WANDB_RUN_ID"
    place = loaded.place("env", name) if name in loaded.job.env else Place("the shell's environment")
    given = loaded.variables(target.site).get(name)
    if runs > 1 and given and not place.file.startswith("--sweep"):
        fix = "Remove it. A `verl` job gives each point an id of its own."
        yield place.problem("with this WANDB_RUN_ID, all points of the sweep would log to one W&B run", fix)


def _secrets(loaded: LoadedJob, target: Target) -> Iterator[Finding]:
    place = loaded.place
    for name in LOGINS:
        if loaded.job.env.get(name) == NOT_STORED:
            message = f"{name} was not stored with the run, and this shell lacks it"
            yield place("env", name).problem(message, f"Export {name}.", "warning")
    planned = withhold(loaded, target.site).loaded
    # What the program or Slurm must be given as an argument is beyond the kit's power to hide.
    arguments = [
        *((word, place("command", index)) for index, word in enumerate(planned.job.command or [])),
        *((value, place("sbatch", option)) for option, value in planned.job.sbatch.items()),
        *((str(override), override.value.place) for override in planned.verl.values()),
    ]
    for text, where in arguments:
        if MARK.search(text):
            fix = "Give it under `env`, and let the program read it there. In Hydra's keys, write ${oc.env:NAME}."
            yield where.problem("this secret is not stored, but other users can see it as an argument", fix, "warning")
