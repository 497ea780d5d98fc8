"""Real Slurm, with what other sites put in their shells and do to their jobs."""

import re
import time

import pytest

from support.launcher import python, wait_for

pytestmark = pytest.mark.slurm

SHOW = """
import json, os, subprocess
step = subprocess.check_output(["squeue", "--noheader", "--steps", "--format=%i %l"], text=True)
print("RESULT", json.dumps({**os.environ, "steps": step}))
"""
SHOW_GPUS = """
import json, os, subprocess
job = subprocess.getoutput("scontrol --details show job $SLURM_JOB_ID")
step = subprocess.check_output(["srun", "--immediate=5", "printenv", "CUDA_VISIBLE_DEVICES"], text=True)
print("RESULT", json.dumps({**os.environ, "job": job, "own step": step}))
"""


def test_a_shells_defaults_neither_stop_the_job_nor_shrink_it(cluster):
    for_srun = "SLURM_TIMELIMIT=1 SLURM_GRES=none SLURM_GPU_BIND=single:1 SLURM_STDOUTMODE=/dev/null SLURM_EXCLUSIVE=1"
    cluster.job(command=python(SHOW), runner="none", nodes=2, gpus_per_node=2, time="30", setup=[f"export {for_srun}"])
    shell = {"SBATCH_GRES": "gpu:1", "SBATCH_GPUS": "1", "SBATCH_SIGNAL": "B:USR1@1800", "SBATCH_CPUS_PER_GPU": "1"}
    clean = {"SBATCH_EXPORT": "PATH,SLURM_CONF", "HF_TOKEN": "hf_secret"}
    seen = cluster.submit("--wait", env={**shell, **clean}).printed("n2")
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["SLURM_CPUS_ON_NODE"], seen["HF_TOKEN"]) == ("0,1", "8", "hf_secret")
    assert "1.0 UNLIMITED" in seen["steps"]
    assert "hf_secret" not in cluster.on("login", "scontrol", "show", "job", "1")


def test_the_program_gets_the_gpus_that_are_far_from_its_cores(cluster_of):
    cluster = cluster_of(1, gpus=4, sockets=2)
    # Job 2 keeps the second socket, so later jobs have cores near GPUs 0 and 1 only.
    cluster.on("login", "sh", "-c", "for job in 1 2; do salloc --no-shell -c4 --mem=1G; done; scancel 1")
    cluster.job(command=python(SHOW_GPUS), runner="none", gpus_per_node=3, cpus_per_node=4, memory="1G")
    seen = cluster.submit("--wait").printed()
    assert re.search(r"CPU_IDs=0-3 .*IDX:0-2", seen["job"])
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["SLURM_GPUS_PER_NODE"], seen["own step"]) == ("0,1,2", "3", "0,1,2\n")
    assert "SLURM_GPUS_PER_SOCKET" not in seen
    submit = [*cluster.program, "submit", "job.yaml", "--run-dir=borrowed"]
    cluster.on("login", "salloc", "--gres=gpu:3", "-c4", "--mem=1G", *submit)
    seen = cluster.run("borrowed").printed()
    assert (seen["SLURM_JOB_ID"], seen["CUDA_VISIBLE_DEVICES"], seen["own step"]) == ("4", "0,1,2", "0,1,2\n")


@pytest.mark.soak
def test_a_suspended_job_goes_on(cluster):
    script = "while [ ! -e end ]; do echo running; sleep 0.2; done"
    cluster.job(command=["sh", "-c", script], runner="none", nodes=2, timeouts={"silence": 8, "stall": 8})
    run = cluster.submit()
    run.wait_for_output("running", "n2")
    cluster.on("login", "scontrol", "suspend", "1")
    assert "suspended" in cluster("status").stdout
    time.sleep(15)
    cluster.on("login", "scontrol", "resume", "1")
    printed = len(run.output("n2"))
    wait_for(lambda: len(run.output("n2")) > printed + 100 or run.ended)
    (cluster.folder / "end").touch()
    assert run.wait()["state"] == "completed", run.job_log
