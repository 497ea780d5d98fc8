"""VERL's keys that suit a Ray of VERL's own making, and not the one that the job starts."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rdma_launch.findings import Finding
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.verl import job_pools, on_cpu
from rdma_launch.util.values import Place

_RAY_INIT = re.compile(r"(?:ray_kwargs\.)?ray_init\.(\w+)(?:\.env_vars\.(\w+))?")
_FOR_A_NEW_CLUSTER = ("num_cpus", "num_gpus", "resources", "labels", "object_store_memory", "_system_config")
_THE_KIT_ADDS_TO = ("PYTHONPATH", "VERL_USE_EXTERNAL_MODULES")


def verl_on_ray_problems(loaded: LoadedJob) -> Iterator[Finding]:
    if loaded.job.runner == "ray":
        yield from _ray_init(loaded)
        yield from _pools(loaded)


def _ray_init(loaded: LoadedJob) -> Iterator[Finding]:
    for key, override in loaded.verl.items():
        if not (found := _RAY_INIT.match(key)) or override.value.null:
            continue
        (option, variable), place = found.groups(""), override.value.place
        if option in _FOR_A_NEW_CLUSTER or (option == "address" and override.text != "auto"):
            fix = "Remove it: Ray is told what Slurm granted."
            yield place.problem(f"`{key}` cannot be used, since VERL joins the job's Ray cluster", fix)
        elif variable in _THE_KIT_ADDS_TO:
            yield place.problem(f"`{key}` would hide the plug-in from VERL's workers", f"Set `env.{variable}`.")
        elif variable.startswith(("NCCL_", "GLOO_")):
            message = f"`{key}` beats each node's own setting, and no check sees it"
            yield place.problem(message, f"Set `env.{variable}`.", "warning")


def _pools(loaded: LoadedJob) -> Iterator[Finding]:
    job, (trainer, *others) = loaded.job, job_pools(loaded)
    if on_cpu(loaded) or not others:
        return
    for pool in others:
        if pool.gpus_per_node > job.gpus_per_node:
            key = f"{pool.key}.n_gpus_per_node"
            message = f"`{key}` is {pool.gpus_per_node}, but `gpus_per_node` is {job.gpus_per_node}"
            yield _place_of(loaded, key).problem(message, "Lower it, or raise `gpus_per_node`.")
    has, wanted = job.nodes * job.gpus_per_node, sum(pool.gpus for pool in (trainer, *others))
    if wanted > has:
        shares = " and ".join(f"{pool.gpus} for `{pool.key}`" for pool in (trainer, *others))
        fix = f"`nodes` counts every pool: make it {-(-wanted // job.gpus_per_node)}, or make a pool smaller."
        place = _place_of(loaded, f"{others[-1].key}.nnodes")
        yield place.problem(f"VERL wants {wanted} GPUs ({shares}), and the job has {has}", fix)


def _place_of(loaded: LoadedJob, key: str) -> Place:
    return loaded.verl[key].value.place if key in loaded.verl else loaded.place("verl")
