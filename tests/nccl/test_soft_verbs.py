"""What the kit does before NCCL starts, over the software verbs. These need no GPU."""

import os
from dataclasses import replace

import pytest

from rdma_launch.fabric.assess import assess
from rdma_launch.fabric.node import read_node
from rdma_launch.preflight.libraries import with_libmlx5s_answer
from rdma_launch.site_file import Site
from soft_verbs.cards import Card, write_cards
from soft_verbs.cluster import build_libraries, why_no_build
from support.launcher import python
from support.places import ROOT, unavailable
from support.soft_verbs import infiniband, roce

SHOW = python("import json, os; print('RESULT', json.dumps(dict(os.environ)))")


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if reason := why_no_build():
        unavailable(reason)
    folder = tmp_path_factory.mktemp("lib")
    build_libraries(folder)
    return folder


@pytest.mark.parametrize(
    ("driver", "broken", "claimed", "cure"),
    [
        ("mlx5_core", [], {"card0": True}, None),
        ("bnxt_en", [], {"card0": False}, "2"),
        ("mlx5_core", ["libmlx5.so"], {"card0": True}, None),
        ("mlx5_core", ["libmlx5.so", "libmlx5.so.1"], {"card0": False}, "2"),
        ("mlx5_core", ["libibverbs.so", "libibverbs.so.1"], {}, None),
        ("bnxt_en", ["libibverbs.so", "libibverbs.so.1"], {}, "2"),
    ],
)
def test_the_jobs_own_libraries_decide_whether_nccl_would_crash(libraries, tmp_path, driver, broken, claimed, cure):
    write_cards(tmp_path / "sys", [Card("card0", driver=driver)], 1)
    for name in broken:
        (tmp_path / name).touch()
    env = {**os.environ, "SYSFS_PATH": str(tmp_path / "sys"), "LD_LIBRARY_PATH": f"{tmp_path}:{libraries}"}
    facts = with_libmlx5s_answer(replace(read_node(tmp_path, {}), nccl_version=(2, 28, 9)), env, ROOT / "launch")
    assert (facts.claimed_by_libmlx5, assess(facts, Site()).env.get("NCCL_GIN_TYPE")) == (claimed, cure)


@pytest.mark.slurm
@pytest.mark.parametrize(("index", "limit"), [("1", "link-local"), ("2", "RoCE v1")])
def test_the_preflight_blames_a_gid_that_crosses_no_router_and_no_node(start_cluster, index, limit):
    launcher = start_cluster(roce(3))
    keys = {"runner": "none", "command": SHOW, "env": {"NCCL_IB_GID_INDEX": index}, "timeouts": {"preflight": 1}}
    record = launcher.finish("failed", **keys).record
    assert (record["cause"], record["attempts"][0].get("blamed", [])) == ("wrong-gid-index", [])
    assert f"NCCL_IB_GID_INDEX={index} picks a {limit} GID" in record["reason"]


@pytest.mark.slurm
def test_the_preflight_and_the_job_keep_to_a_sites_choice_and_the_log_says_what_was_replaced(start_cluster):
    launcher = start_cluster(infiniband(2))
    (launcher.folder / "site.conf").write_text("NCCL_IB_HCA=^mlx5_0\nNCCL_NET=IBext_v8\nNCCL_IB_TIMEOUT=19\n")
    launcher.cluster.card_file("n2", "mlx5_0", "fault").write_text("cut")
    setup = ['export NCCL_CONF_FILE="$PWD/site.conf" NCCL_IB_RETRY_CNT=10']
    run = launcher.finish(runner="none", command=SHOW, setup=setup, env={"NCCL_DEBUG": "WARN"})
    env = run.printed("n2")
    assert (env["NCCL_IB_HCA"], env["NCCL_IB_TIMEOUT"], env["NCCL_IB_RETRY_CNT"]) == ("=mlx5_1:1", "19", "7")
    assert "NCCL_NET" not in env and {pair["device"] for pair in launcher.cluster.queue_pairs()} == {"mlx5_1"}
    for words in (f"NCCL_IB_HCA=^mlx5_0 from {launcher.folder}/site.conf gives way", "NCCL_IB_RETRY_CNT=10 from the"):
        assert run.job_log.count(f"warning: n1, n2: {words}") == 1, run.job_log
