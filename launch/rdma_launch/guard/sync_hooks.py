"""Hooks Mooncake and NIXL, which carry an asynchronous job's weights.

The hooks give an engine the job's rails as it starts, unless the program or the user has chosen. Variables for the
whole job could not do that: UCX's also steer MPI, and Mooncake's would take away a card that the program names.

They also tell the agent what each engine opened, and how it first reached each peer. A hook that does not fit the
library's version says so and stands aside; it never fails the call that it watches.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import re
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rdma_launch.protocol import SyncReport

MOONCAKE, NIXL = "Mooncake", "NIXL"
# What follows the prefix is UCX's name for a setting, which holds only while NIXL starts it.
NIXL_PREFIX = "RDMA_LAUNCH_NIXL_"
MOONCAKE_DEVICES = "RDMA_LAUNCH_MOONCAKE_DEVICES"
MOONCAKE_TCP = "RDMA_LAUNCH_MOONCAKE_TCP"

_EVENTS_VARIABLE = "RDMA_LAUNCH_EVENTS_FILE"
_MOONCAKE_PORTS = (15000, 17000)
# With less, the bytes that set a connection up could pass for the payload.
_FEWEST_MEASURED_BYTES = 1 << 20
_MOST_PEERS = 64
_TCP_LISTEN = 10
# Of `struct tcp_info`: the state, the bytes acknowledged and the bytes received.
_TCP_INFO = struct.Struct("=B119xQQ")
# Where this has entries, GPUs on different nodes may reach each other over NVLink.
_NVLINK_CHANNELS = "/dev/nvidia-caps-imex-channels"


def install(module: Any) -> None:
    """Hook `mooncake.engine`, or the `_api` of one of NIXL's packages."""
    if module.__name__ == "mooncake.engine":
        with _standing_aside(MOONCAKE):
            _MooncakeHooks(module.TransferEngine)
    elif hasattr(module, "nixl_agent"):
        with _standing_aside(NIXL):
            _NixlHooks(module.nixl_agent)


def mooncake_ports(env: Mapping[str, str]) -> range:
    """Return the ports among which Mooncake picks its own. Older versions know only the misspelt names."""
    bounds = []
    for end, default in zip(("MIN", "MAX"), _MOONCAKE_PORTS):
        stated = env.get(f"MC_{end}_RPC_PORT", env.get(f"MC_{end}_PRC_PORT", ""))
        bounds.append(int(stated) if re.fullmatch(r"[0-9]{1,5}", stated) else default)
    # It refuses a range that ends among the privileged or the ephemeral ports.
    allowed = all(1024 <= port < 32768 or 61000 <= port < 65536 for port in bounds)
    first, last = bounds if allowed and bounds[0] <= bounds[1] else _MOONCAKE_PORTS
    return range(first, last + 1)


class _MooncakeHooks:
    """Watches each engine's start, when it installs one transport for good, whatever protocol it was asked for."""

    def __init__(self, engine_class: Any) -> None:
        self._names: dict[int, str] = {}
        self._reported: dict[tuple[str, str], bool] = {}
        for name in dir(engine_class):
            if name in ("initialize", "initialize_ext"):
                _wrap(engine_class, name, self._initialize)
            elif re.match(r"(batch_)?transfer_(a?sync|submit|read|write)", name):
                _wrap(engine_class, name, functools.partial(self._transfer, "transfer_sync" in name))

    def _initialize(self, call: Callable[..., Any], engine: Any, *arguments: Any, **options: Any) -> Any:
        before, env = _open_files(), {}
        with _standing_aside(MOONCAKE):
            if os.environ.get(MOONCAKE_TCP):
                env["MC_FORCE_TCP"] = "1"
            chosen = any(os.environ.get(name) for name in ("MC_TE_FILTERS", "MC_CUSTOM_TOPO_JSON"))
            if arguments[2:4] == ("rdma", "") and not chosen:
                arguments = (*arguments[:3], os.environ.get(MOONCAKE_DEVICES, ""), *arguments[4:])
        with _environment(env):
            result = call(engine, *arguments, **options)
        with _standing_aside(MOONCAKE):
            if result == 0:
                self._report_engine(engine, arguments, before)
        return result

    def _report_engine(self, engine: Any, arguments: tuple[Any, ...], before: set[tuple[int, str]]) -> None:
        name, metadata = arguments[:2]
        if metadata == "P2PHANDSHAKE":
            # It drops any port that it was given, and goes by the one that it took.
            host = name.rpartition(":")[0] if name.count(":") == 1 or "]:" in name else name
            name = f"{host}:{engine.get_rpc_port()}"
        self._names[id(engine)] = name = _without_brackets(name)
        opened = _open_files() - before
        cards, ports = _cards(opened), [it for it in _listening(opened) if it in mooncake_ports(os.environ)]
        # Every engine has a port for handshakes, and only the TCP transport a second. TENT mixes its transports.
        transport = None
        if not any(variable in os.environ for variable in ("MC_USE_TENT", "MC_USE_TEV1")):
            transport = {(2, False): "tcp", (1, True): "rdma"}.get((len(ports), bool(cards)))
        forced = "MC_FORCE_TCP" in os.environ
        _emit(library=MOONCAKE, engine=name, cards=cards, ports=ports, transport=transport, forced=forced)

    def _transfer(self, waits: bool, call: Callable[..., Any], engine: Any, *arguments: Any, **options: Any) -> Any:
        result = call(engine, *arguments, **options)
        with _standing_aside(MOONCAKE):
            name, peer = self._names.get(id(engine), ""), arguments[0] if arguments else options["target_hostname"]
            # One that fails counts too: an engine on TCP cannot reach one on RDMA.
            done = waits and result == 0
            earlier = self._reported.get((name, peer))
            is_new = len(self._reported) < _MOST_PEERS if earlier is None else done and not earlier
            if name and is_new:
                self._reported[name, peer] = done
                _emit(library=MOONCAKE, engine=name, peer=_without_brackets(peer), done=done)
        return result


