"""Real VERL goes on from the checkpoint that the user means, and none is lost on the way."""

import pytest

from rdma_launch.verl.checkpoints import Checkpoints

pytestmark = [pytest.mark.verl, pytest.mark.timeout(1500)]


def test_without_its_tracker_a_run_goes_back_where_it_is_told_and_then_on(offline):
    offline("init")
    sets = ["retries=1", "verl.trainer.save_freq=1", "verl.trainer.total_training_steps=4"]
    run = offline.submit("--local", *(f"--set={it}" for it in sets))
    checkpoints, superseded = Checkpoints(run.path / "checkpoints"), run.path / "superseded/before-attempt-2"
    checkpoints.tracker.unlink()
    assert checkpoints.whole() == [1, 2, 3, 4]
    left_behind = run.metrics[2:]

    keys = ["resume_mode=resume_path", f"resume_from_path={checkpoints.folder(2)}", "total_training_steps=3"]
    offline("resume", "run", *(f"--set=verl.trainer.{it}" for it in keys))
    assert [(it["step"], it["attempt"]) for it in run.metrics] == [(1, 1), (2, 1), (3, 2)]
    assert (checkpoints.whole(), Checkpoints(superseded).whole()) == ([1, 2, 3], [3, 4])
    assert offline.run(superseded).metrics == left_behind

    checkpoints.tracker.unlink()
    offline("resume", "run", "--set=verl.trainer.total_training_steps=4")
    assert [(it["step"], it["attempt"]) for it in run.metrics] == [(1, 1), (2, 1), (3, 2), (4, 3)]
    assert checkpoints.whole() == [1, 2, 3, 4]
