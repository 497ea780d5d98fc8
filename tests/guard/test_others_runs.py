"""A run folder that another user can write is not acted on, least of all by root."""

import json
import os

import pytest

from rdma_launch.run.folder import is_own
from support.launcher import python

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
STRANGER = 64001


def test_a_strangers_run_is_not_resumed_cancelled_or_written_into(launcher):
    launcher.job(command=python("import time; print('up'); time.sleep(600)"), runner="none")
    process, run = launcher.start_local()
    run.wait_for_output("up")
    (kept := launcher.folder / "kept").write_text("root's own")
    (run.path / "report.html").symlink_to(kept)
    os.chown(run.path, STRANGER, -1)
    for command in ("cancel", "resume", "report"):
        assert f"belongs to another user (id {STRANGER})" in launcher(command, "run", expect=1).stderr
    assert process.poll() is None and kept.read_text() == "root's own"
    assert launcher.json("status", "run")["state"] == "running"
    launcher("report", "run", "-o", "elsewhere.html")
    os.chown(run.path, 0, -1)
    assert "is cancelled" in launcher("cancel", "run").stdout


def test_what_strangers_leave_in_a_shared_runs_folder_is_passed_over(launcher):
    runs = launcher.folder / "runs"
    for name in ("mine", "newer", "fifo"):
        (runs / name).mkdir(parents=True)
    runs.chmod(0o1777)
    for name, day in (("mine", 1), ("newer", 2)):
        record = {"format": 1, "name": "grpo", "state": "failed", "submitted_at": f"2026-01-0{day}T00:00:00+00:00"}
        (runs / name / "run.json").write_text(json.dumps(record))
    os.mkfifo(runs / "fifo/run.json")
    for name in ("newer", "fifo"):
        os.chown(runs / name, STRANGER, -1)
    assert launcher.json("status", "grpo")["run_dir"] == str(runs / "mine")
    assert len(launcher.json("status")["runs"]) == 1


@pytest.mark.parametrize(("owner", "mode", "own"), [(STRANGER, 0o755, True), (0, 0o777, False), (0, 0o700, False)])
def test_a_plain_user_owns_only_their_own(tmp_path, monkeypatch, owner, mode, own):
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    os.mkdir("run")
    os.chmod("run", mode)
    os.chown("run", owner, -1)
    os.seteuid(STRANGER)
    try:
        assert is_own("run") == own
    finally:
        os.seteuid(0)