class _Watched(NamedTuple):
    """Describes a NIXL transfer that is being measured."""

    agent: str
    peer: str
    size: int
    tcp_before: dict[tuple[int, int], int]


class _NixlHooks:
    """Counts the bytes on UCX's sockets: it chooses for each peer and kind of memory, so only they show the way."""

    def __init__(self, agent_class: Any) -> None:
        self._measured: set[tuple[str, str]] = set()
        self._watched: dict[int, _Watched] = {}
        _wrap(agent_class, "create_backend", self._create_backend)
        _wrap(agent_class, "initialize_xfer", self._initialize_xfer)
        _wrap(agent_class, "transfer", self._progress)
        _wrap(agent_class, "check_xfer_state", self._progress)

    def _create_backend(self, call: Callable[..., Any], agent: Any, *arguments: Any, **options: Any) -> Any:
        if (arguments[0] if arguments else options.get("backend")) != "UCX":
            return call(agent, *arguments, **options)
        before, env = _open_files(), {}
        with _standing_aside(NIXL):
            env = _ucx_settings(arguments[1] if len(arguments) > 1 else options.get("initParams", {}))
        with _environment(env):
            result = call(agent, *arguments, **options)
        with _standing_aside(NIXL):
            opened = _open_files() - before
            nvlink = os.path.isdir(_NVLINK_CHANNELS) and bool(os.listdir(_NVLINK_CHANNELS))
            _emit(library=NIXL, engine=agent.name, cards=_cards(opened), ports=_listening(opened), nvlink=nvlink)
        return result

    def _initialize_xfer(self, call: Callable[..., Any], agent: Any, *arguments: Any, **options: Any) -> Any:
        handle = call(agent, *arguments, **options)
        with _standing_aside(NIXL):
            self._watched.pop(id(handle), None)  # One that was dropped unfinished may have had this id.
            given = {**dict(zip(("operation", "local_descs", "remote_descs", "remote_agent"), arguments)), **options}
            peer, parts = os.fsdecode(given["remote_agent"]), given["local_descs"]
            if (agent.name, peer) not in self._measured and len(self._measured) < _MOST_PEERS:
                size = sum(parts[index][1] for index in range(parts.descCount()))
                if size >= _FEWEST_MEASURED_BYTES and agent.query_xfer_backend(handle) == "UCX":
                    self._measured.add((agent.name, peer))
                    self._watched[id(handle)] = _Watched(agent.name, peer, size, _tcp_bytes())
        return handle

    def _progress(self, call: Callable[..., Any], agent: Any, *arguments: Any, **options: Any) -> Any:
        state = call(agent, *arguments, **options)
        if self._watched and state == "DONE":
            with _standing_aside(NIXL):
                if watched := self._watched.pop(id(arguments[0] if arguments else options["handle"]), None):
                    moved = [[*ends, count - watched.tcp_before.get(ends, 0)] for ends, count in _tcp_bytes().items()]
                    tcp = [connection for connection in moved if connection[2] > 0]
                    _emit(library=NIXL, engine=watched.agent, peer=watched.peer, done=True, size=watched.size, tcp=tcp)
        return state


