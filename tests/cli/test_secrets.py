"""A job's secrets reach its program, and nothing that the kit stores or shows."""

import json
import os
import sys

import pytest
import yaml

from rdma_launch.errors import LaunchError
from rdma_launch.job.load import load_job
from rdma_launch.job.resolve import Target, resolve
from rdma_launch.ray_up import machine
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.secrets import SecretWatch, redactor_for, with_secrets
from rdma_launch.site_file import Site
from rdma_launch.slurm.commands import with_tokens_exported
from support.launcher import python
from support.released import each_release, unpack_to_resume
from support.tokens import files_holding

# No shape and no context gives these away: only the names that they have in the job.
OF_ENV, OF_COMMAND, OF_SETUP, OF_A_FILE, OF_THE_SHELL = SECRETS = [f"canary{word}" for word in "ABCDE"]
PROXY = f"http://me:{OF_ENV}@127.0.0.1:9"
NO_SECRETS = {"PROMPT_KEY": "prompt", "MAX_TOKEN": "1", "TOKENIZERS_PARALLELISM": "false", "A_TOKEN": "/etc/token"}
FAILS = """
import json, os, sys
seen = [os.environ["JUDGE_API_KEY"], sys.argv[2], *map(os.environ.get, ["DB_PASSWORD", "READ_TOKEN", "OWN_SECRET"])]
print("RESULT", json.dumps({**os.environ, "seen": seen}))
sys.exit(f"torch.OutOfMemoryError: CUDA out of memory in prompt 1, false, with {' '.join(map(str, seen))}")
"""


def shown_of(launcher, run):
    """All that a user may pass on, made in a shell that has none of the secrets."""
    commands = [["status", run], ["status"], ["diagnose", run], ["report", run, "-o", "page.html"]]
    texts = [launcher(*command, "--json").stdout for command in commands]
    return "".join([*texts, (launcher.folder / "page.html").read_text()])


def leaked(text):
    return [secret for secret in SECRETS if secret in text]


@pytest.fixture
def job(launcher):
    (launcher.folder / "read").write_text(OF_A_FILE)
    setup = [f"export DB_PASSWORD='{OF_SETUP}' READ_TOKEN=$(cat read)", "echo $DB_PASSWORD"]
    env = {"JUDGE_API_KEY": OF_ENV, "https_proxy": PROXY, **NO_SECRETS}
    return launcher.job(runner="none", env=env, setup=setup, command=python(FAILS, "--api-key", OF_COMMAND))


def test_secrets_reach_the_program_and_only_its_own_log(launcher, job):
    run = launcher.submit("--local", env={"OWN_SECRET": OF_THE_SHELL}, expect=1)
    printed = run.printed()
    assert printed["seen"] == SECRETS and {**NO_SECRETS, "https_proxy": PROXY}.items() <= printed.items()
    assert [name for name in printed if name.startswith("RDMA_LAUNCH_WITHHELD")] == []
    holding = {path.name for secret in SECRETS for path in files_holding(secret, run.path)}
    assert holding == {"output.log", "job.log"}
    # That is what `setup` printed.
    assert [line for line in run.job_log.splitlines() if leaked(line)] == [OF_SETUP]
    assert NO_SECRETS.items() <= yaml.safe_load((run.path / "job.yaml").read_text())["env"].items()
    assert f"in prompt 1, false, with {' '.join(['(hidden)'] * 5)}" in run.record["diagnosis"][0]["evidence"][0]
    shown = shown_of(launcher, "run") + launcher("diagnose", *run.path.glob("logs/*/*/output.log")).stdout
    assert leaked(shown) == [] and "in prompt 1, false, with (hidden)" in shown
    assert leaked(launcher("logs", "run").stdout) == SECRETS


def test_resume_takes_each_secret_from_the_shell_or_names_it(launcher, job):
    run = launcher.submit("--local", expect=1)
    said = launcher("resume", "run", expect=2).stderr
    shell = {"JUDGE_API_KEY": "new-one", "COMMAND_API_KEY": "it's 2", "DB_PASSWORD": "new-three", "https_proxy": ""}
    assert [name for name in shell if f"Export {name}." not in said] == [] and len(run.record["attempts"]) == 1
    launcher("resume", "run", env=shell, expect=1)
    assert run.printed(attempt=2)["seen"][:3] == ["new-one", "it's 2", "new-three"]
    assert {path.name for path in files_holding("new-one", run.path)} == {"output.log"}
    assert "Export JUDGE_API_KEY." in launcher("resume", "run", expect=2).stderr


