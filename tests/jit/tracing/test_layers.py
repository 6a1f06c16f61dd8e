"""Equal layers are interpreted twice and then repeated. One that differs in any way is interpreted."""

import contextvars
import copy
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, verify_traces
from subclass_zoo import ScaleTensorSubclass
from torch import nn
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.interpreter.machine import Machine
from sferic.tracing.layers import calls

DEPTH, WIDTH = 5, 8
SCALE = contextvars.ContextVar("scale", default=1.0)


class Cache:
    def __init__(self):
        self.rows, self.calls = {}, 0

    def update(self, x, index):
        self.rows[index] = torch.cat([self.rows[index], x]) if index in self.rows else x
        return self.rows[index] * SCALE.get()


class Layer(nn.Module):
    offset = 0.0

    def __init__(self, index, settings):
        super().__init__()
        self.index, self.settings = index, settings
        self.weight = nn.Parameter(torch.randn(2 * WIDTH, WIDTH) / 3)
        self.activation, self.factors, self.gain = torch.tanh, [0.5, 2.0], 1.0

    def forward(self, x, cache=None):
        query, key = F.linear(x, self.weight).to(x.dtype).chunk(2, -1)
        if cache is not None:
            token = SCALE.set(self.factors[0])
            key = cache.update(key, self.index)
            SCALE.reset(token)
        mixed = self.activation(query + key.mean(0)) * self.gain * self.settings.gain
        return x + mixed.mul_(sum(self.factors)) + self.offset


class Stack(nn.Module):
    def __init__(self, cls=Layer, depth=DEPTH):
        super().__init__()
        self.settings = types.SimpleNamespace(gain=0.5)
        self.layers = nn.ModuleList(cls(index, self.settings) for index in range(depth))

    def forward(self, x, *args):
        for layer in self.layers:
            x = layer(x, *args)
        return x


def jit(fn, **options):
    return sferic.jit(fn, strict=True, executors=[], **options)


def repeated(jitted):
    found = [line for line in sferic.explain(jitted).splitlines() if "Repeated without" in line]
    return int(found[-1].split(": ")[1].split()[0]) if found else 0


def outcome(run, model, x, *args):
    """The result, what the arguments hold afterwards, and the gradients."""
    torch.manual_seed(0)
    result = run(x, *args)
    weights = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(result.sum(), weights, allow_unused=True) if result.requires_grad else ()
    return result, [getattr(arg, "__dict__", arg) for arg in args], gradients


def assert_like_eager(jitted, model, rows=3, *makers, eager=None, **tolerance):
    x = torch.randn(rows, WIDTH)
    got, expected = (outcome(run, model, x, *(make() for make in makers)) for run in (jitted, eager or model))
    assert_same(got, expected, **tolerance)
    verify_traces(jitted)


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_trace_and_its_guards_are_those_of_the_interpreter(has_gradients, dynamic, monkeypatch):
    model, found = Stack(), []
    for most in (0, calls.MOST_WATCHES):
        monkeypatch.setattr(calls, "MOST_WATCHES", most)
        with torch.set_grad_enabled(has_gradients):
            assert_like_eager(jitted := jit(model, dynamic=dynamic), model, 3, Cache)
            assert_like_eager(jitted, model, 300 if dynamic else 3, Cache, atol=1e-3, rtol=1e-4)
        assert sferic.stats(jitted).hits == 1 and repeated(jitted) == (DEPTH - 2 if most else 0)
        guards = jitted.sferic_function.last.guards.conditions
        places = sorted((str(guard), str(guard.location and guard.location.in_full())) for guard in guards)
        found.append([*sferic.last_traces(jitted)[0].format(depth=1).splitlines(), *places])
    assert found[0] == found[1]


def test_more_layers_are_no_more_to_interpret(monkeypatch):
    counts = []

    def counting(m, frame, *error, run=Machine.run):
        counts[-1] += frame.code is Layer.forward.__code__
        return run(m, frame, *error)

    monkeypatch.setattr(Machine, "run", counting)
    for depth in (3, 12):
        counts.append(0)
        jit(Stack(depth=depth).requires_grad_(False))(torch.ones(2, WIDTH), Cache())
    assert counts == [2, 2]


class Other(Layer):
    offset = 1.0


def set_weight(change):
    return lambda layer: setattr(layer, "weight", nn.Parameter(change(layer.weight.detach())))


