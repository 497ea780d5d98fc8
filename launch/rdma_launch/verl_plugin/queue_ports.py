"""Shows, before the first step, that TransferQueue's ports ask for the job's key. Otherwise the job says so."""

from __future__ import annotations

import os
import socket

from rdma_launch.errors import name_some
from rdma_launch.guard import SWITCH_VARIABLE
from rdma_launch.protocol import Remark, emit
from rdma_launch.verl_plugin import patches

_RISK = "whoever can reach its ports can run code as you"
# ZMTP 3's signature and major version. The answer has the server's mechanism in these bytes.
_GREETING, _MECHANISM = b"\xff" + bytes(8) + b"\x7f\x03", slice(12, 32)
_GUARDED = ("CURVE", "PLAIN")
_PATIENCE_S = 30


def check_queue_ports() -> None:
    if os.environ.get(SWITCH_VARIABLE) == "off":
        emit(Remark(f"{SWITCH_VARIABLE} is off, so TransferQueue takes any caller: {_RISK}", warning=True))
        return
    try:
        backend, addresses = patches.transfer_queue_servers()
        unguarded = [f"{host}:{port}" for host, port in addresses if mechanism_of(host, port) not in _GUARDED]
    except Exception as error:
        emit(
            Remark(
                f"cannot tell whether this TransferQueue asks for the job's key ({error!r}). If not, {_RISK}",
                warning=True,
            )
        )
        return
    if unguarded:
        raise RuntimeError(
            f"TransferQueue takes any caller at {name_some(unguarded)}: {_RISK}. "
            f"Leave the start of PYTHONPATH as the kit sets it. To run anyway, set {SWITCH_VARIABLE} to `off`."
        )
    if backend != "SimpleStorage":
        emit(
            Remark(f"TransferQueue's {backend} has ports of its own, which do not ask for the job's key", warning=True)
        )


def mechanism_of(host: str, port: int) -> str:
    with socket.create_connection((host, port), _PATIENCE_S) as connection, connection.makefile("rb") as answer:
        connection.sendall(_GREETING)
        return answer.read(_MECHANISM.stop)[_MECHANISM].rstrip(b"\0").decode(errors="replace")
