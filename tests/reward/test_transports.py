"""The library over TCP, real UCX and gloo, on loopback."""

import contextlib
import os
import signal
import socket
import stat
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rdma_launch.reward import Aggregator, RewardError, Sender, over_ucx
from rdma_launch.reward.link import LARGEST_MESSAGE, over_tcp
from rdma_launch.reward.ucx import data_lanes
from support.rewards import group_of, listening_ports, no_route_out, sender_process

pytestmark = pytest.mark.verl

WAYS = {
    "shared-memory": ("auto", {}),
    "tcp": ("tcp", {}),
    "ucx-over-tcp": ("ucx", {"shared_memory": False}),
    "gloo": ("collective", {}),
}


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("RDMA_LAUNCH_UCX_DEVICES", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(params=WAYS)
def way(request):
    # torch's store looks its peers' addresses up in DNS.
    with no_route_out() if request.param == "gloo" else contextlib.nullcontext():
        yield WAYS[request.param]


@pytest.fixture
def group(way):
    with group_of(2, way[0], **way[1]) as it:
        yield it


def listening():
    return [line.split()[3] for line in subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()]


def test_each_sample_keeps_its_reward_and_the_statistics_are_global(group, way):
    batch = group.gather([(0, 0, [1, 2, 3], None), (1, 3, [10], [{"acc": np.bool_(True), "why": "é"}])], 4)
    assert batch.scores.tolist() == [1, 2, 3, 10] and batch.extras == {3: {"acc": True, "why": "é"}}
    assert batch.statistics() == {"mean": 4, "std": pytest.approx(12.5**0.5), "min": 1, "max": 10}
    assert bool(batch.collective_seconds) == (way[0] == "collective")
    assert all(over_tcp(route) == (way != WAYS["shared-memory"]) for route in group.aggregator.routes.values())


def test_large_tensors_go_round_the_ring_in_messages_of_at_most_1_mib(group):
    sizes, post = [], group.senders[0]._outbox.post
    group.senders[0]._outbox.post = lambda head, body: sizes.append(len(head) + len(body)) or post(head, body)
    earlier = []
    for rows in (500, 65, 333):
        scores = np.random.default_rng(rows).random((rows, 4096), np.float32)
        earlier.append((group.gather([(0, 1, scores[1:], None), (1, 0, scores[:1], None)], scores.shape), scores))
    assert all(np.array_equal(batch.scores, scores) for batch, scores in earlier)
    assert max(sizes) <= LARGEST_MESSAGE < sum(sizes) / 10


def test_a_sender_may_be_a_step_ahead(group):
    group.send(0, 2, 0, [5]).result()
    assert group.gather([(1, 0, [4], None)], 1).scores.tolist() == [4]
    assert group.gather([], 1).scores.tolist() == [5]


@pytest.mark.parametrize(
    ("sends", "words"),
    [
        ([(1, 0, [1])], "s1 sent rewards for step 1, which is over"),
        ([(2, 0, [1]), (2, 0, [1])], "s1 sent sample 0, which s1 had sent"),
        ([(2, 0, [[1, 2]])], r"s1 sent the shape \(1, 2\)"),
        ([(2, 1, [1, 2])], r"s1 sent the shape \(2,\) at sample 1"),
        ([(2, -1, [1])], "at sample -1"),
        ([(2, 0, [1, float("nan")])], "s1 sent nan for sample 1"),
        ([(2, 0, [float("inf")])], "s1 sent inf for sample 0"),
        ([(2, 0, [1, -float("inf")])], "s1 sent -inf for sample 1"),
    ],
)
def test_a_bad_message_is_an_error_that_names_its_sender(group, sends, words):
    group.gather([(0, 0, [1, 2], None)], 2)
    for send in sends:
        group.send(1, *send)
    with pytest.raises(RewardError, match=words):
        group.aggregator.collect(2, 2)


def test_a_silent_sender_is_named_and_the_wait_holds_no_core(group):
    group.gather([(0, 0, [1], None)], 1)
    group.send(0, 2, 0, [1])
    before = time.thread_time()
    with pytest.raises(RewardError, match=r"lacks 1 sample.*nothing came from s1"):
        group.aggregator.collect(2, 2, timeout_s=2)
    assert time.thread_time() - before < 1


def test_a_sender_that_dies_is_named_long_before_the_timeout(way):
    code = "sender.send(1, 0, [1]); time.sleep(600)"
    with Aggregator(1, way[0], **way[1]) as aggregator, sender_process(aggregator, "doomed", code) as process:
        assert aggregator.collect(1, 1).scores.tolist() == [1]
        process.send_signal(signal.SIGKILL)
        with pytest.raises(RewardError, match="sender doomed died"):
            aggregator.collect(2, 1, timeout_s=3600)


def test_a_sender_learns_that_the_aggregator_is_gone_and_its_process_ends_cleanly(way):
    code = "try:\n    while True: sender.send(1, 0, [[1.0] * 4096] * 64)\nexcept RewardError: sender.close()"
    aggregator = Aggregator(1, way[0], **way[1])
    with sender_process(aggregator, "left", code) as process:
        aggregator.await_senders()
        aggregator.close()
        assert process.wait(120) == 0


def test_only_the_expected_senders_get_in(group):
    address = group.aggregator.address
    with socket.create_connection((address.host, address.port)) as stranger:
        stranger.sendall(bytes(200))
    with pytest.raises(RewardError, match="does not hold this job's secret"):
        Sender(replace(address, secret="00"), "stranger")
    with pytest.raises(RewardError, match="it has its 2 senders"):
        Sender(address, "third")
    assert address.secret not in repr(address) and group.gather([(0, 0, [7], None)], 1).scores.tolist() == [7]


@pytest.mark.parametrize("devices", ["lo", "all"])
def test_the_rings_are_the_users_alone_and_on_one_node_ucx_opens_no_port(monkeypatch, devices):
    """With its defaults, UCX takes System V segments that the whole group can write."""
    monkeypatch.setenv("RDMA_LAUNCH_UCX_DEVICES", devices)
    with no_route_out(), group_of(1, "ucx") as group:
        assert group.aggregator.routes == {"s0": "posix/memory"}
        assert "/SYSV" not in Path("/proc/self/maps").read_text()
        rings = [it for it in Path("/proc/self/fd").iterdir() if "ucx_shm" in os.path.realpath(it)]
        assert {stat.S_IMODE(it.stat().st_mode) for it in rings} == {0o600}
        assert (listening() == [f"127.0.0.1:{group.aggregator.address.port}"]) == (devices == "lo")


@pytest.mark.parametrize("stated", [None, "all", "tcp,sm,self"])
def test_by_default_the_only_listener_is_the_one_that_asks_for_the_secret(monkeypatch, stated):
    monkeypatch.delenv("RDMA_LAUNCH_UCX_DEVICES")
    if stated:
        monkeypatch.setenv("UCX_TLS", stated)
    before, environment = listening_ports(), dict(os.environ)
    with group_of(1, "auto") as group:
        assert (group.aggregator.transport, group.aggregator.routes) == ("ucx", {"s0": "posix/memory"})
        assert listening_ports() - before == {group.aggregator.address.port}
        assert "/SYSV" not in Path("/proc/self/maps").read_text()
        assert dict(os.environ) == environment
    with no_route_out(), group_of(1, "ucx", shared_memory=False) as group:
        assert listening_ports() - before > {group.aggregator.address.port}


def test_auto_takes_tcp_where_ucx_cannot_drive_the_rails(monkeypatch):
    monkeypatch.setenv("RDMA_LAUNCH_UCX_DEVICES", "absent_0:1,lo")
    monkeypatch.setattr(over_ucx.ucx_settings, "is_one_node", lambda host: False)
    before = listening_ports()
    with group_of(1, "auto") as group:
        assert group.aggregator.routes == {"s0": "tcp"} and "drives none" in group.aggregator.reason
        assert listening_ports() - before == {group.aggregator.address.port}


def test_under_auto_a_sender_without_ucx_takes_tcp_beside_the_others(monkeypatch):
    code = "sender.send(1, {}, [{}]); input()"
    with Aggregator(2) as aggregator, sender_process(aggregator, "with", code.format(0, 4)):
        monkeypatch.setenv("RDMA_LAUNCH_UCX_LIB", "libabsent.so")
        with sender_process(aggregator, "without", code.format(1, 5)) as process:
            assert aggregator.collect(1, 2).scores.tolist() == [4, 5]
            aggregator.await_senders()
            assert aggregator.routes == {"with": "posix/memory", "without": "tcp"}
            assert "there is no UCX here" in aggregator._inbox.fallbacks["without"]
            process.kill()
            with pytest.raises(RewardError, match="sender without died"):
                aggregator.collect(2, 2, timeout_s=3600)


def test_the_collectives_store_listens_only_where_the_aggregator_does():
    with no_route_out(), group_of(1, "collective") as group:
        group.gather([(0, 0, [1], None)], 1)
        assert {it.rpartition(":")[0] for it in listening()} == {"127.0.0.1"}


def test_rdma_off_keeps_ucx_on_tcp():
    with group_of(1, "ucx", rdma=False, shared_memory=False) as group:
        assert group.aggregator.routes == {"s0": "tcp/lo"}


def test_a_route_is_the_lanes_that_carry_data():
    lanes = (
        "lane[0]: 3:rc_mlx5/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[2] rma_bw#0 am\nlane[1]: 1:tcp/eth0.0 md[1] -> wireup"
    )
    assert data_lanes(lanes) == "rc_mlx5/mlx5_0:1" and not over_tcp("rc_mlx5/mlx5_0:1,tcp/eth0")
