"""Starts another attempt of a run that has ended."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rdma_launch.errors import InputError, LaunchError
from rdma_launch.job.here import Standby
from rdma_launch.job.load import LoadedJob, load_job
from rdma_launch.job.resolve import Target, resolve
from rdma_launch.job.resume_settings import advice_for, settled_for
from rdma_launch.job.reward_files import with_reward_copies
from rdma_launch.job.submit import fill, with_shapes
from rdma_launch.job.verl import text_of
from rdma_launch.run import writing
from rdma_launch.run.checkpoints import Checkpoints
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.index import remember
from rdma_launch.run.ownership import require_own
from rdma_launch.run.record import ENDED, Record, close_lost_attempt, new_recovery, read_record
from rdma_launch.run.resubmit import submit_again
from rdma_launch.run.status import statuses
from rdma_launch.run.submission import Submission
from rdma_launch.site_file import Site, named_site_file
from rdma_launch.slurm.interactive import Allocation


def load_run(folder: RunFolder, assignments: Sequence[str], site_file: Path | None) -> tuple[LoadedJob, Target]:
    """The job as it was submitted, and not as its file may be now."""
    require_own(folder.path, "It would run that user's commands as you. To do so, resume a copy of your own.")
    _require_ended(folder, changed=bool(assignments))
    try:
        plan = json.loads(folder.plan.read_bytes())
        workdir, local, site = Path(plan["workdir"]), plan["local"], Site(**plan["site"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError.of(f"cannot read {folder.plan}: {error}", "Give a folder that `submit` made.") from None
    loaded = replace(load_job(folder.job, assignments, defaults=False), folder=workdir)
    saved = Checkpoints(workdir / (text_of(loaded.verl, "trainer.default_local_dir") or folder.checkpoints))
    step = saved.newest()
    loaded = settled_for(folder, loaded, None if step is None else saved.folder(step))
    kept = plan["site_chosen"] and not named_site_file(site_file)
    target = Target(site, True, local) if kept else Target.find(site_file, local)
    return loaded, replace(target, hcas=plan.get("hcas", ()))


def resume(
    folder: RunFolder,
    loaded: LoadedJob,
    target: Target,
    all_nodes: bool,
    warn: Callable[[str], None],
    allocation: Allocation | None = None,
) -> Submission:
    target = with_shapes(target, loaded)
    try:
        with _claimed(folder), _undone_on_failure([folder.job, folder.script, folder.kit, folder.plan, folder.record]):
            resolved = resolve(with_reward_copies(loaded, folder, warn), folder, target)
            record = _reopened(read_record(folder), loaded, all_nodes)
            if record["attempts"] and folder.job.exists():
                writing.replace(folder.attempt(len(record["attempts"])) / folder.job.name, folder.job.read_bytes())
            fill(folder, loaded, resolved, record)
            if not (target.local or allocation):
                return submit_again(folder, resolved.options, record["recovery"]["excluded_nodes"], os.environ, warn)
            submission = replace(Standby(folder, loaded.job, allocation).go(), earlier=Submission.read(folder).labels)
            submission.write(folder)
            return submission
    except OSError as error:
        raise LaunchError.of(f"cannot set up the attempt: {error}", "Check the run folder's disk.") from None
    finally:
        remember(folder)


def _require_ended(folder: RunFolder, changed: bool = True) -> None:
    status = statuses([folder])[0]
    if status["state"] not in ENDED or status["warning"]:
        state = f"may still be in the queue: {status['warning']}" if status["warning"] else f"is {status['state']}"
        raise LaunchError.of(f"job {status['job_id']} {state}", "Wait for its end, or `cancel` it.")
    if status["state"] == "completed" and not changed:
        raise LaunchError.of("this run has completed", advice_for(folder))


def _reopened(record: Record, loaded: LoadedJob, all_nodes: bool) -> Record:
    close_lost_attempt(record)
    blamed = record["attempts"][-1].get("blamed", []) if record["attempts"] else []
    avoid = [] if all_nodes else list(dict.fromkeys([*record["recovery"]["excluded_nodes"], *blamed]))
    record.update(name=loaded.job.name, state="pending", exit_code=None, reason=None, fix=None, cause=None)
    record.update(diagnosis=[], interrupted=False, recovery=new_recovery(loaded.job.retries, avoid))
    record["transport"]["requested"] = loaded.job.rdma
    return record


@contextlib.contextmanager
def _claimed(folder: RunFolder) -> Iterator[None]:
    """Making a folder is atomic on NFS too, so of two resumes at once only one goes on."""
    claim = folder.path / ".resuming"
    try:
        claim.mkdir(mode=0o700)
    except FileExistsError:
        raise LaunchError.of("this run is being resumed already", f"If it is not, remove {claim}.") from None
    try:
        _require_ended(folder)
        yield
    finally:
        claim.rmdir()


@contextlib.contextmanager
def _undone_on_failure(paths: Sequence[Path]) -> Iterator[None]:
    before = {path: path.read_bytes() for path in paths if path.exists()}
    try:
        yield
    except (OSError, LaunchError):
        for path, content in before.items():
            with contextlib.suppress(OSError):
                writing.replace(path, content)
        raise
