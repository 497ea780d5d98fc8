"""When `rdma: require` ends a job for lack of evidence, and when it must not."""

import json
import os
import queue
import threading
from dataclasses import replace

import pytest

from rdma_launch.agent.evidence import the_programs
from rdma_launch.fabric.queue_pairs import QueuePair, mark_thread_as_the_kits
from rdma_launch.nccl import RankLog
from rdma_launch.protocol import Event, Looked, Metrics
from rdma_launch.supervisor.proof import Proof, Requirement
from rdma_launch.supervisor.transport import Transport
from support.nccl import rank_log

PLANNED = Transport("unknown", "not seen")
EFA = ["host:7:8 [0] NCCL INFO NET/OFI Selected provider is efa, fabric is efa-direct", *rank_log("Libfabric")]
ONE_NVLINK_DOMAIN = [line.replace("MNNVL 0", "MNNVL 1") for line in rank_log("IB", nodes=1)]


class Job:
    def __init__(self, policy="require", nodes=("n1", "n2")):
        self.proof, self.nodes, self.asked = Proof(), nodes, 0
        self.requirement = Requirement(policy, nodes, self.proof, self._ask)

    def _ask(self):
        self.asked += 1

    def logs(self, *steps, key="critic/score/mean"):
        for step in steps:
            line = json.dumps({"step": step, "data": {key: 0.5}})
            self.requirement.on_event(Event(Metrics(line.encode()), "n1"))
        return self

    def nccl_says(self, lines):
        log = RankLog()
        for line in lines:
            log.read(line)
        self.proof.add_rank("n2", "log", log.summary())

    def answers(self, *nodes, **sight):
        for node in nodes or self.nodes:
            self.requirement.on_event(Event(replace(Looked(sees_nccl=True, sees_queue_pairs=True), **sight), node))
        return self.requirement.unproven()


def test_a_job_with_no_evidence_ends_only_when_every_node_has_looked_again():
    job = Job().logs(1)
    assert job.asked == 0
    assert job.logs(2, 3).asked == 1 and job.requirement.unproven() is None and job.answers("n1") is None
    outcome = job.answers("n2")
    assert (outcome.state, outcome.cause, outcome.transient) == ("failed", "rdma-unproven", False)
    assert all(words in outcome.reason for words in ("second step", "no NCCL log", "no queue pair", "weight sync"))


@pytest.mark.parametrize(("lines", "used"), [(rank_log("IB"), "rdma"), (EFA, "rdma"), (ONE_NVLINK_DOMAIN, "none")])
def test_evidence_that_was_only_late_saves_the_job(lines, used):
    job = Job().logs(1, 2)
    job.nccl_says(lines)
    assert job.answers() is None and job.proof.transport(PLANNED).used == used


def test_the_nodes_are_not_troubled_once_there_is_evidence():
    job = Job()
    job.nccl_says(rank_log("IB"))
    assert job.logs(1, 2, 3).asked == 0


def test_nccl_within_a_node_is_no_evidence():
    job = Job()
    job.nccl_says(rank_log("IB", nodes=1))
    assert job.logs(1, 2).answers().cause == "rdma-unproven"


def test_an_unknown_network_is_named_and_its_queue_pairs_speak_for_it():
    job = Job()
    job.nccl_says(rank_log("Novel"))
    assert "cannot judge (Novel)" in job.logs(1, 2).answers().reason
    job.proof.add_queue_pairs("n1", [("a:1", 17, 20)])
    job.proof.add_queue_pairs("n2", [("a:1", 20, 17)])
    assert job.answers() is None and job.proof.transport(PLANNED).used == "rdma"


def test_what_a_node_cannot_see_is_named():
    job = Job().logs(1, 2)
    job.answers("n1", sees_nccl=False)
    outcome = job.answers("n2", sees_queue_pairs=False)
    assert "hide its log on n1" in outcome.reason and "lists no queue pairs on n2" in outcome.reason
    assert outcome.fix.startswith("Remove NCCL_DEBUG")


@pytest.mark.parametrize("job", [Job("prefer"), Job("off"), Job(nodes=["n1"])], ids=["prefer", "off", "one node"])
def test_other_jobs_need_no_evidence(job):
    assert job.logs(1).requirement.doubt() is None
    assert job.logs(2, 3).answers() is None and job.asked == 0


def test_only_this_attempts_own_training_steps_count_and_each_once():
    job = Job().logs(40, key="val-core/acc").logs(41, 41)
    assert job.answers() is None and "ended after one step" in job.requirement.doubt()
    assert job.logs(42).answers().cause == "rdma-unproven" and job.requirement.doubt() is None


def test_the_kits_own_queue_pairs_are_not_the_programs(monkeypatch):
    threads, done = queue.SimpleQueue(), threading.Event()

    def own():
        mark_thread_as_the_kits()
        threads.put(threading.get_native_id())
        done.wait()

    threading.Thread(target=own, daemon=True).start()
    kit, program = threads.get(), threading.get_native_id()
    owners = [(program, program), (program, 0), (kit, 0), (program, kit), (1, 1)]
    pairs = [QueuePair("a:1", number, 90, *it) for number, it in enumerate(owners)]
    # An agent is the parent of its job's processes.
    monkeypatch.setattr(os, "getpid", os.getppid)
    try:
        assert the_programs(pairs) == pairs[:2]
    finally:
        done.set()
