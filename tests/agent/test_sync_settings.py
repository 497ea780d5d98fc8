import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.agent import resources
from rdma_launch.agent.evidence import NcclLogs
from rdma_launch.agent.preload.imports import Imported
from rdma_launch.agent.preload.request import why_too_late
from rdma_launch.agent.sync_settings import sync_settings
from rdma_launch.fabric.facts import EFA, INFINIBAND, ROCE, Interface, NodeFacts, Port
from rdma_launch.guard.sync_hooks import mooncake_ports
from support.launcher import python
from support.nccl import rank_log
from support.sysfs import Tree, roce_gids

NCCL = {"NCCL_IB_TC": "0x6a", "NCCL_IB_SL": "3", "NCCL_IB_GID_INDEX": "5", "NCCL_SOCKET_IFNAME": "=eth0"}
INTERFACES = [
    Interface("eth0", True, "10.0.0.1", default_route=True, speed_mbps=10_000),
    Interface("ib0", True, "10.1.0.1", speed_mbps=400_000),
    Interface("bmc0", True, "10.2.0.1", speed_mbps=100),
    Interface("docker0", True, "172.17.0.1", host_only=True),
]


def settings(kind=ROCE, rails=2, command=(), tcp_because=None, cards=3, **env):
    facts = NodeFacts([Port(f"mlx5_{n}", 1, kind, "ACTIVE") for n in range(cards)], interfaces=INTERFACES)
    found = sync_settings(
        facts, facts.ports[:rails], {**NCCL, "GLOO_SOCKET_IFNAME": "eth0", **env}, command, tcp_because
    )
    return {name: setting.value for name, setting in found.items()}


def test_each_library_gets_nccls_rails_and_classes_and_ucx_keeps_its_tcp():
    assert settings() == {
        "RDMA_LAUNCH_MOONCAKE_DEVICES": "mlx5_0,mlx5_1",
        "MC_IB_TC": "106",
        "MC_IB_SL": "3",
        "MC_GID_INDEX": "5",
        "RDMA_LAUNCH_NIXL_UCX_NET_DEVICES": "mlx5_0:1,mlx5_1:1,eth0,ib0",
        "RDMA_LAUNCH_NIXL_UCX_IB_TRAFFIC_CLASS": "106",
        "RDMA_LAUNCH_NIXL_UCX_IB_SL": "3",
        "RDMA_LAUNCH_NIXL_UCX_IB_GID_INDEX": "5",
        "NVSHMEM_HCA_LIST": "mlx5_0:1,mlx5_1:1",
        "NVSHMEM_IB_TRAFFIC_CLASS": "106",
        "NVSHMEM_IB_SL": "3",
        "NVSHMEM_IB_GID_INDEX": "5",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "=eth0",
    }


@pytest.mark.parametrize(
    ("choice", "left_out"),
    [
        ({"MC_IB_TC": "0"}, "MC_IB_TC"),
        ({"MC_TE_FILTERS": "mlx5_2"}, "MOONCAKE_DEVICES|MC_GID"),
        ({"NVSHMEM_HCA_PE_MAPPING": "mlx5_2:1:8"}, "HCA_LIST|NVSHMEM_IB_GID"),
        ({"NVSHMEM_ENABLE_NIC_PE_MAPPING": "1"}, "HCA_LIST"),
        (
            {"command": ["+ray_kwargs.ray_init.runtime_env.env_vars.NVSHMEM_HCA_PE_MAPPING=a"]},
            "HCA_LIST|NVSHMEM_IB_GID",
        ),
        ({"NCCL_IB_GID_INDEX": "-1"}, "GID"),
        ({"kind": INFINIBAND}, "GID"),
        ({"NCCL_IB_SL": "16"}, "_SL"),
    ],
)
def test_a_choice_of_the_users_stands_with_nothing_of_ours_that_would_undo_it(choice, left_out):
    assert settings(**choice) == {name: value for name, value in settings().items() if not re.search(left_out, name)}


def test_without_verbs_rails_nothing_is_set_but_what_keeps_the_nodes_agreed():
    assert settings(kind=EFA, rails=0) == {}
    assert settings(tcp_because="n2 is deaf") == {"RDMA_LAUNCH_MOONCAKE_TCP": "1"}
    # Mooncake may have NVLink between the nodes.
    assert settings(tcp_because="no card", cards=0) == settings(tcp_because="off", MC_FORCE_MNNVL="1") == {}


def test_a_fall_back_to_tcp_which_changes_them_does_not_cost_the_job_its_preloading():
    names = [*settings(NCCL_IB_ADDR_FAMILY="AF_INET6"), *settings(tcp_because="n2 is deaf")]
    assert [name for name in names if why_too_late(name, None, Imported({}, {}, {}))] == []


def test_the_probe_shows_them_with_the_sites_class(tmp_path):
    tree = Tree(tmp_path / "root")
    for number in range(3):
        tree.hca(f"mlx5_{number}", layer="Ethernet", gids=roce_gids(number + 1))
    tree.site(hcas=["mlx5_0", "mlx5_2"], dscp=26, env={"NVSHMEM_IB_TRAFFIC_CLASS": "0"})
    env = tree.probe()["env"]
    assert (env["NVSHMEM_HCA_LIST"], env["MC_IB_TC"]) == ("mlx5_0:1,mlx5_2:1", "106")
    assert "NVSHMEM_IB_TRAFFIC_CLASS" not in env


def test_a_job_on_one_node_gets_none_of_it(launcher):
    launcher.job(runner="none", command=python("import json, os; print(json.dumps(list(os.environ)))"))
    names = json.loads(launcher.submit("--local").output())
    assert "NCCL_SOCKET_IFNAME" in names and [it for it in names if re.search("^MC_|^UCX_|NVSHMEM|NIXL|MOON", it)] == []


@pytest.mark.parametrize("env", [{}, {"MC_MIN_PRC_PORT": "20000", "MC_MAX_RPC_PORT": "26000"}])
def test_port_blocks_keep_out_of_mooncakes_range(env):
    theirs = {*range(15000, 17001), *(range(20000, 26001) if env else ())}
    for workers in (0, 300, 900) * 30:
        block = resources.reserve_ports(workers, env)
        block.release()
        assert theirs.isdisjoint(range(block.first, block.last + 1))


def test_a_range_that_leaves_no_other_block_does_not_stop_the_job():
    resources.reserve_ports(0, {"MC_MIN_RPC_PORT": "1024", "MC_MAX_RPC_PORT": "32767"}).release()


@given(*[st.text() | st.integers(-1, 70000).map(str)] * 2)
def test_any_text_gives_a_range_that_mooncake_would_take(first, last):
    found = mooncake_ports({"MC_MIN_RPC_PORT": first, "MC_MAX_RPC_PORT": last})
    assert 1024 <= found[0] <= found[-1] <= 65535


@pytest.mark.parametrize(("nodes", "enough"), [(1, False), (2, True)])
def test_queue_pairs_are_still_looked_for_while_nccl_stays_within_a_node(tmp_path, nodes, enough):
    class Channel:
        def send(self, *_, **__):
            pass

    (tmp_path / "host.7.log").write_text("\n".join([*rank_log("IB", nodes), ""]))
    logs = NcclLogs(tmp_path, {"NCCL_DEBUG_FILE": f"{tmp_path}/%h.%p.log"}, "/", False, Channel())
    logs.poll()
    assert logs.crosses_nodes == enough
