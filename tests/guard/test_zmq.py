"""The guard with real pyzmq, in processes that get it as a job's do. tests/lab/test_ray.py has a live VERL job."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import rdma_launch.guard
from rdma_launch.protocol import EVENTS_VARIABLE
from rdma_launch.verl_plugin import patches

pytestmark = pytest.mark.verl

SERVERS = {
    "plain": """
        import zmq
        with zmq.Context() as context, context.socket(zmq.REP) as server:
            print(server.bind_to_random_port("tcp://127.0.0.1"), flush=True)
            server.send(server.recv().upper())
        """,
    "asyncio": """
        import asyncio, zmq.asyncio
        async def main():
            context = zmq.asyncio.Context()
            server = context.socket(zmq.REP)
            print(server.bind_to_random_port("tcp://127.0.0.1"), flush=True)
            await server.send((await server.recv()).upper())
            context.destroy()
        asyncio.run(main())
        """,
}
CLIENT = """
    import asyncio, sys, zmq.asyncio
    async def main():
        with zmq.asyncio.Context() as context, context.socket(zmq.REQ) as client:
            client.connect(sys.argv[1])
            await client.send(b"ours")
            print((await client.recv()).decode())
    asyncio.run(main())
    """


class Job:
    def __init__(self, folder, stack):
        self.secret, self._stack = "5ec2e7", stack
        (folder / "secret").write_text(self.secret)
        guard = os.path.dirname(rdma_launch.guard.__file__)
        self.env = {"PYTHONPATH": f"{guard}:{folder}", "RDMA_LAUNCH_SECRET_FILE": str(folder / "secret")}

    def start(self, module, code, *arguments, **env):
        """Runs the code as if it were that module's."""
        command = [sys.executable, "-c", f"__name__ = {module!r}\n{textwrap.dedent(code)}", *arguments]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, env={**self.env, **env}, text=True, **streams)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *arguments, **env):
        return self.start(*arguments, **env).communicate(timeout=120)[0]

    def serve(self, module, kind="plain", **env):
        server = self.start(module, SERVERS[kind], **env)
        return server, int(server.stdout.readline())


