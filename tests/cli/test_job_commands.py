import json
import sys

import pytest

from rdma_launch.recipes import recipes


@pytest.mark.parametrize("command", ["check", "render", "submit"])
def test_bad_input_exits_2_and_leaves_nothing(launcher, command):
    (launcher.folder / "job.yaml").write_text("name: x\nnodez: 2\ncommand: [a]\n")
    done = launcher(command, "job.yaml", expect=2)
    assert (done.stdout, done.stderr) == ("", "job.yaml:2: error: unknown key `nodez`\n  fix: Did you mean `nodes`?\n")
    assert "cannot read" in launcher(command, "absent.yaml", expect=2).stderr
    assert not (launcher.folder / "runs").exists()


def test_without_sbatch_nothing_runs(launcher):
    done = launcher("submit", launcher.job(command=["touch", "ran"], runner="none"), expect=1)
    assert "--local" in done.stderr
    assert not (launcher.folder / "ran").exists() and not (launcher.folder / "runs").exists()


def test_render_needs_no_slurm_and_writes_nothing(launcher):
    assert "#SBATCH --nodes=3\n" in launcher("render", launcher.job(verl={"a": 1}), "--set", "nodes=3").stdout
    assert "a=1" in launcher.json("render", "job.yaml")["command"]
    assert not (launcher.folder / "runs").exists()


@pytest.mark.parametrize(
    ("keys", "options", "code", "words"),
    [
        ({"time": "12:00"}, [], 0, "minutes and seconds"),
        ({"memory": "64"}, [], 0, "64G"),
        ({"sbatch": {"signal": "B:USR1@120"}}, [], 1, "would end the job early"),
        ({"python": "/absent/python"}, [], 0, "no Python at /absent/python"),
        ({"python": "/absent/python"}, ["--local"], 1, "no Python at /absent/python"),
        ({"setup": ["echo 'open"]}, [], 1, "bash cannot read"),
        ({"nodes": 2}, ["--local"], 1, "one node"),
        ({"verl": {"trainer.nnodes": 2}}, [], 1, "`nodes` is 1"),
        ({"verl": {"actor_rollout_ref.rollout.name": "sglang"}}, [], 1, "needs GPUs"),
        ({"verl": {"data.train_files": ["a.parquet"]}}, ["--local"], 1, "a.parquet does not exist"),
        ({"verl": {"trainer.logger": "${x}"}}, [], 2, "interpolation"),
    ],
)
def test_check(launcher, keys, options, code, words):
    job = launcher.job(**({} if "verl" in keys else {"command": ["a"], "runner": "none"}), **keys)
    done = launcher("check", job, "--json", *options, expect=code)
    report = json.loads(done.stdout)
    assert report["ok"] == (code == 0)
    assert words in done.stderr
    assert any(words in found["message"] + found["fix"] and found["line"] == 1 for found in report["findings"])


def test_check_looks_into_the_jobs_python(launcher):
    bare = launcher.folder / "bare"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    done = launcher("check", launcher.job(verl={}, python="./bare"), "--local", expect=1)
    assert "lacks ray, verl" in done.stderr


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_passes_check(launcher, recipe):
    launcher("init", "--recipe", recipe, "-o", "sub/mine.yaml")
    report = launcher.json("check", "sub/mine.yaml")
    assert report["ok"] and not [
        it for it in report["findings"] if "VERL has" in it["message"] or "never" in it["message"]
    ]
    assert list((launcher.folder / "sub").glob("*.py"))


def test_init_never_overwrites(launcher):
    (launcher.folder / "reward.py").write_text("mine")
    assert "reward.py exists" in launcher("init", expect=2).stderr
    assert (launcher.folder / "reward.py").read_text() == "mine" and not (launcher.folder / "job.yaml").exists()
    assert "`grpo-fsdp`" in launcher("init", "--recipe", "grpo_fsdp", expect=2).stderr


def test_a_record_from_a_newer_release_is_refused(launcher):
    (launcher.folder / "run.json").write_text('{"format": 2, "state": "running"}')
    assert "Upgrade" in launcher("status", ".", expect=2).stderr
    assert "no run has" in launcher("logs", "absent", expect=2).stderr
