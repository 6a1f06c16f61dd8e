"""What the benchmark runs. Each workload builds a function and its arguments on a device.

To use one in a script, put this folder on the path, and call `fn, args = workloads.load("resnet_float32")`.
"""

import copy
import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from architectures import ENGINE_MODELS, OTHER_ARCHITECTURES, resnet_training
from epilogues import EPILOGUES
from functional import FUNCTIONAL
from irregular import IRREGULAR
from optimizer_steps import OPTIMIZERS

ROWS, WIDTH = 1536, 1280


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    group: str
    build: Callable  # (device, dtype) -> (fn, args), and for a quantized model also its unquantized twin
    tolerance: float = 1e-4
    needs_grad: bool = False
    has_symbolic_twin: bool = False  # it is also timed with dynamic=True
    drive: Callable | None = None  # (fn, args) -> result, if the work is more than one call
    tokens: int = 0  # that it generates
    most_turns: int = 1000
    dtype: str | None = None  # that it computes in, whatever the run asks for
    has_kinks: bool = False  # so many that rounding puts some value on the other side of one
    against_engines: bool = False  # in place of torch.compile, and with frozen weights
    optimizer: str | None = None  # the work is its step, on the parameters of `fn`

    def seeded(self, device, dtype):
        torch.manual_seed(0)
        return self.build(device, getattr(torch, dtype))


def bias_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def residual_rms_norm(x, residual, weight):
    hidden = x + residual
    return hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def swiglu(gate, up):
    return F.silu(gate) * up


def rotary(q, cos, sin):
    first, second = q.chunk(2, dim=-1)
    return q * cos + torch.cat((-second, first), dim=-1) * sin


def masked_softmax(scores, keep):
    return (scores / math.sqrt(64)).masked_fill(~keep, -math.inf).softmax(-1)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets)


def kernel_arguments(device, dtype, scale=1.0):
    """The arguments of each fused kernel: 2 to 3 million elements, times `scale`."""
    rows, batch = max(1, int(ROWS * scale)), max(1, int(4 * scale))

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    causal = torch.ones(256, 256, dtype=torch.bool, device=device).tril()
    return {
        bias_gelu: lambda: (randn(rows, WIDTH), randn(WIDTH)),
        residual_rms_norm: lambda: (randn(rows, WIDTH), randn(rows, WIDTH), randn(WIDTH)),
        layer_norm: lambda: (randn(rows, WIDTH), randn(WIDTH), randn(WIDTH)),
        swiglu: lambda: (randn(rows, WIDTH), randn(rows, WIDTH)),
        rotary: lambda: (randn(batch, 16, 512, 64), randn(512, 64), randn(512, 64)),
        masked_softmax: lambda: (randn(batch, 12, 256, 256), causal),
        cross_entropy: lambda: (randn(rows // 4, 8000), torch.randint(8000, (rows // 4,), device=device)),
    }


KERNELS = tuple(kernel_arguments("cpu", torch.float32))


def _kernel(fn):
    return lambda device, dtype: (fn, kernel_arguments(device, dtype)[fn]())


class Logits(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, ids, mask=None):
        return self.model(ids, attention_mask=mask, **self.options).logits


def _tokens(batch, length, device):
    return torch.randint(1000, 5000, (batch, length), device=device)


def gpt2(device, dtype):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(device, dtype).eval()
    return Logits(model, use_cache=False), (_tokens(1, 128, device),)


def bert(device, dtype):
    import transformers

    model = transformers.BertForMaskedLM(transformers.BertConfig()).to(device, dtype).eval()
    mask = torch.arange(64, device=device) < torch.tensor([[64], [41]], device=device)
    return Logits(model), (_tokens(2, 64, device), mask.long())


def llama(width, layers, vocabulary=8000):
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 64),
        vocab_size=vocabulary,
    )
    return transformers.LlamaForCausalLM(config)


def narrow_llama(device, dtype):
    return Logits(llama(32, 12).to(device, dtype).eval(), use_cache=False), (_tokens(1, 1, device),)


def int8_llama(tokens):
    def build(device, dtype):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        model = llama(1024, 4).to(device, dtype).eval()
        unquantized = Logits(copy.deepcopy(model), use_cache=False)
        quantize_(model, Int8WeightOnlyConfig())
        return Logits(model, use_cache=False), (_tokens(1, tokens, device),), unquantized

    return build


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss


def llama_training(device, dtype, width=256, layers=4, tokens=(4, 128), vocabulary=8000):
    model = llama(width, layers, vocabulary).to(device, dtype).train()
    return Loss(model), (torch.randint(vocabulary, tokens, device=device),)


class UnderAutocast(Loss):
    def forward(self, ids):
        with torch.autocast(ids.device.type, torch.bfloat16):
            return super().forward(ids) * ids.numel()  # a mean's gradients would all be within the tolerance


def llama_training_autocast(device, _):
    loss, args = llama_training(device, torch.float32)
    return UnderAutocast(loss.model), args


