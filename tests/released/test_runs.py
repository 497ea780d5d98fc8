"""Run folders that a release's own code wrote open whole, and resume."""

import html
import json

import pytest

from support.launcher import processes_of
from support.programs import largest_move
from support.released import each_release, unpack, unpack_to_resume

pytestmark = each_release

OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB."
# The state, the exit code, the number of attempts, and words of the last attempt's output.
RUNS = {
    "completed": ("completed", 0, 1, "counted 1\ncounted 2\ncounted 3\ncounted 4\n"),
    "failed": ("failed", 1, 1, OOM),
    "resumed": ("completed", 0, 2, "counted 3\ncounted 4\n"),
    "sweep/point-1": ("failed", 1, 1, OOM),
    "slurm-failed": ("failed", 1, 2, f"n3: {OOM}"),
    "verl": ("completed", 0, 1, "step:2 - "),
}


@pytest.fixture
def stored(release, launcher):
    unpack(release, launcher.folder)
    return launcher


@pytest.fixture
def moved(release, launcher):
    unpack_to_resume(release, launcher.folder)
    return launcher


def page_of(launcher, run):
    """The report's figures, and its text."""
    report = launcher.json("report", run, "-o", "page.html")
    return report, html.unescape((launcher.folder / "page.html").read_text())


def logs_of(run):
    return {path: path.read_bytes() for path in run.path.glob("logs/**/*") if path.is_file()}


def test_status_lists_every_run_and_finds_one_by_an_earlier_job_id(stored):
    listing = stored("status", "--json")
    runs = json.loads(listing.stdout)["runs"]
    assert {it["run_dir"].rpartition("/runs/")[2]: it["state"] for it in runs} == {
        **{name: state for name, (state, *_) in RUNS.items()},
        "sweep/point-0": "completed",
        "slurm-sweep/point-0": "completed",
        "slurm-sweep/point-1": "failed",
        "slurm-cancelled": "cancelled",
    }
    assert listing.stderr == "" and stored("status").stdout.count("cuda-oom") == 4
    shown = stored("status", "1").stdout
    assert "runs/slurm-failed" in shown and "1 of 1 used" in shown and "n2: A GPU failed" in shown


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_in_status_logs_diagnose_and_report(stored, name):
    state, exit_code, attempts, output = RUNS[name]
    run, failed = stored.run(f"runs/{name}"), state == "failed"
    record = run.record
    status = stored.json("status", run.path)
    assert (status["state"], status["exit_code"], status["attempt"]) == (state, exit_code, attempts)
    assert (status["name"], status["reason"]) == (record["name"], record["reason"])
    assert status["transport"]["used"] == record["transport"]["used"]
    assert [list(it["nodes"]) for it in status["attempts"]] == [list(it["nodes"]) for it in record["attempts"]]
    assert output in stored("logs", run.path).stdout
    findings = stored.json("diagnose", run.path)["findings"]
    assert [(it["cause"], OOM in str(it["evidence"])) for it in findings] == ([("cuda-oom", True)] if failed else [])
    report, page = page_of(stored, run.path)
    assert report["runs"][0]["state"] == state and report["verdict"]["headline"].startswith(state.title())
    assert report["verdict"]["headline"] in page and (OOM in page or not failed)


def test_earlier_attempts_keep_their_logs_and_their_causes(stored):
    assert OOM in stored("logs", "runs/resumed", "--attempt=1").stdout
    assert "the run goes on as job 2" in stored("logs", "runs/slurm-failed", "--job").stdout
    (found,) = stored.json("diagnose", "runs/slurm-failed", "--attempt=1")["findings"]
    assert (found["cause"], found["node"]) == ("gpu-hardware-fault", "n2")


def test_a_run_that_was_cancelled_in_the_queue_opens(stored):
    assert stored.json("diagnose", "runs/slurm-cancelled")["findings"] == []
    assert page_of(stored, "runs/slurm-cancelled")[0]["verdict"]["headline"] == "Cancelled"


@pytest.mark.parametrize("sweep", ["runs/sweep", "runs/slurm-sweep"])
def test_a_sweep_opens(stored, sweep):
    points = [({"env.FAULTS": "none"}, "completed"), ({"env.FAULTS": "oom"}, "failed")]
    assert [(it["values"], it["state"]) for it in stored.json("status", sweep)["points"]] == points
    report, page = page_of(stored, sweep)
    assert [(it["values"], it["state"]) for it in report["runs"]] == points and "1 of 2 points completed" in page


def test_verls_steps_and_rays_logs_show(stored):
    run = stored.run("runs/verl")
    reward = run.metrics[-1]["reward"]
    assert {"step": 2, "reward": reward}.items() <= stored.json("status", run.path).items()
    (figures,) = page_of(stored, run.path)[0]["runs"]
    assert (figures["steps"], figures["final_reward"]) == (2, reward) and figures["stages_s"]["Generation"] > 0
    assert "Ray runtime started" in stored("logs", run.path, "--ray").stdout


@pytest.mark.parametrize(
    ("name", "sets", "output"),
    [
        ("failed", [], "counted 3\ncounted 4\n"),
        ("completed", ["--set=env.LAST=5"], "counted 5\n"),
        ("resumed", ["--set=env.LAST=5"], "counted 5\n"),
        ("sweep/point-1", [], "counted 3\ncounted 4\n"),
    ],
)
def test_a_run_resumes_from_its_checkpoint_and_keeps_its_history(moved, name, sets, output):
    run = moved.run(f"runs/{name}")
    causes, logs = [it["cause"] for it in run.record["attempts"]], logs_of(run)
    moved("resume", run.path, *sets)
    status = moved.json("status", run.path)
    assert status["state"] == "completed" and [it["cause"] for it in status["attempts"]] == [*causes, None]
    assert moved("logs", run.path).stdout == output and logs.items() <= logs_of(run).items()


@pytest.mark.verl
def test_verl_resumes_from_its_checkpoint_with_the_reward_as_it_was_submitted(release, offline):
    unpack_to_resume(release, offline.folder)
    run = offline.run("runs/verl")
    before = [(it["step"], it["reward"], it["verl"]) for it in run.metrics]
    (offline.folder / "base.py").write_text("BASE = 20\n")
    rate = "--set=verl.actor_rollout_ref.actor.optim.lr=1e-6"
    done = offline("resume", run.path, "--set=verl.trainer.total_training_steps=3", rate)
    assert "base.py has changed, but the run keeps its copy" in done.stderr
    assert (run.record["state"], run.record["attempts"][1]["resumed_step"]) == ("completed", 2)
    *earlier, new = run.metrics
    assert [(it["step"], it["reward"], it["verl"]) for it in earlier] == before
    assert (new["step"], new["attempt"]) == (3, 2) and 10 <= new["reward"] <= 11
    assert (run.path / "checkpoints/global_step_2/actor/model_world_size_1_rank_0.pt").exists()
    assert 0.3e-6 < largest_move(run, "actor", 3) < 2e-6
    assert not processes_of(offline)
