"""The CPU as a device module, for VERLs with a platform layer and without."""

from __future__ import annotations

import os
import resource
from typing import Any

import torch


class CpuDevice:
    """`torch.cpu`, with the calls that VERL expects of `torch.cuda`."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    manual_seed = staticmethod(torch.manual_seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self, device: object = None) -> str:
        return "CPU"

    def empty_cache(self) -> None:
        """Host memory has no cache to empty."""

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        page = resource.getpagesize()
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page

    def memory_allocated(self, device: object = None) -> int:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    def max_memory_allocated(self, device: object = None) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated
