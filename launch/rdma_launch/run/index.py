"""Finding a run by its job id, its name or its folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from rdma_launch.errors import InputError
from rdma_launch.fabric.files import entries
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.record import read_record
from rdma_launch.run.submission import Submission


def remember(folder: RunFolder) -> None:
    """A link, so that the run is found from any folder. Losing it loses nothing else."""
    with contextlib.suppress(OSError):
        _links().mkdir(mode=0o700, parents=True, exist_ok=True)
        (_links() / hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:24]).symlink_to(folder.path)


def known_runs() -> list[RunFolder]:
    """The newest first."""
    submitted = {}
    for path in {Path(os.path.realpath(entry)) for entry in [*entries(Path("runs")), *entries(_links())]}:
        with contextlib.suppress(InputError):
            submitted[path] = read_record(RunFolder(path))["submitted_at"] or ""
    return [RunFolder(path) for path in sorted(submitted, key=lambda path: (submitted[path], path), reverse=True)]


def find_runs(run: str | None) -> list[RunFolder]:
    """Every run that `run` can mean, the newest first; never none."""
    if run and os.path.isfile(RunFolder(Path(run)).record):
        return [RunFolder(Path(os.path.abspath(run)))]
    runs = known_runs()
    if run is not None:
        by_id = [folder for folder in runs if run in (*Submission.read(folder).labels, folder.path.name)]
        runs = by_id[:1] or [folder for folder in runs if read_record(folder)["name"] == run]
    if not runs:
        what = "there are no runs yet" if run is None else f"no run has the job id, name or folder {run!r}"
        raise InputError.of(what, "`rdma-launch status` lists the runs; `rdma-launch submit job.yaml` starts one.")
    return runs


def _links() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "rdma-launch/runs"
