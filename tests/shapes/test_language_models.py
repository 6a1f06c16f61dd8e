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


def generate_both(jitted, model, shape, **options):
    """A batch has padding on the left of its first row."""
    ids, outputs = torch.randint(1, 97, shape), []
    mask = torch.ones_like(ids)
    mask[0, :1] = len(ids) == 1
    for generate in (jitted, model.generate):
        torch.manual_seed(shape[1])
        outputs.append(generate(ids, attention_mask=mask, **options))
    return outputs


@pytest.mark.parametrize(
    ("make", "batch", "options", "most"),
    [
        (llama, 1, {}, 8),
        (llama, 2, {"cache_implementation": "static", "do_sample": True, "top_p": 0.9}, 11),
        (gpt2, 3, {"do_sample": True, "eos_token_id": list(range(12)), "pad_token_id": 0}, 8),
    ],
    ids=["greedy", "static cache", "until the end of each text"],
)
def test_all_of_generate_compiles_a_few_times_for_any_lengths(make, batch, options, most):
    model, is_cut_short = make(), False
    jitted = sferic.jit(model.generate, strict=True, executors=None if not options else [])
    for prompt, new in ((3, 6), (5, 9), (30, 50), (9, 70), (4, 5)):
        got, expected = generate_both(jitted, model, (batch, prompt), max_new_tokens=new, **options)
        assert got.tolist() == expected.tolist()
        is_cut_short |= got.shape[1] < prompt + new
    count, why = compilations(jitted)
    assert count <= most and is_cut_short == ("eos_token_id" in options), why
    assert options or len(ran_by(jitted, "c")) >= 8


def test_all_of_generate_gives_the_scores_of_a_frozen_quantized_model():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := llama(), quantization.Int8WeightOnlyConfig())
    jitted = sferic.jit(model.generate, strict=True, frozen=True, executors=[])
    options = {"max_new_tokens": 20, "return_dict_in_generate": True, "output_scores": True}
    got, expected = generate_both(jitted, model, (1, 4), **options)
    torch.testing.assert_close((got.sequences, got.scores), (expected.sequences, expected.scores))
    count, why = compilations(jitted)
    assert count <= 5, why


def test_all_of_generate_searches_eagers_beams():
    jitted = sferic.jit((model := llama()).generate, strict=True, executors=[])
    got, expected = generate_both(jitted, model, (2, 4), max_new_tokens=12, num_beams=3, eos_token_id=5)
    assert got.tolist() == expected.tolist()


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
