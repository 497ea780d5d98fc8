"""What VERL expects of a GPU's libraries, for the CPU: a device module, and flash-attn's padding."""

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


def remove_padding(values: Any, mask: Any) -> tuple[Any, Any, Any, int]:
    """Return a batch's real tokens in one row, where they lay, where each sequence starts, and the longest's length."""
    lengths, places = mask.sum(1), mask.flatten().nonzero().flatten()
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    return values.flatten(0, 1)[places], places, starts, int(lengths.max())


def restore_padding(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
    """Undo `remove_padding`. The parameters have flash-attn's names, by which VERL passes them."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))
