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
from rdma_launch.job.verl import VerlLaunch, count_of, verl_launch
from rdma_launch.run.folder import RunFolder
from rdma_launch.util.secrets import LOGINS, MARK
from rdma_launch.util.values import Place


def program_problems(loaded: LoadedJob, target: Target) -> Iterator[Finding]:
    job = loaded.job
    verl = verl_launch(loaded, RunFolder(Path("/run-folder"))) if job.verl is not None else None
    start = (job.command or [""])[:3]
    if job.runner == "torchrun" and (os.path.basename(start[0]) == "torchrun" or "torch.distributed.run" in start):
        fix = "Give only your program, as in [python, train.py]."
        yield loaded.place("command").problem("`runner: torchrun` starts torchrun itself", fix)
    yield from _profile(loaded, verl)
    yield from _secrets(loaded, target)
    if (
        verl
        and verl.needs_wandb_key
        and not job.setup
        and wandb_would_prompt({**os.environ, **target.site.env, **job.env})
    ):
        yield loaded.verl["trainer.logger"].value.place.problem(OFFLINE_FOR_NO_KEY, NO_KEY_FIX, "warning")


def sweep_problems(loaded: LoadedJob, target: Target, runs: int) -> Iterator[Finding]:
    name = "WANDB_RUN_ID"
    place = loaded.place("env", name) if name in loaded.job.env else Place("the shell's environment")
    given = {**os.environ, **target.site.env, **loaded.job.env}.get(name)
    if runs > 1 and given and not place.file.startswith("--sweep"):
        fix = "Remove it. A `verl` job gives each point an id of its own."
        yield place.problem("with this WANDB_RUN_ID, all points of the sweep would log to one W&B run", fix)


def _profile(loaded: LoadedJob, verl: VerlLaunch | None) -> Iterator[Finding]:
    profile, place = loaded.job.profile, loaded.place
    if not profile:
        return
    if not verl:
        for key in sorted(profile.model_fields_set - {"tool"}):
            fix = "Remove it: a `command` chooses what to record, and writes to $RDMA_LAUNCH_PROFILE_DIR."
            yield place("profile", key).problem(f"`profile.{key}` is for a `verl` job", fix)
        return
    if profile.tool == "nsys" and verl.on_cpu:
        yield place("profile", "tool").problem("VERL starts nsys only on GPUs", "Write `tool: torch`.")
    if (rank := max(profile.ranks or [0])) >= verl.world_size:
        fix = f"Choose from 0 to {verl.world_size - 1}, or write `all`."
        yield place("profile", "ranks").problem(f"the job has no rank {rank} to profile", fix)
    if (step := max(profile.steps)) > (last := count_of(loaded.verl, "trainer.total_training_steps", step)):
        message = f"step {step} is to be profiled, but training ends with step {last}"
        yield place("profile", "steps").problem(message, "Lower `profile.steps`.")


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
