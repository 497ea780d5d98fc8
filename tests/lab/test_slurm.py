"""The launcher, the supervisor and the agents on real Slurm, with programs that need no Ray."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings

from rdma_launch.slurm.formats import directives, uncarriable
from support.launcher import python, wait_for
from support.places import ROOT
from support.texts import AWKWARD, TEXT

pytestmark = pytest.mark.slurm

SHOW = "import json, os, sys; print('RESULT', json.dumps([sys.argv[1:], dict(os.environ)]))"
LINGER = ["sh", "-c", "setsid sleep 600 & echo started; sleep 600"]


@pytest.mark.shared_lab
def test_text_reaches_each_node_as_typed(cluster):
    env = {f"V{n}": text for n, text in enumerate(AWKWARD)}
    name = 'a "b" \\ $(touch pwned) #c é'
    cluster.job(name=name, nodes=2, runner="none", command=python(SHOW, *AWKWARD), env=env)
    run = cluster.submit("--wait", name="run 100%j 'é' $x")
    for rank, node in enumerate(cluster.node_names):
        arguments, environment = run.printed(node)
        assert arguments == AWKWARD and env.items() <= environment.items()
        assert (environment["RDMA_LAUNCH_NODE_RANK"], environment["MASTER_ADDR"]) == (str(rank), "10.77.0.11")
        assert environment["SLURM_JOB_NAME"] == name
    assert "completed" in run.job_log
    assert not list(cluster.folder.rglob("pwned"))
    assert not [path for path in [run.path, *run.path.rglob("*")] if path.stat().st_mode & 0o077]
    assert [line[:10] for line in cluster("logs", name).stdout.splitlines()] == ["n1: RESULT", "n2: RESULT"]
    assert cluster("logs", "--node=n2").stdout.startswith("RESULT")


@settings(max_examples=60)
@given(TEXT.filter(lambda text: not uncarriable(text)))
def test_sbatch_reads_our_directives_as_typed(cluster, text):
    script = "\n".join(["#!/bin/sh", *directives({"comment": f"<{text}>", "hold": None}), "true\n"])
    job_id = cluster.lab.run("sbatch", "--parsable", input=script, cwd=cluster.folder).strip()
    assert cluster.on("login", "squeue", "-h", "-j", job_id, "-o", "%k") == f"<{text}>\n"


@pytest.mark.parametrize(
    ("keys", "cause", "fix"),
    [
        ({"partition": "absent"}, "there is no partition `absent`", "lab, lenient, urgent"),
        ({"gpus_per_node": 9}, "have at most 2", "`gpus_per_node`"),
        ({"time": "9-0"}, "allows 2-00:00:00", "`time`"),
        ({"sbatch": {"mincpus": "99"}}, "node configuration is not available", "`cpus_per_node`"),
        ({"sbatch": {"constrant": "a"}}, "--constrant", "`sbatch`"),
    ],
)
@pytest.mark.shared_lab
def test_a_refusal_is_shown_with_its_cause(cluster, keys, cause, fix):
    done = cluster("submit", cluster.job(command=["true"], runner="none", **keys), expect=1)
    assert cause in done.stderr and fix in done.stderr
    assert cluster.on("login", "squeue", "-h") == "" and not list(cluster.folder.glob("runs/*"))


def test_a_pending_job_is_shown_and_cancelled(cluster):
    cluster.job(command=["true"], runner="none", sbatch={"hold": True})
    printed = cluster("submit", "job.yaml").stdout
    (folder,) = cluster.folder.glob("runs/*")
    assert printed == f"Job id:     1\nRun folder: {folder}\nNext:       rdma-launch status 1\n"
    assert {"state": "pending", "reason": "JobHeldUser"}.items() <= cluster.json("status", "1").items()
    cluster("cancel", "1")
    assert cluster.run(folder).record["state"] == "cancelled"


def test_a_stale_record_is_checked_against_slurm(cluster):
    cluster.job(command=["true"], runner="none", sbatch={"hold": True})
    run = cluster.submit()
    cluster.on("login", "scancel", "1")
    assert (run.record["state"], cluster.json("status", "1")["state"]) == ("pending", "cancelled")
    (run.path / "submission.json").write_text('{"job_id": "999"}')
    assert "no longer knows" in cluster.json("status", "run")["reason"]


@pytest.mark.shared_lab
def test_the_job_file_beats_the_shells_sbatch_variables(cluster):
    cluster.job(command=["true"], runner="none", time="10")
    outer_job = {"SLURM_JOB_ID": "77", "SLURM_MEM_PER_CPU": "1", "SLURM_CPU_BIND": "mask_cpu:0xf000"}
    run = cluster.submit("--wait", env={"SBATCH_TIMELIMIT": "99", "SBATCH_ARRAY_INX": "1-3", **outer_job})
    assert cluster.slurm_job(run)["TimeLimit"] == "00:10:00" and "ArrayJobId" not in cluster.slurm_job(run)


@pytest.mark.shared_lab
def test_an_exclusive_job_is_sized_to_the_whole_node(cluster):
    cluster.job(command=["true"], runner="none", gpus_per_node=1, sbatch={"exclusive": True})
    assert cluster.submit("--wait").nodes["n1"]["cpus"] == 8


def test_a_run_starts_when_its_files_show_late_or_never(cluster):
    """The batch host sees the run folder's files after some seconds. The other node never does."""
    (cluster.folder / "run").mkdir()
    for node in cluster.node_names:
        cluster.on(node, "mount", "-t", "tmpfs", "tmpfs", "run")
    cluster.job(nodes=2, runner="none", command=["hostname"])
    run = cluster.submit()
    wait_for(lambda: cluster.slurm_job(run)["JobState"] == "RUNNING")
    time.sleep(3)
    assert run.record["state"] == "pending" and cluster.json("status", "run")["state"] == "running"
    cluster.on("n1", "umount", "--lazy", "run")
    assert (run.wait()["state"], run.output("n2")) == ("completed", "n2\n")


