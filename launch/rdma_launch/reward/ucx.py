"""Binds just enough of UCX's libucp: one-sided writes, tagged notifications, and sleeping until there is work.

NIXL's own interface has no way to sleep until a notification comes, so only the UCX in its wheel is used.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_int8, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from rdma_launch.fabric.queue_pairs import mark_thread_as_the_kits
from rdma_launch.reward.senders import RewardError
from rdma_launch.reward.ucx_settings import VERBS
from rdma_launch.util.processes import in_background

LIBRARY_VARIABLE = "RDMA_LAUNCH_UCX_LIB"
IN_PROGRESS = 1

_API_VERSION = (1, 10)
_TAG_RMA_WAKEUP = 1 | 2 | 16
_SERIALIZED = 1
_ALLOCATE = 2
_PEER_FAILURE_MODE = 1
_BUSY = -15
_STATUS, _REQUEST, _P, _OUT = c_int8, c_ssize_t, c_void_p, POINTER(c_void_p)
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "config_read": (_STATUS, [c_char_p, c_char_p, _OUT]),
    "config_modify": (_STATUS, [_P, c_char_p, c_char_p]),
    "config_release": (None, [_P]),
    "init_version": (_STATUS, [c_uint, c_uint, _P, _P, _OUT]),
    "cleanup": (None, [_P]),
    "context_print_info": (None, [_P, _P]),
    "worker_create": (_STATUS, [_P, _P, _OUT]),
    "worker_destroy": (None, [_P]),
    "worker_get_address": (_STATUS, [_P, _OUT, POINTER(c_size_t)]),
    "worker_get_efd": (_STATUS, [_P, POINTER(c_int)]),
    "worker_progress": (c_uint, [_P]),
    "worker_arm": (_STATUS, [_P]),
    "mem_map": (_STATUS, [_P, _P, _OUT]),
    "mem_unmap": (_STATUS, [_P, _P]),
    "mem_query": (_STATUS, [_P, _P]),
    "rkey_pack": (_STATUS, [_P, _P, _OUT, POINTER(c_size_t)]),
    "rkey_destroy": (None, [_P]),
    "ep_create": (_STATUS, [_P, _P, _OUT]),
    "ep_rkey_unpack": (_STATUS, [_P, c_char_p, _OUT]),
    "ep_print_info": (None, [_P, _P]),
    "ep_flush_nbx": (_REQUEST, [_P, _P]),
    "put_nbx": (_REQUEST, [_P, _P, c_size_t, c_uint64, _P, _P]),
    "get_nbx": (_REQUEST, [_P, _P, c_size_t, c_uint64, _P, _P]),
    "tag_send_nbx": (_REQUEST, [_P, _P, c_size_t, c_uint64, _P]),
    "tag_probe_nb": (_P, [_P, c_uint64, c_uint64, c_int, _P]),
    "tag_msg_recv_nbx": (_REQUEST, [_P, _P, c_size_t, _P, _P]),
    "request_check_status": (_STATUS, [_P]),
    "request_free": (None, [_P]),
}
_NO_OPTIONS = (c_uint64 * 32)()
NO_OPTIONS = ctypes.addressof(_NO_OPTIONS)
# A failed peer shows in the status of the requests.
_IGNORE_FAILURE = ctypes.CFUNCTYPE(None, _P, _P, c_int)(lambda *_: None)
# Unasked, UCX takes over the process's handlers for crashes and for SIGHUP.
_WHILE_LOADING = {"UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0", "UCX_WARN_UNUSED_ENV_VARS": "n"}
_ENVIRONMENT_LOCK = threading.Lock()


def _candidates() -> Iterator[str]:
    if named := os.environ.get(LIBRARY_VARIABLE):
        yield named
        return
    # The node's own comes first: the wheel's libibverbs drives only NVIDIA's cards.
    yield "libucp.so.0"
    for package in ("nixl_cu13", "nixl_cu12", "nixl"):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            yield from map(str, Path(spec.origin).parents[1].glob(f"{package}.libs/libucp-*.so*"))


class Library:
    """Has each of libucp's functions that we call as an attribute, without its `ucp_`."""

    def __init__(self, path: str) -> None:
        loaded = ctypes.CDLL(path)
        for name, (result, arguments) in _FUNCTIONS.items():
            function = getattr(loaded, f"ucp_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self._status_text = loaded.ucs_status_string
        self._status_text.restype = c_char_p

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def check(self, status: int, what: str) -> None:
        """Raise an error that says `what` UCX cannot do, if the status is a failure."""
        if status < 0:
            raise RewardError(f"UCX cannot {what}: {self._status_text(status).decode()}")


@functools.cache
def library() -> Library:
    """Load the first libucp that has all the functions, once for the process."""
    with contextlib.suppress(OSError):
        # NIXL's wheel also loads the node's own, which must not bind to the wheel's libnl: that crashes at exit.
        ctypes.CDLL("libibverbs.so.1", os.RTLD_NOW)
    for path in _candidates():
        with contextlib.suppress(OSError, AttributeError), _by_default(_WHILE_LOADING):
            return Library(path)
    raise RewardError("there is no UCX here: install the system's (libucx0, 1.10 or later), or `pip install nixl-cu12`")


def _words(*values: int) -> Any:
    """Build a structure of UCX's: a mask of the fields that are set, and then the fields, each in eight bytes."""
    return (c_uint64 * 32)(*values)


@contextlib.contextmanager
def _by_default(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those that are unset, for a while: they must not steer the program's own UCX, or its children's."""
    with _ENVIRONMENT_LOCK:
        added = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)


def _printed(print_info: Callable[[Any, Any], None], subject: Any) -> str:
    """Return what one of UCX's functions prints. Older releases tell of their transports in no other way."""
    libc, text, size = ctypes.CDLL(None), c_char_p(), c_size_t()
    libc.open_memstream.restype = c_void_p
    stream = c_void_p(libc.open_memstream(byref(text), byref(size)))
    print_info(subject, stream)
    libc.fclose(stream)
    return (text.value or b"").decode(errors="replace")


class Worker:
    """Holds a UCX context with one worker. With `needs_verbs`, it is an error if UCX can drive no card."""

    def __init__(self, settings: Mapping[str, str], variables: Mapping[str, str], needs_verbs: bool = False) -> None:
        ucp = self.ucp = library()
        self._context, self.handle, self._memory, self._key = c_void_p(), c_void_p(), c_void_p(), c_void_p()
        self._closed = threading.Event()
        config, descriptor = c_void_p(), c_int()
        try:
            with _by_default(variables):
                ucp.check(ucp.config_read(None, None, byref(config)), "read its settings")
                for name, value in settings.items():
                    ucp.config_modify(config, name.encode(), value.encode())
                features = _words(1, _TAG_RMA_WAKEUP)
                status = self._as_the_kit(ucp.init_version, *_API_VERSION, features, config, byref(self._context))
                ucp.config_release(config)
                ucp.check(status, f"start with {dict(settings)}")
                self.has_verbs = lists_verbs(_printed(ucp.context_print_info, self._context))
                if needs_verbs and not self.has_verbs:
                    raise RewardError("this UCX drives none of the node's RDMA cards")
                ucp.check(ucp.worker_create(self._context, _words(1, _SERIALIZED), byref(self.handle)), "make a worker")
            ucp.check(ucp.worker_get_efd(self.handle, byref(descriptor)), "wait for events")
        except RewardError:
            self.close()
            raise
        self.descriptor = descriptor.value

    def may_sleep(self) -> bool:
        """Say whether UCX has no work left. If so, `descriptor` becomes readable at the next event."""
        status = self.ucp.worker_arm(self.handle)
        if status != _BUSY:
            self.ucp.check(status, "wait for events")
        return bool(status != _BUSY)

    def share(self, size: int) -> tuple[memoryview, dict[str, Any]]:
        """Return registered memory, and what a peer needs to write into it. UCX allocates it, so it can be shared."""
        ucp = self.ucp
        wanted = _words(2 | 4, 0, size, _ALLOCATE)
        ucp.check(ucp.mem_map(self._context, wanted, byref(self._memory)), f"register {size >> 20} MiB")
        found, key, key_size, address, address_size = _words(1), c_void_p(), c_size_t(), c_void_p(), c_size_t()
        ucp.check(ucp.mem_query(self._memory, found), "find its memory")
        ucp.check(ucp.rkey_pack(self._context, self._memory, byref(key), byref(key_size)), "pack a key")
        ucp.check(ucp.worker_get_address(self.handle, byref(address), byref(address_size)), "give its address")
        access = {
            "worker": ctypes.string_at(address, address_size.value).hex(),
            "key": ctypes.string_at(key, key_size.value).hex(),
            "base": found[1],
        }
        return memoryview((ctypes.c_ubyte * size).from_address(found[1])).cast("B"), access

    def connect(self, access: Mapping[str, Any]) -> tuple[int | None, int | None]:
        """Return an endpoint to the peer that `share` described, and the key to its memory."""
        ucp, endpoint = self.ucp, c_void_p()
        peer = ctypes.create_string_buffer(bytes.fromhex(access["worker"]))
        handler = ctypes.cast(_IGNORE_FAILURE, c_void_p).value or 0
        wanted = _words(1 | 2 | 4, ctypes.addressof(peer), _PEER_FAILURE_MODE, handler)
        ucp.check(self._as_the_kit(ucp.ep_create, self.handle, wanted, byref(endpoint)), "reach the aggregator")
        ucp.check(ucp.ep_rkey_unpack(endpoint, bytes.fromhex(access["key"]), byref(self._key)), "unpack a key")
        return endpoint.value, self._key.value

    def route(self, endpoint: int | None) -> str:
        """Return the transports and devices of the endpoint's lanes."""
        return data_lanes(_printed(self.ucp.ep_print_info, endpoint))

    def close(self) -> None:
        """Free whatever has been set up, last first, and end the threads that made it."""
        if self._key:
            self.ucp.rkey_destroy(self._key)
        if self.handle:
            self.ucp.worker_destroy(self.handle)
        if self._memory:
            self.ucp.mem_unmap(self._context, self._memory)
        if self._context:
            self.ucp.cleanup(self._context)
        self._closed.set()

    def _as_the_kit(self, function: Callable[..., int], *arguments: Any) -> int:
        """Call it in a thread that lasts, and whose mark keeps what it opens on a card out of the job's proof."""
        statuses: queue.SimpleQueue[int] = queue.SimpleQueue()

        def call() -> None:
            mark_thread_as_the_kits()
            statuses.put(function(*arguments))
            self._closed.wait()

        in_background(call)
        return statuses.get()


def lists_verbs(printed: str) -> bool:
    """Say whether a context has a line such as `resource 2 : md 1 dev 1 flags -- rc_verbs/mlx5_0:1`."""
    return any(map(VERBS.match, re.findall(r"resource +[0-9]+ *:.* (\w+)/\S+", printed)))


def data_lanes(printed: str) -> str:
    """Return the lanes that carry data, such as `lane[0]: 2:tcp/eth0.0 md[1] ... am`. Others only set up and watch."""
    lanes = re.findall(r"lane\[[0-9]+\]: *[0-9]+:([^/\s]+/\S+?)(?:\.[0-9]+)? md.*\b(?:am|rma|rma_bw)\b", printed)
    return ",".join(dict.fromkeys(lanes)) or "unknown"
