"""What `auto` chooses and opens, and the `tcp` transport's stream. None of this needs UCX."""

import itertools
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma_launch.reward import Aggregator, RewardError, Sender, ucx, ucx_settings
from rdma_launch.reward.link import LARGEST_MESSAGE, Inbox, Outbox
from support.rewards import group_of, listening_ports

RAILS = "mlx5_0:1,mlx5_1:1,eth0"


@pytest.fixture(autouse=True)
def no_ucx_variables(monkeypatch):
    for name in [name for name in os.environ if "UCX_" in name]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("env", "options", "why"),
    [
        ({"RDMA_LAUNCH_UCX_DEVICES": "eth0"}, {}, "no RDMA port"),
        ({"RDMA_LAUNCH_UCX_DEVICES": RAILS, "UCX_TLS": "tcp,self,sm"}, {}, "may not use RDMA"),
        ({"RDMA_LAUNCH_UCX_DEVICES": RAILS, "UCX_TLS": "tcp,cuda"}, {}, "UCX_TLS=tcp,cuda keeps UCX off the cards"),
        ({"RDMA_LAUNCH_UCX_DEVICES": RAILS}, {"rdma": False}, "may not use RDMA"),
    ],
)
def test_where_ucx_would_need_a_port_auto_takes_tcp_and_never_loads_it(monkeypatch, env, options, why):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(ucx, "library", lambda: pytest.fail("UCX was loaded"))
    before = listening_ports()
    with group_of(2, "auto", shared_memory=False, **options) as group:
        aggregator = group.aggregator
        assert (aggregator.transport, aggregator.routes) == ("tcp", {"s0": "tcp", "s1": "tcp"})
        assert why in aggregator.reason
        assert group.gather([(0, 0, [1], None), (1, 1, [2], None)], 2).scores.tolist() == [1, 2]
        assert listening_ports() - before == {aggregator.address.port}


def test_with_no_ucx_the_librarys_default_is_tcp(monkeypatch):
    monkeypatch.setenv(ucx.LIBRARY_VARIABLE, "libabsent.so")
    monkeypatch.setattr(ucx, "library", ucx.library.__wrapped__)
    with Aggregator(1) as aggregator:
        assert aggregator.transport == "tcp" and "there is no UCX here" in aggregator.reason


@pytest.mark.parametrize(
    ("stated", "transports"),
    [
        ("", "^tcp,sysv"),
        ("all", "^tcp,sysv"),
        ("^dc", "^dc,tcp,sysv"),
        ("rc,tcp,sm,self", "rc,posix,self"),
        ("dc_x,\\tcp,tcp:aux,sysv,shm", "dc_x,posix"),
    ],
)
def test_on_rdma_nodes_ucx_gets_the_rails_and_neither_tcp_nor_system_v(monkeypatch, stated, transports):
    monkeypatch.setenv("RDMA_LAUNCH_UCX_DEVICES", RAILS)
    monkeypatch.setenv("UCX_TLS", stated)
    found = ucx_settings.without_tcp(one_node=False, rdma=True, shared_memory=True)
    assert (found["TLS"].removesuffix(",cuda"), found["NET_DEVICES"]) == (transports, "mlx5_0:1,mlx5_1:1")


def test_a_named_ucx_keeps_the_datagrams_that_set_up_a_cards_connections(monkeypatch):
    monkeypatch.setenv("RDMA_LAUNCH_UCX_DEVICES", RAILS)
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/infiniband")
    assert ucx_settings.with_tcp(rdma=True, shared_memory=True)["TLS"] == "^sysv"


@pytest.mark.parametrize(
    ("resource", "verbs"),
    [("rc_verbs/rxe0:1", True), ("srd/efa_0:1", True), ("tcp/ib0", False), ("posix/memory", False)],
)
def test_a_context_has_verbs_if_it_lists_a_transport_of_a_card(resource, verbs):
    printed = f"#  md 1  :  component 4  ib \n#      resource 2  :  md 1  dev 1  flags -- {resource}\n"
    assert ucx.lists_verbs(printed) == verbs


SIZES = st.integers(1, 40) | st.integers(1, LARGEST_MESSAGE) | st.just(LARGEST_MESSAGE)


@settings(max_examples=25, deadline=None)
@given(st.lists(SIZES, min_size=1, max_size=8), st.lists(st.integers(0, 4 << 20), max_size=6), st.integers(1, 9))
def test_messages_arrive_whole_and_in_order_wherever_the_stream_is_cut(sizes, cuts, first_cut):
    messages, received = [os.urandom(size) for size in sizes], []
    stream = b"".join(struct.pack("=I", len(it)) + it for it in messages)
    inbox = Inbox(1, "tcp")
    outbox = Outbox(inbox.address, "s0", 60)
    edges = [0, *sorted([first_cut, *cuts]), len(stream) + (4 << 20)]
    with ThreadPoolExecutor(1) as thread:
        try:
            for start, end in itertools.pairwise(edges):
                writing = thread.submit(outbox._member.connection.sendall, stream[start:end])
                while not writing.done():
                    inbox.receive(lambda _, message: received.append(bytes(message)), 0.001)
            while len(received) < len(messages):
                inbox.receive(lambda _, message: received.append(bytes(message)), 60)
        finally:
            inbox.close()
            outbox.close()
    assert received == messages


def test_what_follows_a_refused_message_is_not_lost_and_a_goodbye_is_no_death():
    with Aggregator(1, "tcp") as aggregator:
        with Sender(aggregator.address, "s0") as sender:
            sender.send(1, 0, [float("nan")])
            sender.send(2, 0, [3e38, -3e38])
        with pytest.raises(RewardError, match="s0 sent nan"):
            aggregator.collect(1, 1)
        assert aggregator.collect(2, 2).scores.tolist() == pytest.approx([3e38, -3e38])
        with pytest.raises(RewardError, match="nothing came from s0"):
            aggregator.collect(3, 1, timeout_s=0.2)


def test_a_sender_gives_up_on_an_aggregator_that_takes_nothing_by_its_own_timeout_and_not_the_kernels():
    with Aggregator(1, "tcp") as aggregator:
        sender = Sender(aggregator.address, "s0", timeout_s=60)
        link = sender._outbox._member.connection
        assert link.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 0
        assert struct.unpack("ll", link.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 16)) == (60, 0)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 50_000))
        with pytest.raises(RewardError, match="took nothing from s0"):
            while True:
                sender.send(1, 0, [[1.0] * 4096] * 32)
        with pytest.raises(RewardError, match="has lost the aggregator"):
            sender.send(2, 0, [1])
    sender.close()