def test_without_rdma_on_one_node_all_take_the_same_decision(cluster):
    cluster.on(
        "n2", "sed", "-i", "s/4: ACTIVE/1: DOWN/", *(f"/sys/class/infiniband/mlx5_{n}/ports/1/state" for n in "01")
    )
    cluster.job(nodes=2, runner="none", command=python(SHOW))
    run = cluster.submit("--wait")
    for node in cluster.node_names:
        assert {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}.items() <= run.printed(node)[1].items()
    assert run.record["transport"]["used"] == "tcp" and "n2: mlx5_0:1: is DOWN" in run.record["transport"]["reason"]
    assert "warning: this job runs over TCP" in run.job_log
    required = cluster.submit("--wait", "--set=rdma=require", name="required", expect=1)
    assert "requires RDMA, but n2" in required.record["reason"] and required.output() == ""


@pytest.mark.shared_lab
def test_rdma_off(cluster):
    cluster.job(nodes=2, runner="none", command=python(SHOW))
    run = cluster.submit("--wait", "--set=rdma=off")
    assert run.printed("n2")[1]["NCCL_NET"] == "Socket" and run.record["transport"]["used"] == "tcp"


def test_the_interface_is_one_that_really_reaches_the_head(cluster):
    """Here the head's name resolves to loopback, and its first network is one that only it has."""
    (cluster.folder / "hosts").write_text("127.0.1.1 n1\n10.77.0.1 login\n10.77.0.12 n2\n")
    cluster.on("n1", "mount", "--bind", "hosts", "/etc/hosts")
    cluster.on("n1", "sh", "-c", "ip link add own0 type bridge; ip addr add 10.79.0.11/16 dev own0")
    cluster.on("n1", "sh", "-c", "ip link set own0 up; ip route add default dev own0")
    cluster.on("n1", "ln", "-s", "/sys/class/net/eth0", "/sys/class/net/own0")
    cluster.job(nodes=2, runner="none", command=["true"])
    nodes = cluster.submit("--wait").nodes
    assert nodes["n1"]["interface"] == nodes["n2"]["interface"] and nodes["n1"]["interface"] in ("eth0", "eth1")


@pytest.mark.shared_lab
def test_an_interface_that_a_node_lacks_is_named(cluster):
    cluster.job(nodes=2, runner="none", command=["true"], interface="ib0")
    record = cluster.submit("--wait", expect=1).record
    assert "ib0" in record["reason"] and "eth0, eth1" in record["fix"] and "docker0" not in record["fix"]


