"""Gives VERL on the CPU what it expects of a GPU: a device module, a platform, and flash-attn's padding."""

import contextlib
import os
import resource
from typing import Any

import torch


class CpuDevice:
    """Extends `torch.cpu` with the calls that VERL expects of `torch.cuda`."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    manual_seed = staticmethod(torch.manual_seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self, device: object = None) -> str:
        """Return the name by which VERL looks up a device's peak FLOPS."""
        return "CPU"

    def empty_cache(self) -> None:
        """Do nothing: host memory has no cache to empty."""

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        """Return the node's free and total memory, in bytes."""
        page = resource.getpagesize()
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page

    def memory_allocated(self, device: object = None) -> int:
        """Return this process's resident memory, in bytes."""
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    def max_memory_allocated(self, device: object = None) -> int:
        """Return the peak of this process's resident memory, in bytes."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated


class CpuPlatform:
    """Implements VERL's `PlatformBase`. An older VERL has none, so `patches` adds that base class."""

    device_name = "cpu"
    vendor_name = "cpu"
    device_module = CpuDevice()
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def is_available(self) -> bool:
        """Say yes: every node has a CPU."""
        return True

    def is_platform_available(self, use_smi_check: bool = False) -> bool:
        """Say no, so that it is chosen only by name: a GPU job with a broken driver must fail, and not crawl."""
        return False

    def current_device(self) -> str:
        """Return a name: VERL passes this to Tensor.to(), where a number would mean a GPU."""
        return "cpu"

    def device_count(self) -> int:
        """Count all cores as one device."""
        return 1

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        """Return no major and no minor version, which only CUDA has."""
        return None, None

    def communication_backend_name(self) -> str:
        """Name the backend of torch.distributed that needs no GPU."""
        return "gloo"

    def ray_resource_name(self) -> str:
        """Name the pretend GPU that Ray is given for each worker, since VERL counts only GPUs and NPUs."""
        return "GPU"

    def visible_devices_envvar(self) -> str:
        """Name the variable in which Ray lists a worker's pretend GPU."""
        return "CUDA_VISIBLE_DEVICES"

    def ray_noset_envvars(self) -> list[str]:
        """Name the variables that keep Ray from setting that list."""
        return ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]

    def is_ipc_supported(self) -> bool:
        """Say no: weights cannot be handed over by CUDA's IPC."""
        return False

    def nvtx_range(self, msg: str) -> contextlib.nullcontext[None]:
        """Return a context that marks nothing, since NVTX needs CUDA."""
        return contextlib.nullcontext()

    def _not_on_a_cpu(self, *arguments: object, **options: object) -> None:
        """Do nothing: there is no device to select, wait for, tune or profile."""

    set_device = synchronize = set_allocator_settings = empty_cache = _not_on_a_cpu
    profiler_start = profiler_stop = cudart = _not_on_a_cpu


def remove_padding(values: Any, mask: Any) -> tuple[Any, Any, Any, int]:
    """Return a batch's real tokens in one row, where they lay, where each sequence starts, and the longest's length."""
    lengths, places = mask.sum(1), mask.flatten().nonzero().flatten()
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    return values.flatten(0, 1)[places], places, starts, int(lengths.max())


def restore_padding(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
    """Undo `remove_padding`. The parameters have flash-attn's names, by which VERL passes them."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))
