"""What runs as root on a node, against what users can leave there."""

import os

from rdma_launch.collector import write_part


def test_links_and_pipes_in_a_textfile_folder_that_users_can_write_are_not_followed(tmp_path):
    (kept := tmp_path / "kept").write_text("root's own")
    for name in ("rdma-launch-links.prom", ".rdma-launch-links.prom.rdma-launch"):
        (tmp_path / name).symlink_to(kept)
        os.mkfifo(tmp_path / name.replace("links", "pipes"))
    for part in ("links", "pipes"):
        assert write_part(tmp_path, part, list) is None
        assert "rdma_collector_success" in (tmp_path / f"rdma-launch-{part}.prom").read_text()
    assert kept.read_text() == "root's own"