def test_a_secret_of_the_defaults_or_the_site_file_is_not_stored(launcher):
    (defaults := launcher.folder / "config/rdma-launch/defaults.yaml").parent.mkdir(parents=True)
    defaults.write_text(f"env: {{JUDGE_API_KEY: {OF_ENV}}}")
    (launcher.folder / "site.yaml").write_text(json.dumps({"env": {"UCX_PASSWORD": OF_SETUP}}))
    launcher.job(runner="none", command=python(FAILS, "a", "b"))
    run = launcher.submit("--local", "--site=site.yaml", expect=1)
    assert "Export UCX_PASSWORD." in launcher("resume", "run", expect=2).stderr
    launcher("resume", "run", "--site=site.yaml", expect=1)
    assert [run.printed(attempt=2)[name] for name in ("JUDGE_API_KEY", "UCX_PASSWORD")] == [OF_ENV, OF_SETUP]
    assert {path.name for secret in SECRETS for path in files_holding(secret, run.path)} == {"output.log"}
    for form in ([], ["--json"]):
        probed = launcher("probe", "--site=site.yaml", *form).stdout
        assert "UCX_PASSWORD" in probed and leaked(probed) == []


def test_the_points_of_a_sweep_get_the_secrets_and_none_is_swept(launcher, job):
    assert "cannot be swept" in launcher("submit", job, "--local", "--sweep=env.JUDGE_API_KEY=a1,b2", expect=2).stderr
    sweep = launcher.submit("--local", "--sweep=env.PROMPT_KEY=question,problem", expect=1)
    assert [launcher.run(f"run/point-{it}").printed()["seen"][:3] for it in (0, 1)] == [SECRETS[:3]] * 2
    assert {path.name for path in files_holding(OF_COMMAND, sweep.path)} == {"output.log"}
    shown = launcher("status", "run").stdout + launcher("report", "run", "--json").stdout
    assert leaked(shown + (sweep.path / "report.html").read_text()) == []


def test_render_and_check_show_none(launcher, job):
    launcher.job("ray.yaml", **{**json.loads((launcher.folder / job).read_text()), "runner": "ray"})
    export = f"--set=sbatch.export=ALL,MY_TOKEN={OF_THE_SHELL}"
    rendered = launcher("render", job, "--json", export)
    assert json.loads(rendered.stdout)["sbatch"]["export"] == "ALL,MY_TOKEN"
    for_ray = launcher("render", "ray.yaml", "--ray-up", "--hosts=a", "--set=retries=1")
    assert "whatever it gives as `retries`" in for_ray.stderr
    assert "Export JUDGE_API_KEY, https_proxy, DB_PASSWORD, COMMAND_API_KEY in" in for_ray.stderr
    refused = launcher("check", job, "--json", f"--set=nodes=PASSWORD={OF_ENV}", expect=2)
    assert "PASSWORD=(hidden)" in refused.stderr
    assert leaked("".join(it.stdout + it.stderr for it in (rendered, for_ray, refused))) == []


def test_verls_own_trainer_gets_its_secrets_from_the_environment(launcher):
    keys = {
        "+r.headers": {"Authorization": f"Bearer {OF_ENV}"},
        "+ray_kwargs.ray_init.runtime_env.env_vars.A_TOKEN": "t",
    }
    command = launcher.json("render", launcher.job(verl={**keys, "data.prompt_key": "q"}))["command"]
    assert "+r.headers.Authorization='${oc.env:RDMA_LAUNCH_WITHHELD_VERL_AUTHORIZATION}'" in command
    assert "data.prompt_key='q'" in command and not any("A_TOKEN" in word for word in command)
    own = launcher.json("render", "job.yaml", "--set=entry=my.main")["command"]
    assert "+r.headers.Authorization='<not stored: VERL_AUTHORIZATION>'" in own


