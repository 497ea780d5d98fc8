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

    from rdma_launch.verl_plugin.sampling import Request, sample

    requests = [Request(prompt, 3 + 2 * n, **options) for n, prompt in enumerate(PROMPTS * 3)]
    sample(model, requests, stop, torch.Generator().manual_seed(0))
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
