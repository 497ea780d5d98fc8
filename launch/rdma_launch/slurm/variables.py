"""What a shell's variables may say to sbatch and srun. Sites set many of them, as defaults for other kinds of job."""

from __future__ import annotations

import os
from collections.abc import Mapping

from rdma_launch.slurm.directives import Options
from rdma_launch.slurm.shapes import gpus_in_gres
from rdma_launch.withheld import CARRIER_PREFIX, LOGINS, restored

_KEPT_FROM_AN_OUTER_JOB = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_SACK")
_BREAK_THE_LAUNCH = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_INPUT", "SBATCH_SIGNAL")
_ASK_FOR_GPUS = ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_SOCKET", "SBATCH_GPUS_PER_TASK")
_NOT_FOR_OUR_STEP = (
    # It would end before the job does.
    "SLURM_TIMELIMIT",
    # It would get less than the job has.
    *("SLURM_GRES", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_CONSTRAINT", "SRUN_CPUS_PER_TASK"),
    *("SLURM_EXCLUSIVE", "SLURM_EXACT"),
    # What the agents print would not reach us as it is.
    *("SLURM_STDOUTMODE", "SLURM_STDERRMODE", "SRUN_OUTPUT", "SRUN_ERROR", "SLURM_LABELIO"),
)


def for_sbatch(environ: Mapping[str, str], options: Options) -> dict[str, str]:
    dropped = set(_BREAK_THE_LAUNCH)
    # An option beats only its own variable, and Slurm refuses what is asked for in two ways.
    if "cpus-per-task" in options:
        dropped.add("SBATCH_CPUS_PER_GPU")
    if "gpus-per-node" in options or gpus_in_gres(options.get("gres") or ""):
        dropped.update(_ASK_FOR_GPUS, ["SBATCH_GRES"] if gpus_in_gres(environ.get("SBATCH_GRES", "")) else [])
    if "SLURM_JOB_ID" in environ:
        outer = (name for name in environ if name.startswith(("SLURM_", "SLURMD_")))
        dropped.update(name for name in outer if not name.startswith(_KEPT_FROM_AN_OUTER_JOB))
    return {name: value for name, value in environ.items() if name not in dropped}


def for_srun(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in _NOT_FOR_OUR_STEP}


def with_tokens_exported(options: Options, environ: Mapping[str, str]) -> Options:
    """Return the options as sbatch needs them. Into a clean environment, secrets are passed by name."""
    options = {name: value and restored(value, environ) for name, value in options.items()}
    exported = options.get("export") or environ.get("SBATCH_EXPORT") or "ALL"
    tokens = [name for name in environ if name in LOGINS or name.startswith(CARRIER_PREFIX)]
    if not tokens or "ALL" in exported.upper().split(","):
        return options
    listed = [] if exported.upper() in ("NONE", "NIL") else [exported]
    return {**options, "export": ",".join([*listed, *tokens])}


def clusters_for_a_job(options: Options, environ: Mapping[str, str] = os.environ) -> str | None:
    """Those to which sbatch may send it, if not to this host's own."""
    return options.get("clusters") or environ.get("SLURM_CLUSTERS") or environ.get("SBATCH_CLUSTERS")


def threads_for_a_job(options: Options, environ: Mapping[str, str] = os.environ) -> int | None:
    """How many of each core's threads it may use, if not all."""
    hint = options.get("hint") or environ.get("SBATCH_HINT") or environ.get("SLURM_HINT") or ""
    stated = options.get("threads-per-core") or environ.get("SBATCH_THREADS_PER_CORE") or ""
    if stated.isdecimal() and len(stated) < 5:
        return int(stated) or None
    return 1 if {"nomultithread", "compute_bound", "memory_bound"} & set(hint.lower().split(",")) else None
