"""The guards in C remember dicts and layouts between calls. No change may get past that memory."""

import collections
import gc
import random
import sys
import types
import weakref

import pytest
import torch
from helpers import assert_same
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.checking import native, steps
from sferic.ir.private.layout_private import layout_places
from sferic.tracing.prologue import Guards
from sferic.tracing.sources import Source

PROGRAM = """
SHIFT = 1

class Base(nn.Module):
    gain = 2

class Layer(Base):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3), requires_grad=False)
        self.register_buffer("wide", torch.randn(1, 1, 1, 1, 2, 3))
        self.steps, self.table, self.ordered = [1, 2], {"a": 1.5, "z": 4}, OrderedDict(b=2, z=3)

    def forward(self, x, power=2):
        x = x @ self.weight.to(x.dtype) * self.gain + SHIFT + getattr(self, "extra", 0) + self.wide.sum()
        x = x * sum(self.steps) + self.table["a"] + self.table.get("c", 0) + self.ordered["b"]
        x = x + [*self.table.values()][0] - [*self.ordered.values()][0]
        return abs(x * power * self.weight.stride(0) * self.wide.shape[-1]) + self.weight.requires_grad

class Other(Layer):
    gain = 7

class OtherBase(nn.Module):
    gain = 9

class Slotted:
    __slots__ = ("scale",)

def make():
    model, slotted, offset = nn.Sequential(Layer(), Layer()), Slotted(), 3
    slotted.scale = 0.5

    def run(x):
        return model(x) * slotted.scale + offset + (model[0].weight is model[1].weight)

    def set_offset(value):
        nonlocal offset
        offset = value

    return model, slotted, run, set_offset
"""


def store_often(layer):
    """CPython specializes an instruction that runs often, and then writes to the dict by itself."""
    for value in range(200):
        layer.steps = [value]


def refill(mapping):
    mapping.clear()
    mapping.update({"a": 4.0})


CHANGES = [
    "SHIFT = 5",
    "abs = torch.neg",
    "Base.gain = 3",
    "Layer.gain = 3",
    "Layer.extra = 3",
    "Layer.__bases__ = (OtherBase,)",
    "Layer.forward.__defaults__ = (3,)",
    "Layer.forward.__code__ = (lambda self, x, power=2: x).__code__",
    "Layer.forward = lambda self, x: x",
    "last.__class__ = Other",
    "last.__dict__ = {**vars(last), 'gain': 4}",
    "last.gain = 4",
    "last.extra = 4",
    "last.forward = torch.sin",
    "store_often(last)",
    "last.steps.append(3)",
    "last.steps[0] = 6",
    "last.steps.pop()",
    "last.steps.reverse()",
    "del last.__dict__['ordered']; last.__dict__['ordered'] = OrderedDict(b=2.0, z=3)",
    "last.table['a'] = 2.5",
    "last.table['c'] = 1",
    "last.table = {'a': 0.5}",
    "refill(last.table)",
    "last.ordered['b'] = 3",
    "last.table['a'] = last.table.pop('a')",
    "last.ordered.move_to_end('b')",
    "last.register_forward_hook(lambda module, args, out: out + 1)",
    "model[1] = nn.Linear(3, 3).requires_grad_(False)",
    "model.append(nn.Tanh())",
    "slotted.scale = 2.0",
    "set_offset(4)",
    "last.weight = model[0].weight",
    "last.weight.t_()",
    "last.weight.data = torch.randn(3, 5)",
    "last.weight.data = torch.randn(3, 6)[:, :3]",
    "last.weight.data = last.weight.double()",
    "last.weight.requires_grad_()",
    "last.weight = nn.Parameter(torch.randn(3, 3)._neg_view(), requires_grad=False)",
    "last.weight = nn.Parameter(TwoTensor(torch.ones(3, 3), torch.ones(3, 3)), requires_grad=False)",
    "last.wide.resize_(1, 1, 1, 1, 2, 2)",
]
HARMLESS = [
    "UNREAD = 1",
    "last.unread = 1",
    "last.table = dict(last.table)",
    "last.weight.mul_(2)",
    "last.weight = nn.Parameter(torch.randn(3, 3), requires_grad=False)",
    "last.weight.data = torch.randn(12)[3:].view(3, 3)",
    "model[1] = Layer()",
]


def warm(fn, *args, **options):
    """Jitted, and called until its guards have run in C and remember what they saw."""
    jitted = sferic.jit(fn, executors=["torch"], strict=True, **options)
    for _ in range(5):
        jitted(*args)
    assert "prologue" in vars(jitted.last)
    return jitted


def new_world():
    world = {"torch": torch, "nn": nn, "OrderedDict": collections.OrderedDict, "TwoTensor": TwoTensor}
    exec(PROGRAM + "model, slotted, run, set_offset = make()\nlast = model[1]", world)
    return world


