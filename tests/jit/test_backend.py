"""`torch.compile` with Sferic as its back end, inside a jitted call, and around one."""

import copy

import pytest
import torch
from helpers import assert_same, ran_by
from subclass_zoo import ScaleTensorSubclass
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.backend.graphs import compile_graph

pytestmark = pytest.mark.filterwarnings("error:Sferic")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


def compiled(fn, executors=("torch",), **settings):
    """With the list of the jitted functions behind it."""
    made = []

    def backend(*args, **kwargs):
        graph = compile_graph(*args, **kwargs)
        made.append(graph.function)
        return graph

    options = {"strict": True, "executors": executors}
    return torch.compile(fn, backend=backend, options=options, fullgraph=True, **settings), made


def results_and_gradients(fn, *args):
    torch.manual_seed(1)
    y = fn(*args)
    wanted = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    return y, torch.autograd.grad(y.square().sum(), wanted)


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
def test_training_with_changing_sizes(dynamic, graphs):
    eager = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.GELU(), nn.Flatten(0))
    model = copy.deepcopy(eager)
    fast, made = compiled(model, executors=["c"], dynamic=dynamic)
    for rows in (3, 5, 7, 400):
        x = torch.randn(rows, 4, requires_grad=True)
        assert_same(results_and_gradients(fast, x), results_and_gradients(eager, x), rtol=1e-4, atol=1e-4)
        assert_same(model.state_dict(), eager.state_dict())
    assert [sferic.stats(function).compiles for function in made] == [1] * graphs
    assert ran_by(made[-1], "c") and ran_by(made[-1], "c", sferic.last_backward_traces(made[-1])[-1])


def test_numbers_that_change():
    def fn(x, scale, shift):
        return (x * scale + shift).reshape(x.shape[0] * x.shape[1])

    fast, made = compiled(fn, dynamic=True)
    for rows in (3, 4, 5, 60):
        args = torch.randn(rows, 2), rows / 7, rows * 2 + 1
        assert_same(fast(*args), fn(*args))
    assert [sferic.stats(function).compiles for function in made] == [2]


class Scaled(torch.autograd.Function):
    """Its gradient is not the true one, which shows that `backward` has run."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor, ctx.stashed = factor, x.cos()
        ctx.mark_non_differentiable(sign := x.sign())
        return x * x, sign

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0] * ctx.factor + ctx.stashed, None


def hooked(x, w):
    y = x @ w
    y.register_hook(lambda gradient: gradient * 3)
    return y.sin()


def with_modes(x, w):
    with torch.autocast("cpu"):
        y = x @ w
    with torch.no_grad():
        z = y * 2
    return (y + z).float()


def writing(x, w):
    y = x.clone()
    y[1:].mul_(2)
    return y @ w


def block(x, w):
    return nn.functional.dropout(x @ w).tanh()


region = torch.compiler.nested_compile_region(lambda x, w: (x @ w).sin())
PROGRAMS = {
    "custom function": lambda x, w: torch.mul(*Scaled.apply(x @ w, 3)),
    "checkpoint": lambda x, w: checkpoint(block, x, w, use_reentrant=False),
    "function in a checkpoint": lambda x, w: checkpoint(
        lambda: Scaled.apply(x @ w, 2)[0], use_reentrant=False
    ),
    "hook": hooked,
    "modes": with_modes,
    "write": writing,
    "region": lambda x, w: region(region(x, w), w),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_dynamo_keeps_in_a_graph(name):
    if torch.__version__ < "2.13" and (name == "hook" or "function" in name):
        pytest.skip("this torch has another operator for it, which runs as it is")
    fast, made = compiled(PROGRAMS[name], dynamic=True)
    for rows in (3, 5, 200):
        args = torch.randn(rows, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
        assert_same(results_and_gradients(fast, *args), results_and_gradients(PROGRAMS[name], *args))
    assert [sferic.stats(function).compiles for function in made] == [1]
    assert sferic.last_backward_traces(made[0])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    slopes, limit = torch.rand(2), torch.tensor(3)
    mask = create_block_mask(lambda b, h, i, j: i - j < limit, None, None, 8, 8, device="cpu")

    def fn(q):
        return flex_attention(q, q, q, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask)

    fast, made = compiled(fn)
    for _ in range(2):
        q = torch.randn(1, 2, 8, 16)
        assert_same(fast(q), fn(q))
    assert sferic.stats(made[0]).hits == 1


def test_subclass():
    fast, made = compiled(lambda x, w: (x @ w).relu())
    for rows in (3, 5, 6, 70):
        x, w = ScaleTensorSubclass(torch.randn(rows, 4), torch.rand(())), torch.randn(4, 4)
        assert_same(fast(x, w), (x.plain @ w).relu())
    assert sferic.stats(made[-1]).hits == 1


@pytest.mark.parametrize(
    ("settings", "message"), [({"mode": "fast"}, "mode must be one of"), ({"options": {"fused": 1}}, "fused")]
)
def test_bad_settings_name_the_cause(settings, message):
    """Not through Dynamo, which after an error leaves its hook on all later frames of the process."""
    with pytest.raises((TypeError, ValueError), match=message):
        compile_graph(torch.fx.symbolic_trace(nn.Tanh()), [torch.ones(1)], **settings)


def never(*args):
    raise AssertionError("torch.compile has compiled something")


def compiled_in_place(layer):
    layer = copy.deepcopy(layer)
    layer.compile(backend=never)
    return nn.Sequential(layer)


UNDER_COMPILE = {
    "module": lambda layer: torch.compile(layer, backend=never),
    "method": lambda layer: torch.compile(layer.forward, backend=never),
    "Module.compile": compiled_in_place,
    "module, in the call": lambda layer: lambda x: torch.compile(layer, backend=never)(x),
    "method, in the call": lambda layer: lambda x: torch.compile(layer.forward, backend=never)(x),
    "decorator, in the call": lambda layer: lambda x: torch.compile(backend=never)(lambda y: layer(y))(x),
}


@pytest.mark.parametrize("name", UNDER_COMPILE)
def test_torch_compile_inside_a_jitted_call_is_traced_through(name):
    layer = nn.Linear(4, 4)
    jitted = sferic.jit(UNDER_COMPILE[name](layer), executors=["torch"], strict=True)
    for _ in range(2):
        x = torch.randn(3, 4, requires_grad=True)
        assert_same(results_and_gradients(jitted, x), results_and_gradients(layer, x))
    assert sferic.stats(jitted).hits == 1


def test_a_compiled_module_that_outlives_the_call_is_refused():
    with pytest.raises(sferic.UnsupportedError, match=r"a module under .* outlives"):
        sferic.jit(lambda layer: torch.compile(layer), strict=True)(nn.Tanh())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("around", [lambda f: f, nn.Sequential, lambda f: lambda x: f.forward(x + 0) + 0])
def test_torch_compile_leaves_a_jitted_call_to_sferic(around):
    layer = nn.Linear(4, 4)
    jitted = sferic.jit(layer, executors=["torch"], strict=True)
    outer = torch.compile(around(jitted), backend="eager")
    for _ in range(2):
        assert_same(outer(x := torch.randn(3, 4)), layer(x))
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (1, 1)


def test_torch_compile_reads_a_jitted_modules_attributes():
    layer, x = nn.Linear(4, 4), torch.randn(4)
    jitted = sferic.jit(layer)
    shifted = torch.compile(lambda x: x + jitted.bias * jitted.in_features, backend="eager")
    for _ in range(2):
        assert_same(shifted(x), x + layer.bias * 4)
        jitted.bias = nn.Parameter(torch.randn(4))
