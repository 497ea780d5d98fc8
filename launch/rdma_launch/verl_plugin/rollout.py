"""A rollout engine made of plain transformers: slow, but it runs wherever torch does."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_name
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from rdma_launch.verl_plugin import ROLLOUT_NAME
from rdma_launch.verl_plugin.sampling import Request, sample

# VERL sends a step's requests one by one; those that come this close together make a batch.
_GATHER_S = 0.05
_WEIGHT_BUCKET_BYTES = 64 << 20


def _server_name(replica_rank: int) -> str:
    return f"{ROLLOUT_NAME}_rollout_{replica_rank}"


class TransformersServer:
    def __init__(self, config: Any, model_config: Any, replica_rank: int, device: str) -> None:
        from transformers import AutoModelForCausalLM

        self._config = config
        model_config = omega_conf_to_dataclass(model_config)
        self._model = AutoModelForCausalLM.from_pretrained(
            model_config.local_path,
            dtype=torch.float32 if device == "cpu" else getattr(torch, config.dtype),
            attn_implementation="sdpa",
            trust_remote_code=model_config.trust_remote_code,
        )
        self._model.to(device).eval()
        ends = self._model.generation_config.eos_token_id
        ends = {*(ends if isinstance(ends, list) else [ends]), model_config.tokenizer.eos_token_id}
        self._stop_tokens = set() if config.ignore_eos else ends
        self._generator = torch.Generator(device).manual_seed(getattr(config, "seed", 0) + replica_rank)
        self._global_steps: int | None = None
        self._waiting: list[tuple[Request, asyncio.Future[None]]] = []
        self._batcher: asyncio.Task[None] | None = None

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> TokenOutput:
        limit = sampling_params.get("max_tokens") or sampling_params.get("max_new_tokens")
        options = {name: sampling_params[name] for name in ("temperature", "top_p", "top_k") if name in sampling_params}
        request = Request(list(prompt_ids), limit or self._config.response_length, **options)
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((request, done))
        if self._batcher is None or self._batcher.done():
            self._batcher = asyncio.create_task(self._run_batches())
        await done
        return TokenOutput(
            token_ids=request.tokens,
            log_probs=request.log_probs if sampling_params.get("logprobs") else None,
            stop_reason="completed",
            extra_fields={"global_steps": self._global_steps},
        )

    async def load_weights(self, weights: dict[str, Any], global_steps: int | None) -> None:
        if unknown := self._model.load_state_dict(weights, strict=False).unexpected_keys:
            raise ValueError(f"the {ROLLOUT_NAME} rollout's model has no weight {unknown[0]}")
        self._global_steps = global_steps

    async def keep_as_is(self) -> None:
        """The weights stay loaded, and no cache outlives a batch."""

    sleep = wake_up = clear_kv_cache = keep_as_is

    async def start_profile(self, **_: Any) -> None:
        """Only the training workers are profiled."""

    stop_profile = start_profile

    async def _run_batches(self) -> None:
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < self._config.max_num_seqs:
                seen = len(self._waiting)
                await asyncio.sleep(_GATHER_S)
            size = self._config.max_num_seqs
            batch, self._waiting = self._waiting[:size], self._waiting[size:]
            requests = [request for request, _ in batch]
            try:
                await asyncio.to_thread(sample, self._model, requests, self._stop_tokens, self._generator)
            except Exception as error:
                for _, done in batch:
                    done.set_exception(error)
            else:
                for _, done in batch:
                    done.set_result(None)


class TransformersReplica(RolloutReplica):
    """One server beside each training worker, on the same device."""

    async def launch_servers(self) -> None:
        if self.world_size != 1 or self.is_reward_model:
            raise ValueError(f"the {ROLLOUT_NAME} rollout serves only a policy, with tensor_model_parallel_size=1")
        node, gpu = await self.workers[0].__ray_call__.remote(
            lambda _: (ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        )
        device = get_device_name()
        # The worker holds the GPU in Ray's books, and Ray would hide it from an actor that holds none.
        shared_gpu = {"CUDA_VISIBLE_DEVICES": gpu, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        server = (
            ray.remote(TransformersServer)
            .options(
                name=_server_name(self.replica_rank),
                num_cpus=0,
                max_concurrency=self.max_concurrency,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env={} if device == "cpu" else {"env_vars": shared_gpu},
            )
            .remote(self.config, self.model_config, self.replica_rank, device)
        )
        self.servers = [server]
        self._server_handle, self._server_address = server, _server_name(self.replica_rank)


class TransformersAdapter(BaseRollout):
    """The training worker's end: it hands new weights to its server."""

    async def update_weights(
        self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None, peft_config: Any = None, **_: Any
    ) -> None:
        if peft_config is not None:
            raise ValueError(f"the {ROLLOUT_NAME} rollout takes whole weights: set model.lora.merge=true")
        server = ray.get_actor(_server_name(torch.distributed.get_rank()))
        bucket: dict[str, Any] = {}
        for name, tensor in weights:
            bucket[name] = tensor.detach().to("cpu", copy=True)
            if sum(item.nbytes for item in bucket.values()) > _WEIGHT_BUCKET_BYTES:
                await server.load_weights.remote(bucket, global_steps)
                bucket = {}
        await server.load_weights.remote(bucket, global_steps)

    async def resume(self, tags: list[str]) -> None:
        """Nothing was released."""

    async def release(self) -> None:
        """The server's model is small beside the trainer's state, and stays."""
