"""Runs in place of a Python process: has the server fork it, passes signals on to it, and ends as it ends.

Usage: python relay.py --program (FILE | -m MODULE) [ARGUMENT...]
       python relay.py --spawned (-c CODE | -m MODULE) [ARGUMENT...]
       python relay.py ARGUMENT...    with what Ray gives its setup_worker.py
A copy of this file lies beside the server's socket, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import socket
import sys
import time
from typing import IO, Any, NoReturn

SOCKET_NAME = "socket"
RELAY_NAME = "rl-relay"
# The kinds of process: the job's program, a Python that vLLM starts, and a worker of Ray's.
PROGRAM, SPAWNED, WORKER = "--program", "--spawned", "--worker"

# Ray gives a worker 60 s to report, and a plain start needs some of them.
_WORKER_PATIENCE_S = 40
_PROGRAM_PATIENCE_S = 300
_TO_THE_GROUP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_TO_THE_PROCESS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGABRT)


def main() -> NoReturn:
    """Stand in for a fork of the server, or become a plain Python if the server gives none."""
    kind, *arguments = sys.argv[1:] if sys.argv[1] in (PROGRAM, SPAWNED) else [WORKER, *sys.argv[1:]]
    files = _inherited_files() if kind == SPAWNED else []
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
        if pid := _ask(server, answers, kind, arguments, files):
            for number in files:
                os.close(number)  # Whoever holds a pipe's other end must see it when the process closes this one.
            if kind == WORKER:
                _hide_arguments()
            _stand_for(pid, answers, () if kind == SPAWNED else _TO_THE_GROUP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TO_THE_GROUP + _TO_THE_PROCESS)
    os.execv(sys.executable, [sys.executable, *([rays_own_script()] if kind == WORKER else []), *arguments])


def rays_own_script() -> str:
    """Return the path of Ray's setup_worker.py, without importing Ray."""
    from importlib.util import find_spec

    ray = find_spec("ray")
    return os.path.join(os.path.dirname((ray and ray.origin) or ""), "_private/workers/setup_worker.py")


def send(connection: socket.socket, **message: Any) -> None:
    """Send one message as a line of JSON."""
    connection.sendall(json.dumps(message).encode() + b"\n")


def receive(lines: IO[bytes]) -> dict[str, Any]:
    """Return the next message, or an empty one once the other side has gone."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(lines.readline()))
    return {}


def name_process(name: str) -> None:
    """Set the name that `ps` shows for this process."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)


def _inherited_files() -> list[int]:
    listed = os.listdir("/proc/self/fd")  # With the listing's own, which is closed by now.
    return [int(number) for number in listed if int(number) > 2 and os.path.lexists(f"/proc/self/fd/{number}")]


def _ask(server: socket.socket, answers: IO[bytes], kind: str, arguments: list[str], files: list[int]) -> int | None:
    """Ask the server for a fork, and return its process id if there is one."""
    with contextlib.suppress(OSError):
        server.settimeout(_WORKER_PATIENCE_S if kind == WORKER else _PROGRAM_PATIENCE_S)
        server.connect(os.path.join(os.path.dirname(__file__), SOCKET_NAME))
        # The server speaks first, so that it never finds a request whose sender has given up and started by itself.
        if receive(answers):
            server.settimeout(None)
            signal.pthread_sigmask(signal.SIG_BLOCK, _TO_THE_GROUP + _TO_THE_PROCESS)
            socket.send_fds(server, [b"\n"], [0, 1, 2, *files])
            send(server, kind=kind, arguments=arguments, env=dict(os.environ), folder=os.getcwd(), files=files)
            return receive(answers).get("pid")
    return None


def _hide_arguments() -> None:
    """Blank our arguments in `ps`, as Ray's own script does: they hold the runtime_env, secrets and all."""
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as status, open("/proc/self/mem", "r+b") as memory:
        start, end = map(int, status.read().rpartition(b")")[2].split()[45:47])
        memory.seek(start)
        memory.write(RELAY_NAME.encode().ljust(end - start, b"\0")[: end - start])


def _stand_for(pid: int, answers: IO[bytes], to_the_group: tuple[int, ...]) -> None:
    """End as the process does, unless the server says that it never got to work and should start in the plain way."""

    def pass_on(number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if number in to_the_group else os.kill)(pid, number)

    name_process(RELAY_NAME)
    for number in _TO_THE_GROUP + _TO_THE_PROCESS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TO_THE_GROUP + _TO_THE_PROCESS)
    end = receive(answers)
    if end.get("start_again"):
        return
    code = end.get("code")
    if code is None:
        while os.path.exists(f"/proc/{pid}"):
            time.sleep(0.2)
        sys.exit(f"rdma-launch: process {pid} has ended, and its exit code was lost with the preloading process")
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    main()
