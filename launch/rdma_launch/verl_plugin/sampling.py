"""Sampling a batch of continuations from a transformers model."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Request:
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
    """Fills in each request's tokens and their log-probabilities."""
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
