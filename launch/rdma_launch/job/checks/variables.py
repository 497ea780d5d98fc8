"""The fabric's variables, wherever the job will get them from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from rdma_launch.fabric.assess import switched_to_tcp
from rdma_launch.fabric.interfaces import host_only_name
from rdma_launch.findings import Finding
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.resolve import Target
from rdma_launch.nccl.log import shows_network
from rdma_launch.nccl.variables import variable_problems
from rdma_launch.util.files import read
from rdma_launch.util.values import Place


def variable_problems_of(loaded: LoadedJob, target: Target) -> Iterator[Finding]:
    job = loaded.job
    stated = {**target.site.env, **job.env}
    for name, value in {**os.environ, **stated}.items():
        problems = [*variable_problems(name, value), *(_against_job(name, value, loaded) if name in stated else ())]
        if name not in stated and job.nodes > 1 and job.rdma != "off" and (switch := switched_to_tcp({name: value})):
            # Only a warning, since `setup` may unset it.
            problems.append(
                Finding(f"{switch} puts the job on TCP", "Unset it, or say `rdma: off`.", severity="warning")
            )
        for problem in problems:
            place = _place_of(name, loaded, target)
            yield replace(problem, file=place.file, line=place.line)


def _place_of(name: str, loaded: LoadedJob, target: Target) -> Place:
    if name in loaded.job.env:
        return loaded.place("env", name)
    if name not in target.site.env:
        return Place("the shell's environment")
    text = (read(target.site_file) if target.site_file else None) or ""
    found = re.search(rf"""\b{name}["']?\s*:""", text)
    return Place(str(target.site_file or "the site file"), text.count("\n", 0, found.start()) + 1 if found else None)


def _against_job(name: str, value: str, loaded: LoadedJob) -> Iterator[Finding]:
    job = loaded.job
    if job.nodes > 1 and job.rdma != "off" and (switch := switched_to_tcp({name: value})):
        severity = "error" if job.rdma == "require" else "warning"
        yield Finding(f"{switch} puts the job on TCP", "Remove it, or say `rdma: off`.", severity=severity)
    host_only = all(map(host_only_name, value.removeprefix("=").split(",")))
    if job.nodes > 1 and name.endswith("_SOCKET_IFNAME") and host_only:
        yield Finding(f"{name}={value} cannot reach another node", "Remove it, or use `interface`.")
    if not shows_network({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "%p", name: value}):
        fix = "Remove it. NCCL's warnings still reach the console, and the rest goes to `logs --nccl`."
        yield Finding(f"{name}={value} hides which network NCCL uses", fix, severity="warning")
    if name == "CUDA_VISIBLE_DEVICES" and job.gpus_per_node:
        message = f"{name} replaces Slurm's choice, so two ranks or jobs may share a GPU"
        yield Finding(message, "Remove it, and use `gpus_per_node`.", severity="warning")
