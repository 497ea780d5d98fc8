"""Asks the CUDA driver for the granted GPUs, in a process of its own. A node without the driver's library passes."""

from __future__ import annotations

import ctypes
import os
from dataclasses import replace

from rdma_launch.causes import FABRIC_MANAGER_DOWN, GPU_HARDWARE_FAULT
from rdma_launch.findings import Finding
from rdma_launch.protocol import Checked, CheckGpus, answer, next_order

_STUB_LIBRARY, _NO_DEVICE, _SYSTEM_NOT_READY = 34, 100, 802
_RESET = "Reset the GPUs or reboot the node; nvidia-smi and dmesg show more."


def main() -> None:
    """Answer with the fault of this node's GPUs, if they have one."""
    fault = _fault(next_order(CheckGpus).count)
    answer(Checked((replace(fault, blamed=(os.uname().nodename,)),) if fault else ()))


def _fault(wanted: int) -> Finding | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count = ctypes.c_int()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if code == _SYSTEM_NOT_READY:
        fix = "Start nvidia-fabricmanager, at the driver's version."
        return Finding(f"CUDA is not ready (error {code})", fix, id=FABRIC_MANAGER_DOWN)
    if code not in (0, _STUB_LIBRARY, _NO_DEVICE):
        return Finding(f"CUDA fails with error {code}", _RESET, id=GPU_HARDWARE_FAULT)
    if code != _STUB_LIBRARY and count.value < wanted:
        message = f"CUDA sees {count.value} of the {wanted} GPU(s) that were granted"
        return Finding(message, _RESET, id=GPU_HARDWARE_FAULT)
    return None
