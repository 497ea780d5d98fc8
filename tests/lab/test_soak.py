"""Many launches, to bring out races that one launch would seldom meet."""

import pytest

from support.launcher import python

pytestmark = [pytest.mark.slurm, pytest.mark.soak, pytest.mark.timeout(3600)]


def test_ray_starts_20_times_in_a_row(cluster):
    cluster.job(nodes=2, command=python("import ray; ray.init(); assert len(ray.nodes()) == 2"))
    for number in range(20):
        cluster.submit("--wait", name=f"run{number}")
    cluster.assert_nothing_left()


def test_20_jobs_at_once(cluster):
    cluster.job(nodes=2, runner="none", command=["sleep", "3"])
    runs = [cluster.submit(name=f"run{number}") for number in range(20)]
    assert {run.wait()["state"] for run in runs} == {"completed"}
    cluster.assert_nothing_left()
