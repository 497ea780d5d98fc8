"""A run has one job, and its state is true, when Slurm or the user does the unexpected."""

import shutil

import pytest

from support.launcher import wait_for

pytestmark = pytest.mark.slurm

WAITS = 'echo started; echo "$SLURM_JOB_ID" >> writers; until [ -e go ]; do sleep 0.1; done'
TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"


def waiting_job(cluster, script=WAITS, **keys):
    cluster.job(runner="none", command=["sh", "-c", script], cpus_per_node=1, memory="1G", **keys)


def sbatch_that(cluster, does):
    """Returns the environment of a shell in which a wrapper stands before Slurm's sbatch, which is `$real`."""
    wrapper = cluster.folder / "wrapper/sbatch"
    wrapper.parent.mkdir(exist_ok=True)
    passes_tests_on = 'case "$*" in *--test-only*) exec "$real" "$@";; esac'
    wrapper.write_text(f"#!/bin/bash\nreal=$(PATH=${{PATH#*:}} command -v sbatch)\n{passes_tests_on}\n{does}\n")
    wrapper.chmod(0o755)
    return {"PATH": f"{wrapper.parent}:{cluster.env['PATH']}"}


def queued(cluster):
    return cluster.on("login", "squeue", "--noheader", "--format=%i").split()


def test_a_job_id_means_nothing_on_another_cluster_or_after_a_reset(cluster_of):
    first, second = cluster_of(1), cluster_of(1)
    waiting_job(first)
    runs = [first.submit(name=name) for name in ("a", "b")]
    for run in runs:
        run.wait_for_output("started")
    assert second.on("login", "sbatch", "--parsable", "--output=/dev/null", "--mem=1G", "--wrap=sleep 600") == "1\n"
    status = second.json("status", "a")
    assert status["state"] == "running" and "another cluster" in status["warning"]
    assert "may still be in the queue" in second("resume", "a", expect=1).stderr
    assert "Cancel it there" in second("cancel", "a", expect=1).stderr
    first.lab.crash("n1")
    assert "had already ended as failed" in second("cancel", "a").stdout
    assert second.on("login", "squeue", "--noheader", "--format=%i %T") == "1 RUNNING\n"
    (first.folder / "go").touch()
    assert second.json("resume", "b", "--wait")["state"] == "completed"
    assert [attempt["job_id"] for attempt in runs[1].record["attempts"]] == ["2", "2"]


@pytest.mark.shared_lab
def test_a_job_is_found_when_sbatchs_answer_is_lost_or_nobody_waits_for_it(cluster):
    waiting_job(cluster, sbatch={"hold": True})
    run = cluster.submit(env=sbatch_that(cluster, f'"$real" "$@" >/dev/null; {TIMED_OUT}'))
    assert queued(cluster) == [run.submission["job_id"]]
    cluster("cancel", "run")

    cut_off = sbatch_that(cluster, '"$real" "$@" >/dev/null; kill -KILL $PPID')
    cluster.prefix = [*cluster.prefix, "sh", "-c", '"$@"; exit $?', "-"]
    cluster.submit(name="cut", env=cut_off, expect=137)
    (job_id,) = queued(cluster)
    listed = {it["run_dir"].rpartition("/")[2]: (it["job_id"], it["state"]) for it in cluster.json("status")["runs"]}
    assert listed["cut"] == (job_id, "pending")
    assert "is pending" in cluster("resume", "cut", expect=1).stderr
    assert cluster.json("cancel", "cut")["state"] == "cancelled" and queued(cluster) == []


@pytest.mark.shared_lab
def test_a_job_that_slurm_takes_late_leaves_the_run_to_its_successor(cluster):
    waiting_job(cluster)
    late = sbatch_that(cluster, f"""printf '%q ' "$real" "$@" > late.sh; {TIMED_OUT}""")
    assert "Slurm may still take the job" in cluster("submit", "job.yaml", "--run-dir=run", env=late, expect=1).stderr
    assert "Slurm does not have the job" in cluster.json("status", "run")["reason"]
    job_id, run = cluster.json("resume", "run")["job_id"], cluster.run()
    run.wait_for_output("started")
    cluster.on("login", "bash", "late.sh")
    wait_for(lambda: "another job has taken it over" in run.job_log)
    cluster.on("login", "sbatch", "run/job.sbatch")
    wait_for(lambda: f"job {job_id} has the run" in run.job_log)
    (cluster.folder / "go").touch()
    assert cluster.wait_for_run(run)["state"] == "completed" and len(run.record["attempts"]) == 1
    assert (cluster.folder / "writers").read_text().split() == [job_id]


@pytest.mark.shared_lab
def test_a_job_is_still_ours_where_a_wrapper_hands_slurm_a_copy_of_its_script(cluster):
    waiting_job(cluster, sbatch={"hold": True})
    cluster.submit(name="100% run", env=sbatch_that(cluster, 'exec "$real" "${@:1:$#-1}" < "${!#}"'))
    assert cluster.json("status", "100% run")["state"] == "pending"
    assert cluster.json("cancel", "100% run")["state"] == "cancelled" and queued(cluster) == []


@pytest.mark.shared_lab
def test_a_live_run_stays_whole_when_it_is_renamed_and_its_copy_is_not_it(cluster):
    saves = 'mkdir -p "$RDMA_LAUNCH_CHECKPOINT_DIR"; touch "$RDMA_LAUNCH_CHECKPOINT_DIR/model"; echo done'
    waiting_job(cluster, f"{WAITS}; {saves}")
    old = cluster.submit(name="old")
    old.wait_for_output("started")
    shutil.copytree(old.path, cluster.folder / "copy")
    assert "had already ended" in cluster("cancel", "copy").stdout
    new = cluster.run(old.path.rename(cluster.folder / "new").name)
    (cluster.folder / "go").touch()
    assert cluster.wait_for_run(new)["state"] == "completed" and new.output() == "started\ndone\n"
    cluster.wait_for_slurm(new)
    assert (new.path / "checkpoints/model").exists() and not old.path.is_symlink() and not old.path.exists()
    assert cluster.json("status", new.submission["job_id"])["run_dir"] in (str(new.path), str(cluster.folder / "copy"))


@pytest.mark.shared_lab
def test_a_set_up_that_replaces_the_script_has_not_completed(cluster):
    (cluster.folder / "env.sh").write_text("exec true\n")
    waiting_job(cluster, setup=["source env.sh"])
    status = cluster.json("submit", "job.yaml", "--wait", expect=1)
    assert (status["state"], status["slurm_state"]) == ("failed", "COMPLETED") and "`exec`" in status["fix"]


def test_a_program_that_exits_with_0_on_slurms_signal_has_not_completed(cluster):
    config = cluster.lab.folder / "slurm.conf"
    config.write_text(config.read_text().replace("proctrack/pgid", "proctrack/linuxproc"))
    cluster.on("login", "scontrol", "reconfigure")
    script = '[ "$RDMA_LAUNCH_ATTEMPT" = 2 ] && exit; trap "exit 0" TERM; echo started; sleep 600 & wait'
    cluster.job(nodes=2, runner="none", command=["sh", "-c", script], retries=1, partition="lenient")
    run = cluster.submit()
    for node in ("n1", "n2"):
        run.wait_for_output("started", node)
    cluster.on("login", "sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert cluster.wait_for_run(run)["state"] == "completed"
    assert [attempt["reason"] for attempt in run.record["attempts"]] == ["Slurm preempted the job", None]
