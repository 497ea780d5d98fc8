"""Checkpoints with the files that VERL writes, and next to no content."""

import zipfile

from rdma_launch.verl.checkpoints import Checkpoints


def write_as_torch_does(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data.pkl", text)


def save(path, step, ranks=1, text="", tracked=True, cut_off=False):
    """Saves as the PPO trainer does with FSDP. One that is cut off has half of its last shard, and no more."""
    checkpoints = Checkpoints(path)
    for rank in range(ranks):
        for part in ("model", "optim", "extra_state"):
            write_as_torch_does(shard := checkpoints.folder(step) / f"actor/{part}_world_size_{ranks}_rank_{rank}.pt")
    if cut_off:
        shard.write_bytes(shard.read_bytes()[:40])
        return checkpoints
    write_as_torch_does(checkpoints.folder(step) / "data.pt", text)
    if tracked:
        checkpoints.tracker.write_text(str(step))
    return checkpoints


def text_in(checkpoint):
    with zipfile.ZipFile(checkpoint / "data.pt") as archive:
        return archive.read("data.pkl").decode()
