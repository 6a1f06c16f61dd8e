import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import assert_same, ran_by, verify_traces
from subclass_zoo import ScaleTensorSubclass, opened
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torchao import quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype import quantized_training

import sferic

TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


def tokens():
    ids, mask = torch.randint(3, 99, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2)),
        tokens,
    ),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokens),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), tokens),
    "llama_checkpointed": (lambda: checkpointed(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT))), tokens),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=99,
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        tokens,
    ),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **TEXT)), images),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        images,
    ),
}


def train_both(model, loss_of, make_batch, tolerance=1e-4):
    """Three steps of each, in training mode and from the same seeds. Returns the jitted model."""
    twin = copy.deepcopy(model)
    jitted = sferic.jit(model, strict=True)
    for step in range(3):
        batch, observed = make_batch(), []
        for runnable in (jitted, twin):
            torch.manual_seed(step)
            runnable.zero_grad()
            loss = loss_of(runnable, batch)
            loss.backward()
            observed.append([loss.detach(), *(p.grad for p in runnable.parameters()), *runnable.buffers()])
        assert any(gradient is not None for gradient in observed[0][1:])
        assert_same(*opened(observed), rtol=tolerance, atol=tolerance)
    verify_traces(jitted)
    assert sferic.last_backward_traces(jitted)
    return jitted


@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_statistics_match(name):
    make_model, make_batch = MODELS[name]
    jitted = train_both(make_model().train(), lambda model, batch: model(**batch).loss, make_batch)
    assert sferic.stats(jitted).hits >= 1
    assert any(ran_by(jitted, "c", trace) for trace in sferic.last_backward_traces(jitted))


class QLoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(quantization.to_nf4(torch.randn(128, 128) / 8), requires_grad=False)
        self.down, self.up = nn.Linear(128, 4, bias=False), nn.Linear(4, 128, bias=False)

    def forward(self, x):
        return F.linear(x, self.weight) + self.up(self.down(x))


def two_layers(convert):
    model = nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 32, bias=False))
    convert(model)
    return model


QUANTIZED = {
    "qlora": lambda: nn.Sequential(QLoRA(), nn.Tanh(), QLoRA()),
    "int8": lambda: two_layers(
        lambda m: quantization.quantize_(m, quantized_training.int8_weight_only_quantized_training())
    ),
    "int8_mixed": lambda: two_layers(
        lambda m: quantization.quantize_(m, quantized_training.Int8MixedPrecisionTrainingConfig())
    ),
    "float8": lambda: two_layers(
        lambda m: convert_to_float8_training(m, config=Float8LinearConfig(emulate=True))
    ),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_gradients_through_torchao(name):
    # Where activations and gradients are quantized, a last bit can move one of them to the next code.
    tolerance = 1e-4 if name in ("qlora", "int8") else 2e-3
    jitted = train_both(
        QUANTIZED[name](), lambda model, x: model(x).square().mean(), lambda: torch.randn(32, 128), tolerance
    )
    assert sferic.stats(jitted).compiles == 1


def two(**options):
    return TwoTensor(torch.randn(3, 3), torch.randn(3, 3)).requires_grad_(**options)


def plain():
    return torch.randn(3, 3, requires_grad=True)


def scaled():
    return ScaleTensorSubclass(torch.randn(3, 3), torch.tensor(2.0))


@pytest.mark.parametrize(
    ("make_input", "make_gradient"),
    [
        (two, lambda: two().detach()),
        (two, lambda: torch.randn(3, 3)),
        (plain, lambda: two().detach()),
        (plain, scaled),
        (lambda: scaled().requires_grad_(), lambda: torch.randn(3, 3)),
    ],
)
def test_a_gradient_may_have_another_class_than_the_result(make_input, make_gradient):
    def fn(x, w):
        return (x @ w).sin() * x

    jitted = sferic.jit(fn, strict=True)
    for seed in range(2):
        observed = []
        for run in (jitted, fn):
            torch.manual_seed(seed)
            x, w = make_input(), plain()
            observed.append(opened(torch.autograd.grad(run(x, w), (x, w), make_gradient())))
        assert_same(*observed, rtol=1e-4, atol=1e-4)
    assert sferic.stats(jitted).compiles == 1
    verify_traces(jitted)
