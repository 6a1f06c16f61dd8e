"""What autograd promises beside the values of gradients: None, order, guards, autocast and saved tensors."""

import collections
import contextlib
import random

import pytest
import torch
from helpers import assert_same, ran_by
from torch import nn
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from training_steps import leaf, same_as_eager

import sferic


def outcome(action):
    try:
        return action()
    except RuntimeError as error:
        assert not isinstance(error, sferic.UnsupportedError)
        return "raised"


# ----- Absent gradients

calls = collections.Counter()


class TwoHeads(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(b)
        return a * 2, b.abs().sqrt()

    @staticmethod
    def backward(ctx, first, second):
        slope = ctx.saved_tensors[0].abs().rsqrt()
        return None if first is None else first * 2, None if second is None else second * slope


class Mixed(Function):
    """Gets zeros for an unused result."""

    @staticmethod
    def forward(ctx, a, b):
        return a + b, a - b

    @staticmethod
    def backward(ctx, first, second):
        return first + second + 1, first - second


class Frozen(Function):
    @staticmethod
    def forward(ctx, a, b):
        return a + b

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class CountedFrozen(Frozen):
    @staticmethod
    def backward(ctx, grad):
        calls["frozen"] += 1
        return grad, None


class Gated(Function):
    """Only the values tell which argument gets a gradient."""

    @staticmethod
    def forward(ctx, a, b):
        return a * b

    @staticmethod
    def backward(ctx, grad):
        return (grad, None) if grad.sum() > 0 else (None, grad)


def test_a_custom_backward_is_given_none_for_an_unused_result():
    def scenario(wrap):
        wrapped, turns = wrap(lambda a, b: TwoHeads.apply(a.sin(), b * 1)), iter([(0,), (1,), (0, 1)])

        def step():
            a, b = leaf(3), torch.tensor([0.0, 1.0, 4.0], requires_grad=True)
            results = wrapped(a, b)
            sum(results[i].sum() for i in next(turns)).backward()
            return a.grad, b.grad

        return step

    same_as_eager(scenario)


@pytest.mark.parametrize("function", [Frozen, CountedFrozen])
def test_weight_decay_leaves_a_weight_alone_whose_gradient_is_none(function):
    def scenario(wrap):
        calls.clear()
        w = nn.Parameter(torch.ones(3))
        wrapped = wrap(lambda x: function.apply(x.cos(), w.exp()).sin().sum())
        optimizer = torch.optim.AdamW([w], lr=0.1, weight_decay=0.5)

        def step():
            wrapped(x := leaf(3)).backward()
            optimizer.step()
            return w, w.grad, x.grad, calls["frozen"]

        return step

    same_as_eager(scenario)


STATEMENTS = [
    "{v} = {a} * {b}",
    "{v} = {a}.sin() + {b}",
    "{v} = Frozen.apply({a}, {b})",
    "{v} = CountedFrozen.apply({a}, {b})",
    "{v} = Gated.apply({a}, {b})",
    "{v}, {w} = TwoHeads.apply({a}, {b})",
    "{v}, {w} = Mixed.apply({a}, {b})",
    "{v}, {w} = torch.stack(({a}, {b})).unbind()",
    "{v}, {w} = torch.var_mean(torch.stack(({a}, {b})), 0)",
    "{v}, {w} = checkpoint(pair, {a}, {b}, use_reentrant=True)",
    "{v}, {w} = checkpoint(pair, {a}, {b}, use_reentrant=False)",
]


def pair(a, b):
    return a.tanh(), b.cos()


def random_graph(rng):
    names, lines = ["x", "y", "z"], []
    for i in range(rng.randint(2, 6)):
        statement = rng.choice(STATEMENTS)
        lines.append(statement.format(v=f"v{i}", w=f"w{i}", a=rng.choice(names[-3:]), b=rng.choice(names)))
        names += [f"v{i}", f"w{i}"][: 1 + ("{w}" in statement)]
    results = [names[-1], *rng.sample(names[3:], rng.randint(0, 2))]
    source = "\n    ".join(["def program(x, y, z):", *lines, f"return {', '.join(results)},"])
    exec(source, globals(), namespace := {})
    return source, namespace["program"]


def gradients_and_calls(program, seed):
    torch.manual_seed(seed)
    calls.clear()
    inputs = [torch.randn(2 + seed**2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    used = [result for i, result in enumerate(program(*inputs)) if (seed >> i) % 2 or seed == 0]
    torch.autograd.backward(used, [torch.randn_like(result) for result in used])
    return [tensor.grad for tensor in inputs], calls["frozen"]


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_give_none_where_eager_does(seed):
    source, program = random_graph(random.Random(seed))
    print(source)
    jitted = sferic.jit(program, strict=True, executors=[])
    for use in range(8):
        assert_same(gradients_and_calls(jitted, use), gradients_and_calls(program, use))
    assert sferic.stats(jitted).hits >= 5
    assert sferic.last_backward_traces(jitted)


@pytest.mark.parametrize("is_clipped", [True, False])
def test_a_second_derivative_through_several_results(is_clipped):
    class Clip(Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-1, 1)

    def fn(x, w):
        shared = Clip.apply(x.sin()) if is_clipped else x.sin()
        first = shared * w
        return first, shared.exp(), first.tanh() * x

    def scenario(wrap):
        wrapped = wrap(fn)

        def step():
            x, w = leaf(20), leaf(20)
            (slope,) = torch.autograd.grad(sum(wrapped(x, w)).sum(), x, create_graph=True)
            return slope, torch.autograd.grad(slope.square().sum(), (x, w))

        return step

    same_as_eager(scenario)


def test_a_hook_behind_an_unused_result_is_not_called():
    x, w, seen = leaf(3), leaf(3), []
    w.register_hook(seen.append)
    sferic.jit(lambda x, w: (x.sin(), x * w), strict=True)(x, w)[0].sum().backward()
    assert (seen, w.grad) == ([], None)
    assert_same(x.grad, x.detach().cos())


def test_a_backward_that_uses_up_its_context_is_traced_more_than_once():
    class Popping(Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.factors, ctx.weight = [2.0, 3.0], w
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            weight = ctx.weight
            del ctx.weight
            return grad @ weight.t().to(grad.dtype) * ctx.factors.pop(), None

    def scenario(wrap):
        w = torch.randn(8, 8)
        wrapped = wrap(lambda x: Popping.apply(x, w).float().sum())

        def step():
            with torch.autocast("cpu", torch.bfloat16):
                wrapped(x := leaf(4, 8)).backward()
            return x.grad

        return step

    assert sferic.last_backward_traces(same_as_eager(scenario, tolerance=2e-2))


# ----- register_autograd


@pytest.fixture(params=["custom_op", "library"])
def identity(request):
    """An operator that copies a tensor, and the function that gives it a gradient."""
    if request.param == "custom_op":
        op = torch.library.custom_op("contract::same", mutates_args=(), schema="(Tensor x) -> Tensor")(
            lambda x: x.clone()
        )
        op.register_fake(torch.empty_like)
        return op, op.register_autograd
    name = "copy_" + "".join(filter(str.isalnum, request.node.name))
    torch.library.define(f"contract::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"contract::{name}", "CPU", torch.clone)
    torch.library.register_fake(f"contract::{name}", torch.empty_like)
    op = getattr(torch.ops.contract, name)
    return op, lambda *args, **kwargs: torch.library.register_autograd(op.default, *args, **kwargs)


def slopes(fn, settings, values, sizes=(3, 3, 3, 3)):
    found = []
    for settings["strength"], size in zip(values, sizes):
        fn(x := torch.linspace(0, 1, size, requires_grad=True)).backward()
        found.append(x.grad)
    return found


@pytest.mark.parametrize("reader", ["backward", "setup_context"])
def test_what_a_registered_gradient_reads_is_guarded(identity, reader):
    (op, register), settings = identity, {}

    def setup(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.strength = settings["strength"]

    if reader == "backward":
        register(lambda ctx, grad: -settings["strength"] * grad)
    else:
        register(lambda ctx, grad: ctx.strength * grad * ctx.saved_tensors[0], setup_context=setup)

    def fn(x):
        return op(x.sin()).sum()

    jitted, values, sizes = sferic.jit(fn, strict=True), (0.0, 0.5, 0.75, 0.25), (3, 4, 5, 500)
    assert_same(slopes(jitted, settings, values, sizes), slopes(fn, settings, values, sizes))
    assert sferic.stats(jitted).hits >= 1
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


def test_a_registered_gradient_is_guarded_for_a_subclass(identity):
    (op, register), settings = identity, {}
    register(
        lambda ctx, grad: grad * ctx.factor,
        setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", output.abs() * settings["strength"]),
    )
    jitted = sferic.jit(lambda x: op(x.sin()), strict=True)
    for settings["strength"], size in (1.0, 3), (2.0, 4), (3.0, 500):
        x, seed = (TwoTensor(torch.randn(size), torch.randn(size)) for _ in range(2))
        (got,) = torch.autograd.grad(jitted(x.requires_grad_()), x, seed)
        expected = seed * x.sin().abs() * settings["strength"] * x.cos()
        torch.testing.assert_close((got.a, got.b), (expected.a, expected.b))
    assert sferic.stats(jitted).hits == 1


def test_a_registered_gradient_has_its_effects_once_for_each_call(identity):
    (op, register), log = identity, []
    register(
        lambda ctx, grad: log.append("backward") or grad * 3,
        setup_context=lambda ctx, inputs, output: log.append("setup"),
    )
    jitted = sferic.jit(lambda x: op(x * 2).sum(), strict=True)
    assert_same(slopes(jitted, {}, range(3)), [torch.full((3,), 6.0)] * 3)
    assert log == ["setup", "backward"] * 3
    assert sferic.stats(jitted).hits == 2


def test_a_gradient_that_is_registered_again_is_followed():
    @torch.library.custom_op("contract::parts", mutates_args=())
    def parts(xs: list[torch.Tensor], *, scale: float) -> list[torch.Tensor]:
        return [x * scale for x in xs]

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.scale = keyword_only_inputs["scale"]

    def fn(x):
        return parts([x, x.exp()], scale=2.0)[1].sum()

    parts.register_fake(lambda xs, *, scale: [torch.empty_like(x) for x in xs])
    jitted = sferic.jit(fn, strict=True)
    for formula in (lambda ctx, grads: [g * ctx.scale for g in grads], lambda ctx, grads: [None, -grads[1]]):
        parts.register_autograd(formula, setup_context=setup)
        assert_same(slopes(jitted, {}, range(2)), slopes(fn, {}, range(2)))
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (2, 2)
    assert sferic.last_backward_traces(jitted)


# ----- Reentrant checkpoints


def with_nested_result(layer, x):
    def block(x):
        h = layer(x)
        return h.tanh(), {"penalty": h.square().mean()}

    y, extras = checkpoint(block, x, use_reentrant=True)
    return y.sum() + extras["penalty"], extras["penalty"]


def with_unused_result(layer, x):
    return checkpoint(lambda x: (x.sin(), layer(x)), x, use_reentrant=True)[0].sum(), x


def with_result_written(layer, x):
    return checkpoint(lambda x: layer(x).exp(), x, use_reentrant=True).mul_(2).sum(), x


def with_one_inside_another(layer, x):
    inner = lambda x: checkpoint(layer, x.cos(), use_reentrant=True).tanh()  # noqa: E731
    return checkpoint(inner, x, use_reentrant=True).sum(), x


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # eager, for the inner one
@pytest.mark.parametrize(
    "fn", [with_nested_result, with_unused_result, with_result_written, with_one_inside_another]
)
def test_a_reentrant_checkpoint_is_one_function_of_its_arguments(fn):
    def scenario(wrap):
        layer, wrapped = nn.Linear(4, 4), wrap(fn)

        def step():
            loss, other = wrapped(layer, x := leaf(3, 4))
            loss.backward()
            return loss, other.requires_grad, x.grad, layer.weight.grad

        return step

    same_as_eager(scenario)


def test_a_reentrant_checkpoint_refuses_autograd_grad():
    jitted = sferic.jit(lambda x: checkpoint(torch.sin, x, use_reentrant=True).sum(), strict=True)
    with pytest.raises(RuntimeError, match="use_reentrant=True is incompatible"):
        torch.autograd.grad(jitted(x := leaf(3)), x)


def test_autograd_grad_may_stop_short_of_a_reentrant_checkpoint():
    def fn(x, w):
        hidden = checkpoint(torch.sin, x, use_reentrant=True)
        return (hidden * w).sum(), hidden

    x, w = leaf(3), leaf(3)
    assert_same(torch.autograd.grad(sferic.jit(fn, strict=True)(x, w)[0], w), (x.detach().sin(),))


# ----- Autocast


class Project(Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].t(), None


class CountedProject(Project):
    @staticmethod
    def backward(ctx, grad):
        calls["project"] += 1
        return grad @ ctx.saved_tensors[0].t(), None


def in_full_precision(x, w):
    with torch.autocast("cpu", enabled=False):
        return x @ w


def autocast(is_on):
    return torch.autocast("cpu", torch.bfloat16) if is_on else contextlib.nullcontext()


@pytest.mark.parametrize("in_forward", [True, False])
@pytest.mark.parametrize("product", [Project.apply, CountedProject.apply, in_full_precision])
def test_backward_follows_the_autocast_that_it_is_started_under(product, in_forward):
    def scenario(wrap):
        w, turns = torch.randn(8, 8), iter([True, False, True])
        wrapped = wrap(lambda x: product(x, w).float().square().sum())

        def step():
            with autocast(in_forward):
                loss = wrapped(x := leaf(4, 8))
            with autocast(next(turns)):
                return outcome(loss.backward), x.grad

        return step

    same_as_eager(scenario, tolerance=1e-5)


def test_autocast_that_changes_no_formula_adds_no_backward_trace():
    net, counts = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)), []
    for is_on in (False, True):
        jitted = sferic.jit(net, strict=True, executors=[])
        with autocast(is_on):
            jitted(torch.randn(4, 8)).sum().backward()
        counts.append(len(sferic.last_backward_traces(jitted)))
    assert counts[0] == counts[1] > 0


# ----- Hooks


def small_transformer():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)


def perceptron():
    return nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 1))


@pytest.mark.parametrize("make", [perceptron, small_transformer])
def test_hooks_on_parameters_fire_in_the_order_of_eager(make):
    def scenario(wrap):
        net, order = make(), []
        for name, parameter in net.named_parameters():
            parameter.register_hook(lambda grad, name=name: order.append(f"gradient of {name}"))
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
        wrapped = wrap(net)
        return lambda: wrapped(torch.randn(5, 4)).sum().backward() or order

    same_as_eager(scenario, executors=[])


# ----- Saved tensors and gradients that are not what the trace has seen


def wave(x, w):
    return (x * w).sin()


HOOKS = {
    "bfloat16": (lambda t: t.bfloat16(), lambda t: t),
    "float64": (lambda t: t.double(), lambda t: t),
    "other strides": (lambda t: t.t().contiguous(), lambda t: t.t()),
    "negative view": (lambda t: -t, torch._neg_view),
    "cut short": (lambda t: t[..., :5], lambda t: t),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_on_saved_tensors(name):
    def scenario(wrap):
        wrapped = wrap(wave)

        def step():
            # Products of these are exact in bfloat16, so it does not matter which tensors are saved.
            x, w = (torch.randint(-8, 8, shape).div(4).requires_grad_() for shape in ((8, 256), (256,)))
            with saved_tensors_hooks(*HOOKS[name]):
                y = wrapped(x, w)
            return outcome(y.sum().backward), x.grad, w.grad

        return step

    jitted = same_as_eager(scenario, tolerance=0.1 if name == "bfloat16" else 1e-4)
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


def test_a_parameter_that_is_offloaded_before_backward():
    x, w, jitted = leaf(8, 256), nn.Parameter(torch.randn(256)), sferic.jit(wave, strict=True)
    expected, values = torch.autograd.grad(wave(x, w).sum(), x), w.data
    loss = jitted(x, w).sum()
    for missing in (torch.empty(0), values.clone()):
        w.data = missing
        missing.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="saved for the backward pass"):
            torch.autograd.grad(loss, x, retain_graph=True)
    w.data = values.clone()
    assert_same(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize(
    ("inside", "after"),
    [(lambda x: torch.sgn(x) * torch.log1p(x.abs()), torch.clone), (lambda x: (x * 2).tanh(), torch.sgn)],
    ids=["inside", "after"],
)
def test_the_gradient_of_sgn_is_a_zero_tensor_without_memory(inside, after):
    def scenario(wrap):
        wrapped = wrap(inside)
        return lambda: torch.autograd.grad(after(wrapped(x := leaf(8, 8))).sum(), x)[0] + torch.zeros(8, 8)

    jitted = same_as_eager(scenario)
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("inside", [lambda t: (t[-1:], t * 2), lambda t: ((u := t.sin()), u.view(-1))])
def test_results_of_a_reentrant_checkpoint_share_memory_as_in_eager(inside):
    def observe(fn):
        x = torch.ones(2, 3, requires_grad=True)
        tensors = [x, *fn(x)]
        memories = [t.untyped_storage().data_ptr() for t in tensors]
        sum(t.sum() for t in tensors).backward()
        return [*map(memories.index, memories)], [t.storage_offset() for t in tensors], x.grad

    def f(x):
        return checkpoint(inside, x, use_reentrant=True)

    jitted = sferic.jit(f, strict=True)
    for _ in range(2):
        assert_same(observe(jitted), observe(f))


@pytest.mark.parametrize("cut", [lambda t: t.detach(), lambda t: t.data[1:]])
def test_a_detached_result_stays_so_after_a_write(cut):
    def fn(x):
        detached = cut(value := x * 2)
        return value.mul_(0.5), detached

    x = torch.randn(3, requires_grad=True)
    got, expected = sferic.jit(fn, strict=True)(x), fn(x)
    torch.testing.assert_close(got, expected)
    assert [t.requires_grad for t in got] == [True, False]