@pytest.fixture
def job(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Job(tmp_path, stack)


def mechanism_of(host, port):
    from rdma_launch.verl_plugin import entry

    return entry.mechanism_of(host, port)


@pytest.mark.parametrize(("module", "kind"), [("transfer_queue.any", "plain"), ("verl.checkpoint_engine", "asyncio")])
def test_only_a_client_with_the_jobs_key_is_served(job, module, kind):
    from support.other_user import curve_keys
    from support.stranger import zmq_handshake

    server, port = job.serve(module, kind)
    ours, other_jobs = ([curve_keys(it, b"server")[0], *curve_keys(it, b"client")] for it in (job.secret, "another"))
    for keys in (None, other_jobs, [ours[0], *other_jobs[1:]]):
        assert zmq_handshake("127.0.0.1", port, keys) == "refused"
    assert zmq_handshake("127.0.0.1", port, ours) == "served"
    # The oldest ZMTP has no handshake: an empty identity, and then a request.
    with socket.create_connection(("127.0.0.1", port), 60) as old, contextlib.suppress(ConnectionError):
        old.sendall(b"\x01\x00" + b"\x01\x01" + b"\x04\x00old")
        assert b"OLD" not in old.makefile("rb").read()
    assert job.run(module, CLIENT, f"tcp://127.0.0.1:{port}") == "OURS\n"
    # The check of the clients does not hold up the end of the context.
    assert server.wait(120) == 0


def test_a_password_guards_the_ports_where_curve_is_missing_or_too_slow(job):
    import zmq

    from support.stranger import zmq_handshake

    server, port = job.serve("transfer_queue.any", RDMA_LAUNCH_ZMQ_GUARD="password")
    assert mechanism_of("127.0.0.1", port) == "PLAIN" and zmq_handshake("127.0.0.1", port, None) == "refused"
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, client.plain_username, client.plain_password = 0, b"job", b"a guess"
        with client.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            client.connect(f"tcp://127.0.0.1:{port}")
            assert refusals.poll(60_000)
            client.disable_monitor()
    assert job.run("verl.any", CLIENT, f"tcp://127.0.0.1:{port}", RDMA_LAUNCH_ZMQ_GUARD="password") == "OURS\n"
    assert server.wait(120) == 0


@pytest.mark.parametrize(
    ("module", "env"), [("my_reward", {}), ("vllm.utils", {}), ("verl.any", {"RDMA_LAUNCH_ZMQ_GUARD": "off"})]
)
def test_the_programs_own_sockets_are_left_alone_as_are_all_with_the_guard_off(job, module, env):
    _, port = job.serve(module, **env)
    assert mechanism_of("127.0.0.1", port) == "NULL"
    assert job.run(module, CLIENT, f"tcp://127.0.0.1:{port}", **env) == "OURS\n"


def test_verls_unix_sockets_lie_in_the_jobs_own_folder(job, tmp_path_factory):
    public, private_folder = (tmp_path_factory.mktemp(name) for name in ("p", "j"))
    env, address = {"RDMA_LAUNCH_SECRET_FILE": str(private_folder / "secret")}, f"ipc://{public}/weights.sock"
    code = SERVERS["plain"].replace('bind_to_random_port("tcp://127.0.0.1")', f"bind({address!r})")
    # VERL binds it anew at each step.
    for _ in range(2):
        (server := job.start("verl.workers.rollout", code, **env)).stdout.readline()
        assert not list(public.iterdir()) and [path.is_socket() for path in private_folder.iterdir()] == [True]
        assert job.run("verl.workers.rollout", CLIENT, address, **env) == "OURS\n" and server.wait(120) == 0


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("import zmq; zmq.has = lambda _: False", "was built without CURVE"),
        ("import os; del os.environ['RDMA_LAUNCH_SECRET_FILE']", "need RDMA_LAUNCH_SECRET_FILE"),
    ],
)
def test_a_port_that_cannot_be_guarded_is_not_opened(job, before, words):
    printed = job.run("transfer_queue.controller", before + textwrap.dedent(SERVERS["plain"]))
    assert printed.startswith("Traceback") and words in printed and "RDMA_LAUNCH_ZMQ_GUARD" in printed


def test_the_users_own_sitecustomize_still_runs_and_the_path_is_theirs(job, tmp_path):
    look = "import sys, sitecustomize; print(getattr(sitecustomize, 'mine', None), sys.path[1], 'zmq' in sys.modules)"
    assert job.run("main", look) == f"None {tmp_path} False\n"
    (tmp_path / "sitecustomize.py").write_text("mine = 7")
    assert job.run("main", look) == f"7 {tmp_path} False\n"
    (tmp_path / "sitecustomize.py").write_text("import zmq")
    assert mechanism_of("127.0.0.1", job.serve("verl.any")[1]) == "CURVE"


def test_the_trainer_says_so_unless_the_queues_ports_ask_for_the_key(job, tmp_path, monkeypatch):
    from rdma_launch.verl_plugin.entry import check_queue_ports

    monkeypatch.setenv(EVENTS_VARIABLE, str(events := Path(tmp_path, "events")))
    guarded, bare = (("127.0.0.1", job.serve(module)[1]) for module in ("transfer_queue.any", "a_later_queue"))

    def warning_with(servers):
        events.write_text("")
        monkeypatch.setattr(patches, "transfer_queue_servers", servers)
        check_queue_ports()
        return events.read_text()

    assert warning_with(lambda: ("SimpleStorage", [guarded])) == ""
    assert "MooncakeStore has ports of its own" in warning_with(lambda: ("MooncakeStore", [guarded]))
    assert "cannot tell whether" in warning_with(lambda: object().renamed)
    with pytest.raises(RuntimeError, match=f"takes any caller at 127.0.0.1:{bare[1]}: "):
        warning_with(lambda: ("SimpleStorage", [guarded, bare]))
    monkeypatch.setenv("RDMA_LAUNCH_ZMQ_GUARD", "off")
    assert "is off" in warning_with(lambda: ("SimpleStorage", [bare]))