def test_a_node_that_cannot_reach_the_head_says_so(cluster):
    cluster.on("n2", "ip", "link", "set", "eth1", "down")
    cluster.job(nodes=2, runner="none", command=["true"], interface="eth1", timeouts={"start": 12})
    assert "n2: error: cannot reach n1" in cluster.submit("--wait", expect=1).record["reason"]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_node_without_the_jobs_python_is_named(cluster, node):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cluster.folder / "env"], check=True)
    cluster.on(node, "mount", "-t", "tmpfs", "tmpfs", "env")
    cluster.job(nodes=2, runner="none", command=["true"], python="env/bin/python")
    reason = cluster.submit("--wait", expect=127 if node == "n1" else 1).record["reason"]
    assert node in reason and "env/bin/python" in reason
    cluster.assert_nothing_left()


@pytest.mark.shared_lab
def test_a_failure_on_one_node_ends_the_others(cluster):
    cluster.job(nodes=2, runner="none", command=["sh", "-c", '[ "$RDMA_LAUNCH_NODE_RANK" = 1 ] && exit 3; sleep 600'])
    assert cluster.submit("--wait", expect=3).record["reason"] == "n2: the program exited with code 3"
    cluster.assert_nothing_left()


@pytest.mark.parametrize("victim", ["supervisor", "agent"])
def test_nothing_outlives_a_killed_part_of_the_kit(cluster, victim):
    cluster.job(nodes=2, runner="none", command=LINGER)
    run = cluster.submit()
    for node in cluster.node_names:
        run.wait_for_output("started", node)
    mark = "kit.zip" if victim == "supervisor" else "agent.keeper"
    os.kill(max(pid for pid, line in cluster.lab.job_processes().items() if mark in line), signal.SIGKILL)
    assert cluster.wait_for_slurm(run)["JobState"] == "FAILED"
    assert cluster.json("status", "run")["state"] == "failed"
    cluster.assert_nothing_left()


def test_a_requeued_job_is_a_second_attempt(cluster):
    cluster.job(
        nodes=2, runner="none", command=["sh", "-c", 'echo started; [ "$RDMA_LAUNCH_ATTEMPT" = 2 ] || sleep 600']
    )
    run = cluster.submit()
    run.wait_for_output("started")
    cluster.on("login", "scontrol", "requeue", "1")
    record = run.wait()
    assert record["state"] == "completed"
    assert [attempt["reason"] for attempt in record["attempts"]] == ["Slurm requeued the job", None]
    assert cluster("logs", "--attempt=1", "--node=n1").stdout == "started\n"


@pytest.mark.parametrize("requeue", [True, False])
def test_a_preempted_job_has_ended_only_if_slurm_does_not_requeue_it(cluster, requeue):
    cluster.job(nodes=2, runner="none", command=LINGER, sbatch={"no-requeue": not requeue})
    run = cluster.submit()
    run.wait_for_output("started")
    cluster.on("login", "sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep 600")
    assert run.wait()["reason"] == "Slurm preempted the job"
    wait_for(lambda: cluster.json("status", "run")["state"] == ("pending" if requeue else "failed"), timeout=60)
    cluster("cancel", "run")
    assert run.record["state"] == ("cancelled" if requeue else "failed")
    assert cluster.on("login", "squeue", "-h", "-p", "lab") == ""


def test_the_time_limit_is_not_called_a_cancel(cluster):
    cluster.job(nodes=2, runner="none", command=LINGER, time="10")
    run = cluster.submit()
    run.wait_for_output("started")
    cluster.on("login", "scontrol", "update", "jobid=1", "EndTime=now+2")
    assert (run.wait()["state"], run.record["reason"]) == ("failed", "the job reached its time limit")
    cluster.assert_nothing_left()


def test_the_lab_has_no_route_out_and_leaves_nothing():
    folder = Path("/tmp") / f"rdma-lab-{os.getpid()}"

    def lab(*arguments):
        return subprocess.check_output([ROOT / "tools/lab", "--dir", folder, *arguments], text=True)

    def machine():
        return Path("/proc/self/mounts").read_text(), sorted(os.listdir("/sys/class/net"))

    before = machine()
    lab("up", "--nodes", "3")
    try:
        assert sorted(lab("run", "srun", "-N3", "hostname").split()) == ["n1", "n2", "n3"]
        for host in ("login", "n3"):
            assert lab("run", "--node", host, "ip", "route", "show", "default") == ""
        lab("run", "--node", "n3", "setsid", "-f", "sh", "-c", "exec sleep 600 >/dev/null")
        namespace = lab("run", "--node", "n3", "readlink", "/proc/self/ns/pid").strip()
    finally:
        lab("down")
    assert machine() == before and not folder.exists()
    assert namespace[5:-1] not in subprocess.check_output(["ps", "-eo", "pidns"], text=True).split()