def _kernel_with_gradients(fn):
    def build(device, dtype):
        args = kernel_arguments(device, dtype)[fn]()
        learned = 1 if fn is rotary else len(args)
        return fn, [arg.requires_grad_(arg.is_floating_point() and i < learned) for i, arg in enumerate(args)]

    return build


AWKWARD = {
    "gelu_rows_of_300": lambda randn: (bias_gelu, (randn(6553, 300), randn(300))),
    "rms_norm_rows_of_300": lambda randn: (
        residual_rms_norm,
        (randn(6553, 300), randn(6553, 300), randn(300)),
    ),
    "swiglu_transposed": lambda randn: (swiglu, (randn(WIDTH, ROWS).t(), randn(ROWS, WIDTH))),
    "layer_norm_transposed": lambda randn: (layer_norm, (randn(WIDTH, ROWS).t(), randn(WIDTH), randn(WIDTH))),
    "cross_entropy_of_50257": lambda randn: (
        cross_entropy,
        (randn(61, 50257), (randn(61) * 99).abs().long()),
    ),
}


def _awkward(name):
    return lambda device, dtype: AWKWARD[name](lambda *shape: torch.randn(shape, device=device, dtype=dtype))


NEW_TOKENS = 32


def chat(device, dtype):
    import hub
    import transformers

    name = hub.CHAT_MODEL if hub.is_available(hub.CHAT_MODEL) else hub.GPT2
    print(f"\nGeneration runs {name}.")
    model = hub.pretrained(transformers.AutoModelForCausalLM, name).to(device, dtype).eval()
    prompt = hub.pretrained(transformers.AutoTokenizer, name)(
        "A lightning stroke gives off", return_tensors="pt"
    )
    return model.forward, (model, prompt.to(device))


def generate(forward, args):
    model, prompt = args
    model.forward = forward
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(**prompt, **lengths, do_sample=False, pad_token_id=0)


def two_operations(device, dtype):
    return (lambda a, b: a * 2 + b), tuple(torch.randn(2, 8, 8, device=device, dtype=dtype))


def small_norm(device, dtype):
    x, residual = torch.randn(2, 8, 64, device=device, dtype=dtype)
    weight = torch.randn(64, device=device, dtype=dtype)
    return residual_rms_norm, (x.requires_grad_(), residual, weight.requires_grad_())


def small_mlp(device, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))
    return model.to(device, dtype), (torch.randn(8, 64, device=device, dtype=dtype),)


WORKLOADS = [
    *(Workload(fn.__name__, "fused kernels, forward", _kernel(fn), has_symbolic_twin=True) for fn in KERNELS),
    *(
        Workload(
            f"{fn.__name__}_backward",
            "fused kernels, forward and backward",
            _kernel_with_gradients(fn),
            needs_grad=True,
            has_symbolic_twin=True,
        )
        for fn in KERNELS
    ),
    *(Workload(name, "odd sizes and transposed inputs", _awkward(name)) for name in AWKWARD),
    Workload("gpt2", "models", gpt2, tolerance=1e-3),
    Workload("bert", "models", bert, tolerance=1e-3),
    Workload("llama_training", "models", llama_training, needs_grad=True),
    *(Workload(name, "other architectures", build, 1e-3) for name, build in OTHER_ARCHITECTURES.items()),
    *(Workload(name, "epilogues", build) for name, build in EPILOGUES.items()),
    *(Workload(name, "scatters and scans", build) for name, build in IRREGULAR.items()),
    *(Workload(name, "torch.func", build, 1e-3) for name, build in FUNCTIONAL.items()),
    Workload("resnet_training", "training steps", resnet_training, needs_grad=True, has_kinks=True),
    Workload("llama_autocast", "training steps", llama_training_autocast, needs_grad=True, dtype="bfloat16"),
    *(Workload(name, "optimizers", llama_training, optimizer=name) for name in OPTIMIZERS),
    Workload("adamw_small_tensors", "optimizers", narrow_llama, optimizer="adamw"),
    *(
        Workload(f"{name}_{dtype}", f"engines, {dtype}", build, 1e-3, dtype=dtype, against_engines=True)
        for dtype in ("float32", "bfloat16")
        for name, build in ENGINE_MODELS.items()
    ),
    Workload("int8_llama_1_token", "int8 weights", int8_llama(1), tolerance=1e-3),
    Workload("int8_llama_8_tokens", "int8 weights", int8_llama(8), tolerance=1e-3),
    Workload("two_operations", "cost of a call", two_operations),
    Workload("small_norm_backward", "cost of a call", small_norm, needs_grad=True),
    Workload("small_mlp_backward", "cost of a call", small_mlp, needs_grad=True),
    Workload("narrow_llama", "cost of a call", narrow_llama),
    Workload("generate", "generation", chat, drive=generate, tokens=NEW_TOKENS, most_turns=7),
]
BY_NAME = {workload.name: workload for workload in WORKLOADS}


def matching(words):
    return [w for w in WORKLOADS if any(word in w.name or word in w.group for word in words)]


def load(name, device="cpu", dtype="float32"):
    """The function and the arguments that the benchmark times on this line."""
    return BY_NAME[name].seeded(device, BY_NAME[name].dtype or dtype)[:2]
