"""Real Ray on one node, with no route out."""

import json
import os
import signal

import pytest

from support.launcher import processes_of, python, wait_for
from support.needs import needs
from support.traces import contacted

pytestmark = pytest.mark.verl

FROM_A_WORKER = """
import glob, json, os, ray, time
ray.init()
env = ray.get(ray.remote(lambda: dict(os.environ)).remote())
while not glob.glob(os.environ["RAY_TMPDIR"] + "/ray/session_latest/metrics_export_port_*"):
    time.sleep(0.1)  # The dashboard agent is still starting.
time.sleep(3)  # Ray's look-ups come from its background services.
print("RESULT", json.dumps(env))
"""
WITH_A_RUNTIME_ENV = """
import json, os, ray
ray.init(runtime_env={"env_vars": {"MARK": "set"}})
print("RESULT", json.dumps(ray.get(ray.remote(lambda: os.environ["MARK"]).remote())))
"""
SLOW_AGENTS = """
import pathlib, sys, time
if sys.argv[0].endswith(("dashboard/agent.py", "runtime_env/agent/main.py")):
    pathlib.Path(__file__).with_name(pathlib.Path(sys.argv[0]).stem + ".slept").touch()
    time.sleep(40)
"""
NO_SUCH_PYTHON = """
import ray
ray.init(runtime_env={"py_executable": "no-such-python"})
actor = ray.remote(type("Actor", (), {"ready": lambda _: True})).remote()
ray.get(actor.ready.remote())
"""
GREEDY = "import ray; ray.init(); group = ray.util.placement_group([{'CPU': 99}]); ray.get(group.ready())"


def test_ray_contacts_only_loopback_and_copes_with_a_long_tmpdir(offline):
    needs("strace")
    long = offline.folder / ("long" * 30)
    long.mkdir()
    offline.prefix += ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg", "-o", "trace"]
    offline.job(command=python(FROM_A_WORKER))
    stale = {"RAY_ADDRESS": "127.0.0.1:1", "RAY_AUTH_TOKEN": "stale"}
    run = offline.submit("--local", env={"TMPDIR": str(long), "http_proxy": "http://127.0.0.1:3128", **stale})
    trace = (offline.folder / "trace").read_text()
    assert contacted(trace) == set() and "htons(3128)" not in trace
    assert run.printed()["HOME"] == os.environ["HOME"]
    assert "RAY_AUTH_TOKEN" not in run.printed()


def test_rays_agents_may_be_slower_than_the_raylet_would_allow(offline):
    (offline.folder / "slow").mkdir()
    (offline.folder / "slow/sitecustomize.py").write_text(SLOW_AGENTS)
    offline.job(command=python(WITH_A_RUNTIME_ENV), env={"PYTHONPATH": str(offline.folder / "slow")})
    assert offline.submit("--local").printed() == "set"
    assert {path.name for path in (offline.folder / "slow").glob("*.slept")} == {"agent.slept", "main.slept"}


def test_a_program_that_waits_for_cpus_that_do_not_exist_is_told_so(offline):
    offline.job(command=python(GREEDY), cpus_per_node=2, timeouts={"placement": 2})
    _, run = offline.start_local()
    wait_for(lambda: (run.path / "job.log").exists() and "waits for 99 CPUs" in run.job_log)
    assert "of 2 CPUs" in run.job_log and run.record["state"] == "running"


def test_verl_that_waits_for_cpus_fails_with_the_cause(offline):
    """The storage units are hidden behind an interpolation, so the launcher cannot make room for them."""
    offline("init")
    units = "verl.transfer_queue.backend.SimpleStorage.num_data_storage_units=${data.max_prompt_length}"
    sets = [units, "cpus_per_node=1", "timeouts.placement=10"]
    run = offline.submit("--local", *(f"--set={it}" for it in sets), expect=1)
    assert "waits for room for" in run.record["reason"] and "Ray has 0 CPUs" in run.record["reason"]
    assert "cpus_per_node" in run.record["fix"]


def test_workers_that_keep_dying_at_their_start_end_the_job_with_the_reason(offline):
    offline.job(command=python(NO_SUCH_PYTHON), env={"RAY_worker_register_timeout_seconds": "3"}, cpus_per_node=1)
    run = offline.submit("--local", expect=1)
    assert "workers keep dying as they start" in run.record["reason"]
    assert "no-such-python: not found" in run.record["reason"]
    assert offline.json("diagnose", "run")["findings"][0]["cause"] == "ray-workers-die"


def test_a_dead_raylet_ends_the_job(offline):
    offline.job(command=python("import ray, time; ray.init(); print('up'); time.sleep(600)"))
    process, run = offline.start_local()
    run.wait_for_output("up\n")
    # Until `ray start` has ended, the raylet's exit status is not the agent's to see.
    wait_for(lambda: not any("ray.start import" in line for line in processes_of(offline).values()))
    (raylet,) = (pid for pid, line in processes_of(offline).items() if line.split()[0].endswith("/raylet"))
    os.kill(raylet, signal.SIGKILL)
    assert process.wait(60) == 1
    assert "raylet was killed by signal 9" in run.record["reason"]
    assert "raylet.out" in json.dumps(offline.json("logs", "--ray"))
    wait_for(lambda: not processes_of(offline), timeout=20)
