import pytest

from rdma_launch.run.checkpoints import Checkpoints


def make(path, steps, tracker):
    checkpoints = Checkpoints(path)
    for step in steps:
        (checkpoints.folder(step) / "actor").mkdir(parents=True)
    (path / "notes").mkdir()
    if tracker is not None:
        checkpoints.tracker.write_text(tracker)
    return checkpoints


@pytest.mark.parametrize(
    ("steps", "tracker", "left"),
    [([2, 10, 20], "10", [2, 10]), ([10], None, []), ([10, 20], "", [10, 20]), ([10], "20", [10]), ([], "10", [])],
)
def test_only_a_whole_checkpoint_is_left_to_resume(tmp_path, steps, tracker, left):
    checkpoints = make(tmp_path, steps, tracker)
    checkpoints.tidy()
    assert checkpoints.steps() == left and (tmp_path / "notes").exists()
    assert checkpoints.tracker.read_text() == str(left[-1]) if left else not checkpoints.tracker.exists()


def test_one_that_is_being_written_does_not_count_among_those_kept(tmp_path):
    checkpoints = make(tmp_path, [2, 9, 10, 20], "10")
    checkpoints.keep_newest(2)
    assert checkpoints.steps() == [9, 10, 20]
