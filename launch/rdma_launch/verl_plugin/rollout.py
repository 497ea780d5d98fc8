"""A rollout engine made of plain transformers: slow, but it runs wherever torch does."""

import asyncio
import collections
import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_name
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from rdma_launch.verl import ROLLOUT_NAME

# VERL sends a step's requests one by one; those that come this close together make a batch.
_GATHER_S = 0.05
_WEIGHT_BUCKET_BYTES = 64 << 20
_PARAMETERS = (
    *("temperature", "top_p", "top_k", "repetition_penalty", "seed", "logprobs"),
    *("max_tokens", "max_new_tokens", "ignore_eos", "stop_token_ids"),
)
_MEDIA = ("image_data", "video_data", "audio_data")


@dataclass
class Request:
    """Holds one prompt with its sampling parameters, and the tokens that have been drawn for it."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    repetition_penalty: float = 1.0
    stop_tokens: Collection[int] = ()
    # Of the model's own distribution, and not of the one that is sampled.
    raw_log_probs: bool = False
    # With one of its own, a request draws the same numbers whatever else is in the batch.
    generator: Any = None
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    @property
    def goes_on(self) -> bool:
        return len(self.tokens) < self.max_tokens and self.tokens[-1] not in self.stop_tokens


@torch.inference_mode()
def sample(model: Any, requests: Sequence[Request], generator: Any) -> None:
    """Fill in each request's tokens and their log-probabilities."""
    width = max(len(request.prompt) for request in requests)
    device = model.device
    inputs = torch.tensor([[0] * (width - len(r.prompt)) + r.prompt for r in requests], device=device)
    mask = torch.tensor([[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in requests], device=device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, running = None, list(requests)
    while True:
        output = model(
            input_ids=inputs,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        cache = output.past_key_values
        for request, logits in zip(running, output.logits[:, -1].float(), strict=True):
            _draw(request, logits, request.generator or generator)
        rows = [row for row, request in enumerate(running) if request.goes_on]
        if not rows:
            return
        if len(rows) < len(running):
            cache.batch_select_indices(torch.tensor(rows, device=device))
            running, mask, positions = [running[row] for row in rows], mask[rows], positions[rows]
        inputs = torch.tensor([[request.tokens[-1]] for request in running], device=device)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        positions = positions[:, -1:] + 1


def _draw(request: Request, logits: Any, generator: Any) -> None:
    raw = logits
    if (penalty := request.repetition_penalty) != 1:
        seen = torch.tensor([*request.prompt, *request.tokens], device=logits.device)
        logits = logits.index_put(
            (seen,), torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        )
    if request.temperature > 0:
        logits = _truncate(logits / request.temperature, request.top_k, request.top_p)
        token = int(torch.multinomial(logits.softmax(0), 1, generator=generator))
    else:
        token = int(logits.argmax())
    request.tokens.append(token)
    request.log_probs.append(float((raw if request.raw_log_probs else logits).log_softmax(0)[token]))


def _truncate(logits: Any, top_k: int, top_p: float) -> Any:
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(0).sort(descending=True)
        beyond = probabilities.cumsum(0) - probabilities > top_p
        logits = logits.index_fill(0, order[beyond], -torch.inf)
    return logits


def _server_name(replica_rank: int) -> str:
    return f"{ROLLOUT_NAME}_rollout_{replica_rank}"


class TransformersServer:
    """Generates in batches with its own copy of the model, as one Ray actor for each replica."""

    def __init__(self, config: Any, model_config: Any, replica_rank: int, device: str) -> None:
        from transformers import AutoModelForCausalLM

        self._config, self._device = config, device
        self._seed = getattr(config, "seed", 0) or 0
        self._deterministic = getattr(config, "full_determinism", False)
        if self._deterministic:
            from verl.workers.engine.utils import enable_full_determinism

            enable_full_determinism(seed=self._seed + replica_rank)
        model_config = omega_conf_to_dataclass(model_config)
        self._model = AutoModelForCausalLM.from_pretrained(
            model_config.local_path,
            config=model_config.hf_config,  # It has the job's `override_config`.
            dtype=getattr(torch, config.dtype),
            attn_implementation="sdpa",
            trust_remote_code=model_config.trust_remote_code,
        )
        self._model.to(device).eval()
        ends = self._model.generation_config.eos_token_id
        self._ends = {*(ends if isinstance(ends, list) else [ends]), model_config.tokenizer.eos_token_id}
        self._generator = torch.Generator(device).manual_seed(self._seed + replica_rank)
        # A batch's other rows and its padding change the last bits of each result.
        self._batch_size = 1 if self._deterministic else config.max_num_seqs
        self._times_asked: collections.Counter[bytes] = collections.Counter()
        self._global_steps: int | None = None
        self._waiting: list[tuple[Request, asyncio.Future[None]]] = []
        self._batcher: asyncio.Task[None] | None = None

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str = "", **more: Any
    ) -> TokenOutput:
        """Continue one prompt, in a batch with the requests that come at about the same time."""
        if media := [name for name in _MEDIA if more.get(name)]:
            raise ValueError(f"the {ROLLOUT_NAME} rollout takes only text, and was given {media[0]}: use vllm")
        request = self._request(list(prompt_ids), sampling_params, request_id)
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
        """Take some of the trainer's weights, as they are after this step."""
        if unknown := self._model.load_state_dict(weights, strict=False).unexpected_keys:
            raise ValueError(f"the {ROLLOUT_NAME} rollout's model has no weight {unknown[0]}")
        self._global_steps = global_steps
        self._times_asked.clear()

    async def keep_as_is(self) -> None:
        """Do nothing: the weights stay loaded, and no cache outlives a batch."""

    sleep = wake_up = clear_kv_cache = keep_as_is

    async def start_profile(self, **_: Any) -> None:
        """Do nothing: only the training workers are profiled."""

    stop_profile = start_profile

    def _request(self, prompt: list[int], given: dict[str, Any], request_id: str) -> Request:
        config = self._config
        if unknown := [name for name, value in given.items() if name not in _PARAMETERS and value is not None]:
            raise ValueError(f"the {ROLLOUT_NAME} rollout has no sampling parameter `{unknown[0]}`: use vllm")
        # As with vLLM, a later turn gets what the earlier ones have left.
        budget = min(config.response_length, config.prompt_length + config.response_length - len(prompt))
        limit = given.get("max_tokens") or given.get("max_new_tokens") or budget
        if config.max_model_len:
            limit = min(limit, config.max_model_len - len(prompt))
        ends = () if given.get("ignore_eos", config.ignore_eos) else self._ends
        seed = given.get("seed")
        if seed is None and self._deterministic:
            seed = self._seed_for(prompt, given.get("temperature"), request_id)
        return Request(
            prompt,
            max(limit, 1),
            **{name: given[name] for name in ("temperature", "top_p", "top_k") if name in given},
            repetition_penalty=given.get("repetition_penalty", getattr(config, "repetition_penalty", 1.0)),
            stop_tokens={*ends, *(given.get("stop_token_ids") or ())},
            raw_log_probs=getattr(config, "logprobs_mode", None) == "raw_logprobs",
            generator=None if seed is None else torch.Generator(self._device).manual_seed(seed),
        )

    def _seed_for(self, prompt: list[int], temperature: float | None, request_id: str) -> int:
        """Return a seed that does not depend on when a request arrives, and differs among the samples of one prompt.

        VERL numbers its requests as `det-N`. Its v1 trainer gives them all one number, so equal ones are counted.
        """
        number = request_id if request_id.startswith("det-") else None
        request = hashlib.sha256(repr((self._seed, self._global_steps, number, temperature, prompt)).encode()).digest()
        self._times_asked[request] += 1
        return int.from_bytes(request[:7], "big") + self._times_asked[request]

    async def _run_batches(self) -> None:
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < self._batch_size:
                seen = len(self._waiting)
                await asyncio.sleep(_GATHER_S)
            batch, self._waiting = self._waiting[: self._batch_size], self._waiting[self._batch_size :]
            requests = [request for request, _ in batch]
            try:
                await asyncio.to_thread(sample, self._model, requests, self._generator)
            except Exception as error:
                for _, done in batch:
                    done.set_exception(error)
            else:
                for _, done in batch:
                    done.set_result(None)


class TransformersReplica(RolloutReplica):
    """Puts one server beside each training worker, on the same device."""

    async def launch_servers(self) -> None:
        """Start this replica's server on its worker's node, under the name by which the adapter finds it."""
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
    """Hands a training worker's new weights to its server."""

    async def update_weights(
        self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None, peft_config: Any = None, **_: Any
    ) -> None:
        """Send the weights to the server in buckets, through host memory."""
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
        """Do nothing, since nothing was released."""

    async def release(self) -> None:
        """Do nothing: the server's model is small beside the trainer's state, and stays."""
