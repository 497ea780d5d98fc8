"""W&B's variables, tokens and `profile`, with plain programs."""

import pytest

from rdma_launch.agent.environment import exempt_from_proxy, wandb_would_prompt
from support.launcher import python
from support.tokens import files_holding

SHOW = python(
    "import json, os; print('RESULT', json.dumps({**os.environ, 'HF_TOKEN': os.getenv('HF_TOKEN', '')[::-1]}))"
)


def test_a_command_is_offered_one_wandb_id_through_resume_and_keeps_its_own_runs_apart(launcher):
    launcher.job(runner="none", command=SHOW, env={"HF_TOKEN": "hf_typed"})
    run = launcher.submit("--local")
    launcher("resume", "run", "--set=retries=1", env={"HF_TOKEN": ""})
    assert "HF_TOKEN" not in launcher("resume", "run", "--set=retries=0", env={"HF_TOKEN": "hf_shell"}).stderr
    attempts = [run.printed(attempt=number) for number in (1, 2, 3)]
    assert [it["HF_TOKEN"][::-1] for it in attempts] == ["hf_typed", "", "hf_shell"]
    assert files_holding("hf_typed", run.path) == files_holding("hf_shell", run.path) == []
    assert {it["RDMA_LAUNCH_WANDB_RUN_ID"] for it in attempts} == {run.record["attempts"][0]["wandb_id"]}
    assert not attempts[0].keys() & {"WANDB_RUN_ID", "WANDB_RESUME"}
    assert (attempts[0]["WANDB_DIR"], attempts[0]["TENSORBOARD_DIR"]) == (str(run.path), f"{run.path}/tensorboard")
    other = launcher.submit("--local", "--set=env.WANDB_RUN_ID=", name="other", env={"WANDB_DIR": "/mine"})
    assert "WANDB_RUN_ID" not in other.printed() and other.printed()["WANDB_DIR"] == "/mine"
    assert other.record["attempts"][0]["wandb_id"] != attempts[0]["RDMA_LAUNCH_WANDB_RUN_ID"]


def test_the_points_of_a_sweep_are_not_merged_into_one_wandb_run(launcher):
    check = ["check", launcher.job(runner="none", command=SHOW), "--local", "--sweep=env.A=1,2"]
    assert "one W&B run" in launcher(*check, env={"WANDB_RUN_ID": "left-over"}, expect=1).stderr
    launcher(*check, "--set=env.WANDB_RUN_ID=", env={"WANDB_RUN_ID": "left-over"})
    launcher(*check[:-1], "--sweep=env.WANDB_RUN_ID=a,b")


def test_a_token_in_the_site_file_is_not_rendered(launcher):
    (launcher.folder / "site.yaml").write_text('{"env": {"HF_TOKEN": "hf_site"}}')
    launcher.job(runner="none", command=SHOW)
    run = launcher.submit("--local", "--site=site.yaml")
    assert run.printed()["HF_TOKEN"][::-1] == "hf_site" and files_holding("hf_site", run.path) == []


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        ({"command": ["a", "--token=hf_typed"]}, 0, "other users can see it as an argument"),
        ({"command": ["torchrun", "a.py"], "runner": "torchrun"}, 1, "starts torchrun itself"),
        ({"command": ["a"], "profile": {"steps": [1]}}, 1, "is for a `verl` job"),
        ({"verl": {}, "profile": {"tool": "nsys"}}, 1, "nsys only on GPUs"),
        ({"verl": {}, "profile": {"ranks": [0, 1]}}, 1, "no rank 1"),
        ({"verl": {"trainer.total_training_steps": 3}, "profile": {"steps": 4}}, 1, "ends with step 3"),
        ({"verl": {}, "profile": {"steps": [0]}}, 2, "greater than or equal to 1"),
        ({"verl": {}, "profile": {"tool": "nsight"}}, 2, "nsys"),
    ],
)
def test_check(launcher, keys, code, words):
    # Out of reach, so that no VERL is asked.
    said = launcher("check", launcher.job(python="/absent", **keys), expect=code).stderr
    assert words in said and "hf_typed" not in said


def test_a_missing_nsys_stops_the_job_before_its_program(launcher):
    launcher.job(runner="none", command=["touch", "ran"], profile={"tool": "nsys"})
    assert "there is no nsys" in launcher("check", "job.yaml", "--local", expect=1).stderr
    # With `setup`, only the node can tell.
    record = launcher.submit("--local", "--set=setup=true", expect=1).record
    assert "there is no nsys" in record["reason"] and not (launcher.folder / "ran").exists()


def test_wandb_goes_offline_only_without_any_key(tmp_path):
    env = {"NETRC": str(tmp_path / "netrc")}
    assert wandb_would_prompt(env)
    assert not any(wandb_would_prompt({**env, name: "x"}) for name in ("WANDB_API_KEY", "WANDB_MODE"))
    (tmp_path / "netrc").write_text("machine own.example\n  login user\n  password x\n")
    assert not wandb_would_prompt(env)


@pytest.mark.parametrize(
    ("env", "exempt"),
    [
        ({"no_proxy": "a"}, None),
        ({"HTTP_PROXY": "p", "no_proxy": "a, n1", "NO_PROXY": "b"}, "a,n1,b,localhost,127.0.0.1,n2"),
        ({"all_proxy": "p", "NO_PROXY": "*"}, "*"),
    ],
)
def test_the_jobs_nodes_join_the_users_own_exemptions(env, exempt):
    names = ("no_proxy", "NO_PROXY", "no_grpc_proxy") if exempt else ()
    assert exempt_from_proxy(env, ["n1", "n2"]) == dict.fromkeys(names, exempt)
