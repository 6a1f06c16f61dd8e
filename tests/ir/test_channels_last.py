"""Between convolutions, tensors are channels-last. Everyone else sees eager's strides."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by, verify_traces
from subclass_zoo import ScaleTensorSubclass
from torch import nn
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.executors.c import choosing
from sferic.ir.tree import leaves

CLOSE = {"rtol": 2e-4, "atol": 2e-4}
WIDTH = 8
SIDES = {1: (24,), 2: (8, 12), 3: (4, 4, 6)}

BETWEEN = [
    "x.relu()",
    "x.relu_()",
    "F.hardswish(x) + image",
    "image * x",
    "x.contiguous()",
    "x.double().tanh().float()",
    "F.batch_norm(x, v.detach(), v.detach().abs(), v, v)",
    "F.batch_norm(x, None, None, v, v, True)",
    "F.group_norm(x, 2, v, v)",
    "F.layer_norm(x.movedim(1, -1), [WIDTH], v, v).movedim(-1, 1)",
    "F.pad(x, (1, 2))",
    "torch.cat([x[:, 4:], -x[:, :4]], 1)",
    "x * x.mean(list(range(2, x.ndim)), True).sigmoid()",
    "getattr(F, f'max_pool{x.ndim - 2}d')(x, 2)",
    "getattr(F, f'avg_pool{x.ndim - 2}d')(x, 2)",
    "F.interpolate(x, scale_factor=2)",
]
# Torch runs these, or they need eager's strides.
ASIDE = [
    "x.cumsum(2)",
    "x.flatten(1).softmax(1).view_as(x)",
    "x.as_strided(x.shape, x.stride()[:2] + (1,) * (x.ndim - 2))",
    "x * x.stride(1) / 100",
    "F.dropout(x, 0.5)",
    "x + torch.rand_like(x)",
    "F.instance_norm(x).relu_()",
    "(x[:, :2].mul_(2), x)[1]",
    "x.view(len(x), 2, 4, *x.shape[2:]).transpose(1, 2).reshape(x.shape)",
    "F.pad(x, (1, 1) * (x.ndim - 2), 'reflect')",
    "F.interpolate(x, scale_factor=1.3, mode=['linear', 'bicubic', 'trilinear'][x.ndim - 3])",
    "checkpoint(lambda t: convolve(t.sin(), w).relu(), x, use_reentrant=False)",
]


@pytest.fixture(autouse=True)
def torchs_own_convolutions(monkeypatch):
    """They show the layouts that the pass has chosen. The templates have their own tests."""
    monkeypatch.setattr(choosing, "LEAST_CONVOLUTION_WORK", 2**62)


def convolve(x, w):
    return getattr(F, f"conv{x.ndim - 2}d")(x, w, padding=1)


def sandwich(expression):
    return eval(f"lambda image, w, v: convolve((lambda x: {expression})(convolve(image, w)), w)")


def arguments(sides, needs_gradients=False):
    tensors = (
        torch.randn(2, WIDTH, *sides),
        torch.randn(WIDTH, WIDTH, *[3] * len(sides)) / 10,
        torch.randn(WIDTH),
    )
    return [tensor.requires_grad_(needs_gradients) for tensor in tensors]


def convolutions(trace):
    ops = (op for bound in trace.bound_symbols for op in bound.operators())
    return [op for op in ops if op.sym.name.startswith("convolution")]


def images_in_memory(trace):
    """What kernels and operators write, of at least the size of a small image."""
    made = (p for bound in trace.bound_symbols if not bound.is_view for p in bound.results)
    return [p for p in made if getattr(p, "ndim", 0) >= 3 and p.shape[1] != 1 and p.shape[-1] != 1]


def assert_convolves_channels_last(trace):
    assert convolutions(trace)
    for op in convolutions(trace):
        assert all(x.strides[1] == 1 for x in op.args[: 1 + op.sym.name.endswith("backward")])


def assert_same_step(jitted, fn, args):
    """The results, and the gradients of the arguments."""
    outcomes = []
    for each in (jitted, fn):
        torch.manual_seed(0)
        result = each(*args)
        grad = torch.randn(result.shape)
        outcomes.append((result, torch.autograd.grad(result, args, grad, allow_unused=True)))
    assert_same(*outcomes, **CLOSE)
    verify_traces(jitted)


@pytest.mark.parametrize("sides", SIDES.values(), ids=len)
@pytest.mark.parametrize("expression", BETWEEN)
def test_only_the_result_has_eagers_layout(expression, sides):
    jitted = check(sandwich(expression), lambda: arguments(sides), calls=2, **CLOSE)
    trace = sferic.last_traces(jitted)[-1]
    assert_convolves_channels_last(trace)
    others = [
        p for p in images_in_memory(trace) if 1 not in (p.strides[1], p.shape[-1] // WIDTH * p.strides[-1])
    ]
    assert set(others) <= set(leaves(trace.output))


@pytest.mark.parametrize("sides", SIDES.values(), ids=len)
@pytest.mark.parametrize("expression", BETWEEN + ASIDE)
def test_gradients_have_eagers_values_and_strides(expression, sides):
    fn = sandwich(expression)
    jitted = sferic.jit(fn, strict=True)
    for _ in range(2):
        assert_same_step(jitted, fn, arguments(sides, needs_gradients=True))
    if expression in BETWEEN:
        assert_convolves_channels_last(sferic.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("expression", ASIDE)
def test_other_readers_get_eagers_strides(expression):
    source = f"lambda image, w, v: (lambda x: ({expression}, convolve(x.tanh(), w), x, x[:, 1:]))"
    check(eval(f"{source}(convolve(convolve(image, w).relu(), w))"), lambda: arguments(SIDES[2]), **CLOSE)


@pytest.mark.parametrize("sides", SIDES.values(), ids=len)
@pytest.mark.parametrize(
    "expression", ["x.relu() + image", "F.group_norm(x, 2, v, v)", BETWEEN[7], BETWEEN[15]]
)
def test_symbolic_sizes(expression, sides):
    """Torch picks other kernels for a batch of one, and for small images."""
    fn = sandwich(expression)
    jitted = sferic.jit(fn, strict=True, dynamic=True)
    image, w, v = arguments(sides, needs_gradients=True)
    for batch, growth in [(3, 1), (1, 1), (5, 3), (1, 4), (2, 2)]:
        image = torch.randn(batch, WIDTH, *(side * growth + 1 for side in sides)).requires_grad_()
        outcomes = []
        for each in (jitted, fn):
            result = each(image, w, v)
            outcomes.append((result, torch.autograd.grad(result.sin().mean(), (image, w))))
        assert_same(*outcomes, **CLOSE)
        assert_convolves_channels_last(sferic.last_traces(jitted)[-1])
    assert sferic.stats(jitted).compiles <= 3


def test_without_a_fusing_executor_nothing_changes():
    jitted = check(sandwich("x.relu()"), lambda: arguments(SIDES[2]), ["torch"], rtol=0, atol=0)
    assert all(op.args[0].strides[-1] == 1 for op in convolutions(sferic.last_traces(jitted)[-1]))


@pytest.mark.parametrize("dropout", ["dropout", "dropout2d"])
def test_dropout_draws_eagers_mask_without_a_copy_of_its_input(dropout):
    fn = sandwich(f"F.{dropout}(x.relu())")
    jitted = sferic.jit(fn, strict=True)
    assert_same_step(jitted, fn, arguments(SIDES[2], needs_gradients=True))
    trace = sferic.last_traces(jitted)[-1]
    kernels = [bound for bound in trace.bound_symbols if bound.sym.name.startswith("c_")]
    stored = [p for bound in kernels for p in bound.results if p.strides[1] != 1]
    assert stored == [trace.output[0]]


def test_a_lone_convolution_keeps_its_layout():
    jitted = check(lambda x, w, v: convolve(x, w).relu(), lambda: arguments(SIDES[2]), **CLOSE)
    assert all(op.args[0].strides[-1] == 1 for op in convolutions(sferic.last_traces(jitted)[-1]))


def test_a_replaced_function_gets_eagers_strides():
    seen = []
    mine = sferic.OperatorExecutor("mine")
    mine.register_operator(
        "spy", fn=lambda x: seen.append(x.is_contiguous()) or x.tanh(), replaces=torch.tanh
    )
    fn = sandwich("torch.tanh(convolve(x.relu(), w))")
    check(fn, lambda: arguments(SIDES[2]), [mine, "c"], **CLOSE)
    assert seen == [True] * 3


def test_the_copy_comes_before_a_result_grows():
    def fn(x, w, v):
        return F.interpolate(convolve(convolve(x, w).relu(), w), scale_factor=4, mode="bicubic")

    trace = sferic.last_traces(check(fn, lambda: arguments(SIDES[2]), **CLOSE))[-1]
    (result,) = leaves(trace.output)
    assert [p for p in images_in_memory(trace) if p.shape == result.shape] == [result]


def test_an_input_that_is_written_between_two_reads():
    def fn(x, w, v):
        first = convolve(convolve(x, w).relu(), w)
        x.add_(first)
        return convolve(convolve(x, w).relu(), w)

    check(fn, lambda: arguments(SIDES[2]), **CLOSE)


def test_a_subclass_between_convolutions():
    def fn(x, w, v):
        hidden = convolve(x, w).movedim(1, -1)
        return convolve(F.linear(hidden, scaled).movedim(-1, 1) + hidden.movedim(-1, 1), w)

    scaled = ScaleTensorSubclass(torch.randn(WIDTH, WIDTH), torch.tensor(0.5))
    assert_convolves_channels_last(sferic.last_traces(check(fn, lambda: arguments(SIDES[2]), **CLOSE))[-1])


def test_autocast():
    def fn(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return network(*args)

    network = sandwich("x.relu()")
    jitted = check(fn, lambda: arguments(SIDES[2]), rtol=0.02, atol=0.02)
    assert_convolves_channels_last(sferic.last_traces(jitted)[-1])


def test_transposed_and_grouped_convolutions():
    model = nn.Sequential(
        nn.ConvTranspose1d(4, 8, 3, 2, 1, 1), nn.GELU(), nn.Conv1d(8, 8, 3, 2, groups=8), nn.Conv1d(8, 3, 1)
    )
    jitted = sferic.jit(model, strict=True)
    assert_same_step(jitted, model, [torch.randn(2, 4, 9, requires_grad=True)])
    assert_convolves_channels_last(sferic.last_backward_traces(jitted)[-1])


def small_model(name):
    transformers = pytest.importorskip("transformers")
    configs = {
        "ResNet": {"depths": [1, 2], "hidden_sizes": [32, 64], "embedding_size": 16},
        "MobileNetV2": {"depth_multiplier": 0.25, "output_stride": 8, "classifier_dropout_prob": 0.0},
        "ConvNext": {"depths": [1, 1], "hidden_sizes": [16, 32], "num_stages": 2},
    }
    config = getattr(transformers, f"{name}Config")(**configs[name])
    return getattr(transformers, f"{name}ForImageClassification")(config)


@pytest.mark.parametrize("name", ["ResNet", "MobileNetV2", "ConvNext"])
def test_models_copy_only_their_input(name):
    model, x = small_model(name), torch.randn(2, 3, 32, 32)
    for layer in model.modules():
        layer.momentum = 1.0
    model(x)  # with their initial statistics, the batch norms would let the logits vanish
    jitted = sferic.jit(model.eval(), strict=True)
    with torch.no_grad():
        assert model(x).logits.abs().max() > 0.01
        assert_same(jitted(x).logits, model(x).logits, **CLOSE)
    trace = sferic.last_traces(jitted)[-1]
    assert_convolves_channels_last(trace)
    assert ran_by(jitted, "c").count("c_copy") <= 1
    assert all(op.output.strides[1] == 1 for op in convolutions(trace))


def test_a_resnet_trains_as_in_eager():
    model = small_model("ResNet")
    twin = copy.deepcopy(model)
    jitted = sferic.jit(twin, strict=True)
    for _ in range(2):
        x = torch.randn(4, 3, 32, 32)
        for each in (jitted, model):
            each(x).logits.square().mean().backward()
    assert_same([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()], **CLOSE)
    assert_same(list(twin.buffers()), list(model.buffers()))
    for trace in (sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1]):
        assert_convolves_channels_last(trace)
        assert not [name for name in ran_by(jitted, "torch", trace) if "norm" in name or "pool" in name]


class Block(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.first, self.last, self.wrap = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1), wrap
        norm = nn.BatchNorm2d(8, track_running_stats=wrap is WRAPS["plain"])  # a checkpoint may not write
        self.inner = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, bias=False), norm, nn.ReLU(True))

    def forward(self, x):
        x = self.first(x)
        hidden = F.max_pool2d(x + self.wrap(self.inner, x), 3, 2, 1)
        return self.last(hidden), hidden


WRAPS = {
    "plain": lambda layer, x: layer(x),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
}


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        *((wrap, {}) for wrap in WRAPS),
        ("plain", {"functionalize": False}),
        ("plain", {"activation_memory_budget": 0}),
        ("plain", {"verify": True}),
        ("plain", {"transforms": [lambda trace: trace]}),
    ],
)
def test_training_with_other_features(wrap, options):
    model = Block(WRAPS[wrap])
    twin = copy.deepcopy(model)
    jitted = sferic.jit(twin, strict=True, **options)
    for used in (slice(None), slice(1), slice(1, None)):
        x, outcomes = torch.randn(2, 3, 10, 10), []
        for fn, module in ((jitted, twin), (model, model)):
            module.zero_grad()
            results = fn(x)
            sum(result.sin().sum() for result in results[used]).backward()
            outcomes.append((results, [p.grad for p in module.parameters()], list(module.buffers())))
        assert_same(*outcomes, **CLOSE)
    verify_traces(jitted)


def test_gradients_of_gradients():
    fn, outcomes = sandwich("F.avg_pool2d(x.tanh(), 2)"), []
    args = arguments(SIDES[2], needs_gradients=True)
    for each in (sferic.jit(fn, strict=True), fn):
        (grad,) = torch.autograd.grad(each(*args).sin().sum(), args[0], create_graph=True)
        outcomes.append(torch.autograd.grad(grad.square().mean(), args[1]))
    assert_same(*outcomes, **CLOSE)


@pytest.mark.parametrize("training", [False, True])
def test_export(tmp_path, training):
    model, x = Block(WRAPS["plain"]).train(training), torch.randn(2, 3, 10, 10)
    with torch.no_grad():
        sferic.export(model, (x,), tmp_path / "model")
        assert_same(sferic.load(tmp_path / "model")(x), model(x), **CLOSE)
