"""torchrun, tokens and proxies on real Slurm."""

import hashlib

import pytest

from support.launcher import python
from support.nccl import logging_program, rank_log
from support.tokens import files_holding

pytestmark = pytest.mark.slurm

ALL_REDUCE = """
import json, os, sys, torch, torch.distributed as group
group.init_process_group("gloo")
total = torch.tensor(group.get_rank() + 1)
group.all_reduce(total)
if os.environ["LOCAL_RANK"] == "0":
    print("RESULT", json.dumps({**os.environ, "sum": int(total), "arguments": sys.argv[1:]}))
group.destroy_process_group()
"""


@pytest.mark.shared_lab
def test_an_all_reduce_on_two_nodes_gives_the_right_sum(cluster):
    (cluster.folder / "reduce.py").write_text(ALL_REDUCE)
    arguments = ["--", "--n", "-m", "a b"]
    keys = {"rdma": "require", "interface": "eth1", "command": ["reduce.py", *arguments]}
    cluster.job(nodes=2, gpus_per_node=2, runner="torchrun", **keys)
    run = cluster.submit("--wait")
    expected = {
        "sum": 1 + 2 + 3 + 4,
        "arguments": arguments,
        "MASTER_ADDR": "10.78.0.11",
        "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1",
        "OMP_NUM_THREADS": "4",
    }
    for node, rank in (("n1", "0"), ("n2", "2")):
        assert {**expected, "RANK": rank}.items() <= run.printed(node).items()
    assert run.record["attempts"][0]["preflight"]["passed"]
    cluster.assert_nothing_left()


@pytest.mark.shared_lab
def test_the_ranks_give_the_proof_and_the_exit_code(cluster):
    both_have_logged = "import time; open('rank' + os.environ['RANK'], 'w')\n"
    both_have_logged += "while not all(map(os.path.exists, ['rank0', 'rank1'])): time.sleep(0.1)\n"
    program = logging_program(rank_log("IB"), both_have_logged + "sys.exit(7 * int(os.environ['RANK']))")
    cluster.job(nodes=2, runner="torchrun", rdma="require", command=program)
    record = cluster.submit("--wait", expect=7).record
    assert (record["transport"]["used"], record["reason"][:3]) == ("rdma", "n2:")


def test_tokens_reach_a_resubmitted_job_and_are_stored_nowhere_and_nodes_need_no_proxy(cluster_of_three):
    cluster = cluster_of_three
    cluster.break_card("n2", "deaf")
    tokens = {"WANDB_API_KEY": "wandb-from-the-shell", "HF_TOKEN": "hf_from_the_file", "A_PASSWORD": "a,b $c"}
    program = f"""
import hashlib, json, os, urllib.request
digests = [hashlib.sha256(os.environ[name].encode()).hexdigest() for name in {list(tokens)}]
hosts = ["n1", "n3", "10.78.0.11", "10.78.0.13", "localhost", "inside.example", "n2", "outside.example"]
print("RESULT", json.dumps([digests, [host for host in hosts if not urllib.request.proxy_bypass(host)]]))
"""
    env = {"HF_TOKEN": tokens["HF_TOKEN"], "A_PASSWORD": tokens["A_PASSWORD"], "https_proxy": "http://127.0.0.1:9"}
    keys = {"rdma": "require", "retries": 1, "setup": ["true"], "timeouts": {"preflight": 2}, "interface": "eth1"}
    cluster.job(nodes=2, runner="none", command=python(program), env=env, **keys)
    shell = {"WANDB_API_KEY": tokens["WANDB_API_KEY"], "HF_TOKEN": "other", "NO_PROXY": "inside.example"}
    # Each job starts from a clean environment.
    run = cluster.submit("--wait", "--set=sbatch.export=PATH,SLURM_CONF,NO_PROXY", env=shell)
    digests = [hashlib.sha256(token.encode()).hexdigest() for token in tokens.values()]
    assert run.submission["job_id"] == "2" and run.printed("n3", attempt=2) == [digests, ["n2", "outside.example"]]
    shown = cluster.on("login", "sh", "-c", "scontrol -d show job; scontrol write batch_script 2 -")
    for token in tokens.values():
        assert token not in shown and files_holding(token, run.path) == []
