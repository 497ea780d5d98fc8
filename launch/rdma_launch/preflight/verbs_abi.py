"""libibverbs' structures, as <infiniband/verbs.h> lays them out. A structure that we only read may be cut short."""

from __future__ import annotations

from ctypes import CFUNCTYPE, POINTER, Structure, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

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


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class PortAttr(Structure):
    _fields_ = _fields(
        (c_int, "state max_mtu active_mtu gid_tbl_len"),
        (c_uint32, "port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr"),
        (c_uint16, "pkey_tbl_len lid sm_lid"),
        (c_uint8, "lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed phys_state"),
        (c_uint8, "link_layer flags"),
        (c_uint8 * 64, "_room"),
    )


class Mr(Structure):
    _fields_ = _fields((c_void_p, "context pd addr"), (c_size_t, "length"), (c_uint32, "handle lkey rkey"))


class Qp(Structure):
    _fields_ = _fields((c_void_p, "context qp_context pd send_cq recv_cq srq"), (c_uint32, "handle qp_num"))


class QpCap(Structure):
    _fields_ = _fields((c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data"))


class QpInitAttr(Structure):
    _fields_ = _fields((c_void_p, "qp_context send_cq recv_cq srq"), (QpCap, "cap"), (c_int, "qp_type sq_sig_all"))


Gid = c_uint64 * 2


class GlobalRoute(Structure):
    _fields_ = _fields((Gid, "dgid"), (c_uint32, "flow_label"), (c_uint8, "sgid_index hop_limit traffic_class"))


class AhAttr(Structure):
    _fields_ = _fields(
        (GlobalRoute, "grh"), (c_uint16, "dlid"), (c_uint8, "sl src_path_bits static_rate is_global port_num")
    )


class QpAttr(Structure):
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
    _fields_ = _fields((c_uint64, "addr"), (c_uint32, "length lkey"))


class Rdma(Structure):
    _fields_ = _fields((c_uint64, "remote_addr"), (c_uint32, "rkey"))


class SendWr(Structure):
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
    _fields_ = _fields((c_uint64, "wr_id"), (c_int, "status opcode"), (c_uint32, "vendor_err"), (c_uint8 * 64, "_room"))


class ContextOps(Structure):
    """Posting and polling are inline in the header, so the library exports neither."""

    _fields_ = _fields(
        (c_void_p * 11, "_before_poll_cq"),
        (CFUNCTYPE(c_int, c_void_p, c_int, POINTER(Wc)), "poll_cq"),
        (c_void_p * 13, "_before_post_send"),
        (CFUNCTYPE(c_int, POINTER(Qp), POINTER(SendWr), POINTER(c_void_p)), "post_send"),
    )


class Context(Structure):
    _fields_ = _fields((c_void_p, "device"), (ContextOps, "ops"))
