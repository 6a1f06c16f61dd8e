"""A jitted module stands in the original's place."""

import abc
import copy
import functools
import gc
import inspect
import pickle
import threading
import types
import weakref

import pytest
import torch
from helpers import assert_same, ran_by
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sferic

pytestmark = pytest.mark.filterwarnings("error:Sferic")


def jit(module, **options):
    return sferic.jit(module, executors=["torch"], strict=True, **options)


class Coder(nn.Module):
    """Two halves."""

    def __init__(self, width=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.SiLU()) for _ in range(3))

    def forward(self, x, scale=1):
        return self.encoder(x).sin() * scale

    def by_call(self, x):
        return self(x) + 1

    def by_forward(self, x):
        return self.forward(x) + 1

    def by_child(self, x):
        return self.encoder(x) + 1

    def by_loop(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def by_helper(self, x):
        return self._helper(x)

    def _helper(self, x):
        return self.by_forward(x)

    def run(self, fn):
        return fn(self)


class Adapter(nn.Module):
    """Hands out the attributes of the model inside it, as PEFT's wrappers do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "model" else getattr(self.model, name)

    def forward(self, x):
        return self.model(x)


def test_class_name_and_signatures():
    jitted = jit(Coder())
    assert isinstance(jitted, Coder) and issubclass(type(jitted), Coder) and jitted.__class__ is Coder
    assert (type(jitted).__name__, type(jitted).__module__) == ("Coder", Coder.__module__)
    assert (jitted.__doc__, jitted._get_name()) == ("Two halves.", "Coder")
    assert str(inspect.signature(jitted.forward)) == "(x, scale=1)"
    assert inspect.ismethod(jitted.by_call) and jitted.by_call == jitted.by_call
    assert next(jitted.modules()) is jitted is dict(nn.Sequential(jitted).named_modules())["0"]
    assert type(type(jitted)(2)) is Coder
    with pytest.raises(AttributeError, match="'Coder' object has no attribute 'decoder'"):
        _ = jitted.decoder


@pytest.mark.parametrize("wrap", [lambda model: model, Adapter, lambda model: Adapter(Adapter(model))])
@pytest.mark.parametrize("method", ["by_call", "by_forward", "by_child", "by_loop", "by_helper"])
def test_methods_reach_compiled_code(method, wrap):
    model = wrap(Coder())
    jitted = jit(model)
    for rows in (2, 3, 300):
        x = torch.randn(rows, 4, requires_grad=True)
        got, expected = getattr(jitted, method)(x), getattr(model, method)(x)
        assert_same(got, expected)
        wanted = [x, *model.parameters()]
        assert_same(*(torch.autograd.grad(y.sum(), wanted, allow_unused=True) for y in (got, expected)))
    calls = 9 if method == "by_loop" else 3  # and so none of the original's
    assert sferic.stats(jitted) == sferic.function.Stats(compiles=2, hits=calls - 2)
    assert "linear" in ran_by(jitted, "torch") and "2 compiled" in sferic.explain(jitted)


def test_a_method_leaves_nothing_behind_even_if_it_raises():
    model = Coder()
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        jit(model).by_child(torch.ones(5))
    assert [set(vars(module)) for module in model.modules()] == before


def test_a_copy_made_in_a_method_is_independent():
    model, x = Coder(), torch.randn(3, 4)
    model.encoder = nn.GRU(4, 4)  # whose state is all its attributes
    twin = jit(model).run(lambda self: copy.deepcopy(self.encoder))
    expected = model.encoder(x)
    nn.init.zeros_(model.encoder.weight_ih_l0)
    assert_same(twin(x), expected)


def test_other_threads_stay_eager_during_a_method():
    model = Coder()
    jitted, results = jit(model), []
    thread = threading.Thread(target=lambda: results.append(model.encoder(torch.ones(4))))
    jitted.run(lambda self: (thread.start(), thread.join()))
    assert results and sferic.stats(jitted).compiles == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_in_a_method(reentrant):
    def gradient(model):
        x = torch.ones(2, 4, requires_grad=True)
        model.run(lambda self: checkpoint(self.blocks[0], x, use_reentrant=reentrant)).sum().backward()
        return x.grad

    model = Coder()
    assert_same(gradient(jit(model)), gradient(model))


@pytest.mark.parametrize("method", ["by_call", "by_forward", "by_child"])
def test_a_method_of_a_frozen_module_may_need_gradients(method):
    model, x = Coder(), torch.ones(4)
    jitted = jit(model, frozen=True)
    assert_same(getattr(jitted, method)(x), getattr(model, method)(x))
    assert sferic.stats(jitted).compiles == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("method", ["by_call", "by_child"])
def test_a_method_may_watch_the_modules_operators(method):
    def watched(self):
        with FlopCounterMode(display=False) as counter:
            getattr(self, method)(torch.ones(2, 4))
        traced = torch.jit.trace(lambda x: getattr(self, method)(x), torch.ones(4))
        return counter.get_total_flops(), traced(torch.zeros(4))

    model = Coder().requires_grad_(False)
    assert_same(jit(model).run(watched), model.run(watched))


def test_methods_inside_a_trace():
    model, x = Adapter(Coder()), torch.randn(4)
    inner, plain = jit(model), jit(model.model)
    for fn in (inner.by_loop, plain.by_loop, lambda x: inner.by_loop(x), lambda x: plain.eval().by_loop(x)):
        outer = jit(fn)
        assert_same([outer(x), outer(x)], [model.by_loop(x)] * 2)
        assert sferic.stats(outer).hits == 1
    assert sferic.stats(inner).compiles == sferic.stats(plain).compiles == 0


def as_closure(model):
    old = model.forward
    model.forward = lambda x: old(x) * 2


def as_method(model):
    old = model.forward.__func__
    model.forward = types.MethodType(functools.wraps(old)(lambda self, x: old(self, x) * 2), model)


def as_partial(model):
    model.old_forward = model.forward
    model.forward = functools.partial(lambda self, x: self.old_forward(x) * 2, model)


@pytest.mark.parametrize("wrappers", [[as_closure], [as_method], [as_partial], [as_method, as_closure]])
def test_wrapping_forward_and_putting_it_back(wrappers):
    model, x = Coder(), torch.randn(4)
    jitted, expected = jit(model), model(x)
    old = jitted.forward
    for wrap in wrappers:
        wrap(jitted)
    assert_same([jitted(x), jitted.forward(x), jitted(x)], [expected * 2 ** len(wrappers)] * 3)
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (2, 1)
    assert_same(model(x), expected * 2 ** len(wrappers))
    jitted.forward = old
    assert_same([jitted(x), pickle.loads(pickle.dumps(jitted))(x)], [expected] * 2)


@pytest.mark.parametrize("around", [lambda layer: layer, lambda layer: nn.Sequential(nn.Tanh(), layer)])
def test_lazy_module(around):
    model, x = around(nn.LazyLinear(3)), torch.randn(2, 4)
    jitted = sferic.jit(model, executors=["torch"], strict=True)
    assert_same([jitted(x), jitted(x), jitted(x)], [model(x)] * 3)
    assert sferic.stats(jitted).hits and len(sferic.last_prologue_traces(jitted)) == 1


def test_containers():
    layers = jit(nn.Sequential(nn.Tanh(), nn.ReLU()))
    layers.append(nn.Sigmoid())
    layers[0] = nn.Identity()
    assert [type(layer) for layer in layers[1:]] == [nn.ReLU, nn.Sigmoid] and len(layers) == 3
    assert_same(layers(-torch.ones(1)), torch.tensor([0.5]))
    assert not hasattr(jit(Coder()), "__len__") and jit(Coder())


def test_shallow_copy_has_attributes_of_its_own():
    jitted = jit(nn.LeakyReLU(0.5))
    twin = copy.copy(jitted)
    twin.negative_slope = 2
    assert (jitted(-torch.ones(1)), twin(-torch.ones(1)), sferic.stats(twin).compiles) == (-0.5, -2, 1)


def test_assigning_to_the_class():
    model, x = nn.Linear(4, 4), torch.randn(4)
    jitted = jit(model)
    jitted(x)
    parametrize.register_parametrization(jitted, "weight", nn.Tanh())
    expected = nn.functional.linear(x, model.parametrizations.weight.original.tanh(), model.bias)
    assert_same([jitted(x), model(x)], [expected] * 2)
    parametrize.remove_parametrizations(jitted, "weight")
    assert type(model) is nn.Linear
    assert_same(jitted(x), expected)


def test_assigning_to_an_attribute_of_the_class():
    class Counting(nn.Identity):
        count = 0

        def note(self):
            type(self).count += 1

    jit(Counting()).note()
    assert Counting.count == 1


def test_graph_module_rewrites_its_own_class():
    jitted, x = jit(torch.fx.symbolic_trace(lambda x: torch.sin(x))), torch.randn(4)
    assert_same(jitted(x), x.sin())
    next(node for node in jitted.graph.nodes if node.target is torch.sin).target = torch.cos
    jitted.recompile()
    assert_same(jitted(x), x.cos())


def test_the_originals_class_notices_nothing():
    seen = []

    class Registering(abc.ABCMeta):
        def __init__(cls, name, *rest):
            seen.append(name)

    class Base(nn.Tanh, metaclass=Registering):
        def __init_subclass__(cls):
            seen.append("subclass")

        def __del__(self):
            seen.append("deleted")

    model = Base()
    assert isinstance(jit(model), Base) and not isinstance(model, type(jit(model)))
    gc.collect()
    assert seen == ["Base"]


def test_class_with_slots():
    class Slotted(Coder):
        __slots__ = ("factor",)

        def by_call(self, x):
            return super().by_call(x) * self.factor

    model, x = Slotted(), torch.randn(4)
    jitted = jit(model)
    jitted.factor = 3
    assert isinstance(jitted, Slotted)
    assert_same(jitted.by_call(x), model.by_call(x))
    assert sferic.stats(jitted).compiles == 1


def test_a_module_that_has_run_its_methods_is_freed():
    jitted = jit(Coder())
    jitted.by_loop(torch.ones(4))
    references = [weakref.ref(value) for value in (jitted, jitted.blocks[0][0].weight)]
    del jitted
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_jitted_layers_give_hidden_states():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    eager = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=16, **sizes)).eval()
    mixed, ids = copy.deepcopy(eager), torch.tensor([[1, 2, 3]])
    for position, layer in enumerate(mixed.layers):
        mixed.layers[position] = jit(layer)
    with torch.no_grad():
        for _ in range(2):
            got, expected = (m(ids, output_hidden_states=True, use_cache=False) for m in (mixed, eager))
            assert len(expected.hidden_states) == 3
            assert_same(got.hidden_states, expected.hidden_states)
    assert [sferic.stats(layer).hits for layer in mixed.layers] == [1, 1]
