"""Library code with state or effects traces, and follows eager from call to call."""

import collections
import contextlib
import contextvars
import copy
import functools
import gc
import io
import json
import logging
import os
import pathlib
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from scenarios import between, falls_back, traces, vector
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._mode_utils import no_dispatch

import sferic

# ----- Warnings


@traces
def test_warnings_that_are_ignored_inside_a_block(jit):
    def f(x):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "quiet")
            warnings.warn("quiet", stacklevel=1)
            warnings.warn("loud", stacklevel=1)
        with warnings.catch_warnings(action="ignore"):
            warnings.warn("loud", stacklevel=1)
        warnings.warn("quiet after the block", stacklevel=1)
        return x + 1

    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        return between(jit(f)), [str(w.message) for w in caught], warnings.filters == before


@traces
def test_inner_filter_comes_before_the_callers(jit):
    def f(x):
        with warnings.catch_warnings(action="ignore"):
            warnings.warn("hidden", stacklevel=1)
            return x + 1

    with warnings.catch_warnings(action="error"):
        return between(jit(f))


@traces
def test_filter_that_outlasts_the_call(jit):
    f = jit(lambda x: (warnings.filterwarnings("ignore", "mine"), x + 1))
    with warnings.catch_warnings():
        return between(f, warnings.resetwarnings, watch=lambda: warnings.filters[0][1].pattern)


@falls_back("`catch_warnings`")
def test_recorded_warnings(jit):
    def f(x):
        with warnings.catch_warnings(action="always"), warnings.catch_warnings(record=True) as caught:
            warnings.warn("counted", stacklevel=1)
        return x * len(caught)

    return between(jit(f))


# ----- Text


@traces
def test_json(jit):
    settings = {"k": [1, 2.5, None], "é": (True,)}

    def f(x):
        text = json.dumps(settings, sort_keys=True)
        return x * len(json.loads(text)["k"]), text, json.dumps({"s": {1}}, default=sorted, indent=1)

    return between(jit(f), lambda: settings["k"].append("\n"))


@traces
def test_writing_to_a_stream(jit):
    stream = io.StringIO()
    f = jit(lambda x: (stream.write("a"), print("b", file=stream), stream.flush(), x + 1))
    return between(f, watch=stream.getvalue)


@traces
def test_paths_names_and_limits(jit):
    box = types.SimpleNamespace(path=pathlib.PurePath("a"))
    f = jit(lambda x: (x + 1, os.path.join(box.path, "b"), dir(box), sys.getrecursionlimit(), os.getpid()))
    return between(f, lambda: vars(box).update(path="c", other=1))


@traces
def test_legacy_tensor_types(jit):
    f = jit(lambda x: [isinstance(t, torch.FloatTensor) for t in (x, x + 1, x.double(), 1)])
    return f(vector()), f(vector().long()), f(vector())


@traces
def test_output_shows_what_there_was_at_the_time(jit):
    stream, rows, records = io.StringIO(), [], []
    request = contextvars.ContextVar("request", default="none")
    logger = logging.Logger("mine")
    logger.addFilter(lambda record: records.append((record.step, request.get())))

    def f(x):
        rows[:], extra, token = [row := [1]], {"step": 1}, request.set("inner")
        print(rows, file=stream)
        logger.warning("text", extra=extra)
        row.append(2), extra.clear(), request.reset(token)
        return x + 1

    return between(jit(f), rows.clear), stream.getvalue(), records


@traces
def test_redirected_output(jit):
    stream = io.StringIO()

    def f(x):
        with contextlib.redirect_stdout(stream):
            print(x.shape)
        return x + 1

    return between(jit(f), watch=stream.getvalue)


@traces
def test_context_variable_that_stays_set(jit):
    last = contextvars.ContextVar("last", default=0)
    return between(jit(lambda x: (last.set(last.get() + x), last.get() * 2)[1]), lambda: None, watch=last.get)


@traces
def test_exception_that_the_caller_is_handling(jit):
    f = jit(lambda x: (x + 1, repr(sys.exc_info()[1])))
    first = f(vector())
    try:
        raise KeyError(1)
    except KeyError:
        second = f(vector())
    return first, second, f(vector())


@traces
def test_comparisons_that_builtins_make(jit):
    settings = {"sign": 1, "slack": 0}

    class Rank:
        def __init__(self, value):
            self.value = value

        def __eq__(self, other):
            return self is other or abs(self.value - other.value) <= settings["slack"]

        def __lt__(self, other):
            return self is not other and self.value * settings["sign"] < other.value * settings["sign"]

    a, b = Rank(1), Rank(2)
    reads = [
        lambda: [sorted([b, a])[0].value, max(a, b).value, min([(a, 0), (b, 0)])[0].value],
        lambda: [a in [b], (b, a).index(a), collections.deque([a, b]).count(a), [[a]] == [[b]], (a,) < (b,)],
    ]
    changes = functools.partial(settings.update, sign=-1), functools.partial(settings.update, slack=5)
    return [between(jit(lambda x, read=read: (x + 1, read())), *changes) for read in reads]


