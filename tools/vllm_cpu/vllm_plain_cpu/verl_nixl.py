"""Lets VERL's NIXL engine run with `device=cpu` where there is no GPU.

Name this module in `checkpoint_engine.custom_backend_module`. The engine's own code and NIXL stay as they are.
"""

import importlib
import sys
import types
from typing import Any

import torch


class _TorchWithoutCuda:
    """The engine pins its buffers and waits for CUDA, whatever its device."""

    cuda = types.SimpleNamespace(synchronize=lambda: None, empty_cache=lambda: None)

    def zeros(self, *size: int, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return torch.zeros(*size, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _import_without_cupy(name: str) -> Any:
    """The engine imports CuPy and uses it only on a GPU. No other module may find the empty one."""
    importlib.import_module(name.rpartition(".")[0])
    sys.modules["cupy"] = types.ModuleType("cupy")
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["cupy"]


_import_without_cupy("verl.checkpoint_engine.nixl_checkpoint_engine").torch = _TorchWithoutCuda()
