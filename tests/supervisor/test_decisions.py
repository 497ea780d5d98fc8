from dataclasses import replace

import pytest

from rdma_launch.findings import Finding
from rdma_launch.protocol import Offer
from rdma_launch.supervisor.outcome import why_slurm_ended
from rdma_launch.supervisor.transport import decide

GOOD = Offer("10.0.0.1", "infiniband", {}, ports=1, usable_ports=1)
NO_RDMA = Finding("None.", "Load the driver.", severity="warning", id="no-rdma")
BARE = replace(GOOD, fabric="none", ports=0, findings=(NO_RDMA,))


@pytest.mark.parametrize(
    ("requested", "offers", "used", "reason"),
    [
        ("require", [BARE], "none", "one node"),
        ("off", [GOOD, GOOD], "tcp", "rdma: off"),
        ("require", [GOOD, GOOD], "unknown", "settings prove nothing"),
        ("prefer", [GOOD, BARE], "tcp", "n1: no RDMA device"),
        ("prefer", [BARE] * 8, "tcp", "n0, n1, n2, n3, n4 and 3 more: no RDMA device"),
        ("prefer", [GOOD, replace(GOOD, fabric="roce")], "tcp", "n0 on infiniband; n1 on roce"),
        ("prefer", [GOOD, replace(GOOD, switched_to_tcp="NCCL_NET=Socket")], "tcp", "n1: NCCL_NET=Socket is set"),
    ],
)
def test_one_decision_for_all_nodes(requested, offers, used, reason):
    transport = decide(requested, {f"n{n}": offer for n, offer in enumerate(offers)})
    assert (transport.used, transport.force_tcp) == (used, used == "tcp")
    assert reason in transport.reason


@pytest.mark.parametrize(
    ("cause", "state", "reason"),
    [
        ("", "cancelled", "cancelled"),
        (" DUE to SIGNAL Terminated", "cancelled", "cancelled"),
        (" DUE TO TIME LIMIT", "failed", "time limit"),
        (" DUE TO PREEMPTION", "failed", "preempted"),
        (" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS", "failed", "lost"),
        (" DUE TO JOB REQUEUE", "pending", "requeued"),
    ],
)
def test_why_slurm_ended_the_job(cause, state, reason):
    outcome = why_slurm_ended(
        f"a TIME LIMIT\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00{cause} ***"
    )
    assert outcome.state == state and reason in outcome.reason
