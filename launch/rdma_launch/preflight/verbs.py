"""Just enough of the job's own libibverbs for RDMA writes. Nothing is freed: the process's end does that.

The structures are those of <infiniband/verbs.h>. One that we only read may be cut short.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from rdma_launch.protocol import Endpoint, Route

QPT_RC = 2
QPS_INIT, QPS_RTR, QPS_RTS = 1, 2, 3
ACCESS_LOCAL_WRITE, ACCESS_REMOTE_WRITE = 1, 2
WR_RDMA_WRITE = 0
SEND_SIGNALED = 2
LINK_LAYER_ETHERNET = 2
QPF_GRH_REQUIRED = 1
QP_STATE, QP_ACCESS_FLAGS, QP_PKEY_INDEX, QP_PORT = 1 << 0, 1 << 3, 1 << 4, 1 << 5
QP_AV, QP_PATH_MTU, QP_TIMEOUT, QP_RETRY_CNT, QP_RNR_RETRY = 1 << 7, 1 << 8, 1 << 9, 1 << 10, 1 << 11
QP_RQ_PSN, QP_MAX_QP_RD_ATOMIC, QP_MIN_RNR_TIMER, QP_SQ_PSN = 1 << 12, 1 << 13, 1 << 15, 1 << 16
QP_MAX_DEST_RD_ATOMIC, QP_DEST_QPN = 1 << 17, 1 << 20
_ACCESS = ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE

Gid = c_uint64 * 2


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class PortAttr(Structure):
    """Mirrors `ibv_port_attr`, a port's state and addresses."""

    _fields_ = _fields(
        (c_int, "state max_mtu active_mtu gid_tbl_len"),
        (c_uint32, "port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr"),
        (c_uint16, "pkey_tbl_len lid sm_lid"),
        (c_uint8, "lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed phys_state"),
        (c_uint8, "link_layer flags"),
        (c_uint8 * 64, "_room"),
    )


class Mr(Structure):
    """Mirrors `ibv_mr`, a region of registered memory."""

    _fields_ = _fields((c_void_p, "context pd addr"), (c_size_t, "length"), (c_uint32, "handle lkey rkey"))


class Qp(Structure):
    """Mirrors the start of `ibv_qp`, a queue pair."""

    _fields_ = _fields((c_void_p, "context qp_context pd send_cq recv_cq srq"), (c_uint32, "handle qp_num"))


