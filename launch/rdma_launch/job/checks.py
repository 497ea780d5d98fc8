"""Checks of a valid job file that need no allocation."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rdma_launch.errors import Problem
from rdma_launch.fabric.gpus import read_gpus
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.python import job_python
from rdma_launch.job.resolve import Target
from rdma_launch.job.verl import ROLLOUT_KEY, count_of, on_cpu, text_of
from rdma_launch.verl_plugin import ROLLOUT_NAME

_FILE_KEYS = ("data.train_files", "data.val_files", "reward.custom_reward_function.path")
_MODEL_KEYS = ("actor_rollout_ref.model.path", "critic.model.path", "reward.reward_model.model_path")
_FIND_MODULES = "import importlib.util as u, sys; print(*[m for m in sys.argv[1:] if not u.find_spec(m)])"


def check_job(loaded: LoadedJob, target: Target) -> list[Problem]:
    # On a cluster, the nodes may have what this host lacks.
    missing = "error" if target.local else "warning"
    problems = [*_likely_slips(loaded), *_setup_syntax(loaded), *_python(loaded, target, missing)]
    if loaded.job.verl is not None:
        problems += [*_verl_against_job(loaded), *_verl_files(loaded, missing)]
    if target.local:
        problems += _this_machine(loaded)
    return problems


def _likely_slips(loaded: LoadedJob) -> Iterator[Problem]:
    job = loaded.job
    if job.time and re.fullmatch(r"[0-9]+:[0-9]+", job.time):
        message = f"Slurm reads `time: {job.time}` as minutes and seconds"
        yield loaded.place("time").problem(message, f"For hours, write {job.time}:00.", "warning")
    if job.memory and re.fullmatch(r"[1-9][0-9]{0,2}", job.memory):
        message = f"Slurm reads `memory: {job.memory}` as MiB"
        yield loaded.place("memory").problem(message, f"For GiB, write {job.memory}G.", "warning")
    if job.retries:
        message = "this release does not act on `retries`"
        yield loaded.place("retries").problem(message, "Submit a failed job again yourself.", "warning")


def _setup_syntax(loaded: LoadedJob) -> Iterator[Problem]:
    bash = shutil.which("bash")
    for index, line in enumerate(loaded.job.setup if bash else []):
        parsed = subprocess.run([str(bash), "-n", "-O", "extglob"], input=line.encode(), capture_output=True)
        if parsed.returncode:
            said = parsed.stderr.decode(errors="replace").partition("\n")[0].rpartition(": ")[2]
            fix = "Each entry must be a whole command; use `|` for one of several lines."
            yield loaded.place("setup", index).problem(f"bash cannot read this `setup` entry: {said}", fix)


def _python(loaded: LoadedJob, target: Target, severity: str) -> Iterator[Problem]:
    job = loaded.job
    python = job_python(loaded, target.site).path
    place = loaded.place("python")
    if job.setup:
        return  # It may load, activate or build the environment.
    if not shutil.which(python):
        yield place.problem(f"there is no Python at {python}", "Set `python` to an environment's bin/python.", severity)
        return
    needed = ["ray"] * (job.runner == "ray") + ["verl", "transfer_queue"] * (job.verl is not None)
    if not needed:
        return
    try:
        command, env = [python, "-c", _FIND_MODULES, *needed], {**os.environ, **target.site.env, **job.env}
        lacking = subprocess.run(command, env=env, cwd=loaded.folder, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        yield place.problem(f"{python} does not run: {error}", "Set `python` to one that does.", severity)
        return
    if lacking.strip():
        fix = "Set `python` to an environment that has them, or install this package's `verl` extra."
        yield place.problem(f"{python} lacks {', '.join(lacking.split())}", fix, severity)


def _verl_against_job(loaded: LoadedJob) -> Iterator[Problem]:
    job, verl = loaded.job, loaded.verl
    limits = {"trainer.nnodes": ("nodes", job.nodes)}
    if not on_cpu(loaded):
        limits["trainer.n_gpus_per_node"] = ("gpus_per_node", job.gpus_per_node)
    for key, (own_key, limit) in limits.items():
        if count_of(verl, key, 0) > limit:
            message = f"`{key}` is {verl[key].text}, but `{own_key}` is {limit}"
            yield verl[key].value.place.problem(message, f"Set `{own_key}`, and leave `{key}` to the launcher.")
    rollout = text_of(verl, ROLLOUT_KEY)
    if on_cpu(loaded) and rollout in ("vllm", "sglang", "trtllm"):
        fix = f"Set `gpus_per_node`, or use the `{ROLLOUT_NAME}` rollout."
        yield verl[ROLLOUT_KEY].value.place.problem(f"{rollout} needs GPUs, and this job runs on the CPU", fix)


def _verl_files(loaded: LoadedJob, severity: str) -> Iterator[Problem]:
    if loaded.job.setup:
        return  # It may stage or build them.
    for key in loaded.verl.keys() & {*_FILE_KEYS, *_MODEL_KEYS}:
        value = loaded.verl[key].value
        for item in value.content if isinstance(value.content, list) else [value]:
            path = item.content
            if not isinstance(path, str) or item.null or "${" in path or "://" in path:
                continue
            if key in _MODEL_KEYS and not path.startswith(("/", ".", "~")):
                continue  # It may be a Hub id.
            if not os.path.exists(loaded.folder / os.path.expanduser(path)):
                prepares = key.startswith("data.") and (loaded.folder / "prepare_data.py").exists()
                fix = "Run prepare_data.py as the job file says." if prepares else "Paths start at the job file."
                yield item.place.problem(f"`{key}`: {path} does not exist", fix, severity)


def _this_machine(loaded: LoadedJob) -> Iterator[Problem]:
    job = loaded.job
    if job.nodes > 1:
        yield loaded.place("nodes").problem(f"--local has one node, not {job.nodes}", "Add --set nodes=1.")
    if job.gpus_per_node and not (job.verl is not None and on_cpu(loaded)):
        here = sum(gpu.granted for gpu in read_gpus(Path("/"), os.environ))
        # Some sandboxes and other vendors' drivers hide the PCI bus.
        unknown = not here and any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"]))
        if here < job.gpus_per_node and not unknown:
            message = f"this machine has {here} GPU(s), not {job.gpus_per_node}"
            yield loaded.place("gpus_per_node").problem(message, f"Add --set gpus_per_node={here}.")
