import asyncio
import os
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.verl
PROMPTS = [[3], [4, 5, 6, 7, 8], [9, 10]]


@pytest.fixture(scope="module")
def model():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, initializer_range=0.3, **sizes)).eval()


def sampled(model, stop=(), **options):
    import torch

    from rdma_launch.verl_plugin.rollout import Request, sample

    requests = [Request(prompt, 3 + 2 * n, stop_tokens=stop, **options) for n, prompt in enumerate(PROMPTS * 3)]
    sample(model, requests, torch.Generator().manual_seed(0))
    return requests


def test_padded_cached_batches_give_the_log_probs_of_a_plain_forward_pass(model):
    import torch

    requests = sampled(model, stop={1, 2}, temperature=0.7)
    assert any(len(request.tokens) < request.max_tokens for request in requests)
    for request in requests:
        logits = model(torch.tensor([request.prompt + request.tokens])).logits[0, len(request.prompt) - 1 : -1]
        wanted = (logits / 0.7).log_softmax(1)[range(len(request.tokens)), request.tokens]
        assert request.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)
        assert not {1, 2} & set(request.tokens[:-1])
        assert len(request.tokens) == request.max_tokens or request.tokens[-1] in (1, 2)


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-6}])
def test_the_narrowest_sampling_is_greedy(model, narrowest):
    greedy = [request.tokens for request in sampled(model, temperature=0)]
    assert [request.tokens for request in sampled(model, **narrowest)] == greedy
    assert [request.tokens for request in sampled(model)] != greedy


def test_a_repetition_penalty_is_that_of_transformers(model):
    import torch

    for request in sampled(model, temperature=0, repetition_penalty=3.0)[3:6]:
        options = {"max_new_tokens": request.max_tokens, "repetition_penalty": 3.0, "eos_token_id": None}
        assert model.generate(torch.tensor([request.prompt]), **options)[0].tolist() == request.prompt + request.tokens


@pytest.fixture
def serve(model, monkeypatch, tmp_path):
    """Returns a function that starts the rollout's server, and gives it rounds of requests."""
    import torch
    from verl.workers.config import RolloutConfig

    from rdma_launch.verl_plugin import rollout

    model.save_pretrained(tmp_path)
    tokenizer = SimpleNamespace(eos_token_id=2)
    loaded = SimpleNamespace(local_path=tmp_path, hf_config=model.config, tokenizer=tokenizer, trust_remote_code=False)
    monkeypatch.setattr(rollout, "omega_conf_to_dataclass", lambda _: loaded)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def serve(rounds, parameters=(), more=(), **settings):
        defaults = {"dtype": "float32", "response_length": 8, "ignore_eos": True, "tensor_model_parallel_size": 1}
        server = rollout.TransformersServer(RolloutConfig(name="transformers", **defaults | settings), None, 0, "cpu")
        given = {"logprobs": True, **dict(parameters)}

        async def ask():
            answers = {}
            for requests in rounds:
                asked = (server.generate(prompt, given, request_id=name, **dict(more)) for name, prompt in requests)
                for (name, _), it in zip(requests, await asyncio.gather(*asked), strict=True):
                    answers.setdefault(name, []).append((it.token_ids, it.log_probs))
            return answers

        return asyncio.run(ask())

    yield serve
    torch.use_deterministic_algorithms(False)


def test_with_full_determinism_neither_order_nor_batching_changes_a_bit(serve):
    requests = [(f"det-{number}", prompt) for number, prompt in enumerate(PROMPTS * 2)]
    otherwise = [requests[:1:-1], requests[:2]]
    answers = serve([requests], full_determinism=True)
    assert serve(otherwise, full_determinism=True) == answers
    assert len({str(it) for it in answers.values()}) == 6
    assert serve([requests], full_determinism=True, seed=7) != answers
    assert serve(otherwise) != serve([requests])


def test_with_full_determinism_the_samples_of_a_group_differ_though_verl_numbers_them_alike(serve):
    answers = serve([[("det-0", PROMPTS[1])] * 4], full_determinism=True)["det-0"]
    assert len({str(it) for it in answers}) == 4


@pytest.mark.parametrize(
    ("parameters", "settings", "length"),
    [({}, {}, 8), ({}, {"max_model_len": 7}, 2), ({}, {"prompt_length": 2}, 5), ({"stop_token_ids": range(16)}, {}, 1)],
)
def test_a_response_ends_where_it_would_with_vllm(serve, parameters, settings, length):
    ((tokens, _),) = serve([[("a", PROMPTS[1])]], parameters, **settings)["a"]
    assert len(tokens) == length


def test_raw_log_probs_are_from_before_the_temperature(serve):
    def log_probs(temperature, **settings):
        return serve([[("a", PROMPTS[1])]], {"temperature": temperature, "top_k": 1}, **settings)["a"][0][1]

    assert log_probs(0.5, logprobs_mode="raw_logprobs") == log_probs(0) != log_probs(0.5)


@pytest.mark.parametrize(("parameters", "more"), [({"min_p": 0.1}, {}), ({}, {"image_data": ["a picture"]})])
def test_what_the_rollout_cannot_do_is_refused(serve, parameters, more):
    with pytest.raises(ValueError, match=next(iter(parameters or more))):
        serve([[("a", PROMPTS[1])]], parameters, more)
