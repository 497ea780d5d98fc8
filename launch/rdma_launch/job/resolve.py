"""Turns a job into a plan and a script. Changes nothing, and needs neither Slurm nor VERL."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path

from rdma_launch.errors import InputError
from rdma_launch.job.container import container_plan
from rdma_launch.job.defaults import read_defaults
from rdma_launch.job.entry import program_of
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.planned_secrets import withhold
from rdma_launch.job.python import job_python
from rdma_launch.job.resources import sbatch_options
from rdma_launch.job.script import render_script
from rdma_launch.job.verl import named_files, profiler_of, ray_cpus_for_verl, verl_launch
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.plan import JOB_PYTHON, SFT_MODULE, STOCK_SFT_MODULE, Plan
from rdma_launch.site_file import Site, find_site, named_site_file, site_file_in_use
from rdma_launch.slurm.directives import Options, uncarriable
from rdma_launch.slurm.shapes import NodeShape
from rdma_launch.slurm.units import parse_memory, parse_time


@dataclass(frozen=True)
class Target:
    """Where a job is to run."""

    site: Site
    site_chosen: bool = False
    local: bool = False
    shapes: Sequence[NodeShape] = ()
    site_file: Path | None = None
    hcas: Sequence[str] = ()

    @classmethod
    def find(cls, given_site_file: Path | None, local: bool) -> Target:
        chosen = named_site_file(given_site_file) is not None
        return cls(
            find_site(given_site_file),
            chosen,
            local,
            site_file=site_file_in_use(given_site_file),
            hcas=read_defaults().hcas,
        )


@dataclass(frozen=True)
class Resolved:
    plan: Plan
    options: Options
    script: str
    # The variables that carry the job's secrets, for whatever starts the script. They are in none of the above.
    tokens: dict[str, str] = field(default_factory=dict, repr=False)


def run_folder_for(name: str, chosen: Path | None) -> RunFolder:
    slug = re.sub(r"[^\w.-]+", "-", name)[:48].strip("-.") or "job"
    path = Path(os.path.abspath(chosen or f"runs/{slug}-{datetime.now():%Y%m%d-%H%M%S}"))
    # In an output path, a backslash switches Slurm's patterns off and is then dropped.
    if why := uncarriable(str(path)) or ("a backslash" if "\\" in str(path) else None):
        raise InputError.of(f"Slurm cannot carry {why} in the run folder {str(path)!r}", "Give another --run-dir.")
    return RunFolder(path)


def resolve(loaded: LoadedJob, folder: RunFolder, target: Target) -> Resolved:
    loaded, site, carriers = withhold(loaded, target.site)
    job = loaded.job
    verl = verl_launch(loaded, folder) if job.verl is not None else None
    command = [JOB_PYTHON, *verl.program.arguments, *verl.texts.values()] if verl else job.command or []
    if job.runner == "torchrun":
        # Started by its own name, VERL's SFT trainer would turn NCCL's log off.
        command = [SFT_MODULE if word == STOCK_SFT_MODULE else word for word in command]
    # Many users start VERL from a script or a module of their own, which we know by its overrides.
    own_verl = any(re.match(r"verl\.|\+*(actor_rollout_ref|trainer)\.[\w.]+=", word) for word in command)
    options = sbatch_options(job, folder, target.site, target.shapes)
    # VERL opens a critic or a reward model only when it is turned on.
    needed = [
        [key, path] for key, path, _ in named_files(loaded.verl) if not re.match(r"critic|(reward\.)?reward_model", key)
    ]
    plan = Plan(
        name=job.name,
        run_dir=str(folder.path),
        workdir=str(loaded.folder),
        command=command,
        runner=job.runner,
        local=target.local,
        nodes=job.nodes,
        gpus_per_node=job.gpus_per_node,
        rdma=job.rdma,
        interface=job.interface,
        env=job.env,
        site=asdict(site),
        site_chosen=target.site_chosen,
        cpus_per_node=job.cpus_per_node,
        memory_mib=parse_memory(job.memory) if job.memory else None,
        time_limit_s=parse_time(job.time) if job.time else None,
        start_timeout_s=job.timeouts.start,
        silence_timeout_s=job.timeouts.silence,
        placement_timeout_s=job.timeouts.placement,
        preflight_timeout_s=job.timeouts.preflight,
        save_timeout_s=job.timeouts.save,
        stall_timeout_s=job.timeouts.stall,
        preflight=job.preflight,
        # A program of the user's own may set variables before it imports torch.
        preload=job.preload and verl is not None and job.runner == "ray",
        retries=job.retries,
        sbatch=dict(options),
        verl=verl is not None,
        verl_overrides=verl.texts if verl else {},
        verl_given=list(loaded.verl),
        verl_changed=list(loaded.changed_since_checkpoint),
        verl_files=needed,
        verl_program=program_of(loaded),
        verl_wrapped={key: str(it) for key, it in loaded.verl.items() if verl and verl.overrides[key] != it},
        verl_plugin=bool(verl and verl.needs_plugin),
        verl_on_cpu=bool(verl and verl.on_cpu),
        uses_vllm=bool(verl and verl.uses_vllm),
        ray_gpus=verl.ray_gpus if verl else job.gpus_per_node,
        ray_min_cpus=verl.ray_min_cpus if verl else own_verl * ray_cpus_for_verl(job.gpus_per_node),
        hcas=list(target.hcas),
        container=container_plan(loaded),
        processes_per_node=verl.workers_per_node if verl else job.gpus_per_node or 1,
        profiler=profiler_of(loaded, verl),
        needs_wandb_key=bool(verl and verl.needs_wandb_key),
    )
    script = render_script(options, folder, plan.workdir, job_python(loaded, target.site), job.setup)
    return Resolved(plan, options, script, carriers)
