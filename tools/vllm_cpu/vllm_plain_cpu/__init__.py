"""Runs vLLM's official wheel on the CPU, with plain torch in place of its compiled kernels.

The scheduler, caches, sampler, models, engine processes, server and weight loading all stay vLLM's own.
This module imports nothing, since vLLM loads it while it is itself half imported.
"""


def platform_class() -> str:
    """Names the platform for vLLM, which calls this through an entry point."""
    return "vllm_plain_cpu.platform.PlainCpuPlatform"
