"""A step is overdue, and `timeouts.stall` is not set. The real runs use a copy of the kit whose hours are seconds."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest

from rdma_launch.plan import Plan
from rdma_launch.protocol import Activity, KeepStacks
from rdma_launch.supervisor import watchdog
from rdma_launch.supervisor.watchdog import DEAD, IN_DOUBT, WORKING, StallWatchdog, assess
from support.launcher import impatient_kit, processes_of, python, wait_for

NODES = ["n1", "n2"]
IDLE = Activity(work=None, stopped=[], addresses=["10.0.0.1"], peers=["10.0.0.2"])
IDLE_TOO = replace(IDLE, addresses=["10.0.0.2"], peers=["10.0.0.1"])


@pytest.mark.parametrize(
    ("second_node", "lost_worker", "state"),
    [
        ({"work": "a GPU is 90% busy"}, True, WORKING),
        ({"work": "python uses a CPU", "stopped": ["sleep"]}, False, WORKING),
        ({}, False, IN_DOUBT),
        (None, True, IN_DOUBT),
        ({"peers": ["10.0.0.1", "192.0.2.7"]}, True, IN_DOUBT),
        ({"peers": ["10.0.0.2:8000"], "stopped": ["sleep"]}, False, IN_DOUBT),
        ({}, True, DEAD),
        ({"stopped": ["ray::WorkerDict"]}, False, DEAD),
    ],
)
def test_only_an_idle_job_that_has_lost_a_part_and_waits_for_nobody_is_dead(second_node, lost_worker, state):
    activity = {"n1": IDLE} if second_node is None else {"n1": IDLE, "n2": replace(IDLE_TOO, **second_node)}
    assert assess(NODES, activity, lost_worker).state == state


@pytest.mark.parametrize(
    ("died_at", "works_every", "ended_at"),
    [(None, 60, None), (None, None, None), (1500, 300, None), (50, None, None), (1500, None, 5270), (950, None, 5270)],
)
def test_a_day_without_a_step(monkeypatch, died_at, works_every, ended_at):
    now, looks, plan = 0, [], Plan("test", "/run", "/job", ["true"], verl=True)
    monkeypatch.setattr(watchdog, "time", Mock(monotonic=lambda: now))
    steps = watchdog.StepTimer(plan)

    def ask(request):
        assert request != KeepStacks(may_abort=True)
        looks.append(type(request))
        work = "it computes" if works_every and now % works_every < 60 else None
        return {node: replace(idle, work=work) for node, idle in zip(NODES, (IDLE, IDLE_TOO), strict=True)}

    agents = Mock(workers=NODES, ask=ask, broadcast=looks.append)
    dog, outcome = StallWatchdog(plan, steps, Mock(), agents), None
    while not outcome and now < 86_400:
        now += 10
        if now <= 1000 and now % 100 == 0:
            steps.note_step()
        if now == died_at:
            dog.on_worker_died()
        outcome = dog.check(last_output=now)
        assert bool(looks) == (now > 4600)
    assert (now if outcome else None) == ended_at
    assert 1 <= looks.count(KeepStacks) <= 2


MEASURE = """
import json, subprocess, sys
from rdma_launch.agent.activity import ActivityMeter
child = subprocess.Popen([sys.executable, "-c", sys.argv[1]], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
child.stdout.readline()
meter = ActivityMeter(has_gpus=True)
meter.start(b"\\nwaiting for 8 prompts since 10:01\\n")
child.stdin.write(b"go\\n"), child.stdin.flush(), child.stdout.readline()
print(json.dumps(vars(meter.report(sys.argv[2].encode()))))
child.kill()
"""
SPIN = "import time\nwhile time.process_time() < 0.5: pass"
SAME_LINE = "\nwaiting for 8 prompts since 10:01\nwaiting for 7 prompts since 10:02\n"


def measured(tmp_path, before="", during="", output=SAME_LINE):
    """Return the report on a process that runs `during` between two looks."""
    program = (
        f"{before}\nprint(flush=True); input()\n{during}\nimport time; time.sleep(0.5); print(flush=True); input()"
    )
    env = {**os.environ, "PATH": str(tmp_path)}
    return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, program, output], env=env))


@pytest.mark.parametrize(
    ("before", "during", "work"),
    [
        (SPIN, "", None),
        ("", SPIN, "of a CPU"),
        ("import subprocess, sys", f"subprocess.run([sys.executable, '-c', {SPIN!r}])", "of a CPU"),
        ("", "open('/dev/zero', 'rb').read(1 << 22)", "reads or writes"),
        ("print('raylet', end='', file=open('/proc/self/comm', 'w'), flush=True)", SPIN, None),
    ],
)
def test_what_counts_as_work(tmp_path, before, during, work):
    found = measured(tmp_path, before, during)["work"]
    assert found is None if work is None else found.endswith(work)


def test_new_output_and_a_busy_gpu_count_as_work(tmp_path):
    assert measured(tmp_path, output=SAME_LINE + "scoring the answers\n")["work"] == "the program prints new lines"
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n87\\n[N/A]\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    assert measured(tmp_path)["work"] == "a GPU is 87% busy"


def test_a_connection_to_a_service_is_told_from_those_within_the_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as service:
        before = f"""import socket
own = socket.create_server(("127.0.0.1", 0))
kept = socket.create_connection(own.getsockname()), own.accept(), socket.create_connection({service.getsockname()})"""
        assert measured(tmp_path, before)["peers"] == [f"127.0.0.1:{service.getsockname()[1]}"]


def wait_until_late(process, run, evidence):
    def found():
        assert process.poll() is None, run.job_log
        return (run.path / "metrics.jsonl").exists() and evidence in (run.record["attempts"][0].get("late") or "")

    wait_for(found, timeout=600)


STEP = """
import json, os, signal, time
def log(step):
    with open(os.environ["VERL_FILE_LOGGER_PATH"], "a") as file:
        print(json.dumps({"step": step, "data": {"critic/score/mean": 0}}), file=file)
log(1)
"""
VALIDATES = """
def validating():
    while not os.path.exists("computed"):
        sum(range(100_000))
    open("answer").read()
validating()
log(2)
while not os.path.exists("end"):
    time.sleep(0.05)
"""


@pytest.mark.parametrize("py_spy", [True, False])
def test_a_job_that_works_and_then_waits_is_looked_at_and_left_running(launcher, py_spy):
    impatient_kit(launcher, patience_s=0.5, look_every_s=0.3, looks_until_dead=1)
    os.mkfifo(launcher.folder / "answer")
    interpreter = sys.executable if py_spy else os.path.realpath(sys.executable)
    launcher.job(command=[interpreter, "-c", STEP + VALIDATES], runner="none", python=interpreter)
    process, run = launcher.start_local()

    wait_until_late(process, run, "of a CPU")
    (launcher.folder / "computed").touch()
    wait_until_late(process, run, "no process is working")
    assert "Late:       no progress for 0 min; " in launcher("status", "run").stdout
    assert launcher.json("report", "run")["verdict"]["remarks"][0].startswith("The run is late: no progress")
    wait_for(lambda: ("validating" if py_spy else "py-spy is not installed") in launcher("logs", "--stacks").stdout)
    (launcher.folder / "answer").write_text("")
    wait_for(lambda: "makes progress again" in run.job_log)
    (launcher.folder / "end").touch()
    assert process.wait(60) == 0 and [step["step"] for step in run.metrics] == [1, 2]
    assert "It is left running" in run.job_log and "Late:" not in launcher("status", "run").stdout


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("os.wait() if os.fork() else os.kill(os.getpid(), signal.SIGSTOP)", "is stopped"),
        ("print('A worker died or was killed while executing a task'); time.sleep(600)", "Ray's workers has died"),
    ],
)
def test_a_job_that_is_dead_is_ended(launcher, fault, reason):
    impatient_kit(launcher, patience_s=0.5, look_every_s=0.3, looks_until_dead=2)
    launcher.job(
        command=python(f"{STEP}while not os.path.exists('run/metrics.jsonl'): time.sleep(0.05)\n{fault}"), runner="none"
    )
    run = launcher.submit("--local", expect=1)
    assert run.record["cause"] == "stalled" and run.record["reason"].endswith(reason)
    assert not processes_of(launcher)


# A step scores 32 answers, and a validation 8.
SLOW_REWARD = """
import itertools, os, pathlib, time
calls = itertools.count(1)

def compute_score(**_):
    call = next(calls)
    if call == 2 * 32 + 1:
        pathlib.Path("validating").touch()
        while not os.path.exists("computed"):
            sum(range(100_000))
        while not os.path.exists("answered"):
            time.sleep(0.5)
    if call == 2 * 32 + 8 + 1:
        pathlib.Path("generating").touch()
        while not os.path.exists("killed"):
            time.sleep(0.5)
    return 0.5
"""


@pytest.mark.verl
@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_verl_outlasts_a_slow_validation_and_is_ended_once_it_has_lost_a_worker(offline):
    offline("init")
    impatient_kit(offline, patience_s=3, look_every_s=3, looks_until_dead=2)
    (offline.folder / "reward.py").write_text(SLOW_REWARD)
    with open(offline.folder / "job.yaml", "a") as job:
        # The kit's own transports notice a lost worker at once. VERL's polls on for ever.
        job.write("    test_freq: 2\nreward_transport: stock\n")
    process, run = offline.start_local()
    wait_for((offline.folder / "validating").exists, timeout=600)
    wait_until_late(process, run, "of a CPU")
    (offline.folder / "computed").touch()
    wait_until_late(process, run, "no process is working, but none has failed")
    wait_for(lambda: "compute_score" in offline("logs", "--stacks").stdout)
    (offline.folder / "answered").touch()

    wait_for((offline.folder / "generating").exists, timeout=600)
    (worker,) = (pid for pid, command in processes_of(offline).items() if "ray::AgentLoopWorker" in command)
    os.kill(worker, signal.SIGKILL)
    (offline.folder / "killed").touch()
    assert process.wait(600) == 1 and "Ray's workers has died" in run.record["attempts"][0]["reason"], run.job_log
    assert [(it["step"], it["scores"]["val-core/toy/acc/mean@1"]) for it in run.validations] == [(2, 0.5)]
