import pytest

from rdma_launch.run.checkpoints import Checkpoints
from rdma_launch.supervisor import checkpoint_watch
from rdma_launch.supervisor.checkpoint_watch import CheckpointWatch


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