@pytest.mark.parametrize("options", [{}, {"typed": True}, {"maxsize": None}])
def test_cache_is_filled_in_the_programs_own_context(options):
    def scenario(jit):
        weight, state = torch.ones(4, requires_grad=True), {"k": 1}
        scaled = functools.lru_cache(**options)(lambda n, shift=0: weight * state["k"] * n + shift)

        def f(x):
            state["k"] = 5
            with torch.no_grad():
                parts = scaled(2), scaled(2.5, shift=1)
            state["k"] = 1
            return [x * part for part in parts]

        return between(jit(f), scaled.cache_clear)

    traces(scenario)()


# ----- Copies

COPIED = {
    "namespace": lambda inner: types.SimpleNamespace(a=inner),
    "partial": lambda inner: functools.partial(max, inner, default=1),
    "exception": lambda inner: KeyError(inner),
    "slice": lambda inner: slice(inner),
    "ordered": lambda inner: collections.OrderedDict(a=collections.deque([inner])),
}


@pytest.mark.parametrize("name", COPIED)
def test_copies_follow_the_original(name):
    def scenario(jit):
        inner = [1]
        value = COPIED[name](inner)
        f = jit(lambda x: (x + 1, copy.copy(value), copy.deepcopy(value)))
        first = f(vector())
        inner.append(2)
        return repr((first, f(vector()), f(vector())))

    traces(scenario)()


@traces
def test_deep_copies_of_tensors(jit):
    weight = torch.randn(3, 4).t().requires_grad_()
    weight.grad, weight.note = torch.ones(4, 3), ["kept"]

    def f(x):
        state = copy.deepcopy({"x": x, "again": x, "new": (x * 2)[::2], "weight": weight})
        state["x"].add_(1)
        return x, state, state["x"] is state["again"], state["weight"].grad, state["weight"].note

    return between(jit(f), lambda: weight.grad.add_(1))


@traces
def test_modules_that_are_copied_or_made_during_the_call(jit):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), vector().requires_grad_()

    def f(x):
        twin = copy.deepcopy(model)
        with torch.no_grad():
            twin[0].bias.add_(1)
        return nn.Linear(4, 2)(twin(x) + model(x)).sum(), type(twin[0].bias) is nn.Parameter

    f = jit(f)
    seen = between(f, lambda: model[0].weight.data.mul_(2))
    f(x)[0].backward()
    return seen, x.grad, model[0].bias, model[0].bias.grad


@falls_back("a Parameter is made")
def test_parameter_that_outlives_the_call(jit):
    layer = nn.Module()

    def f(x):
        layer.weight = nn.Parameter(torch.ones(4))
        return (layer.weight * x).sum()

    jit(f)(vector()).backward()
    return layer.weight, layer.weight.grad


@falls_back("deep-copied")
def test_deep_copies_that_share_memory(jit):
    def f(a, b):
        a, b = copy.deepcopy((a, b))
        return a.add_(1), b

    f, x = jit(f), vector()
    return f(x, vector()), f(x, x.detach()), f(x, vector())


# ----- Torch's switches


def _attend(x):
    return F.scaled_dot_product_attention(*[x.view(1, 1, 2, 2)] * 3)


@pytest.mark.parametrize("set_priority", [False, True])
def test_choice_of_attention_kernel(set_priority):
    def f(x):
        with sdpa_kernel([SDPBackend.MATH], set_priority):
            return _attend(x)

    traces(lambda jit: between(jit(f), watch=torch.backends.cuda.flash_sdp_enabled))()
    jitted = sferic.jit(f, executors=["torch"], strict=True)
    jitted(vector())
    assert "scaled_dot_product" not in str(sferic.last_traces(jitted)[-1])  # which would choose for itself


@traces
def test_callers_choice_of_attention_kernel(jit):
    f, x = jit(lambda x: _attend(x).square().sum()), vector().requires_grad_()
    first = [torch.autograd.grad(f(x), x) for _ in range(2)]
    with sdpa_kernel(SDPBackend.MATH):  # the only kernel with a second derivative
        (gradient,) = torch.autograd.grad(f(x), x, create_graph=True)
        return first, torch.autograd.grad(gradient.sum(), x)


@traces
def test_guard_objects(jit):
    def f(x):
        with no_dispatch(), torch._C._DisableFuncTorch():
            x = x.view(2, 2) * 2
        with torch.autocast("cpu"):
            with torch._C._DisableAutocast():
                exact = x @ x
            return exact, x @ x

    return between(jit(f))


# ----- Backward hooks of modules


class Fork(nn.Module):
    def forward(self, x, mask, scale):
        return x.sin() * mask * scale, x.cos(), "name"


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("executors", [["torch"], None])
def test_backward_hooks(executors):
    def run(jit):
        torch.manual_seed(0)
        first, fork, last, seen = nn.Linear(4, 4), Fork(), nn.Linear(4, 1), []
        f = jit(lambda x: last(fork(first(x), x > 0, 2)[0]).sum())

        def train():
            f(vector()).backward()
            seen.append([p.grad.clone() for p in (*first.parameters(), *last.parameters())])

        train()
        first.register_full_backward_hook(lambda module, *gradients: seen.append(gradients))
        fork.register_full_backward_hook(lambda module, *gradients: seen.append(gradients))
        fork.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3, None, None))
        handle = last.register_full_backward_pre_hook(lambda module, outputs: (outputs[0] * 5,))
        train(), train()
        handle.remove()
        train()
        return seen

    assert_same(run(functools.partial(sferic.jit, executors=executors, strict=True)), run(lambda fn: fn))