def _ucx_settings(parameters: Mapping[str, str]) -> dict[str, str]:
    """Return the kit's settings, less those that the program, the environment or a ucx.conf has chosen."""
    stated = set(os.environ)
    libraries = re.findall(r"/\S*(?=/libucs[-.])", Path("/proc/self/maps").read_text(errors="replace"))
    beside = [f"{folder}/../etc/ucx" for folder in set(libraries)]
    for folder in filter(None, ["/etc/ucx", *beside, os.environ.get("HOME"), os.environ.get("UCX_CONFIG_DIR"), "."]):
        with contextlib.suppress(OSError):
            stated.update(re.findall(r"(?m)^\s*(UCX_\w+)\s*=", Path(folder, "ucx.conf").read_text(errors="replace")))
    stated.update(f"UCX_{name}" for name in re.findall(r"(\w+)=", parameters.get("engine_config", "")))
    if parameters.get("device_list") or "UCX_NET_DEVICES" in stated:
        stated.update(("UCX_NET_DEVICES", "UCX_IB_GID_INDEX"))  # The rails' index may not fit other cards.
    ours = {name.removeprefix(NIXL_PREFIX): it for name, it in os.environ.items() if name.startswith(NIXL_PREFIX)}
    return {name: value for name, value in ours.items() if name not in stated}


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    call = getattr(owner, name)

    @functools.wraps(call)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(call, *arguments, **options)

    setattr(owner, name, hooked)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


_stood_aside: set[str] = set()


@contextlib.contextmanager
def _standing_aside(library: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if library not in _stood_aside:
            _stood_aside.add(library)
            _emit(library=library, unfit=f"{type(error).__name__}: {error}"[:200])


def _emit(**report: Unpack[SyncReport]) -> None:
    with contextlib.suppress(KeyError, OSError), open(os.environ[_EVENTS_VARIABLE], "ab", buffering=0) as events:
        events.write(json.dumps({"kind": "WeightSync", "report": report}).encode() + b"\n")


def _without_brackets(name: str) -> str:
    """Remove the brackets that only some programs put around an IPv6 address."""
    return name.replace("[", "").replace("]", "")


def _open_files() -> set[tuple[int, str]]:
    files = set()
    with contextlib.suppress(OSError):
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):  # The listing's own.
                files.add((int(number), os.readlink(f"/proc/self/fd/{number}")))
    return files


def _cards(files: set[tuple[int, str]]) -> list[str]:
    cards = set()
    for _, target in files:
        if target.startswith("/dev/infiniband/uverbs"):
            device = os.path.basename(target)
            with contextlib.suppress(OSError):
                device = Path("/sys/class/infiniband_verbs", device, "ibdev").read_text().strip()
            cards.add(device)
    return sorted(cards)


def _listening(files: set[tuple[int, str]]) -> list[int]:
    return sorted(it.port for it in _tcp_sockets(files) if it.listening)


def _tcp_bytes() -> dict[tuple[int, int], int]:
    """Count the bytes of each connection to another address, by its own port and its peer's."""
    return {(it.port, it.peer_port): it.moved for it in _tcp_sockets(_open_files()) if it.leaves_the_address}


class _TcpSocket(NamedTuple):
    listening: bool
    port: int
    peer_port: int
    leaves_the_address: bool
    moved: int


def _tcp_sockets(files: set[tuple[int, str]]) -> Iterator[_TcpSocket]:
    """Yield the TCP sockets by asking libc: a Python socket around another's descriptor may make it non-blocking."""
    libc = ctypes.CDLL(None)

    def ask(function: Any, *arguments: int) -> bytes:
        answer = ctypes.create_string_buffer(_TCP_INFO.size)
        return b"" if function(*arguments, answer, ctypes.byref(ctypes.c_uint32(len(answer)))) else answer.raw

    for number, target in files:
        if target.startswith("socket:") and (info := ask(libc.getsockopt, number, socket.SOL_TCP, socket.TCP_INFO)):
            state, acknowledged, received = _TCP_INFO.unpack(info)
            own, peer = ask(libc.getsockname, number), ask(libc.getpeername, number)
            address = slice(4, 8) if int.from_bytes(own[:2], sys.byteorder) == socket.AF_INET else slice(8, 24)
            port, peer_port = (int.from_bytes(end[2:4], "big") for end in (own, peer))
            leaves = bool(peer) and own[address] != peer[address]
            yield _TcpSocket(state == _TCP_LISTEN, port, peer_port, leaves, acknowledged + received)
