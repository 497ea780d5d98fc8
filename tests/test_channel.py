import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma_launch.channel import Channel, ChannelLost

SECRET = b"s" * 32


def sockets():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        return listener.accept()[0], client


def channels(silence=30):
    ours, theirs = sockets()
    with ThreadPoolExecutor() as pool:
        supervisor = pool.submit(Channel, ours, SECRET, True, silence)
        agent = Channel(theirs, SECRET, False, silence)
        return supervisor.result(), agent, ours, theirs


@settings(max_examples=30)
@given(st.text())
def test_messages_arrive_whole_and_heartbeats_do_not_show(text):
    supervisor, agent, *_ = channels()
    agent.send("heartbeat")
    agent.send("log", data=text)
    assert supervisor.receive() == {"kind": "log", "data": text}


def test_both_ends_refuse_a_wrong_secret():
    ours, theirs = sockets()
    with ThreadPoolExecutor() as pool:
        ends = [pool.submit(Channel, ours, SECRET, True, 5), pool.submit(Channel, theirs, b"x" * 32, False, 5)]
        assert [type(end.exception()) for end in ends] == [ChannelLost, ChannelLost]


@pytest.mark.parametrize("trick", ["replay", "reflect", "alter"])
def test_a_copied_or_altered_message_is_refused(trick):
    supervisor, agent, ours, theirs = channels()
    agent.send("ready")
    frame = ours.recv(4096)
    if trick == "reflect":
        ours.sendall(frame)
    elif trick == "alter":
        theirs.sendall(frame.replace(b"ready", b"READY"))
    else:
        theirs.sendall(frame * 2)
        assert supervisor.receive() == {"kind": "ready"}
    with pytest.raises(ChannelLost, match="signature"):
        (agent if trick == "reflect" else supervisor).receive()


def test_a_huge_length_is_refused_before_it_is_read():
    supervisor, _, _, theirs = channels()
    theirs.sendall(struct.pack("!I", 1 << 31))
    with pytest.raises(ChannelLost, match="too large"):
        supervisor.receive()


def test_silence_ends_the_channel():
    supervisor, *_kept_open = channels(silence=0.1)
    with pytest.raises(ChannelLost, match="no heartbeat"):
        supervisor.receive()
