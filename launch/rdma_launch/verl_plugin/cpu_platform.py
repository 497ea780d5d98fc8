"""The CPU as one of VERL's platforms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from verl.plugin.platform.platform_base import PlatformBase

from rdma_launch.verl_plugin.cpu_device import CpuDevice


class CpuPlatform(PlatformBase):
    device_name = "cpu"
    vendor_name = "cpu"
    device_module = CpuDevice()

    def is_available(self) -> bool:
        return True

    def is_platform_available(self, use_smi_check: bool = False) -> bool:
        """Only by name: a GPU job with a broken driver must fail, and not crawl on the CPU."""
        return False

    def current_device(self) -> str:
        return "cpu"  # VERL passes this to Tensor.to(), where a number would mean a GPU.

    def device_count(self) -> int:
        return 1

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    # VERL counts only GPUs and NPUs, so Ray is given a pretend GPU for each worker.
    def ray_resource_name(self) -> str:
        return "GPU"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_noset_envvars(self) -> list[str]:
        return ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]

    def is_ipc_supported(self) -> bool:
        return False

    @contextlib.contextmanager
    def nvtx_range(self, msg: str) -> Iterator[None]:
        yield

    def _not_on_a_cpu(self, *arguments: object, **options: object) -> None:
        """There is no device to select, wait for, tune or profile."""

    set_device = synchronize = set_allocator_settings = empty_cache = _not_on_a_cpu
    profiler_start = profiler_stop = cudart = _not_on_a_cpu
