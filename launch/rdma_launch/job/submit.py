"""Makes the run folder, and hands its script to Slurm or to bash."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

from rdma_launch.errors import InputError, LaunchError
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.resolve import Resolved, Target, resolve, run_folder_for
from rdma_launch.kit import build_kit
from rdma_launch.run import folder as files
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.index import remember
from rdma_launch.run.record import Record, new_record
from rdma_launch.run.submission import Submission
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.queue import sbatch
from rdma_launch.slurm.shapes import node_shapes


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
            return replace(
                target, shapes=node_shapes(job.partition or os.environ.get("SBATCH_PARTITION"), job.gpu_type)
            )
    return target


def submit(loaded: LoadedJob, target: Target, run_dir: Path | None) -> tuple[RunFolder, Submission]:
    job = loaded.job
    target = with_shapes(target, loaded)
    wanted = run_folder_for(job.name, run_dir)
    existed = wanted.path.is_dir()
    folder = _claim(wanted, exactly=run_dir is not None)
    try:
        resolved = resolve(loaded, folder, target)
        fill(folder, loaded, resolved, new_record(job.name, job.rdma, job.retries))
        submission = start_here(folder) if target.local else Submission(*sbatch(folder.script, resolved.options))
    except (OSError, InputError, SlurmError) as error:
        # Nothing is queued, and the folder holds only what we just wrote.
        shutil.rmtree(folder.path, ignore_errors=True)
        if existed and run_dir:
            folder.path.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise LaunchError.of(f"cannot set up the run: {error}", "Check the disk, or give --run-dir.") from None
        raise
    submission.write(folder)
    remember(folder)
    return folder, submission


def _claim(wanted: RunFolder, exactly: bool) -> RunFolder:
    """The record is created exclusively, so two submits never share a folder."""
    for number in itertools.count(1):
        folder = RunFolder(Path(f"{wanted.path}-{number}")) if number > 1 else wanted
        try:
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=exactly)
            if any(folder.path.iterdir()):
                raise FileExistsError
            folder.path.chmod(0o700)
            files.open_private(folder.record, os.O_EXCL).close()
            return folder
        except FileExistsError:
            if exactly or not folder.path.exists():
                raise InputError.of(f"{folder.path} is in use", "Give --run-dir a new or empty folder.") from None
        except OSError as error:
            raise InputError.of(f"cannot make {folder.path}: {error.strerror}", "Give another --run-dir.") from None
    raise AssertionError


def fill(folder: RunFolder, loaded: LoadedJob, resolved: Resolved, record: Record) -> None:
    origin = f"# As submitted, with --set applied. Its paths start at {str(loaded.folder)!a}.\n"
    files.replace(folder.job, (origin + loaded.as_yaml()).encode())
    files.replace(folder.script, os.fsencode(resolved.script))
    files.replace(folder.kit, build_kit())
    files.write_json(folder.plan, asdict(resolved.plan))
    files.write_json(folder.record, record)
    # Slurm would create it readable by all.
    files.append(folder.job_log, b"")


def start_here(folder: RunFolder) -> Submission:
    with files.open_private(folder.job_log) as log:
        process = subprocess.Popen(
            ["bash", str(folder.script)], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    return Submission.of_local(process.pid)
