"""The preflight on real Slurm, over stand-in cards."""

import pytest

from support.launcher import python
from support.nccl import RETRIES_USED_UP, logging_program, rank_log

pytestmark = pytest.mark.slurm

SHOW = python("import json, os; print('RESULT', json.dumps(dict(os.environ)))")


def test_a_sound_fabric_passes_and_only_evidence_makes_it_rdma(cluster_of_three):
    cluster = cluster_of_three
    cluster.job(nodes=3, runner="none", rdma="require", command=["hostname"])
    record = cluster.submit("--wait").record
    assert {"passed": True, "links": 6}.items() <= record["attempts"][0]["preflight"].items()
    assert record["transport"]["used"] == "unknown"
    cluster.job(nodes=3, runner="none", rdma="require", command=logging_program(rank_log("IB")))
    run = cluster.submit("--wait", name="nccl")
    assert run.record["transport"]["used"] == "rdma" and run.nodes["n3"]["proof"]["hcas"] == ["mlx5_1:1"]
    assert "without GPUDirect" in run.job_log


@pytest.mark.parametrize(
    ("fault", "words", "cause"),
    [
        ("cut", "n2 mlx5_1:1: RDMA fails with both of its neighbours", "fabric-loss-or-routing"),
        ("small-mtu", "full-sized ones do not", "fabric-loss-or-routing"),
        ("hang", "n2: its RDMA driver does not answer", "link-down"),
        ("crash", "n2: the RDMA exchange exited with code 139", "rdma-userspace-missing"),
    ],
)
def test_require_stops_before_the_program_and_names_the_node(cluster_of_three, fault, words, cause):
    cluster = cluster_of_three
    cluster.break_card("n2", fault)
    cluster.job(nodes=3, runner="none", rdma="require", command=["touch", "ran"], timeouts={"preflight": 3})
    record = cluster.submit("--wait", expect=1).record
    assert words in record["reason"] and (record["cause"], record["attempts"][0]["blamed"]) == (cause, ["n2"])
    assert not (cluster.folder / "ran").exists()
    cluster.assert_nothing_left()


def test_prefer_moves_every_node_to_tcp_whatever_the_job_states(cluster):
    cluster.break_card("n2", "deaf")
    env = {"NCCL_NET": "IBext_v8", "UCX_TLS": "rc", "UCX_NET_DEVICES": "mlx5_0:1"}
    cluster.job(nodes=2, runner="none", command=SHOW, env=env, timeouts={"preflight": 3})
    run = cluster.submit("--wait")
    tcp = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "UCX_TLS": "tcp,self,sm", "UCX_NET_DEVICES": "eth0"}
    assert all(tcp.items() <= run.printed(node).items() for node in cluster.node_names)
    assert "tcp (asked: prefer): n2 mlx5_1:1: receives no RDMA from n1" in cluster("status", "run").stdout


def test_a_slow_rail_fails_require_and_warns_under_prefer(cluster):
    cluster.on("n2", "sed", "-i", "s/400/100/", *(f"/sys/class/infiniband/mlx5_{n}/ports/1/rate" for n in "01"))
    cluster.job(nodes=2, runner="none", command=SHOW)
    run = cluster.submit("--wait")
    assert run.printed("n2")["NCCL_IB_DISABLE"] == "0" and "warning: n2: mlx5_1:1: link is 100 Gb/s" in run.job_log
    assert "n2: mlx5_1:1" in cluster.submit("--wait", "--set=rdma=require", name="strict", expect=1).record["reason"]


@pytest.mark.shared_lab
def test_where_nccls_log_is_hidden_nccl_itself_must_refuse_sockets(cluster):
    cluster.job(nodes=2, runner="none", command=SHOW, rdma="require", env={"NCCL_DEBUG": "WARN"})
    assert {"NCCL_DEBUG": "WARN", "NCCL_NET": "IB"}.items() <= cluster.submit("--wait").printed("n1").items()


