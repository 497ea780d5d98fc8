"""Lets Megatron-Core train under VERL on the CPU, with no Transformer Engine.

Name it in `actor_rollout_ref.model.external_lib`. It has run with Megatron-Core 0.16 and mbridge 0.15, on one rank.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

# They must see that there is no CUDA. Ray would import the last one later.
_BEFORE_THE_PRETENCE = (
    "mbridge",
    "verl.workers.engine.megatron",
    "verl.workers.rollout.vllm_rollout.vllm_async_server",
)
# The bridge knows a layer's two norms only by the names that Transformer Engine gives them.
_FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def _with_cpu_for_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    def device(argument: Any) -> Any:
        return "cpu" if isinstance(argument, (str, torch.device)) and str(argument).startswith("cuda") else argument

    @functools.wraps(function)
    def call(*arguments: Any, pin_memory: Any = None, **options: Any) -> Any:
        return function(*map(device, arguments), **{name: device(value) for name, value in options.items()})

    return call


def _pretend_cuda() -> None:
    cuda = torch.cuda
    # Each gets a function of its own, since dynamo refuses one function under two of its rules.
    for name in ("synchronize", "empty_cache", "set_device", "manual_seed"):
        setattr(cuda, name, lambda *_, **__: None)
    cuda.nvtx.range_push = lambda *_: None
    cuda.nvtx.range_pop = lambda: None
    cuda.current_device = lambda: "cpu"
    cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.Stream = type("Stream", (torch.cpu.Stream,), {})
    cuda.current_stream = lambda *_: torch.cpu.current_stream()
    cuda.stream = lambda _: contextlib.nullcontext()
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.Tensor.to = _with_cpu_for_cuda(torch.Tensor.to)
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, _with_cpu_for_cuda(getattr(torch, name)))
    real_type = torch.Tensor.type

    def cuda_type(tensor: Any, *arguments: Any, **options: Any) -> Any:
        """Megatron asserts that parameters and gradients are of the CUDA types."""
        result = real_type(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type


def _adapt_megatron() -> None:
    from megatron.core import tensor_parallel
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from verl.workers.engine.megatron import transformer_impl

    attend, set_seed = DotProductAttention.forward, transformer_impl.set_random_seed
    state_of_optimizer = DistributedOptimizer.state_dict

    def attend_causally(layer: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any) -> Any:
        """Only Transformer Engine takes VERL's mask. VERL pads on the right, so the causal one is enough."""
        return attend(layer, query, key, value, None, **options)

    def set_all_seeds(seed: int) -> None:
        set_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def state_even_before_a_step(optimizer: Any) -> Any:
        """A checkpoint is loaded into this. With torch's own Adam, Megatron asserts that it has stepped."""
        if not optimizer.optimizer.state:
            optimizer._init_optimizer_states_with_dummy_values()
        return state_of_optimizer(optimizer)

    DistributedOptimizer.state_dict = state_even_before_a_step
    tensor_parallel.random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    tensor_parallel.random._set_cuda_rng_state = lambda *_, **__: None
    DotProductAttention.forward = attend_causally
    transformer_impl.set_random_seed = set_all_seeds


def _adapt_bridge() -> None:
    from mbridge.core import llm_bridge
    from mbridge.models.llama import LLaMABridge

    block_spec, name_in_hf = llm_bridge.get_gpt_decoder_block_spec, LLaMABridge._weight_name_mapping_mcore_to_hf

    @functools.wraps(block_spec)
    def local_block_spec(config: Any, use_transformer_engine: bool, **options: Any) -> Any:
        return block_spec(config, use_transformer_engine=False, normalization="RMSNorm", **options)

    def name_of_unfused(bridge: Any, name: str) -> Any:
        for unfused, fused in _FUSED_NORMS.items():
            name = name.replace(unfused, fused)
        return name_in_hf(bridge, name)

    def model_arguments(bridge: Any) -> dict[str, Any]:
        """The bridge's own looks for RoPE's base where transformers 4 kept it."""
        return {
            "vocab_size": bridge.hf_config.vocab_size,
            "max_sequence_length": bridge.hf_config.max_position_embeddings,
            "position_embedding_type": "rope",
            "rotary_base": bridge.hf_config.rope_parameters["rope_theta"],
        }

    llm_bridge.get_gpt_decoder_block_spec = local_block_spec
    LLaMABridge._weight_name_mapping_mcore_to_hf = name_of_unfused
    LLaMABridge._get_gptmodel_args = model_arguments


# VERL imports this wherever it reads the model's config, and only training workers have a rank.
if "RANK" in os.environ:
    for module in _BEFORE_THE_PRETENCE:
        importlib.import_module(module)
    _pretend_cuda()
    _adapt_megatron()
    _adapt_bridge()
