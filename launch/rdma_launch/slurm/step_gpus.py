"""Getting all of a job's GPUs into a step that overlaps.

Slurm picks a step's GPUs in two passes: those near the job's cores, by `Cores=` in gres.conf, and then any, until it
has the count. From 22.05 to 26.05.2, the second pass of an `--overlap` step can pick the first one's GPUs again, and
the step silently has too few. A job of several nodes is spared, because its first pass never picks any.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping

from rdma_launch.slurm.commands import QUICK_S, SlurmError, slurm
from rdma_launch.slurm.shapes import gpus_in_gres
from rdma_launch.slurm.variables import for_srun

# With these, srun asks for a count of GPUs, or for so much of something else for each GPU.
_COUNTING = (
    *("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU"),
    *("SLURM_CPUS_PER_GPU", "SLURM_MEM_PER_GPU"),
)


def with_every_gpu(srun: list[str], job_id: str, environ: Mapping[str, str]) -> list[str]:
    """Return the command for a job of one node. It is changed only if trial steps show the loss, and its cure."""
    with contextlib.suppress(SlurmError):
        job = slurm(["scontrol", "--details", "show", "job", job_id], timeout_s=QUICK_S)
        share = re.search(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=[0-9]+ GRES=(\S*)", job, re.MULTILINE)
        if share and (held := gpus_in_gres(share[3])) > 1 and _may_lack_a_socket(share[1], share[2]):
            uncounted = _without_a_count(srun, job, environ)
            if _gpus_of(srun, environ) < held and _gpus_of(uncounted, environ) == held:
                return uncounted
    return srun


def _may_lack_a_socket(node: str, cpu_ids: str) -> bool:
    """Whether the node's GPUs are tied to sockets, and the job has only some of its CPUs."""
    shown = slurm(["scontrol", "show", "node", node], timeout_s=QUICK_S)
    cpus = re.search(r"\bCPUTot=([0-9]+)", shown)
    return bool("(S:" in shown and cpus and cpu_ids != f"0-{int(cpus[1]) - 1}")


def _without_a_count(srun: list[str], job: str, environ: Mapping[str, str]) -> list[str]:
    """A step that asks for GPUs by the socket has no count, and gets all that the job has on the node.

    Slurm's record of the step then lists the near ones twice, which is why other jobs do not ask in this way.
    """
    hidden = [name for name in _COUNTING if name in environ]
    # The program gets them back, as far as --export can carry them.
    restored = [f"{name}={environ[name]}" for name in hidden if "," not in environ[name]]
    # A step that names any GRES inherits none from the job.
    asked = re.search(r"^ +TresPerNode=(\S+)", job, re.MULTILINE)
    others = [re.sub(r"^gres[:/]", "", it) for it in asked[1].split(",") if not gpus_in_gres(it)] if asked else []
    return [
        *("env", *(f"--unset={name}" for name in hidden), "SLURM_GPUS_PER_SOCKET=1", *srun),
        *([f"--gres={','.join(others)}"] if others else []),
        f"--export={','.join(['ALL', *restored])}",
    ]


def _gpus_of(srun: list[str], environ: Mapping[str, str]) -> int:
    printed = slurm([*srun, "--job-name=count-gpus", "printenv", "SLURM_STEP_GPUS"], for_srun(environ), QUICK_S)
    # A site's task prolog may print lines of its own first.
    return printed.strip().rpartition("\n")[2].count(",") + 1