CHANGES = {
    "number": lambda layer: setattr(layer, "gain", 3.0),
    "function": lambda layer: setattr(layer, "activation", torch.sin),
    "closure": lambda layer: setattr(layer, "activation", lambda x: x * layer.index),
    "item": lambda layer: layer.factors.__setitem__(1, 3.0),
    "length": lambda layer: layer.factors.append(1.0),
    "shadow": lambda layer: setattr(layer, "offset", 2.0),
    "settings": lambda layer: setattr(layer, "settings", types.SimpleNamespace(gain=2.0)),
    "class": lambda layer: setattr(layer, "__class__", Other),
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, y: y * 2),
    "forward": lambda layer: setattr(layer, "forward", lambda x, cache: x * 2),
    "strides": set_weight(lambda weight: weight.T.contiguous().T),
    "subclass": set_weight(lambda weight: ScaleTensorSubclass(weight, torch.tensor(2.0))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_differs_is_interpreted_and_one_that_changes_is_noticed(change):
    jitted = jit(model := Stack())
    with torch.no_grad():
        assert_like_eager(jitted, model, 3, Cache)
        CHANGES[change](model.layers[3])
        assert_like_eager(jitted, model, 3, Cache)
    assert sferic.stats(jitted).compiles == 2 and repeated(jitted) == DEPTH - 3


def test_layers_may_have_other_indices_and_share_weights():
    model = Stack()
    model.layers[4].index, model.layers[3].weight = 1, model.layers[1].weight
    model.layers[2].requires_grad_(False)
    assert_like_eager(jitted := jit(model), model, 3, Cache)
    model.layers[3].index = 7
    assert_like_eager(jitted, model, 3, Cache)
    assert sferic.stats(jitted).compiles == 2


def test_each_layer_may_have_a_closure_of_its_own():
    def scaling(factor):
        return lambda x: x.tanh() * factor

    model = Stack()
    for layer, factor in zip(model.layers, [0.5, 0.5, 0.5, 2.0, 0.5]):
        layer.activation = scaling(factor)
    assert_like_eager(jitted := jit(model), model, 3, Cache)
    assert repeated(jitted) == 2


def layer_with(body):
    return type(
        "Custom", (Layer,), {"forward": lambda self, x, *args: body(self, x @ self.weight[:WIDTH], *args)}
    )


def _counts_calls(self, x, cache):
    cache.calls += 1
    return x * cache.calls


def _sets_a_tensors_attribute(self, x, cache):
    y = x * getattr(x, "factor", 1.0)
    y.factor = 2.0
    return y


def _without_gradients(self, x, cache):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


def _catches(self, x, cache):
    try:
        return x * cache.rows[0]
    except KeyError:
        return x


def _doubles_at(index):
    def inner(cache, x, own_index):
        cache.calls += own_index == index
        return x

    return lambda self, x, cache: inner(cache, x, self.index) * (1 + cache.calls)


def _shortens_at(x, index):
    return x[:2] if index == 3 else x


def _changes_settings_at(settings, index):
    settings.gain = 2.0 if index == 3 else 0.5


def _tracks_at(x, weight, index):
    return x.add_(weight[0]) if index == 3 else x


def _shares_a_view(self, x, cache):
    y = x.detach() * 2
    _tracks_at(y[:1], self.weight, self.index)
    return y.sin() + x


BODIES = {
    "branch on the index": lambda self, x, cache: x.sin() if self.index == 3 else x.cos(),
    "index as a number": lambda self, x, cache: torch.mul(x, self.index),
    "branch on data": lambda self, x, cache: x.sin() if x.sum() > 0 else x.cos(),
    "number from data": lambda self, x, cache: x / x.abs().max().item(),
    "effect": _counts_calls,
    "appends": lambda self, x, cache: cache.rows.setdefault(len(cache.rows), x) * len(cache.rows),
    "attribute of a tensor": _sets_a_tensors_attribute,
    "no_grad": _without_gradients,
    "handler": _catches,
    "reshapes in place": lambda self, x, cache: (x * 2).unsqueeze_(0).sum(0),
    "detaches in place": lambda self, x, cache: (x * 2).detach_() + x,
    "random": lambda self, x, cache: F.dropout(x, 0.5),
    "checkpoint": lambda self, x, cache: checkpoint(torch.tanh, x, use_reentrant=False),
    "inner call changes an object": _doubles_at(3),
    "inner call changes a shape": lambda self, x, cache: x * len(_shortens_at(x, self.index)) / 3,
    "inner call changes what is shared": lambda self, x, cache: (
        _changes_settings_at(self.settings, self.index) or x * self.settings.gain
    ),
    "inner call tracks a view": _shares_a_view,
}


@pytest.mark.parametrize("is_cache_new", [False, True])
@pytest.mark.parametrize("body", BODIES)
def test_what_a_script_cannot_hold(body, is_cache_new):
    model = Stack(layer_with(BODIES[body]))

    def fn(x, cache):
        return model(x, Cache() if is_cache_new else cache)

    with torch.set_grad_enabled(is_cache_new):
        assert_like_eager(jit(fn), model, 3, Cache, eager=fn)


@pytest.mark.parametrize("write", ["shared", "class", "new", "argument", "variable", "mode"])
def test_the_caller_may_change_things_between_layers(write):
    model = Stack(
        layer_with(
            lambda self, x, cache, items: Layer.forward(self, x) * cache.calls * items[0] * SCALE.get()
        )
    )
    cls = type(model.layers[0])

    def fn(x):
        cache, items, tokens = Cache(), [1.0], []
        cache.calls = 1
        for index, layer in enumerate(model.layers):
            is_late = index > 2
            if write == "shared":
                model.settings.gain = 0.5 + is_late
            if write == "class" and index in (0, 3):
                cls.offset = float(is_late)
            if write == "variable":
                tokens.append(SCALE.set(1.0 + is_late))
            cache.calls, items[0] = 1 + (write == "new" and is_late), 1.0 + (write == "argument" and is_late)
            with torch.set_grad_enabled(write == "mode" and is_late):
                x = layer(x, cache, items)
        for token in reversed(tokens):
            SCALE.reset(token)
        return x

    assert_like_eager(jitted := jit(fn), model, eager=fn)
    assert repeated(jitted) == (1 if write == "mode" else 2)  # the last layer's input needs gradients


def test_a_global_hook_that_the_caller_adds_between_layers_runs():
    model = Stack(depth=4)

    def fn(x):
        for layer in model.layers[:3]:
            x = layer(x)
        with nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2):
            return model.layers[3](x)

    assert_like_eager(jitted := jit(fn), model, eager=fn)
    assert repeated(jitted) == 1


