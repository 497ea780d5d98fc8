"""The Tab key, pressed in real shells on a terminal."""

import json
import os
import pty
import select
import shutil
import subprocess
import sys
import time

import pytest

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.record import new_record
from rdma_launch.run.submission import Submission
from rdma_launch.run.sweep import Point, Sweep, point_folder
from rdma_launch.util.files import write_json

# Each with its line from the manual. Ctrl-T then keeps the command line in a file, and clears it.
SHELLS = {
    "bash": (
        ["--norc"],
        """eval "$(_RDMA_LAUNCH_COMPLETE=bash_source rdma-launch)"
keep() { echo "$READLINE_LINE" >> lines; READLINE_LINE=; }; bind -x '"\\C-t": keep'""",
    ),
    "zsh": (
        ["-f"],
        """autoload compinit; compinit -uD; eval "$(_RDMA_LAUNCH_COMPLETE=zsh_source rdma-launch)"
keep() { print -r -- "$BUFFER" >> lines; BUFFER=; }; zle -N keep; bindkey '^T' keep""",
    ),
    "fish": (
        ["--no-config"],
        """_RDMA_LAUNCH_COMPLETE=fish_source rdma-launch | source
bind \\ct 'commandline >> lines; commandline ""'""",
    ),
}
TYPED_AND_COMPLETED = {
    "subm": "submit ",
    "fabric test --min": "fabric test --min-gbps ",
    "submit --set nodes=2 --set time=4:00:00 my": "submit --set nodes=2 --set time=4:00:00 my\\ job.yaml ",
    "init --recipe quick": "init --recipe quickstart ",
    "logs qwen": "logs qwen-7b ",
    "cancel 42": "cancel 4217 ",
    "diagnose slurm-": "diagnose slurm-1.out ",
    "submit job.yaml --set gpus": "submit job.yaml --set gpus_per_node=",
    "submit job.yaml --set rdma=r": "submit job.yaml --set rdma=require ",
    "submit job.yaml --sweep verl.data.t": "submit job.yaml --sweep verl.data.train_batch_size=",
}


@pytest.fixture
def env(tmp_path):
    """Its PATH has no Slurm command but ones that leave a mark."""
    (tmp_path / "bin").mkdir()
    scripts = dict.fromkeys(["squeue", "sinfo", "scontrol", "sacct"], f"echo > {tmp_path}/asked-slurm")
    for name, line in {**scripts, "rdma-launch": f'exec {sys.executable} -m rdma_launch "$@"'}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    for tool in ("bash", "env", "ls"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    job = {"name": "a", "env": {"HF_HOME": "/hf"}, "verl": {"data": {"train_batch_size": 8}, "+my.key": 1}}
    for name in ("job.yaml", "my job.yaml", "slurm-1.out"):
        (tmp_path / name).write_text(json.dumps(job))
    sweep = Sweep(
        tmp_path / "runs/sweep", "rates", "", [Point(0, {}, point_folder(tmp_path / "runs/sweep", 0))], ("9",)
    )
    sweep.write()
    runs = {"runs/a": ("qwen-7b", "4217"), "runs/b": ("q$(touch x) y", "31"), "runs/sweep/point-0": ("rates-0", "9_0")}
    for path, (name, job_id) in runs.items():
        write_json(RunFolder(tmp_path / path).record, {**new_record(name, "prefer"), "state": "running"})
        Submission(job_id).write(RunFolder(tmp_path / path))
    (tmp_path / "runs/broken").mkdir()
    (tmp_path / "runs/broken/run.json").write_text("{")
    yield {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path), "TERM": "xterm"}
    assert not (tmp_path / "asked-slurm").exists()


@pytest.mark.parametrize("name", SHELLS)
def test_tab_completes_the_line(name, env, tmp_path):
    program = shutil.which(name) or pytest.skip(f"there is no {name}")
    options, set_up = SHELLS[name]
    (tmp_path / "set-up").write_text(f"{set_up}\necho ready > lines\n")
    ours, theirs = pty.openpty()
    command = [shutil.which("setsid"), "--ctty", program, *options, "-i"]
    shell = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tmp_path, env=env)

    def press(keys):
        lines = tmp_path / "lines"
        lines.write_text("")
        os.write(ours, keys.encode())
        screen, deadline = b"", time.monotonic() + 60
        while not lines.read_text().endswith("\n"):
            assert time.monotonic() < deadline, screen
            screen += os.read(ours, 4096) if select.select([ours], [], [], 0.02)[0] else b""
        return lines.read_text()[:-1].removeprefix("rdma-launch ")

    try:
        assert press("source ./set-up\n") == "ready"
        assert {typed: press(f"rdma-launch {typed}\t\x14") for typed in TYPED_AND_COMPLETED} == TYPED_AND_COMPLETED
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("status ", {"qwen-7b", "4217", "31", "rates", "9", "rates-0", "9_0"}),
        ("render job.yaml --set time", {"time=", "timeouts."}),
        ("render job.yaml --set=verl.", {"verl.data.", "verl.my."}),
        ("render ~/job.yaml --set env.", {"env.HF_HOME="}),
        ("render slurm-1.out/absent --set preflight=", {"preflight=true", "preflight=false"}),
        ("render set-up --set container.runtime=", {"container.runtime=pyxis", "container.runtime=apptainer"}),
    ],
)
def test_what_is_offered(typed, offered, env, tmp_path):
    (tmp_path / "set-up").write_text("not: [yaml")
    asked = {"_RDMA_LAUNCH_COMPLETE": "bash_complete", "COMP_TYPED": f"rdma-launch {typed}"}
    done = subprocess.run(["rdma-launch"], env={**env, **asked}, cwd=tmp_path, capture_output=True, text=True)
    assert (set(done.stdout.split()), done.stderr) == ({f"plain,{word}" for word in offered}, "")
