"""Nodes with made-up cards over the software libibverbs. They share this machine's GPU, and have no route out.

A node is a mount, UTS and network namespace, which NCCL takes for a host of its own. All lie in one PID namespace, so
the end of its first process ends everything.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from soft_verbs import slurm
from soft_verbs.cards import Card, mount_cards

_SOURCES = Path(__file__).parent
_HEADER = "/usr/include/infiniband/verbs.h"
_NAMESPACES = ("--mount", "--uts", "--net")
_READY = b"ready\n"


@dataclass(frozen=True)
class SoftCluster:
    """A running cluster. Commands reach its first node through `prefix`, with the variables of `env`."""

    folder: Path
    prefix: list[str]
    env: dict[str, str]

    def queue_pairs(self, event: str = "connected") -> list[dict[str, Any]]:
        """Return the trace's entry for each queue pair that has been `connected`, or `destroyed`."""
        entries = map(json.loads, (self.folder / "trace.jsonl").read_text().splitlines())
        return [entry for entry in entries if entry["event"] == event]

    def card_file(self, node: str, card: str, name: str) -> Path:
        """Return one of a card's files in sysfs, such as `fault`, which any host may write."""
        return self.folder / node / "sys/class/infiniband" / card / name

    def break_libmlx5(self) -> None:
        """Leave files that do not load, and that hide the machine's own."""
        for name in ("libmlx5.so", "libmlx5.so.1"):
            (self.folder / "lib" / name).write_bytes(b"")


def why_no_build() -> str | None:
    """Say what the libraries' build lacks, if anything."""
    if not shutil.which("gcc") or not os.path.exists(_HEADER):
        return "the software verbs need a C compiler and libibverbs' header: sudo apt-get install gcc libibverbs-dev"
    return None


def why_unavailable() -> str | None:
    """Say what a cluster lacks, if anything."""
    if os.geteuid():
        return "the nodes of the software verbs need root"
    if not all(map(shutil.which, ("ip", "nsenter", "unshare"))):
        return "the nodes of the software verbs need ip, nsenter and unshare: sudo apt-get install iproute2 util-linux"
    return why_no_build()


def build_libraries(folder: Path) -> None:
    """Compile libibverbs and libmlx5, under both of the names that NCCL tries."""
    folder.mkdir(parents=True, exist_ok=True)
    for source, name in (("verbs", "libibverbs.so"), ("mlx5", "libmlx5.so")):
        # Some ibv_ functions call others, and must not get those of a real libibverbs in the same process.
        linking = f"-Wl,-Bsymbolic,--version-script={_SOURCES / source}.map,-soname,{name}.1"
        options = ["-std=gnu11", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", linking]
        subprocess.run(["gcc", *options, "-o", folder / f"{name}.1", _SOURCES / f"{source}.c", "-ldl"], check=True)
        (folder / name).symlink_to(f"{name}.1")


@contextlib.contextmanager
def soft_cluster(nodes: Sequence[Sequence[Card]], workdir: Path, peer_memory: bool = False) -> Iterator[SoftCluster]:
    """Run nodes n1, n2 and so on, each with its list of cards. With `peer_memory`, they offer GPUDirect RDMA."""
    # Not in the caller's folder, since a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="soft-verbs-", dir="/tmp") as name:
        folder = Path(name)
        cards = [[asdict(card) for card in node] for node in nodes]
        shape = {"cards": cards, "workdir": str(workdir), "peer_memory": peer_memory}
        (folder / "shape.json").write_text(json.dumps(shape))
        env = _prepare(folder)
        with _holder([*_NAMESPACES, "--pid", "--fork", "--kill-child", "--mount-proc"], folder) as holder:
            namespaces = f"/proc/{holder.pid}/ns"
            enter = ["nsenter", f"--pid={namespaces}/pid_for_children", f"--mount={namespaces}/mnt"]
            yield SoftCluster(folder, [*enter, *json.loads((folder / "nodes.json").read_text())["n1"]], env)


def _prepare(folder: Path) -> dict[str, str]:
    """Make the libraries, the wire and Slurm's commands, and return an environment that finds them."""
    build_libraries(folder / "lib")
    (folder / "wire").mkdir()
    (folder / "bin").mkdir()
    (folder / "trace.jsonl").touch()
    for command in slurm.COMMANDS:
        words = shlex.join([sys.executable, "-IS", slurm.__file__, str(folder / "nodes.json"), command])
        (folder / "bin" / command).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / "bin" / command).chmod(0o755)
    env = dict(os.environ, SOFT_VERBS_WIRE=str(folder / "wire"), SOFT_VERBS_TRACE=str(folder / "trace.jsonl"))
    for variable, first in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
        env[variable] = os.pathsep.join(filter(None, [str(folder / first), env.get(variable)]))
    return env


@contextlib.contextmanager
def _holder(namespaces: Sequence[str], *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    """Run this module in new namespaces, which it holds until its input closes."""
    command = ["unshare", *namespaces, sys.executable, "-m", "soft_verbs.cluster", *map(str, arguments)]
    with subprocess.Popen(command, cwd=_SOURCES.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout or process.stdout.readline() != _READY:
            raise RuntimeError(f"{shlex.join(command)} did not come up")
        yield process


def _hold() -> None:
    os.write(sys.stdout.fileno(), _READY)
    sys.stdin.read()


def _be_switch(folder: Path, shape: dict[str, Any]) -> None:
    """Start the nodes, and join them with a bridge."""
    addresses = {f"n{number}": f"10.77.0.{number}" for number in range(1, len(shape["cards"]) + 1)}
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{it} {node}\n" for node, it in addresses.items()))
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    _ip([], "link add switch type bridge", "link set switch up")
    entries = {}
    with contextlib.ExitStack() as holders:
        for number, (node, address) in enumerate(addresses.items(), 1):
            pid = holders.enter_context(_holder(_NAMESPACES, folder, number)).pid
            entries[node] = ["nsenter", f"--target={pid}", *_NAMESPACES, "env", f"--chdir={shape['workdir']}"]
            _ip([], f"link add {node} type veth peer name eth0 netns {pid}", f"link set {node} master switch up")
            _ip(entries[node], "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        (folder / "nodes.json").write_text(json.dumps(entries))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Every orphan comes to this process.
        _hold()


def _be_node(folder: Path, shape: dict[str, Any], number: int) -> None:
    socket.sethostname(f"n{number}")
    cards = [Card(**card) for card in shape["cards"][number - 1]]
    mount_cards(folder / f"n{number}", cards, number, shape["peer_memory"])
    _hold()


def _ip(prefix: Sequence[str], *commands: str) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def _main(folder: str, number: str | None = None) -> None:
    shape = json.loads(Path(folder, "shape.json").read_text())
    if number:
        _be_node(Path(folder), shape, int(number))
    else:
        _be_switch(Path(folder), shape)


if __name__ == "__main__":
    _main(*sys.argv[1:])
