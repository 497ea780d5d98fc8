"""vLLM's own CPU platform, without what only its CPU build can do."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

_KV_CACHE_BYTES = 64 << 20
# The CPU platform sets these, and its processes would then start unlike a GPU job's.
_HOW_PROCESSES_START = (
    "VLLM_WORKER_MULTIPROC_METHOD",
    "LD_PRELOAD",
    "NUMEXPR_MAX_THREADS",
    "TORCHINDUCTOR_CPP_DYNAMIC_THREADS",
)


class PlainCpuPlatform(CpuPlatform):
    """Selects our worker, and each layer's plain torch form."""

    @classmethod
    def import_kernels(cls) -> None:
        """Imports none, since the wheel's are for CUDA."""

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_plain_cpu.worker.PlainCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        if cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = _KV_CACHE_BYTES  # Or it takes a share of the machine's memory.
        variables = {name: os.environ.get(name) for name in _HOW_PROCESSES_START}
        executor = parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
