"""Ray and VERL on real Slurm."""

import gzip
import json
import os
import re
import shutil
import signal
import stat
import time
from pathlib import Path

import pytest

from labkit.layout import NETWORKS
from support.launcher import python, wait_for
from support.places import unavailable
from support.tokens import files_holding
from support.traces import contacted

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(1200), pytest.mark.xdist_group("ray")]
# The longest test runs beside the other tests with Ray. Those with short deadlines follow it, when the load has passed.
SECOND_GROUP = pytest.mark.xdist_group("second")

SURVEY = """
import json, os, ray, socket, subprocess, sys
ray.init()
nodes = ray.nodes()  # At once: every node must have joined before the driver starts.

@ray.remote(num_gpus=1)
def look():
    token = os.environ["RAY_AUTH_TOKEN_PATH"]
    return {"env": dict(os.environ), "token": open(token).read(), "token_mode": os.stat(token).st_mode}

result = {}
for node in nodes:
    address = node["NodeManagerAddress"]
    seen = ray.get(look.options(resources={f"node:{address}": 0.01}).remote())
    result[node["NodeName"]] = {**seen, "address": address, "resources": node["Resources"]}
print("RESULT", json.dumps(result))
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    ray.get(look.remote())
    subprocess.run(["sleep", "0.5"])
"""
SLEEP = python("import ray, time; ray.init(); print('up'); time.sleep(600)")


TOKENS = ("hf_" + "x" * 34, "0123456789" * 4)
# Holds the run at two of its steps, so that the test's faults strike there however fast the machine is.
GATE = """
import os, pathlib, time
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

class Gate(CheckpointCallback):
    def on_save(self, global_step, **_):
        attempt = os.environ["RDMA_LAUNCH_ATTEMPT"]
        if (attempt, global_step) in (("1", 2), ("2", 4)):
            pathlib.Path(f"gate-{attempt}").touch()
            while not os.path.exists(os.environ["RDMA_LAUNCH_STOP_FILE"]):
                time.sleep(0.1)
"""


def tensorboard_steps(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("critic/score/mean")]


@SECOND_GROUP
@pytest.mark.timeout(2400)
def test_verl_trains_on_two_nodes_through_a_killed_driver_and_the_time_limit(cluster):
    from support.other_user import assert_others_are_kept_out

    cluster("init")
    (cluster.folder / "gate.py").write_text(GATE)
    sets = ["nodes=2", "gpus_per_node=1", "cpus_per_node=2", "verl.trainer.device=cpu", "retries=1", "time=120"]
    sets += ["verl.trainer.total_training_steps=7", "verl.trainer.save_freq=2", "timeouts.save=600"]
    sets += ["verl.trainer.checkpoint_callback_class=gate.Gate", f"env.PYTHONPATH={cluster.folder}"]
    sets += ["verl.trainer.logger=[console,wandb,tensorboard]", "env.WANDB_MODE=offline", f"env.HF_TOKEN={TOKENS[0]}"]
    sets += ["profile={tool: torch, steps: [6], ranks: all}"]
    run = cluster.submit(*(f"--set={it}" for it in sets), env={"WANDB_API_KEY": TOKENS[1]})

    started = time.monotonic()

    def reach_gate(attempt):
        wait_for(lambda: (cluster.folder / f"gate-{attempt}").exists() or run.ended, timeout=900)
        assert not run.ended, run.job_log + run.output(attempt=attempt)[-3000:]

    reach_gate(1)
    assert all("ray::WorkerDict" in cluster.on(node, "ps", "-eo", "args") for node in cluster.node_names)
    assert_others_are_kept_out(cluster, run, TOKENS)
    assert "TransferQueue" not in run.job_log
    # Step 2 is saved and not yet logged. A later checkpoint has been begun.
    (run.path / "checkpoints/global_step_3/actor").mkdir(parents=True)
    (driver,) = (pid for pid, line in cluster.lab.job_processes().items() if "-m verl.trainer.main_ppo" in line)
    os.kill(driver, signal.SIGKILL)
    reach_gate(2)
    # A job is asked to save only in the second half of its time.
    cluster.on("login", "scontrol", "update", "jobid=1", f"EndTime=now+{int(0.9 * (time.monotonic() - started))}")
    cluster("logs", "-f", "run")

    attempts = run.record["attempts"]
    assert run.record["state"] == "completed", run.job_log + run.output(attempt=len(attempts))[-3000:]
    history = [(it["cause"], it.get("resumed_step")) for it in attempts]
    assert history == [("killed", None), ("slurm-ended-job", 2), (None, 5)] and run.record["recovery"]["used"] == 1
    assert [(it["step"], it["attempt"]) for it in run.metrics] == list(enumerate([1, 2, 2, 2, 2, 3, 3], 1))
    assert all(step["verl"]["actor/grad_norm"] > 0 for step in run.metrics[1:3])
    # Those that `save_freq` asked for all stay. Step 5 was the kit's own choice, and has two newer ones.
    assert sorted(int(path.name[-1]) for path in run.path.glob("checkpoints/global_step_?")) == [2, 4, 6, 7]
    assert [path.name for path in run.path.glob("superseded/**/global_step_*")] == ["global_step_3"]
    assert len(list(run.path.glob("checkpoints/global_step_7/actor/model_world_size_2_rank_*.pt"))) == 2
    assert [path.name.rpartition("-")[2] for path in run.path.glob("wandb/offline-run-*")] == [
        attempts[0]["wandb_id"]
    ] * 3
    assert {6, 7} <= set(tensorboard_steps(run.path / "tensorboard"))
    traces = sorted(run.path.glob("profile/attempt-3/*.json.gz"))
    assert {re.search(r"rank[-_]?(\d)", trace.name)[1] for trace in traces} == {"0", "1"}
    assert all(b"aten::" in gzip.decompress(trace.read_bytes()) for trace in traces)
    assert [files_holding(token, run.path) for token in TOKENS] == [[], []]
    assert cluster.wait_for_slurm(run)["JobState"] == "COMPLETED"
    cluster.assert_nothing_left()


