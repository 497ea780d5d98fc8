import contextlib
import os
import re

import pytest

from labkit.lab import Lab
from labkit.layout import Layout
from support.launcher import Launcher, wait_for


class Cluster(Launcher):
    """The launcher on the lab's login host."""

    def __init__(self, lab, folder):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        super().__init__(folder, lab.command([], cwd=folder), env)
        self.lab = lab
        self.node_names = Layout.load(lab.folder).node_names

    def on(self, host, *command):
        return self.lab.run(*command, host=host, cwd=self.folder)

    def slurm_job(self, run):
        shown = self.on("login", "scontrol", "show", "job", run.submission["job_id"])
        return dict(re.findall(r"(\w+)=(\S*)", shown))

    def wait_for_slurm(self, run):
        wait_for(lambda: self.slurm_job(run)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"))
        return self.slurm_job(run)

    def wait_for_run(self, run):
        """Through all of its attempts and jobs."""
        wait_for(lambda: run.ended and not run.record["interrupted"], timeout=240)
        return run.record

    def break_card(self, node, fault):
        self.on(node, "sh", "-c", f"echo {fault} > /sys/class/infiniband/mlx5_1/fault")

    def assert_nothing_left(self):
        try:
            wait_for(lambda: not self.lab.job_processes(), timeout=40)
        finally:
            assert self.lab.job_processes() == {}
        for node in self.node_names:
            assert self.lab.job_files(node) == []


@pytest.fixture(scope="session")
def shared_labs():
    """The lab that this process's tests share, once one of them has asked for it."""
    labs = []
    yield labs
    for lab in labs:
        lab.down()


@pytest.fixture
def cluster(request, shared_labs, tmp_path):
    """Two nodes, each with 8 CPUs, 16 GiB, two stand-in GPUs and two stand-in InfiniBand ports.

    A test that breaks nothing, and counts on no job id, may take the mark `shared_lab` to save the lab's start.
    """
    shared = request.node.get_closest_marker("shared_lab")
    lab = shared_labs.pop() if shared and shared_labs else Lab.started(nodes=2, gpus=2, hcas=2)
    try:
        yield Cluster(lab, tmp_path)
    finally:
        # A lab in which a job is left would fail the next test too.
        if shared and lab.is_idle():
            shared_labs.append(lab)
        else:
            lab.down()


@pytest.fixture
def cluster_of_three(tmp_path):
    with Lab.temporary(nodes=3, gpus=2, hcas=2) as lab:
        yield Cluster(lab, tmp_path)


@pytest.fixture
def cluster_of(tmp_path):
    """Makes one with so many nodes and, unless it is asked for them, no GPUs and no ports."""
    with contextlib.ExitStack() as labs:
        yield lambda nodes, gpus=0, **more: Cluster(
            labs.enter_context(Lab.temporary(nodes=nodes, gpus=gpus, **more)), tmp_path
        )
