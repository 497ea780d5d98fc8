"""Asks the CUDA driver for the granted GPUs, in a process of its own. A node without the driver's library passes."""

from __future__ import annotations

import ctypes

from rdma_launch.kit import answer, orders

_STUB_LIBRARY, _NO_DEVICE, _SYSTEM_NOT_READY = 34, 100, 802
_RESET = "Reset the GPUs or reboot the node; nvidia-smi and dmesg show more."


def main() -> None:
    wanted = next(orders())["gpus"]
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        answer("checked", problems=[])
        return
    count = ctypes.c_int()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    problems = []
    if code == _SYSTEM_NOT_READY:
        fix = "Start nvidia-fabricmanager, at the driver's version."
        problems.append({"cause": "fabric-manager-down", "message": f"CUDA is not ready (error {code})", "fix": fix})
    elif code not in (0, _STUB_LIBRARY, _NO_DEVICE):
        problems.append({"cause": "gpu-hardware-fault", "message": f"CUDA fails with error {code}", "fix": _RESET})
    elif code != _STUB_LIBRARY and count.value < wanted:
        message = f"CUDA sees {count.value} of the {wanted} GPU(s) that were granted"
        problems.append({"cause": "gpu-hardware-fault", "message": message, "fix": _RESET})
    answer("checked", problems=[{**problem, "node_at_fault": True} for problem in problems])
