"""Runs that a release left on Slurm resume there."""

import pytest

from support.released import each_release, unpack_to_resume

pytestmark = [pytest.mark.slurm, each_release]


def test_a_failed_run_a_sweeps_point_and_a_cancelled_run_resume(release, cluster_of_three):
    cluster = cluster_of_three
    unpack_to_resume(release, cluster.folder)
    # A cluster gives no job id twice, and the stored runs have had the first few.
    for _ in range(10):
        cluster.on("login", "sbatch", "--hold", "--wrap=true")
    cluster.on("login", "scancel", "--state=PENDING")

    run = cluster.run("runs/slurm-failed")
    cluster("resume", "1", "--wait")
    history = [(it["job_id"], it["cause"]) for it in run.record["attempts"]]
    assert history == [("1", "gpu-hardware-fault"), ("2", "cuda-oom"), ("11", None)]
    # It still avoids the node that it blamed, and keeps the site file that it was given: 2 CPUs for a GPU.
    assert {name: node["cpus"] for name, node in run.nodes.items()} == {"n1": 2, "n3": 2}
    assert run.output("n3", attempt=3) == "counted 3\ncounted 4\n"

    cluster("resume", "3_1", "--wait")
    assert cluster.json("status", "runs/slurm-sweep")["counts"] == {"completed": 2}
    cluster("resume", "runs/slurm-cancelled", "--set=sbatch.hold=false", "--wait")
    assert cluster.run("runs/slurm-cancelled").output().count("counted") == 4
    cluster.assert_nothing_left()
