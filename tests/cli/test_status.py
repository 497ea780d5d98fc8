"""`status` and `nodes` where Slurm fails or has accounting, which scripts stand in for."""

import json
import os
import pty
import signal
import subprocess

import pytest
from click.testing import CliRunner

from rdma_launch.cli.main import cli
from rdma_launch.run.record import new_record
from rdma_launch.slurm import commands

MARK = "rl-0123456789abcdef"
# Goes back to erase the last line, and from there the others.
REDRAW = b"\r\x1b[2K"


def make_run(launcher, job_id, **changes):
    folder = launcher.folder / f"runs/{job_id}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({**new_record("test", "prefer"), **changes}))
    (folder / "submission.json").write_text(json.dumps({"job_id": str(job_id), "mark": MARK}))


def row(start, reason):
    """Returns the command that prints squeue's line for a job of ours."""
    return f"echo '{start}|N/A|{reason}\t/runs/{MARK}.sbatch'"


def stand_in(launcher, name, script):
    file = launcher.folder / "bin" / name
    file.write_text(f"#!/bin/sh\necho {name} >> {launcher.folder}/calls\n{script}\n")
    file.chmod(0o755)


def test_two_calls_serve_any_number_of_runs(launcher):
    for job_id in range(1, 301):
        make_run(launcher, job_id, state="running", attempts=[{"number": 2}])
    stand_in(
        launcher,
        "squeue",
        f"{row('1|SUSPENDED|N/A|5:00', 'None')}; {row('2|PENDING|2030-01-02T03:04:00|9:00', 'Resources')}",
    )
    stand_in(launcher, "sacct", "echo '3|TIMEOUT|test'; echo '4|CANCELLED by 5|a stranger'")
    runs = {it["job_id"]: it for it in launcher.json("status", env={"TZ": "Asia/Tokyo"})["runs"]}
    assert (launcher.folder / "calls").read_text().split() == ["squeue", "sacct"] and len(runs) == 300
    assert (runs["1"]["time_left_s"], runs["1"]["attempt"], runs["2"]["time_left_s"]) == (300, 2, None)
    assert runs["2"]["starts_at"] == "2030-01-01T18:04:00+00:00"
    assert runs["3"]["reason"] == "Slurm reports TIMEOUT" and "no longer knows" in runs["4"]["reason"]
    lines = launcher("status").stdout.splitlines()
    assert len(lines) == 1 + 2 + 20 and "running (suspended)" in lines[-1] and " 0:05:00 " in lines[-1]
    assert lines[-2].endswith("it waits for nodes to become free (Resources); may start 2030-01-02 03:04")


def test_what_changed_during_the_look_up_is_not_taken_for_a_lost_job(launcher):
    for job_id, state in [(1, "running"), (2, "running"), (3, "completed")]:
        make_run(launcher, job_id, state=state)
    script = f"""cat runs/3/run.json > runs/1/run.json
        echo '{json.dumps({"job_id": "9", "mark": MARK})}' > runs/2/submission.json
        case "$*" in *=9,9) {row("9|PENDING|N/A|1:00", "Priority")};; esac"""
    stand_in(launcher, "squeue", script)
    runs = {it["job_id"]: (it["state"], it["stale"]) for it in launcher.json("status")["runs"]}
    assert runs == {"1": ("completed", False), "9": ("pending", False), "3": ("completed", False)}


def test_a_controller_that_hangs_is_given_up_on(launcher, monkeypatch):
    make_run(launcher, 1, state="running")
    for name in ("squeue", "sinfo"):
        stand_in(launcher, name, "exec sleep 600")
    monkeypatch.chdir(launcher.folder)
    monkeypatch.setattr(commands, "QUICK_S", 0.2)
    monkeypatch.setattr("rdma_launch.slurm.nodes.QUICK_S", 0.2)
    status, nodes = (CliRunner().invoke(cli, [it], env={"PATH": launcher.env["PATH"]}) for it in ("status", "nodes"))
    assert status.exit_code == 0 and "running" in status.stdout
    assert "not checked against Slurm (Slurm's controller does not answer: squeue gave no answer" in status.stderr
    assert nodes.exit_code == 1 and "Slurm's controller does not answer" in nodes.stderr


def test_without_slurm(launcher):
    assert "cannot run sinfo" in launcher("nodes", expect=1).stderr
    assert launcher.json("status") == {"runs": []}


def test_odd_names_keep_to_their_line_and_column(launcher):
    for job_id, name in enumerate(["a\nb\x1b[2J", "[red]日本語", "e\u0301\udcff"], 1):
        make_run(launcher, job_id, name=name, state="completed")
    head, third, second, first = launcher("status").stdout.splitlines()
    column = head.index("STATE")
    assert "a b [2J" in first and first.index("completed") == second.index("completed") + 3 == column
    assert "completed" in third


def test_watching_a_run_gives_a_line_of_json_for_each_look_and_ends_with_it(launcher):
    make_run(launcher, 1)
    script = f"""case "$(cat calls)" in
        squeue) {row("1|PENDING|N/A|1:00", "Priority")};;
        squeue?squeue) echo 'Unable to contact slurm controller' >&2; exit 1;;
        *) {row("1|CANCELLED|N/A|1:00", "None")};; esac"""
    stand_in(launcher, "squeue", script)
    lines = launcher("status", "1", "--watch", "--interval=0.1", "--json").stdout.splitlines()
    seen = [(it["state"], bool(it["warning"])) for it in map(json.loads, lines)]
    assert seen == [("pending", False), ("pending", True), ("cancelled", False)]


@pytest.mark.parametrize(("command", "words"), [("status", "7 more lines do not fit"), ("nodes", "cannot run sinfo")])
def test_on_a_terminal_the_view_is_redrawn_to_fit_until_ctrl_c(launcher, command, words):
    for job_id in range(1, 15):
        make_run(launcher, job_id, state="completed")
    screen, terminal = pty.openpty()
    watching = subprocess.Popen(
        [*launcher.program, command, "--watch", "--interval=0.1"],
        cwd=launcher.folder,
        env={**launcher.env, "LINES": "10", "TERM": "xterm"},
        stdout=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    launcher.started.append(watching)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        seen = b""
        while seen.count(REDRAW) < 3:
            seen += shown.read(1 << 16)
        watching.send_signal(signal.SIGINT)
        assert watching.wait(60) == 0
    frame = seen.split(REDRAW)[1].decode()
    assert words in frame and frame.count("\n") < 10
