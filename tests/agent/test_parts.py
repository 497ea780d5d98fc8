import os
import socket
import stat
from pathlib import Path

import pytest

from rdma_launch.agent import resources
from rdma_launch.agent.environment import job_environment
from rdma_launch.agent.resources import MIB, Grant, read_grant
from rdma_launch.agent.scratch import LONGEST_RAY_PATH, Scratch, unsuitable
from rdma_launch.errors import LaunchError
from rdma_launch.plan import Plan

SCRATCH = Scratch(Path("/scratch"))


def plan(**fields):
    return Plan(name="x", run_dir="/run", workdir="/work", command=["a"], **fields)


def test_port_blocks_never_overlap_and_lie_below_the_ephemeral_range():
    blocks = [resources.reserve_ports(workers) for workers in (0, 230, 900) * 4]
    used = [port for block in blocks for port in [*map(block.of, resources.SERVICES), *block.workers]]
    assert len(used) == len(set(used))
    assert min(used) > 1024 and max(used) < 32768
    assert len(blocks[2].workers) >= 900
    for block in blocks:
        block.release()


def test_a_block_with_a_busy_port_is_passed_over(monkeypatch):
    block = resources.reserve_ports(0)
    block.release()
    monkeypatch.setattr(resources, "FIRST_PORT", block.first)
    monkeypatch.setattr(resources, "_first_ephemeral_port", lambda: block.last + 1)
    with socket.create_server(("127.0.0.1", block.of("gcs"))), pytest.raises(LaunchError, match="no block"):
        resources.reserve_ports(0)
    assert resources.reserve_ports(0).first == block.first


@pytest.mark.parametrize("tmpdir", ["/tmp/" + "long" * 20, "/absent"])
def test_scratch_is_short_and_private_whatever_tmpdir_is(tmpdir):
    scratch = Scratch.create({"TMPDIR": tmpdir})
    mode = stat.S_IMODE(scratch.path.stat().st_mode)
    scratch.remove()
    assert len(str(scratch.ray)) <= LONGEST_RAY_PATH
    assert mode == 0o700


def test_network_and_noexec_mounts_are_avoided():
    mounts = "a / ext4 rw 0 0\nb /home nfs4 rw 0 0\nc /home/x xfs rw 0 0\nd /tmp tmpfs rw,noexec 0 0"
    folders = ["/var/tmp", "/home/me", "/home/x/tmp", "/homely", "/tmp"]
    assert [unsuitable(folder, mounts) for folder in folders] == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("variable", "mib"), [("SLURM_MEM_PER_NODE", 100), ("SLURM_MEM_PER_CPU", 300), ("SLURM_MEM_PER_GPU", 200)]
)
def test_the_grant_is_slurms(variable, mib):
    environ = {"SLURM_CPUS_ON_NODE": "3", variable: "100"}
    assert read_grant(plan(gpus_per_node=2), environ) == Grant(3, mib * MIB)


def test_a_local_run_ignores_an_outer_allocation():
    assert read_grant(plan(local=True), {"SLURM_CPUS_ON_NODE": "999"}).cpus == len(os.sched_getaffinity(0))


def test_the_environment_drops_what_would_break_the_job():
    inherited = {"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1", "RAY_AUTH_TOKEN": "old", "RAY_ADDRESS": "x"}
    env = job_environment(plan(), SCRATCH, {**inherited, "VLLM_CACHE_ROOT": "/mine"}, {}, {})
    assert env.keys() & inherited.keys() == {"CUDA_VISIBLE_DEVICES"}
    assert (env["TRITON_CACHE_DIR"], env["VLLM_CACHE_ROOT"]) == ("/scratch/cache/triton", "/mine")


def test_the_rollout_engines_get_this_nodes_address_and_no_rank():
    inherited, derived = {"VLLM_HOST_IP": "10.0.0.1", "RANK": "1"}, {"RDMA_LAUNCH_NODE_ADDRESS": "10.0.0.2"}
    env = job_environment(plan(), SCRATCH, inherited, derived, {})
    assert (env["VLLM_HOST_IP"], env["SGLANG_HOST_IP"], env.get("RANK")) == ("10.0.0.2", "10.0.0.2", None)


def test_the_plugin_joins_the_users_modules():
    stated = {"PYTHONPATH": "/mine", "VERL_USE_EXTERNAL_MODULES": "mine"}
    env = job_environment(plan(verl_plugin=True), SCRATCH, {}, {}, stated)
    assert env["PYTHONPATH"] == "/scratch/kit/rdma_launch/guard:/scratch/kit:/mine"
    assert env["VERL_USE_EXTERNAL_MODULES"] == "rdma_launch.verl_plugin.register,mine"
    assert job_environment(plan(), SCRATCH, {}, {}, stated)["PYTHONPATH"] == "/scratch/kit/rdma_launch/guard:/mine"