# ----- Weak references


class Node:
    scale = 2


@traces
def test_weak_references_made_during_the_call(jit):
    parent = Node()

    def f(x):
        child, temporary = Node(), weakref.ref(Node())
        child.parent = weakref.ref(parent)
        return x * child.parent().scale, temporary() is None, child, weakref.ref(child)

    f, seen = jit(f), []
    for parent.scale in (2, 3, 3):
        result, is_gone, child, reference = f(vector())
        seen += [result, is_gone, child.parent() is parent, reference() is child]
    return seen


@traces
def test_weak_containers(jit):
    by_key, by_value, members = weakref.WeakKeyDictionary(), weakref.WeakValueDictionary(), weakref.WeakSet()

    def f(x, node):
        is_new = node not in members
        members.add(node)
        by_value["last"] = node
        by_key[node] = by_key.get(node, 0) + x
        return by_key[node] * 2, is_new

    f, a, b = jit(f), Node(), Node()
    seen = [f(vector(), node) for node in (a, a, b, a, b, a, b)], by_value["last"] is b
    del b
    gc.collect()
    return seen, len(by_key), len(by_value), len(members)


@falls_back("weak reference's callback")
def test_callback_of_a_weak_reference(jit):
    log = []
    return between(jit(lambda x: (weakref.ref(Node(), lambda _: log.append("gone")), x * len(log))[1]))


# ----- NumPy

READS = {
    "element": lambda x, array: x * array[1] + len(array),
    "functions": lambda x, array: (
        x * np.linalg.norm(np.concatenate([array, np.ones(2)])) * np.tril(array).sum()
    ),
    "iteration": lambda x, array: [x * a * b for a, b in zip(array, array.tolist())],
    "index": lambda x, array: x[np.argsort(array)],
    "fresh tensor": lambda x, array: x + torch.from_numpy(array * 2) + torch.tensor(np.linspace(0, 1, 4)),
    "fresh result": lambda x, array: (x + 1, (array + 1).reshape(2, 2).T.tolist(), array.dtype.itemsize),
}


@pytest.mark.parametrize("name", READS)
def test_arrays_from_outside(name):
    def scenario(jit):
        array = np.array([3.0, 1.0, 2.0, 0.0])
        return between(jit(lambda x: READS[name](x, array)), functools.partial(np.negative, array, out=array))

    traces(scenario)()


def test_array_that_becomes_a_tensor_is_an_input():
    def f(array):
        shared = torch.from_numpy(array).mul_(2)
        return shared + torch.as_tensor(array, dtype=torch.float32) + torch.tensor(array).zero_()

    jitted = sferic.jit(f, strict=True)
    for seed in range(3):
        mine, eagers = (np.random.default_rng(seed).random(4) for _ in range(2))
        assert_same(jitted(mine), f(eagers))
        assert (mine == eagers).all()
    assert sferic.stats(jitted).compiles == 1


@traces
def test_array_that_outlives_the_call_is_new_each_time(jit):
    f = jit(lambda x: (x + 1, np.arange(4).reshape(2, 2)))
    f(vector())[1].fill(7)
    return f(vector())[1].tolist()


WRITES = {
    "item": lambda array, tensor: array.__setitem__(0, array[0] + 1),
    "view": lambda array, tensor: array[1:].fill(array[1] + 1),
    "out": lambda array, tensor: np.add(array, 1, out=array).sum(),
    "rows": lambda array, tensor: [row.fill(row[0] + 1) for row in reversed(array.reshape(2, 2))],
    "tensor": lambda array, tensor: (tensor.add_(1), array.sum())[1],
    "fresh": lambda array, tensor: (own := np.ones(2), torch.from_numpy(own).add_(1), own.sum())[2],
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_to_arrays(name):
    def scenario(jit):
        array = np.ones(4)
        tensor = torch.from_numpy(array)
        return between(jit(lambda x: (x + 1, WRITES[name](array, tensor))), watch=array.tolist)

    falls_back("array")(scenario)()


# ----- What outlives the call


@traces
def test_exceptions_and_functions_keep_their_fields(jit):
    def f(x):
        def annotated(a: int = 1):
            """Text."""

        try:
            raise OSError(2, "absent", "file") from KeyError(1)
        except OSError as error:
            return error, StopIteration(3), annotated, functools.wraps(F.relu)(lambda y: y + x)

    f = jit(f)
    _, (error, stop, annotated, wrapper) = f(vector()), f(vector())
    functions = [(fn.__qualname__, fn.__module__, fn.__doc__) for fn in (annotated, wrapper)]
    return error.filename, repr(error.__cause__), stop.value, functions, annotated.__annotations__["a"] is int
