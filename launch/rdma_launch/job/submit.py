"""Makes the run folder, and hands its script to Slurm or to bash."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from rdma_launch.errors import InputError, LaunchError
from rdma_launch.job.checkpoint_folder import known_folder
from rdma_launch.job.here import Standby
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.resolve import Resolved, Target, resolve
from rdma_launch.job.reward_files import with_reward_copies
from rdma_launch.job.run_dir import planned_folder
from rdma_launch.kit import build_kit
from rdma_launch.run import writing
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.index import remember
from rdma_launch.run.queueing import queue
from rdma_launch.run.record import Record, new_record
from rdma_launch.run.submission import Submission
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.interactive import Allocation
from rdma_launch.slurm.shapes import node_shapes
from rdma_launch.slurm.variables import clusters_for_a_job, threads_for_a_job

_kit = functools.cache(build_kit)


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise LaunchError.of(
            "there is no sbatch on the PATH, so nothing was queued",
            "Submit from a Slurm login node, or add --local to run on this machine.",
        )


def with_shapes(target: Target, loaded: LoadedJob) -> Target:
    job = loaded.job
    if not target.local and not (job.cpus_per_node and job.memory):
        with contextlib.suppress(SlurmError):  # sbatch will say more about a controller that is down.
            partition = job.partition or os.environ.get("SBATCH_PARTITION")
            shapes = node_shapes(partition, job.gpu_type, clusters_for_a_job(job.sbatch), threads_for_a_job(job.sbatch))
            return replace(target, shapes=shapes)
    return target


def submit(
    loaded: LoadedJob, target: Target, run_dir: Path | None, allocation: Allocation | None = None
) -> tuple[RunFolder, Submission]:
    target = with_shapes(target, loaded)
    with new_folder(loaded.job.name, run_dir) as folder:
        resolved = prepare(folder, loaded, target)
        # Before anything starts, so that the run is listed even if this command is cut off.
        remember(folder)
        if target.local or allocation:
            return folder, Standby(folder, loaded.job, allocation).go()
        queue(folder, folder.script.read_bytes(), resolved.options, os.environ)
    return folder, Submission.read(folder)


@contextlib.contextmanager
def new_folder(name: str, run_dir: Path | None) -> Iterator[RunFolder]:
    """It is removed again if what follows fails."""
    wanted = planned_folder(name, run_dir)
    existed = wanted.path.is_dir()
    folder = _claim(wanted, exactly=run_dir is not None)
    try:
        yield folder
    except (OSError, InputError, SlurmError) as error:
        # Nothing is queued, and the folder holds only what we just wrote.
        shutil.rmtree(folder.path, ignore_errors=True)
        if existed and run_dir:
            folder.path.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise LaunchError.of(f"cannot set up the run: {error}", "Check the disk, or give --run-dir.") from None
        raise


def prepare(folder: RunFolder, loaded: LoadedJob, target: Target) -> Resolved:
    job = loaded.job
    resolved = resolve(with_reward_copies(loaded, folder), folder, target)
    record = {**new_record(job.name, job.rdma, job.retries), "checkpoint_dir": known_folder(loaded, target.site)}
    fill(folder, loaded, resolved, record)
    return resolved


def _claim(wanted: RunFolder, exactly: bool) -> RunFolder:
    """The record is created exclusively, so two submits never share a folder."""
    for number in itertools.count(1):
        folder = RunFolder(Path(f"{wanted.path}-{number}")) if number > 1 else wanted
        try:
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=exactly)
            if any(folder.path.iterdir()):
                raise FileExistsError
            folder.path.chmod(0o700)
            writing.open_private(folder.record, os.O_EXCL).close()
            return folder
        except FileExistsError:
            if exactly or not folder.path.exists():
                raise InputError.of(f"{folder.path} is in use", "Give --run-dir a new or empty folder.") from None
        except OSError as error:
            raise InputError.of(f"cannot make {folder.path}: {error.strerror}", "Give another --run-dir.") from None
    raise AssertionError


def fill(folder: RunFolder, loaded: LoadedJob, resolved: Resolved, record: Record) -> None:
    origin = f"# As submitted, with --set applied. Its paths start at {str(loaded.folder)!a}.\n"
    os.environ.update(resolved.tokens)  # Whatever starts the script next hands them down.
    writing.replace(folder.job, (origin + loaded.as_yaml()).encode())
    writing.replace(folder.script, os.fsencode(resolved.script))
    writing.replace(folder.kit, _kit())
    writing.write_json(folder.plan, asdict(resolved.plan))
    writing.write_json(folder.record, record)
    # Slurm would create it readable by all.
    writing.append(folder.job_log, b"")