class QpCap(Structure):
    """Mirrors `ibv_qp_cap`, the sizes of a queue pair's queues."""

    _fields_ = _fields((c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data"))


class QpInitAttr(Structure):
    """Mirrors `ibv_qp_init_attr`, from which a queue pair is made."""

    _fields_ = _fields((c_void_p, "qp_context send_cq recv_cq srq"), (QpCap, "cap"), (c_int, "qp_type sq_sig_all"))


class GlobalRoute(Structure):
    """Mirrors `ibv_global_route`, the part of a path that crosses routers."""

    _fields_ = _fields((Gid, "dgid"), (c_uint32, "flow_label"), (c_uint8, "sgid_index hop_limit traffic_class"))


class AhAttr(Structure):
    """Mirrors `ibv_ah_attr`, the path to a peer."""

    _fields_ = _fields(
        (GlobalRoute, "grh"), (c_uint16, "dlid"), (c_uint8, "sl src_path_bits static_rate is_global port_num")
    )


class QpAttr(Structure):
    """Mirrors `ibv_qp_attr`, the settings of a queue pair."""

    _fields_ = _fields(
        (c_int, "qp_state cur_qp_state path_mtu path_mig_state"),
        (c_uint32, "qkey rq_psn sq_psn dest_qp_num qp_access_flags"),
        (QpCap, "cap"),
        (AhAttr, "ah_attr alt_ah_attr"),
        (c_uint16, "pkey_index alt_pkey_index"),
        (c_uint8, "en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout"),
        (c_uint8, "retry_cnt rnr_retry alt_port_num alt_timeout"),
        (c_uint32, "rate_limit"),
    )


class Sge(Structure):
    """Mirrors `ibv_sge`, one piece of local memory to send."""

    _fields_ = _fields((c_uint64, "addr"), (c_uint32, "length lkey"))


class Rdma(Structure):
    """Mirrors the part of `ibv_send_wr` that says where a write lands."""

    _fields_ = _fields((c_uint64, "remote_addr"), (c_uint32, "rkey"))


class SendWr(Structure):
    """Mirrors `ibv_send_wr`, a request to send."""

    _fields_ = _fields(
        (c_uint64, "wr_id"),
        (c_void_p, "next"),
        (POINTER(Sge), "sg_list"),
        (c_int, "num_sge opcode"),
        (c_uint32, "send_flags imm_data"),
        (Rdma, "wr"),
        (c_uint8 * 128, "_room"),
    )


class Wc(Structure):
    """Mirrors `ibv_wc`, the completion of a request."""

    _fields_ = _fields((c_uint64, "wr_id"), (c_int, "status opcode"), (c_uint32, "vendor_err"), (c_uint8 * 64, "_room"))


class ContextOps(Structure):
    """Mirrors `ibv_context_ops`: posting and polling are inline in the header, so the library exports neither."""

    _fields_ = _fields(
        (c_void_p * 11, "_before_poll_cq"),
        (ctypes.CFUNCTYPE(c_int, c_void_p, c_int, POINTER(Wc)), "poll_cq"),
        (c_void_p * 13, "_before_post_send"),
        (ctypes.CFUNCTYPE(c_int, POINTER(Qp), POINTER(SendWr), POINTER(c_void_p)), "post_send"),
    )


class Context(Structure):
    """Mirrors the start of `ibv_context`, an open device."""

    _fields_ = _fields((c_void_p, "device"), (ContextOps, "ops"))


_CONTEXT = POINTER(Context)
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "ibv_get_device_list": (POINTER(c_void_p), [POINTER(c_int)]),
    "ibv_get_device_name": (ctypes.c_char_p, [c_void_p]),
    "ibv_open_device": (_CONTEXT, [c_void_p]),
    "ibv_query_port": (c_int, [_CONTEXT, c_uint8, POINTER(PortAttr)]),
    "ibv_query_gid": (c_int, [_CONTEXT, c_uint8, c_int, POINTER(Gid)]),
    "ibv_alloc_pd": (c_void_p, [_CONTEXT]),
    "ibv_reg_mr": (POINTER(Mr), [c_void_p, c_void_p, c_size_t, c_int]),
    "ibv_create_cq": (c_void_p, [_CONTEXT, c_int, c_void_p, c_void_p, c_int]),
    "ibv_create_qp": (POINTER(Qp), [c_void_p, POINTER(QpInitAttr)]),
    "ibv_modify_qp": (c_int, [POINTER(Qp), POINTER(QpAttr), c_int]),
}


class VerbsError(Exception):
    """Names a function of libibverbs that failed, and its errno."""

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
    """Wraps libibverbs, loaded by the first of its names that works. Raises OSError when none does."""

    def __init__(self, names: Sequence[str]) -> None:
        self._library = load_first(names)
        for name, (result, arguments) in _FUNCTIONS.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments

    def call(self, name: str, *arguments: Any) -> Any:
        """Call one of the library's functions, and raise VerbsError if it fails."""
        result = getattr(self._library, name)(*arguments)
        returns_code = _FUNCTIONS[name][0] is c_int
        if bool(result) == returns_code:
            raise VerbsError(name, (result if returns_code and result > 0 else ctypes.get_errno()) or errno.EIO)
        return result

    def devices(self) -> dict[str, int]:
        """Return the pointer to each device, by its name."""
        count = c_int()
        listed = self.call("ibv_get_device_list", byref(count))
        return {self.call("ibv_get_device_name", it).decode(): it for it in listed[: count.value]}


class OpenPort:
    """Holds one port's open device and protection domain."""

    def __init__(self, library: Library, device: int, route: Route) -> None:
        self.library, self.route = library, route
        self.context = library.call("ibv_open_device", device)
        self.attributes, gid = PortAttr(), Gid()
        library.call("ibv_query_port", self.context, route.port, byref(self.attributes))
        library.call("ibv_query_gid", self.context, route.port, route.gid_index, byref(gid))
        self.gid = bytes(gid)
        self.domain = library.call("ibv_alloc_pd", self.context)

    def register(self, memory: mmap.mmap) -> Mr:
        """Lock this memory, and let peers write to it."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        region: Mr = self.library.call("ibv_reg_mr", self.domain, address, len(memory), _ACCESS).contents
        return region


class Connection:
    """Holds a reliable queue pair, with memory that its peer may write."""

    def __init__(self, port: OpenPort, size: int) -> None:
        self._port, self._call = port, port.library.call
        self.memory = mmap.mmap(-1, size)
        self._region = port.register(self.memory)
        self._queue = self._call("ibv_create_cq", port.context, 8, None, None, 0)
        wanted = QpInitAttr(None, self._queue, self._queue, None, QpCap(4, 1, 1, 1, 0), QPT_RC)
        self._pair = self._call("ibv_create_qp", port.domain, byref(wanted))
        self._modify(
            QP_PKEY_INDEX | QP_PORT | QP_ACCESS_FLAGS,
            qp_state=QPS_INIT,
            pkey_index=port.route.pkey_index,
            port_num=port.route.port,
            qp_access_flags=_ACCESS,
        )

    def endpoint(self) -> Endpoint:
        """Return what the peer needs to connect and to write here."""
        port = self._port
        return Endpoint(
            gid=port.gid.hex(),
            lid=port.attributes.lid,
            mtu=port.attributes.active_mtu,
            number=self._pair.contents.qp_num,
            address=self._region.addr,
            key=self._region.rkey,
        )

    def connect(self, peer: Endpoint, timeout_exponent: int) -> None:
        """Bring the queue pair to the state in which it can receive from this peer and send to it."""
        port, route = self._port, self._port.route
        path = AhAttr(dlid=peer["lid"], sl=route.service_level, port_num=route.port)
        if port.attributes.link_layer == LINK_LAYER_ETHERNET or port.attributes.flags & QPF_GRH_REQUIRED:
            gid = Gid.from_buffer_copy(bytes.fromhex(peer["gid"]))
            path.is_global, path.grh = 1, GlobalRoute(gid, 0, route.gid_index, 255, route.traffic_class)
        self._modify(
            QP_AV | QP_PATH_MTU | QP_DEST_QPN | QP_RQ_PSN | QP_MAX_DEST_RD_ATOMIC | QP_MIN_RNR_TIMER,
            qp_state=QPS_RTR,
            ah_attr=path,
            path_mtu=min(peer["mtu"], port.attributes.active_mtu),
            dest_qp_num=peer["number"],
            max_dest_rd_atomic=1,
            min_rnr_timer=12,
        )
        self._modify(
            QP_TIMEOUT | QP_RETRY_CNT | QP_RNR_RETRY | QP_SQ_PSN | QP_MAX_QP_RD_ATOMIC,
            qp_state=QPS_RTS,
            timeout=timeout_exponent,
            retry_cnt=7,
            rnr_retry=7,
            max_rd_atomic=1,
        )

    def write(self, peer: Endpoint, source: int, target: int, size: int) -> None:
        """Start a write of `size` bytes from our offset `source` to the peer's offset `target`."""
        part = Sge(self._region.addr + source, size, self._region.lkey)
        request = SendWr(sg_list=ctypes.pointer(part), num_sge=1, opcode=WR_RDMA_WRITE)
        request.send_flags, request.wr = SEND_SIGNALED, Rdma(peer["address"] + target, peer["key"])
        if code := self._port.context.contents.ops.post_send(self._pair, byref(request), byref(c_void_p())):
            raise VerbsError("ibv_post_send", abs(code))

    def poll(self) -> int | None:
        """Return the status of the next write to end, where 0 is success, or None if none has ended."""
        completion = Wc()
        count = self._port.context.contents.ops.poll_cq(self._queue, 1, byref(completion))
        if count < 0:
            raise VerbsError("ibv_poll_cq", errno.EIO)
        return int(completion.status) if count else None

    def _modify(self, mask: int, **attributes: Any) -> None:
        self._call("ibv_modify_qp", self._pair, byref(QpAttr(**attributes)), QP_STATE | mask)