def test_another_program_and_slurm_get_their_secrets_as_they_were_typed(tmp_path):
    keys = {"entry": "my.main", "verl": {"+r.password": "it's\\"}, "sbatch": {"comment": f"PASSWORD={OF_ENV}"}}
    (tmp_path / "job.yaml").write_text(json.dumps({"name": "x", **keys}))
    loaded = load_job(tmp_path / "job.yaml")
    resolved = resolve(loaded, RunFolder(tmp_path), Target(Site()))
    assert str(loaded.verl["r.password"]) in with_secrets(resolved.plan, resolved.tokens).command
    assert with_tokens_exported(resolved.options, resolved.tokens)["comment"] == f"PASSWORD={OF_ENV}"
    assert leaked(resolved.script + str(resolved.plan)) == []
    with pytest.raises(LaunchError, match="the secret VERL_PASSWORD"):
        with_secrets(resolved.plan, {})


@each_release
def test_what_an_earlier_release_stored_is_not_shown_and_still_resumes(release, launcher):
    unpack_to_resume(release, launcher.folder)
    run = launcher.run("runs/failed")
    plan, job = json.loads((run.path / "plan.json").read_text()), yaml.safe_load((run.path / "job.yaml").read_text())
    for stored in (plan, job):
        stored["env"] = {**stored.get("env", {}), "JUDGE_API_KEY": OF_ENV}
    job["env"]["HF_TOKEN"] = "not stored"
    plan["verl_overrides"] = {"r.Authorization": f"+r.Authorization='Bearer {OF_COMMAND}'"}
    (run.path / "plan.json").write_text(json.dumps(plan))
    (run.path / "job.yaml").write_text(json.dumps(job))
    for path in files_holding("2.00 GiB", run.path):
        path.write_text(path.read_text().replace("2.00 GiB", f"{OF_ENV} {OF_COMMAND}"))
    shown = shown_of(launcher, run.path)
    assert leaked(shown) == [] and "allocate (hidden) (hidden)" in shown
    check = json.dumps(
        [sys.executable, "-c", f"import os; assert os.environ['JUDGE_API_KEY'][::-1] == {OF_ENV[::-1]!r}"]
    )
    for change in (f"command={check}", "retries=0"):
        assert "HF_TOKEN was not stored" in launcher("resume", run.path, f"--set={change}").stderr
    assert OF_ENV not in shown_of(launcher, run.path) + launcher("diagnose", run.path, "--attempt=1").stdout


def test_a_secret_that_is_printed_in_two_pieces_is_known_later(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    monkeypatch.setenv("JUDGE_API_KEY", OF_ENV)
    watch = SecretWatch(folder)
    for piece in (b"first\n", b"it is can", b"ar", b"yA\n"):
        watch.append(folder.attempt(1) / "n1/output.log", piece)
    monkeypatch.delenv("JUDGE_API_KEY")
    assert redactor_for(folder).text(f"it is {OF_ENV}") == "it is (hidden)"


def test_a_line_that_is_cut_short_leaves_no_part_of_a_secret(launcher):
    secret = "Zq" + "8" * 38
    lines = [f"RuntimeError: {'ab ' * words}{secret} {'ab ' * 600}" for words in range(150, 165)]
    for number, line in enumerate(lines):
        (launcher.folder / f"logs/{number}").mkdir(parents=True)
        (launcher.folder / f"logs/{number}/log").write_text(line.replace("Runtime", "AB"[number % 2] * (number + 1)))
    said = launcher("diagnose", "logs/5", "logs/8", "logs/10", env={"JUDGE_API_KEY": secret}).stdout
    assert "ab ab" in said and "Zq" not in said


def test_without_rays_token_the_head_of_ray_up_makes_a_random_key(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(LaunchError, match="neither Ray's token nor the cluster's key"):
        machine.shared_key(tmp_path / "key", is_head=False)
    made = machine.shared_key(tmp_path / "key", is_head=True)
    assert made == machine.shared_key(tmp_path / "key", is_head=False) and os.stat(tmp_path / "key").st_mode & 0o77 == 0
    (tmp_path / "key").unlink()
    assert machine.shared_key(tmp_path / "key", is_head=True) != made