def test_each_nodes_own_environment_reaches_its_ray_workers(cluster):
    cluster.on("n2", "sh", "-c", "echo '1: DOWN' > /sys/class/infiniband/mlx5_0/ports/1/state")
    (cluster.folder / "site.yaml").write_text(json.dumps({"env": {"NCCL_IB_RETRY_CNT": 6, "NCCL_CROSS_NIC": 0}}))
    cluster.job(nodes=2, gpus_per_node=1, command=python(SURVEY), env={"NCCL_CROSS_NIC": "1"})
    run = cluster.submit("--wait", "--site=site.yaml", env={"NCCL_IB_HCA": "stale"})
    seen = run.printed()
    for number, hcas in [(1, "=mlx5_0:1,mlx5_1:1"), (2, "=mlx5_1:1")]:
        node = seen[f"n{number}"]
        assert node["env"].pop("NCCL_DEBUG_FILE").startswith("/run/scratch/") and node["env"].pop("NCCL_IBVERBS_LIB")
        assert {name: value for name, value in node["env"].items() if name.startswith(("NCCL_", "GLOO_"))} == {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV",
            "NCCL_IB_DISABLE": "0",
            "NCCL_IB_HCA": hcas,
            "NCCL_IB_TIMEOUT": "22",
            "NCCL_IB_RETRY_CNT": "6",
            "NCCL_MIN_NCHANNELS": "4",
            "NCCL_CROSS_NIC": "1",
            "NCCL_SOCKET_IFNAME": "=eth0",
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        assert node["address"] == f"10.77.0.1{number}"
        assert "ROCR_VISIBLE_DEVICES" not in node["env"]
        assert node["env"]["TRITON_CACHE_DIR"].startswith("/run/scratch/")
        assert node["env"]["HOME"] == str(Path.home())
        # One GPU of two: half of the node's 8 CPUs and 16 GiB.
        resources = node["resources"]
        assert (resources["GPU"], resources["CPU"]) == (1, 4)
        assert resources["memory"] + resources["object_store_memory"] == 8 << 30
    assert "n2: mlx5_0:1: is DOWN" in run.job_log
    assert run.record["transport"]["used"] == "unknown"
    cluster.assert_nothing_left()


def test_a_fall_back_that_is_decided_during_rays_start_reaches_its_workers(cluster):
    cluster.break_card("n2", "deaf")
    cluster.job(nodes=2, gpus_per_node=1, command=python(SURVEY), timeouts={"preflight": 3})
    seen = cluster.submit("--wait").printed()
    assert [(node["env"]["NCCL_NET"], "NCCL_IB_HCA" in node["env"]) for node in seen.values()] == [
        ("Socket", False)
    ] * 2


@pytest.mark.shared_lab
def test_a_driver_that_exits_7_ends_as_failed_with_7(cluster):
    cluster.job(nodes=2, command=python("import ray; ray.init(); raise SystemExit(7)"))
    run = cluster.submit("--wait", expect=7)
    assert (run.record["state"], run.record["exit_code"]) == ("failed", 7)
    assert {"JobState": "FAILED", "ExitCode": "7:0"}.items() <= cluster.wait_for_slurm(run).items()
    assert (run.path / "logs/attempt-1/n2/ray/raylet.out").exists()
    cluster.assert_nothing_left()


@pytest.mark.shared_lab
def test_two_jobs_share_the_nodes_and_one_is_cancelled(cluster):
    cluster.job(nodes=2, gpus_per_node=1, command=python(SURVEY, "finish"))
    runs = [cluster.submit(name=name) for name in ("first", "second")]
    for run in runs:
        run.wait_for_output("RESULT")
    first, second = (run.printed()["n2"] for run in runs)
    assert first["token"] != second["token"] and stat.S_IMODE(first["token_mode"]) == 0o600
    for name in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS", "TMPDIR", "RDMA_LAUNCH_CHECKPOINT_DIR"):
        assert first["env"][name] != second["env"][name]

    in_the_open = [*cluster.lab.job_processes().values(), cluster.on("login", "scontrol", "-d", "show", "job")]
    in_the_open += [path.read_text(errors="replace") for path in runs[0].path.rglob("*.*") if path.name != "output.log"]
    assert not any(first["token"] in text for text in in_the_open)
    connect = "import ray, sys; ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=10)"
    client = ["RAY_AUTH_MODE=token", cluster.program[0], "-c", connect, second["env"]["RAY_ADDRESS"]]
    cluster.on("login", "env", f"RAY_AUTH_TOKEN={second['token']}", *client)
    with pytest.raises(Exception, match=r"Authentication|[Tt]oken"):
        cluster.on("login", "env", f"RAY_AUTH_TOKEN={first['token']}", *client)

    assert "is cancelled" in cluster("cancel", runs[0].submission["job_id"]).stdout
    assert (runs[0].record["state"], cluster.wait_for_slurm(runs[0])["JobState"]) == ("cancelled", "CANCELLED")
    assert runs[1].record["state"] == "running"
    (cluster.folder / "finish").touch()
    assert runs[1].wait()["state"] == "completed"
    cluster.assert_nothing_left()


@pytest.mark.parametrize("slow", ["n1", "n2"])
@pytest.mark.shared_lab
def test_a_slow_node_is_waited_for(cluster, slow):
    """No sleep of ours stands in for readiness, whether the head or a worker is late."""
    (cluster.folder / "late.py").write_text(
        f"import socket, time\ndef hook(params, head):\n    time.sleep(8 * (socket.gethostname() == '{slow}'))\n"
    )
    env = {"RAY_START_HOOK": "late.hook", "PYTHONPATH": str(cluster.folder)}
    cluster.job(nodes=2, gpus_per_node=1, command=python(SURVEY), env=env, interface="eth1")
    seen = cluster.submit("--wait").printed()
    assert {node["address"] for node in seen.values()} == {"10.78.0.11", "10.78.0.12"}
    assert {node["env"]["NCCL_SOCKET_IFNAME"] for node in seen.values()} == {"=eth1"}


@SECOND_GROUP
@pytest.mark.shared_lab
def test_a_node_that_never_joins_meets_a_deadline(cluster):
    (cluster.folder / "late.py").write_text("import time\ndef hook(params, head):\n    time.sleep(600 * (not head))\n")
    env = {"RAY_START_HOOK": "late.hook", "PYTHONPATH": str(cluster.folder)}
    cluster.job(nodes=2, command=["touch", "ran"], env=env, timeouts={"start": 30})
    run = cluster.submit("--wait", expect=1)
    assert run.record["reason"] == "n2 did not join Ray within 30 s"
    assert not (cluster.folder / "ran").exists()
    cluster.assert_nothing_left()


@SECOND_GROUP
def test_no_process_outlives_a_cut_link(cluster):
    cluster.job(nodes=2, command=SLEEP, timeouts={"silence": 8})
    run = cluster.submit()
    run.wait_for_output("up\n")
    cluster.on("login", "ip", "link", "set", "n2-eth0", "down")
    assert run.wait()["state"] == "failed"
    assert run.record["reason"] == "lost n2: no heartbeat for 8 s"
    # While the link is still down, so that Slurm cannot have done it.
    wait_for(lambda: all("slurmstepd" in line for line in cluster.lab.job_processes().values()), timeout=40)
    assert cluster.on("n2", "ls", "/run/scratch") == ""


@pytest.mark.shared_lab
def test_ray_on_two_nodes_contacts_nothing_outside(cluster):
    if not shutil.which("strace"):
        unavailable("strace is not installed")
    traced = cluster.folder / "traced"
    strace = "strace -f --seccomp-bpf -qq -e trace=connect,sendto,sendmsg -o trace.$(hostname)"
    srun = f'#!/bin/bash\nexec {shutil.which("srun")} "${{@:1:$#-5}}" bash -c \'exec {strace} "$@"\' - "${{@: -5}}"\n'
    traced.mkdir()
    (traced / "srun").write_text(srun)
    (traced / "srun").chmod(0o755)
    cluster.job(nodes=2, gpus_per_node=1, command=python(SURVEY), setup=[f"PATH={traced}:$PATH"])
    cluster.submit("--wait")
    for node in cluster.node_names:
        seen = contacted((cluster.folder / f"trace.{node}").read_text())
        # The second of the lab's networks carries the stand-in cards' preflight.
        outside = {it for it in seen if it[0][:5] not in NETWORKS}
        # To learn its own address, Ray connects a UDP socket to these. That sends nothing.
        assert outside <= {("8.8.8.8", 53), ("2001:4860:4860::8888", 53)}
