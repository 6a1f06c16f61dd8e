"""Whole models, unmodified, against eager."""

import re
import warnings

import demo
import hub
import pytest
import quantized_generation
import torch
import transformers
from helpers import check, ran_by, verify_traces
from torch import nn

import sferic

BERT = "google-bert/bert-base-uncased"
# All that may stay with torch: matrix products, attention, a scan, copies, indexing and reading a value.
LEFT_TO_TORCH = re.compile(
    r"addmm|linear|scaled_dot_product_attention|_scaled_dot_product_flash_attention_for_cpu"
    r"|cumsum|cat|getitem|tensor|bool|guard"
)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pretrained(cls, name):
    if not hub.is_available(name):
        message = f"{name} is NOT TESTED: it is not on disk, and the hub cannot be reached"
        warnings.warn(message, stacklevel=2)
        pytest.skip(message)
    return hub.pretrained(cls, name).eval(), hub.pretrained(transformers.AutoTokenizer, name)


def check_logits(model, batches, executor):
    jitted = sferic.jit(model, executors=[executor], strict=True)
    for batch in batches:
        torch.testing.assert_close(jitted(**batch).logits, model(**batch).logits, rtol=0, atol=1e-3)
    verify_traces(jitted)
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (1, len(batches) - 1)
    assert len(ran_by(jitted, executor)) >= 3 * model.config.num_hidden_layers
    assert [name for name in ran_by(jitted, "torch") if not LEFT_TO_TORCH.fullmatch(name)] == []


@pytest.mark.parametrize(("executor", "length"), [("c", 8), ("triton", 3)])
def test_pretrained_gpt2(executor, length):
    model, tokenizer = pretrained(transformers.GPT2LMHeadModel, hub.GPT2)
    texts = [
        "Lightning struck the old tower twice before the rain came",
        "She turned the dial and heard it crackle",
    ]
    batches = [tokenizer(text, max_length=length, truncation=True, return_tensors="pt") for text in texts]
    check_logits(model, batches, executor)


def test_pretrained_bert_on_a_padded_batch():
    model, tokenizer = pretrained(transformers.BertForMaskedLM, BERT)
    texts = [
        ["The storm is [MASK].", "We listened to the [MASK] all night long."],
        ["It may [MASK] soon.", "[MASK]!"],
    ]
    batches = [tokenizer(pair, padding="max_length", max_length=12, return_tensors="pt") for pair in texts]
    check_logits(model, batches, "c")


SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "vocab_size": 50, "num_key_value_heads": 2}


def tokens():
    return torch.randint(3, 50, (2, 6))


def images():
    return torch.randn(2, 3, 16, 16)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)).eval()


def t5():
    config = transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def vit():
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(**SIZES, image_size=16, patch_size=8)
    )


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ResNetForImageClassification(config)


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**DECODER, num_local_experts=4))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (llama, lambda: {"input_ids": tokens(), "labels": tokens()}),
        (t5, lambda: {"input_ids": tokens(), "decoder_input_ids": tokens()}),
        (vit, lambda: {"pixel_values": images()}),
        (resnet, lambda: {"pixel_values": images()}),
        pytest.param(
            mixtral,
            lambda: {"input_ids": tokens()},
            marks=pytest.mark.skipif(
                torch.__version__ < "2.11", reason="transformers reads `data_ptr` there"
            ),
        ),
    ],
    ids=["llama", "t5", "vit", "resnet", "mixtral"],
)
def test_small_random_model(make, inputs):
    model = make().eval()
    jitted = sferic.jit(model, strict=True)
    for batch in (inputs(), inputs(), inputs()):
        got, expected = jitted(**batch), model(**batch)
        assert type(got) is type(expected) and list(got) == list(expected)
        torch.testing.assert_close(
            (got.logits, got.loss), (expected.logits, expected.loss), rtol=0, atol=1e-4
        )
    verify_traces(jitted)
    assert sferic.stats(jitted).hits and ran_by(jitted, "c")


@pytest.mark.parametrize("training", [False, True])
def test_transformer_encoder(training):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).train(training)
    check(model, lambda: (torch.randn(2, 5, 16),), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_jitted_forward(cache):
    model, prompts = llama(), (tokens(), tokens())
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    expected = [model.generate(prompt, **options) for prompt in prompts]
    model.forward = sferic.jit(model.forward, strict=True)
    torch.testing.assert_close([model.generate(prompt, **options) for prompt in prompts], expected)
    assert sferic.stats(model.forward).hits >= 2


@pytest.mark.parametrize("weights", quantized_generation.WEIGHTS)
def test_generate_with_quantized_weights(weights):
    model, tokenizer = pretrained(transformers.AutoModelForCausalLM, hub.CHAT_MODEL)
    model.config.num_hidden_layers = 2  # tools/quantized_generation.py runs all thirty
    del model.model.layers[2:]
    pair = quantized_generation.Pair(model.float(), weights)
    story = tokenizer.encode(quantized_generation.STORY * 20)
    for lengths in [(3,), (5,), (9,), (500,), (4, 11), (7, 60, 2)]:
        pair.compare([story[n % 7 :][:n] for n in lengths], 3)
        assert ran_by(pair.jitted, "c") and not pair.library_products()


def test_demo_without_the_hub(monkeypatch, capsys):
    monkeypatch.setattr(hub, "is_available", lambda name: False)
    monkeypatch.setattr("sys.argv", ["demo.py", "Hello", "--tokens", "4"])
    demo.main()
    output = capsys.readouterr().out
    for expected in ("built-in", "\nHello", "c_add_layer_norm", "1 compiled", "All 4 tokens equal eager's"):
        assert expected in output
    assert output.count("Eager's tokens, and its logits within") == 2
