"""Decides what UCX may use for rewards, from the environment alone: loading UCX takes a good part of a second.

UCX's TCP transport listens on a port, and lets any caller write to the process's memory. So it is used only where
`ucx` is named. `auto` keeps UCX to verbs and shared memory.
"""

import os
import re

from rdma_launch.fabric.choices import number
from rdma_launch.reward.senders import RewardError

DEVICES_VARIABLE = "RDMA_LAUNCH_UCX_DEVICES"
# UCX's transports that drive a card, and its aliases for them.
VERBS = re.compile(r"\\?(ib|rc|dc|ud|srd)(_\w+)?\b")

# How the kit keeps a job on TCP.
_WITHOUT_RDMA = "tcp,self,sm"
# UCX makes its System V segments writable by the user's whole group. Its POSIX ones are the user's alone.
_PRIVATE_MEMORY = {"ALLOC_PRIO": "md:posix,thp,mmap,heap"}
_WITH_SYSTEM_V = ("sm", "shm", "mm", "sysv")
_WITHIN_THE_NODE = {**_PRIVATE_MEMORY, "TLS": "self,posix", "NET_DEVICES": "all"}
# So that rewards travel in the fabric's lossless class too.
_AS_NCCL = {"UCX_IB_TRAFFIC_CLASS": "NCCL_IB_TC", "UCX_IB_SL": "NCCL_IB_SL", "UCX_IB_GID_INDEX": "NCCL_IB_GID_INDEX"}
_OPEN_PORT = "over TCP it would let any caller in"


def variables() -> dict[str, str]:
    """Return the defaults for UCX's single transports, which older releases read only from the environment."""
    found = {
        # Or shared memory is passed over where peers may fail.
        "UCX_MM_ERROR_HANDLING": "y",
        # As it receives. With its default of 8 KiB, it is slow.
        "UCX_TCP_TX_SEG_SIZE": "64k",
        # Connections on a card are set up by datagrams. This check takes their IP version from a field that only
        # NVIDIA's cards fill, and so drops them all on other RoCE cards, and on Soft-RoCE.
        "UCX_UD_VERBS_ETH_DGID_CHECK": "n",
        # UCX may abort the process when a datagram stays unanswered. We keep the time, and the registry reports deaths.
        "UCX_UD_TIMEOUT": "1000000m",
    }
    for ucx_name, nccl_name in _AS_NCCL.items():
        if (value := number(os.environ.get(nccl_name, ""))) is not None and value >= 0:
            found[ucx_name] = str(value)
    return found


def is_one_node(host: str) -> bool:
    """Say whether every sender to an aggregator at `host` must be on its node."""
    return os.environ.get(DEVICES_VARIABLE) == "lo" or host == "localhost" or host.startswith("127.")


def without_tcp(one_node: bool, rdma: bool, shared_memory: bool) -> dict[str, str]:
    """Return settings under which UCX listens on no port. Where there are none, the error says why."""
    if one_node and shared_memory:
        return _WITHIN_THE_NODE
    devices, stated = os.environ.get(DEVICES_VARIABLE, "all"), os.environ.get("UCX_TLS", "")
    if not rdma or stated.startswith(_WITHOUT_RDMA):
        raise RewardError(f"UCX may not use RDMA here, and {_OPEN_PORT}")
    rails = [device for device in devices.split(",") if ":" in device]
    if not (os.path.exists("/dev/infiniband") if devices == "all" else rails):
        raise RewardError(f"UCX has no RDMA port here, and {_OPEN_PORT}")
    if _allows_only(stated) and not any(map(VERBS.match, stated.split(","))):
        raise RewardError(f"UCX_TLS={stated} keeps UCX off the cards, and {_OPEN_PORT}")
    settings = {**_PRIVATE_MEMORY, "TLS": _transports(stated, ["tcp"], shared_memory)}
    if rails and "UCX_NET_DEVICES" not in os.environ:
        settings["NET_DEVICES"] = ",".join(rails)
    return settings


def with_tcp(rdma: bool, shared_memory: bool) -> dict[str, str]:
    """Return the settings for a `ucx` that was named, which must work with or without cards."""
    devices, stated = os.environ.get(DEVICES_VARIABLE), os.environ.get("UCX_TLS", "")
    if devices == "lo" and shared_memory and (not stated or stated.startswith(_WITHOUT_RDMA)):
        return _WITHIN_THE_NODE
    settings = dict(_PRIVATE_MEMORY)
    if devices and "UCX_NET_DEVICES" not in os.environ:
        settings["NET_DEVICES"] = devices
    if not rdma or stated.startswith(_WITHOUT_RDMA):
        settings["TLS"] = "tcp,self,posix" if shared_memory else "tcp"
    else:
        # Datagrams must stay: UCX 1.13 can crash when it sets a card's connection up over TCP.
        settings["TLS"] = _transports(stated, [], shared_memory)
    return settings


def _allows_only(stated: str) -> bool:
    return bool(stated) and not stated.startswith("^") and "all" not in stated.split(",")


def _transports(stated: str, left_out: list[str], shared_memory: bool) -> str:
    """Narrow the user's UCX_TLS, which may be empty, a list of what to use, or with `^` a list of what not to."""
    names = [name for name in stated.removeprefix("^").split(",") if name]
    if _allows_only(stated):
        kept = [name for name in names if name.lstrip("\\").partition(":")[0] not in left_out]
        private = ["posix" if name.lstrip("\\") in _WITH_SYSTEM_V else name for name in kept]
        return ",".join(dict.fromkeys(name for name in private if shared_memory or name != "posix"))
    excluded = [*(names if stated.startswith("^") else []), *left_out, "sysv" if shared_memory else "sm"]
    if os.path.exists("/dev/nvidiactl"):
        excluded.append("cuda")  # UCX would start CUDA in every scorer.
    return "^" + ",".join(dict.fromkeys(excluded))
