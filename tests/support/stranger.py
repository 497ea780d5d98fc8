"""Ordinary clients, run on a lab node as its second user. Reads what to try as JSON, and prints what came of it."""

import contextlib
import ctypes
import encodings.idna  # noqa: F401
import http.client
import json
import os
import subprocess
import sys
from pathlib import Path

import grpc
import zmq
import zmq.utils.monitor

from rdma_launch.reward.senders import Address, Member, RewardError

USER = 64001
# One call that changes nothing, for each of Ray's services.
RAY_CALLS = (
    "NodeInfoGcsService/GetAllNodeInfo",
    "NodeManagerService/GetSystemConfig",
    "CoreWorkerService/NumPendingTasks",
    "ReporterService/HealthCheck",
    "ObjectManagerService/Pull",
)


def become_stranger():
    """After the imports, since this Python may lie where only root can read. The group stays the job's."""
    os.setgroups([])
    os.setresuid(USER, USER, USER)


def ray_grpc(host, port, token):
    with grpc.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for call in RAY_CALLS:
            try:
                metadata = [("authorization", f"Bearer {token}")] if token else []
                channel.unary_unary(f"/ray.rpc.{call}")(b"", timeout=60, metadata=metadata)
                return "served"
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                    return "refused" if error.code() == grpc.StatusCode.UNAUTHENTICATED else str(error)
    return "an unknown service"


def ray_http(host, port, token):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"} if token else {})
        return "refused" if connection.getresponse().status in (401, 403) else "served"


def zmq_handshake(host, port, keys, kind=zmq.DEALER):
    """`keys` are the server's public one, and the client's pair."""
    with zmq.Context() as context, context.socket(kind) as client:
        client.linger = 0
        if keys:
            client.curve_serverkey, client.curve_publickey, client.curve_secretkey = (key.encode() for key in keys)
        ends = [it for it in zmq.Event if it.name.startswith(("HANDSHAKE_", "DISCONNECTED"))]
        with client.get_monitor_socket(sum(ends)) as monitor:
            client.connect(f"tcp://{host}:{port}")
            assert monitor.poll(60_000)
            event = zmq.utils.monitor.parse_monitor_message(monitor.recv_multipart())["event"]
            client.disable_monitor()
    return "served" if event == zmq.Event.HANDSHAKE_SUCCEEDED else "refused"


def reward_sender(host, port):
    try:
        Member(Address(host, port, "00"), "stranger", 60)
    except RewardError as error:
        return "refused" if "does not hold this job's secret" in str(error) else str(error)
    return "served"


def readable(*roots):
    found = (
        path
        for root in map(Path, roots)
        for path in (root, *(Path(it[0], name) for it in os.walk(root) for name in it[2]))
    )
    return [str(path) for path in found if not os.path.isdir(path) and os.access(path, os.R_OK)]


def shared_memory():
    """The System V segments that can be attached, and the files of other processes that can be written."""
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_ssize_t
    segments = [int(line.split()[1]) for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    files = [
        *Path("/dev/shm").iterdir(),
        *(it for it in Path("/proc").glob("[0-9]*/mem") if it.parent.name != str(os.getpid())),
    ]
    return [it for it in segments if libc.shmat(it, None, 0) != -1] + [
        str(it) for it in files if os.access(it, os.W_OK)
    ]


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout


if __name__ == "__main__":
    tries = json.load(sys.stdin)
    become_stranger()
    print(json.dumps([globals()[name](*arguments) for name, *arguments in tries]))