def test_a_view_that_a_layer_returns_is_one_to_autograd():
    class Splits(nn.Module):
        def forward(self, x):
            y = x * 2
            return y, y[:1]

    layers, weight = [Splits() for _ in range(3)], nn.Linear(WIDTH, 1)

    def fn(x):
        for layer in layers:
            x, row = layer(x)
        row.mul_(weight.weight)
        return x

    assert_like_eager(jitted := jit(fn), weight, eager=fn)
    assert repeated(jitted) == 1


def test_a_branch_after_repeated_layers_sees_their_values():
    model = Stack().requires_grad_(False)

    def fn(x):
        y = model(x, Cache())
        return y + 1 if y.sum() > 0 else y - 1

    jitted = jit(fn)
    for x in (torch.ones(3, WIDTH) * 9, torch.ones(3, WIDTH) * -9):
        assert_same(jitted(x), fn(x))
    assert sferic.stats(jitted).compiles == 2 and repeated(jitted) == DEPTH - 2


def test_an_error_in_an_inner_call_is_the_programs():
    def inner(x, index):
        return x * (1 / (3 - index))

    model = Stack(layer_with(lambda self, x: inner(x, self.index)))
    with pytest.raises(ZeroDivisionError):
        jit(model)(torch.ones(3, WIDTH))


def test_a_line_that_runs_as_it_is_may_follow_repeated_layers():
    def inner(x, index):
        return x * float(x.numpy().flags.c_contiguous) if index == 3 else x

    model = Stack(layer_with(lambda self, x: inner(x.sin(), self.index))).requires_grad_(False)
    with pytest.warns(match="numpy|flags"):
        assert_like_eager(sferic.jit(model, executors=[]), model)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_language_model_with_its_cache(is_quantized):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=4, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    if is_quantized:
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    jitted, cache = jit(model), transformers.DynamicCache(config=config)
    other = copy.deepcopy(cache)
    with torch.no_grad():
        for length in (3, 1, 1, 1, 1)[: 2 if is_quantized else None]:
            ids = torch.randint(16, (1, length))
            got, expected = (
                run(ids, None, None, own).logits for run, own in ((jitted, cache), (model, other))
            )
            assert_same(got, expected)
    assert sferic.explain(jitted).count("2 x LlamaDecoderLayer") == sferic.stats(jitted).compiles < 4
