import time
from unittest.mock import Mock

import pytest

from rdma_launch.run.checkpoints import Checkpoints
from rdma_launch.run.plan import Plan
from rdma_launch.supervisor import checkpoint_watch
from rdma_launch.supervisor.checkpoint_watch import CheckpointWatch
from rdma_launch.supervisor.findings import Findings
from rdma_launch.supervisor.pace import Pace


@pytest.mark.parametrize(("prunes", "left"), [(True, [10, 13, 20]), (False, [5, 10, 13, 20])])
def test_a_step_that_the_tracker_never_named_does_not_count_as_kept(tmp_path, monkeypatch, prunes, left):
    monkeypatch.setattr(checkpoint_watch, "in_background", lambda work, *arguments: work(*arguments))
    checkpoints = Checkpoints(tmp_path)
    for step in (5, 10, 13):
        checkpoints.folder(step).mkdir()
    checkpoints.tracker.write_text("10")
    watch = CheckpointWatch(tmp_path, resumes=True, prunes=prunes)
    assert (watch.take_resumed(), watch.take_resumed(), watch.newly_saved()) == (10, None, None)
    checkpoints.folder(20).mkdir()
    checkpoints.tracker.write_text("")
    assert watch.newly_saved() is None
    checkpoints.tracker.write_text("20")
    assert (watch.newly_saved(), watch.newly_saved()) == (20, None)
    assert checkpoints.steps() == left


@pytest.mark.parametrize(("changed", "stalled_for"), [({}, 7200), ({"trainer.logger": None}, None)])
def test_a_program_that_may_show_no_step_is_not_ended_for_that(monkeypatch, changed, stalled_for):
    plan = Plan("a", "/run", "/", [], verl=True)
    pace = Pace(plan)
    fitted = {"changed": changed, "checkpoints": None, "on_v1": None}
    Findings(Mock(), pace, plan).take_in({"kind": "news", "fitted": fitted})
    later = time.monotonic() + 8000
    monkeypatch.setattr("rdma_launch.supervisor.pace.time", Mock(monotonic=lambda: later))
    assert pace.stalled_for(last_output=later) == stalled_for