def after(change, x):
    world = new_world()
    jitted = warm(world["run"], x)
    assert isinstance(jitted.last.prologue, types.BuiltinFunctionType)
    world |= {"store_often": store_often, "refill": refill}
    exec(change, world)
    assert_same(jitted(x), world["run"](x))
    return sferic.stats(jitted).compiles


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change):
    assert after(change, torch.randn(2, 3)) == 2


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_is_a_hit(change):
    assert after(change, torch.randn(2, 3)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_shortcut_answers_as_a_walk_does_after_any_history(seed):
    rng, world, x = random.Random(seed), new_world(), torch.randn(2, 3)
    jitted = warm(world["run"], x)
    world |= {"store_often": store_often, "refill": refill}
    renewing = ["model[1] = last = Layer()", "last.steps = [1, 2]", "last.__dict__ = dict(vars(last))"]
    on_last = [change for change in CHANGES if "last" in change]
    entry, call, passed = jitted.last, (world["run"], (x,), {}), 0
    for _ in range(150):
        is_harmful = rng.random() < 0.3
        exec(rng.choice(on_last if is_harmful else HARMLESS[:-1] + renewing), world)
        for _ in range(rng.randrange(1, 4)):
            found, expected = entry.load(*call), entry.examine(*call)
            assert [*map(id, found or ())] == ([*map(id, expected)] if type(expected) is tuple else [])
            passed += found is not None
        if is_harmful:
            exec(renewing[0], world)
    assert passed > 100


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="dicts have no versions")
def test_an_unchanged_model_takes_no_step_for_its_dicts():
    def lookups(layers):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        shortcut = warm(lambda model, x: model(x), model, torch.randn(2)).last.prologue.__self__[-1]
        taken = [steps.Operation(step[0]).name for step in steps._STEP.iter_unpack(shortcut) if step[0]]
        return sum(name not in ("SAME_WORD", "REMEMBERED", "HAS_LAYOUT") for name in taken)

    assert lookups(12) < lookups(2) + 20


def test_this_torch_keeps_layouts_where_they_are_looked_for():
    assert layout_places() is not None


def test_a_layout_with_symbolic_sizes_passes_only_for_those_sizes():
    def total(xs):
        return sum(x.sum() * len(x) for x in xs)

    def sized(*lengths):
        return [torch.randn(length, 2) for length in lengths]

    jitted = sferic.jit(total, executors=["torch"], strict=True)
    for length in (2, 3, 4, 5, 5000):
        xs = sized(length, length, length)
        assert_same(jitted(xs), total(xs))
    assert sferic.stats(jitted).compiles == 2
    entry = jitted.last
    for lengths in [(5000, 5000, 7), (7, 5000, 5000), (5000, 7, 5000)]:
        assert entry.load(total, (sized(5000, 5000, 5000),), {})
        assert entry.load(total, (sized(*lengths),), {}) is None


def test_the_inner_tensors_of_a_subclass_are_checked():
    x = TwoTensor(torch.randn(2, 2), torch.randn(2, 2))
    jitted = warm(lambda x: x.flatten() * 2, x)
    x.b.t_()
    assert jitted.last.load(jitted.__wrapped__, (x,), {}) is None


def test_a_tensor_that_computes_its_sizes_is_asked_each_time():
    class Asked(torch.Tensor):
        answer = (2,)

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            return cls.answer if op is not torch.ops.aten.dim.default else 1

    parameters = [Source(name) for name in ("fn", "args", "kwargs")]
    conditions = [
        Source("type({}) is {}", parameters[0], Asked),
        Source("{}.shape == {}", parameters[0], (2,)),
    ]
    prologue = native.native_prologue(Guards(parameters, conditions, [], False, True, False, None))
    x = torch.Tensor._make_wrapper_subclass(Asked, (2,), dispatch_sizes_strides_policy="sizes")
    assert prologue(x, (), {}) == prologue(x, (), {}) == ()
    Asked.answer = (3,)
    assert prologue(x, (), {}) is None


def test_nothing_is_kept_alive():
    model, x = nn.Linear(2, 2), torch.randn(2)
    jitted = warm(lambda model, x: model(x), model, x)
    references = [weakref.ref(each) for each in (model, model.weight, x)]
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    model, x = nn.Linear(2, 2), torch.randn(2)
    assert_same(jitted(model, x), model(x))
    assert sferic.stats(jitted).compiles == 1


def test_without_a_compiler_the_printed_prologue_runs(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "_builder", native._builder.__wrapped__)
    model, x = nn.Linear(2, 2), torch.randn(2)
    jitted = warm(lambda x: model(x), x)
    assert isinstance(jitted.last.prologue, types.FunctionType)
    model.register_forward_hook(lambda module, args, out: out + 1)
    assert_same(jitted(x), model(x))
