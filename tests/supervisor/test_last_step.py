"""`completed` means that the trainer reached its last step."""

import pytest

from rdma_launch.protocol import Refused, Steps
from rdma_launch.supervisor.failure import LastStep
from rdma_launch.supervisor.outcome import CANCELLED, COMPLETED, Outcome


def judged(attempt, after, reached, last, outcome=COMPLETED):
    steps = LastStep(attempt)
    steps.expect(last and Steps(after, last))
    steps.reached(reached)
    return steps.judge(outcome)


@pytest.mark.parametrize(
    ("attempt", "after", "reached", "last", "reason"),
    [
        (1, 0, 8, 8, None),
        (2, 4, 8, 8, None),
        (2, 8, 0, 8, None),
        (1, 0, 3, None, None),
        (1, 0, 7, 8, "the trainer exited with code 0 after step 7 of 8"),
        (2, 4, 0, 8, "the trainer exited with code 0 after step 4 of 8"),
        (2, 8, 0, 6, "nothing was trained: the checkpoint is of step 8, and the job ends with step 6"),
        (1, 8, 0, 8, "nothing was trained: the checkpoint is of step 8, and the job ends with step 8"),
    ],
)
def test_an_exit_with_0(attempt, after, reached, last, reason):
    outcome = judged(attempt, after, reached, last)
    assert (outcome.state, outcome.reason, outcome.transient) == ("failed" if reason else "completed", reason, False)


def test_another_ending_stands():
    assert judged(1, 0, 3, 8, CANCELLED) is CANCELLED


def test_the_plug_ins_refusal_takes_the_place_of_its_traceback():
    steps = LastStep(1)
    steps.on_event(Refused("too few epochs", "Raise them."))
    outcome = steps.judge(Outcome.failed("the program exited with code 1", "See `logs`.", cause="program-error"))
    assert (outcome.reason, outcome.fix, outcome.cause) == ("too few epochs", "Raise them.", "bad-config")
    assert steps.judge(CANCELLED) is CANCELLED
