"""Hugging Face models whose lengths, caches and routing change from call to call."""

import copy

import pytest
import torch
import transformers
from helpers import ran_by

import sferic

SIZES = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 97},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None, "pad_token_id": 0},
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()


def gpt2():
    config = transformers.GPT2Config(
        n_embd=32, n_layer=2, n_head=4, vocab_size=97, eos_token_id=None, bos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def compilations(jitted):
    return sferic.stats(jitted).compiles, str(sferic.explain(jitted))


@torch.no_grad()
def test_a_llama_at_thirty_lengths():
    model = llama()
    jitted = sferic.jit(model, strict=True)
    for length in (torch.randperm(30) + 1).tolist():
        ids = torch.randint(97, (2, length))
        torch.testing.assert_close(jitted(ids).logits, model(ids).logits)
    count, why = compilations(jitted)
    assert count <= 3, why
    assert len(ran_by(jitted, "c")) >= 8


def test_a_llama_trains_on_padded_batches_of_any_shape():
    model = llama().train()
    jitted = sferic.jit(model, strict=True)
    for batch, length in ((2, 9), (3, 12), (5, 4), (2, 40), (4, 7)):
        ids = torch.randint(97, (batch, length))
        mask = torch.arange(length) < torch.tensor([length - 2] + [length] * (batch - 1))[:, None]
        losses = [f(ids, attention_mask=mask, labels=ids, use_cache=False).loss for f in (jitted, model)]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))
    count, why = compilations(jitted)
    assert count == 2, why
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize(
    ("make", "cache", "is_sampled"),
    [(llama, "dynamic", False), (llama, "static", False), (llama, "static", True), (gpt2, "dynamic", True)],
)
def test_generation_gives_eagers_tokens(make, cache, is_sampled):
    model = make()
    twin = copy.deepcopy(model)
    model.forward = jitted = sferic.jit(model.forward, strict=True)
    options = {"max_new_tokens": 64, "do_sample": is_sampled, "cache_implementation": cache}
    ids, texts = torch.randint(1, 97, (1, 6)), []
    for generating in (model, twin):
        torch.manual_seed(1)
        texts.append(generating.generate(ids, attention_mask=torch.ones_like(ids), **options))
    assert texts[0].tolist() == texts[1].tolist() and texts[0].shape == (1, 70)
    count, why = compilations(jitted)
    assert count <= 4, why
    assert ran_by(jitted, "c")


@pytest.mark.parametrize("experts", ["eager", None], ids=["loop over experts", "default"])
def test_mixtral_trains_on_fresh_data(experts):
    options = {} if experts is None else {"experts_implementation": experts}
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, **options)
    model = transformers.MixtralForCausalLM(config).train()
    twin = copy.deepcopy(model)
    jitted = sferic.jit(model, strict=True)
    if experts is None and torch.__version__ < "2.11":  # transformers then chooses by a tensor's address
        with pytest.raises(sferic.UnsupportedError, match=r"moe\.py.*`data_ptr`"):
            jitted(torch.randint(97, (2, 12)), use_cache=False)
        return
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, twin)]
    for _ in range(20):
        ids, losses = torch.randint(97, (2, 12)), []
        for forward, optimizer in zip((jitted, twin), optimizers):
            losses.append(forward(ids, labels=ids, use_cache=False).loss)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        torch.testing.assert_close(*losses)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    count, why = compilations(jitted)
    assert count <= 3 and not sferic.stats(jitted).fallbacks, why
    assert sferic.last_backward_traces(jitted)
