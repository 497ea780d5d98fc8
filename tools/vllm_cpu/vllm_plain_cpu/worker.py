"""vLLM's CPU worker, with the kernels that a dense decoder needs written in torch.

A cache has the shape [block, head, place in the block, head size].
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.v1.worker.cpu_worker import CPUWorker


class PlainCpuWorker(CPUWorker):
    """Sleeps and wakes as a worker on a GPU does."""

    def sleep(self, level: int = 1) -> None:
        """Discards the weights at level 2, so that a weight sync that was skipped shows."""
        if level == 2:
            for parameter in self.model_runner.model.parameters():
                parameter.data.zero_()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Does nothing, since the memory was never given back."""


def _compute_slots(starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int) -> None:
    request = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.long().diff())
    position = positions[: len(request)]
    slots[: len(request)] = block_table[request, position // block_size] * block_size + position % block_size


def _store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    used = (slots[: len(key)] >= 0).nonzero()[:, 0]
    block, place = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[block, :, place] = key[used]
    value_cache[block, :, place] = value[used]


def _attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    block_table: Tensor,
    **options: Any,
) -> None:
    plain = options["causal"] and options["sliding_window"] == -1 and not options["softcap"]
    if not plain or options["alibi_slopes"] is not None or options["s_aux"] is not None:
        raise NotImplementedError("vllm_plain_cpu has only plain causal attention")
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for blocks, length, start, end in zip(block_table, seq_lens.tolist(), starts, starts[1:], strict=False):
        positions = torch.arange(length)
        block, place = blocks[positions // block_size].long(), positions % block_size
        by_token = query[start:end], key_cache[block, :, place], value_cache[block, :, place]
        by_head = [it.transpose(0, 1) for it in by_token]
        visible = positions <= positions[length - (end - start) :, None]
        result = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        output[start:end] = result.transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = _compute_slots
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_custom_ops.cpu_attn_reshape_and_cache = _store
_custom_ops.cpu_attention_with_kv_cache = _attend
