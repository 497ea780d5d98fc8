"""Which checkpoints are whole, and what an attempt sets aside before it starts."""

import pytest

from rdma_launch.run.checkpoints import clear_the_way
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.record import new_record
from rdma_launch.verl.checkpoints import Checkpoints
from support.checkpoints import save, write_as_torch_does


@pytest.mark.parametrize(
    ("tracker", "left", "set_aside"),
    [
        ("6", [2, 4, 6], [8]),
        (None, [2, 4, 6], [8]),
        ("", [2, 4, 6], [8]),
        ("junk", [2, 4, 6], [8]),
        ("5", [2, 4, 6], [8]),
        ("99", [2, 4, 6], [8]),
        ("2", [2], [4, 6, 8]),
    ],
)
def test_an_attempt_deletes_nothing_whatever_the_tracker_says(tmp_path, tracker, left, set_aside):
    folder = RunFolder(tmp_path)
    for step in (2, 4, 6, 8):
        checkpoints = save(folder.checkpoints, step, ranks=2, tracked=False, cut_off=step == 8)
    (folder.checkpoints / "notes").mkdir()
    if tracker is not None:
        checkpoints.tracker.write_text(tracker)
    for _ in range(2):
        clear_the_way(folder, new_record("a", "prefer"), 2, of_verl=True)
    assert (checkpoints.steps(), checkpoints.named()) == (left, left[-1]) and (folder.checkpoints / "notes").exists()
    assert Checkpoints(folder.superseded(2)).steps() == set_aside


@pytest.mark.parametrize(
    "lost", ["data.pt", "actor/optim_world_size_2_rank_1.pt", "critic/model_world_size_2_rank_0.pt"]
)
@pytest.mark.parametrize("how", ["missing", "cut"])
def test_a_copy_that_lacks_a_part_is_not_whole(tmp_path, lost, how):
    checkpoints = save(tmp_path, 2, ranks=2, tracked=False)
    for rank in (0, 1):
        write_as_torch_does(checkpoints.folder(2) / f"critic/model_world_size_2_rank_{rank}.pt")
    assert checkpoints.whole() == [2]
    file = checkpoints.folder(2) / lost
    file.unlink() if how == "missing" else file.write_bytes(file.read_bytes()[:-30])
    assert checkpoints.whole() == []


@pytest.mark.parametrize("part", ["actor/dist_ckpt", "actor/model/dist_ckpt", "dist_ckpt"])
def test_megatrons_asynchronous_save_is_whole_once_it_has_its_index(tmp_path, part):
    checkpoints = Checkpoints(tmp_path)
    write_as_torch_does(checkpoints.folder(3) / part / "__0_0.distcp")
    write_as_torch_does(checkpoints.folder(3) / ("data.pt" if "actor" in part else "data_0.pt"))
    assert checkpoints.newest() is None
    (checkpoints.folder(3) / part / ".metadata").touch()
    assert checkpoints.newest() == 3


def test_a_layout_that_is_not_known_goes_by_the_tracker_alone(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (2, 4, 6):
        write_as_torch_does(checkpoints.folder(step) / "actor/weights.bin")
    assert checkpoints.whole() == []
    checkpoints.tracker.write_text("4")
    assert checkpoints.whole() == [2, 4]


def test_nothing_moves_in_a_folder_that_the_user_has_linked_to(tmp_path):
    theirs = save(tmp_path / "scratch", 2)
    save(theirs.path, 4, tracked=False)
    folder = RunFolder(tmp_path / "run")
    folder.path.mkdir()
    folder.checkpoints.symlink_to(theirs.path)
    assert clear_the_way(folder, new_record("a", "prefer"), 2, of_verl=True) == []
    assert theirs.steps() == [2, 4]


def test_a_commands_checkpoints_are_its_own_affair(tmp_path):
    folder = RunFolder(tmp_path)
    checkpoints = save(folder.checkpoints, 2, tracked=False, cut_off=True)
    assert clear_the_way(folder, new_record("a", "prefer"), 2, of_verl=False) == [] and checkpoints.steps() == [2]