@pytest.mark.shared_lab
def test_where_no_queue_pair_could_prove_rdma_nccls_log_cannot_be_hidden(cluster):
    env = {"NCCL_NET": "AWS Libfabric", "NCCL_DEBUG": "WARN"}
    cluster.job(nodes=2, runner="none", command=SHOW, rdma="require", env=env)
    run = cluster.submit("--wait")
    assert {**env, "NCCL_DEBUG": "INFO"}.items() <= run.printed("n1").items() and "writes it at INFO" in run.job_log


TWO_STEPS = """
import json
if os.environ["RDMA_LAUNCH_NODE_RANK"] == "0":
    steps = [json.dumps({"step": step, "data": {"critic/score/mean": 0.5}}) for step in (1, 2)]
    print(*steps, sep="\\n", file=open(os.environ["VERL_FILE_LOGGER_PATH"], "a"), flush=True)
"""


@pytest.mark.shared_lab
@pytest.mark.parametrize("then", ["", "time.sleep(600)"], ids=["ends", "goes-on"])
def test_require_fails_a_job_that_trains_with_no_evidence(cluster, then):
    program = logging_program(rank_log("IB", nodes=1), TWO_STEPS + then)
    cluster.job(nodes=2, runner="none", rdma="require", retries=1, command=program)
    record = cluster.submit("--wait", expect=1).record
    assert [attempt["cause"] for attempt in record["attempts"]] == ["rdma-unproven"]
    assert "no NCCL log shows a communicator that spans nodes" in record["reason"] and "prefer" in record["fix"]
    assert cluster.json("diagnose", "run")["findings"][0]["cause"] == "rdma-unproven"


@pytest.mark.shared_lab
def test_require_waits_for_evidence_that_the_nodes_have_not_yet_read(cluster):
    """A log of the user's own naming is searched for once a second, so the steps are heard of first."""
    until_proven = "while 'transport rdma' not in open('run/job.log').read(): time.sleep(0.1)"
    program = logging_program(rank_log("IB"), TWO_STEPS + until_proven)
    program[2] = f"import time; time.sleep(0.3)\n{program[2]}"
    cluster.job(nodes=2, runner="none", rdma="require", command=program, env={"NCCL_DEBUG_FILE": "%p.log"})
    run = cluster.submit("--wait")
    assert run.record["transport"]["used"] == "rdma" and len(run.metrics) == 2


def test_a_fabric_fault_leads_to_a_new_job_without_that_node(cluster_of_three):
    cluster = cluster_of_three
    cluster.break_card("n2", "deaf")
    setup = ['export TIMES="x$TIMES"']
    keys = {"rdma": "require", "retries": 1, "setup": setup, "timeouts": {"preflight": 3}}
    cluster.job(nodes=2, runner="none", command=SHOW, **keys)
    run = cluster.submit("--wait", env={"SECRET": "a 'b'\n$c"})
    assert [(it["job_id"], sorted(it["nodes"])) for it in run.record["attempts"]] == [("1", []), ("2", ["n1", "n3"])]
    assert {"TIMES": "x", "SECRET": "a 'b'\n$c", "SLURM_JOB_ID": "2"}.items() <= run.printed("n3", attempt=2).items()
    assert cluster.json("status", "1")["recovery"]["excluded_nodes"] == ["n2"]


@pytest.mark.shared_lab
def test_rdma_errors_that_come_back_lead_to_a_tcp_attempt(cluster):
    program = logging_program([f"a {RETRIES_USED_UP}"], "sys.exit(os.environ.get('NCCL_NET') != 'Socket')")
    cluster.job(nodes=2, runner="none", command=program, retries=5)
    record = cluster.submit("--wait").record
    assert [it["transport"]["used"] for it in record["attempts"]] == ["unknown", "unknown", "tcp"]
    assert "status=12" in record["transport"]["reason"]