# As VERL's `nccl` engine: new subscribers at each sync, a barrier, and then a message that is published once.
# The publisher waits at the barrier with the GIL in its hand, as a call into a collective library may.
PUBLISHER = """
    import ctypes, sys, zmq
    with zmq.Context() as context, context.socket(zmq.PUB) as publisher:
        barrier = ctypes.PyDLL(None)
        port = str(publisher.bind_to_random_port("tcp://127.0.0.1")).encode() + b"\\n"
        if sys.argv[1] == "holds-the-gil":
            barrier.write(1, port, len(port))
            barrier.getchar()
        else:
            print(int(port), flush=True)
            sys.stdin.readline()
        barrier.sleep(1)  # Without the guard, too, a subscription takes a moment to arrive.
        publisher.send(b"bucket")
    """
SUBSCRIBERS = """
    import sys, zmq, zmq.asyncio
    context = (zmq.asyncio if sys.argv[2] == "asyncio" else zmq).Context()
    subscribers = [context.socket(zmq.SUB) for _ in range(32)]
    for subscriber in subscribers:
        subscriber.connect(sys.argv[1])
        subscriber.subscribe("bucket")
    print("at the barrier", flush=True)
    print(all(zmq.Socket.shadow(it.underlying).poll(10_000) for it in subscribers))
    context.destroy()
    """


@pytest.mark.parametrize(
    ("guard", "publisher", "kind", "before"),
    [
        ("off", "holds-the-gil", "plain", ""),
        ("", "holds-the-gil", "plain", ""),
        ("", "holds-the-gil", "asyncio", ""),
        ("password", "holds-the-gil", "plain", ""),
        ("password", "waits", "plain", "import zmq; zmq.has = lambda _: False"),
    ],
)
def test_a_new_subscriber_loses_no_message_to_the_guard(job, guard, publisher, kind, before):
    module, env = "verl.checkpoint_engine.any", {"RDMA_LAUNCH_ZMQ_GUARD": guard}
    sender = job.start(module, before + textwrap.dedent(PUBLISHER), publisher, **env)
    address = f"tcp://127.0.0.1:{int(sender.stdout.readline())}"
    receivers = job.start(module, before + textwrap.dedent(SUBSCRIBERS), address, kind, **env)
    assert receivers.stdout.readline() == "at the barrier\n"
    print(file=sender.stdin, flush=True)
    assert receivers.stdout.readline() == "True\n"


def test_a_subscriber_waits_for_a_slow_handshake_but_not_for_a_publisher_that_is_absent(job):
    sender = job.start("verl.any", PUBLISHER, "waits")
    address = f"tcp://127.0.0.1:{int(sender.stdout.readline())}"
    sender.send_signal(signal.SIGSTOP)
    receivers = job.start("verl.any", SUBSCRIBERS, address, "plain")
    assert select.select([receivers.stdout], [], [], 2)[0] == []
    sender.send_signal(signal.SIGCONT)
    assert receivers.stdout.readline() == "at the barrier\n"
    with socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))
        # If each of the 32 waited out its handshake, the test would run out of time.
        early = job.start("verl.any", SUBSCRIBERS, f"tcp://127.0.0.1:{absent.getsockname()[1]}", "plain")
        assert early.stdout.readline() == "at the barrier\n"


@pytest.mark.parametrize("guard", ["", "password"])
def test_a_publisher_serves_no_subscriber_without_the_jobs_key(job, guard):
    import zmq

    from support.other_user import curve_keys
    from support.stranger import zmq_handshake

    port = int(job.start("verl.any", PUBLISHER, "waits", RDMA_LAUNCH_ZMQ_GUARD=guard).stdout.readline())
    ours, other_jobs = ([curve_keys(it, b"server")[0], *curve_keys(it, b"client")] for it in (job.secret, "another"))
    answers = [zmq_handshake("127.0.0.1", port, keys, zmq.SUB) for keys in (None, other_jobs, ours)]
    assert answers == ["refused", "refused", "served"]
