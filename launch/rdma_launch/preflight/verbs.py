"""Just enough of the job's own libibverbs for RDMA writes. Nothing is freed: the process's end does that."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from rdma_launch.preflight import verbs_abi as abi

_ACCESS = abi.ACCESS_LOCAL_WRITE | abi.ACCESS_REMOTE_WRITE
_CONTEXT = POINTER(abi.Context)
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "ibv_get_device_list": (POINTER(c_void_p), [POINTER(c_int)]),
    "ibv_get_device_name": (c_char_p, [c_void_p]),
    "ibv_open_device": (_CONTEXT, [c_void_p]),
    "ibv_query_port": (c_int, [_CONTEXT, ctypes.c_uint8, POINTER(abi.PortAttr)]),
    "ibv_query_gid": (c_int, [_CONTEXT, ctypes.c_uint8, c_int, POINTER(abi.Gid)]),
    "ibv_alloc_pd": (c_void_p, [_CONTEXT]),
    "ibv_reg_mr": (POINTER(abi.Mr), [c_void_p, c_void_p, c_size_t, c_int]),
    "ibv_create_cq": (c_void_p, [_CONTEXT, c_int, c_void_p, c_void_p, c_int]),
    "ibv_create_qp": (POINTER(abi.Qp), [c_void_p, POINTER(abi.QpInitAttr)]),
    "ibv_modify_qp": (c_int, [POINTER(abi.Qp), POINTER(abi.QpAttr), c_int]),
}


class VerbsError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed: {os.strerror(code)}")
        self.function, self.code = function, code


def load_first(names: Sequence[str]) -> ctypes.CDLL:
    """Load the first of these libraries that will load, as NCCL does. Raises the last one's OSError."""
    for name in names[:-1]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, use_errno=True)
    return ctypes.CDLL(names[-1], use_errno=True)


class Library:
    """libibverbs, by the first of its names that loads. Raises OSError when none does."""

    def __init__(self, names: Sequence[str]) -> None:
        self._library = load_first(names)
        for name, (result, arguments) in _FUNCTIONS.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments

    def call(self, name: str, *arguments: Any) -> Any:
        result = getattr(self._library, name)(*arguments)
        returns_code = _FUNCTIONS[name][0] is c_int
        if bool(result) == returns_code:
            raise VerbsError(name, (result if returns_code and result > 0 else ctypes.get_errno()) or errno.EIO)
        return result

    def devices(self) -> dict[str, int]:
        count = c_int()
        listed = self.call("ibv_get_device_list", byref(count))
        return {self.call("ibv_get_device_name", it).decode(): it for it in listed[: count.value]}


@dataclass(frozen=True)
class Route:
    """How NCCL would send from a port."""

    device: str
    port: int
    gid_index: int = 0
    traffic_class: int = 0
    service_level: int = 0
    pkey_index: int = 0
    # Why the GID cannot cross a router, where the port has another that can.
    gid_flaw: str | None = None


class OpenPort:
    def __init__(self, library: Library, device: int, route: Route) -> None:
        self.library, self.route = library, route
        self.context = library.call("ibv_open_device", device)
        self.attributes, gid = abi.PortAttr(), abi.Gid()
        library.call("ibv_query_port", self.context, route.port, byref(self.attributes))
        library.call("ibv_query_gid", self.context, route.port, route.gid_index, byref(gid))
        self.gid = bytes(gid)
        self.domain = library.call("ibv_alloc_pd", self.context)

    @property
    def ethernet(self) -> bool:
        return bool(self.attributes.link_layer == abi.LINK_LAYER_ETHERNET)

    def register(self, memory: mmap.mmap) -> abi.Mr:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        region: abi.Mr = self.library.call("ibv_reg_mr", self.domain, address, len(memory), _ACCESS).contents
        return region


class Connection:
    """A reliable queue pair, with memory that its peer may write."""

    def __init__(self, port: OpenPort, size: int) -> None:
        self._port, self._call = port, port.library.call
        self.memory = mmap.mmap(-1, size)
        self._region = port.register(self.memory)
        self._queue = self._call("ibv_create_cq", port.context, 8, None, None, 0)
        wanted = abi.QpInitAttr(None, self._queue, self._queue, None, abi.QpCap(4, 1, 1, 1, 0), abi.QPT_RC)
        self._pair = self._call("ibv_create_qp", port.domain, byref(wanted))
        self._modify(
            abi.QP_PKEY_INDEX | abi.QP_PORT | abi.QP_ACCESS_FLAGS,
            qp_state=abi.QPS_INIT,
            pkey_index=port.route.pkey_index,
            port_num=port.route.port,
            qp_access_flags=_ACCESS,
        )

    def endpoint(self) -> dict[str, Any]:
        port = self._port
        place = {"gid": port.gid.hex(), "lid": port.attributes.lid, "mtu": port.attributes.active_mtu}
        return {**place, "number": self._pair.contents.qp_num, "address": self._region.addr, "key": self._region.rkey}

    def connect(self, peer: dict[str, Any], timeout_exponent: int) -> None:
        port, route = self._port, self._port.route
        path = abi.AhAttr(dlid=peer["lid"], sl=route.service_level, port_num=route.port)
        if port.ethernet or port.attributes.flags & abi.QPF_GRH_REQUIRED:
            gid = abi.Gid.from_buffer_copy(bytes.fromhex(peer["gid"]))
            path.is_global, path.grh = 1, abi.GlobalRoute(gid, 0, route.gid_index, 255, route.traffic_class)
        self._modify(
            abi.QP_AV
            | abi.QP_PATH_MTU
            | abi.QP_DEST_QPN
            | abi.QP_RQ_PSN
            | abi.QP_MAX_DEST_RD_ATOMIC
            | abi.QP_MIN_RNR_TIMER,
            qp_state=abi.QPS_RTR,
            ah_attr=path,
            path_mtu=min(peer["mtu"], port.attributes.active_mtu),
            dest_qp_num=peer["number"],
            max_dest_rd_atomic=1,
            min_rnr_timer=12,
        )
        self._modify(
            abi.QP_TIMEOUT | abi.QP_RETRY_CNT | abi.QP_RNR_RETRY | abi.QP_SQ_PSN | abi.QP_MAX_QP_RD_ATOMIC,
            qp_state=abi.QPS_RTS,
            timeout=timeout_exponent,
            retry_cnt=7,
            rnr_retry=7,
            max_rd_atomic=1,
        )

    def write(self, peer: dict[str, Any], source: int, target: int, size: int) -> None:
        part = abi.Sge(self._region.addr + source, size, self._region.lkey)
        request = abi.SendWr(sg_list=ctypes.pointer(part), num_sge=1, opcode=abi.WR_RDMA_WRITE)
        request.send_flags, request.wr = abi.SEND_SIGNALED, abi.Rdma(peer["address"] + target, peer["key"])
        if code := self._port.context.contents.ops.post_send(self._pair, byref(request), byref(c_void_p())):
            raise VerbsError("ibv_post_send", abs(code))

    def poll(self) -> int | None:
        """The status of the next write to end: 0 is success."""
        completion = abi.Wc()
        count = self._port.context.contents.ops.poll_cq(self._queue, 1, byref(completion))
        if count < 0:
            raise VerbsError("ibv_poll_cq", errno.EIO)
        return int(completion.status) if count else None

    def _modify(self, mask: int, **attributes: Any) -> None:
        self._call("ibv_modify_qp", self._pair, byref(abi.QpAttr(**attributes)), abi.QP_STATE | mask)
