"""A transformed call trains as the program would if its source had been edited in the same way."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.ir import Effect, PatternRewrite, TensorProxy, rewrite
from sferic.ir.passes.rewriting import Substitution


def edited(x):
    return x.tanh() * x


def each_line(change):
    def transform(trace):
        return trace.derive([made for line in trace.bound_symbols for made in change(line)], "Changed")

    return transform


def rewriting(target, fn):
    return each_line(lambda line: rewrite(line, fn) if line.sym.fn is target else [line])


def calling(target, fn, **fields):
    symbol = sferic.Symbol("mine", fn)
    return each_line(
        lambda b: [symbol.bind(b.args[0], output=b.output).replace(**fields) if b.sym.fn is target else b]
    )


def after_gelu(fn):
    """Adds a line, and lets the later ones read its result."""

    def transform(trace):
        substitution, body = Substitution(), []
        for line in trace.bound_symbols:
            body.append(substitution.apply(line))
            if line.sym.fn is F.gelu:
                result = TensorProxy(line.output.layout)
                body.append(sferic.Symbol("mine", fn).bind(line.output, output=result))
                substitution.replace(line.output, result)
        return trace.derive(body, "Rewired")

    return transform


BY_REWRITE = rewriting(F.gelu, lambda x, **_: edited(x))
BY_PATTERN = PatternRewrite(lambda x: F.gelu(x), edited)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x * x)  # which only backward reads
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 5 * gradient * ctx.saved_tensors[0]  # not the derivative, so that it shows


def plain(m, x, act):
    return m[1](act(m[0](x)))


def inner_backward(m, x, act):
    loss = plain(m, x, act).square().sum() / 50
    loss.backward()
    return loss.detach()


def penalty(m, x, act):
    (slope,) = torch.autograd.grad(plain(m, x, act).sum(), x, create_graph=True)
    return act(slope).square()


def hooked(m, x, act):
    y = act(m[0](x))
    y.register_hook(lambda gradient: gradient * 3)
    return m[1](y)


def written(m, x, act):
    h = m[0](x)
    h += x
    y = m[1](act(h))
    y[0] *= 2
    return y


def under_autocast(m, x, act):
    with torch.autocast("cpu"):
        return plain(m, x, act)


def shared_gradient(m, x, act):
    a, b = x * 2, x * 3
    return torch.stack(torch.autograd.grad((act(a) + b).sum(), (a, b)))


PROGRAMS = [
    plain,
    inner_backward,
    penalty,
    hooked,
    written,
    under_autocast,
    shared_gradient,
    lambda m, x, act: Cube.apply(act(Cube.apply(m[0](x)))),
    lambda m, x, act: inner_backward(m, x, lambda h: Cube.apply(act(h))),
    lambda m, x, act: checkpoint(plain, m, x, act, use_reentrant=False),
    lambda m, x, act: checkpoint(lambda x: plain(m, x, act), x, use_reentrant=True),
    lambda m, x, act: F.dropout(act(F.dropout(m[0](x)))),
    lambda m, x, act: act(x) * (2 if act(x).sum() > 1e9 else 3),
    lambda m, x, act: (lambda y: TwoTensor(x.detach(), x.detach() + 1) * y)(act(m[0](x))).sum(0),
]


def outcome(fn, m, x, act, order=1):
    m.zero_grad()
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    y = fn(m, x, act)
    if order == 2:
        (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    if y.requires_grad:
        y.square().sum().backward()
    return y, x.grad, [(p.detach().clone(), p.grad) for p in m.parameters()]


def compare(program, transform, old=F.gelu, new=edited, rows=(3, 3), order=1, **options):
    """Returns the jitted program, whose gradients are all compiled."""
    m = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    twin = copy.deepcopy(m)
    jitted = sferic.jit(program, strict=True, transforms=[transform], **{"executors": ["torch"]} | options)
    for count in rows:
        x = torch.randn(2, count, 8)
        assert_same(outcome(jitted, m, x, old, order), outcome(program, twin, x, new, order))
    verify_traces(jitted)
    assert "autograd" not in sferic.explain(jitted)
    return jitted


@pytest.mark.parametrize(
    ("program", "transform"), [*zip(PROGRAMS, itertools.cycle([BY_PATTERN, BY_REWRITE]))]
)
def test_gradients_are_the_edited_programs(program, transform):
    compare(program, transform)


@pytest.mark.parametrize("program", [plain, lambda m, x, act: inner_backward(m, x.detach(), act)])
def test_both_passes_fuse_and_sizes_stay_symbolic(program):
    jitted = compare(program, BY_REWRITE, rows=(3, 5, 7, 300), executors=None)
    assert sferic.stats(jitted).compiles == 2
    backward = (sferic.last_backward_traces(jitted) or sferic.last_traces(jitted))[-1]
    assert ran_by(jitted, "c") and any("tanh_backward" in name for name in ran_by(jitted, "c", backward))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.RMSprop])
def test_a_whole_step(optimizer):
    def step(m, opt, x, act):
        opt.zero_grad()
        loss = inner_backward(m, x, act)
        opt.step()
        return loss

    m = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    ours, eagers = ((each, optimizer(each.parameters(), 0.01)) for each in (m, copy.deepcopy(m)))
    jitted = sferic.jit(step, ["torch"], strict=True, transforms=[BY_REWRITE])
    for x in torch.randn(3, 4, 8):
        assert_same(jitted(*ours, x, F.gelu), step(*eagers, x, edited))
    assert_same(*(list(each.parameters()) for each, _ in (ours, eagers)))


def test_a_transform_does_not_see_the_lines_of_gradients():
    doubled = PatternRewrite(lambda a, b: a * b, lambda a, b: a * b * 2)
    compare(inner_backward, doubled, lambda h: h * h.sin(), lambda h: h * h.sin() * 2)


@pytest.mark.parametrize("program", [plain, PROGRAMS[7]])
def test_a_second_derivative(program):
    compare(program, BY_REWRITE, order=2)


@pytest.mark.parametrize("program", [plain, inner_backward, written])
def test_lines_made_by_hand(program):
    compare(program, calling(F.gelu, edited))
    compare(program, after_gelu(torch.sin), new=lambda x: F.gelu(x).sin())


def test_a_function_of_the_users_runs_on_every_call():
    calls = []
    compare(plain, calling(F.gelu, lambda x: calls.append(type(x)) or edited(x)), rows=(3, 3, 3))
    assert calls.count(torch.Tensor) == 3


@pytest.mark.parametrize("program", [plain, inner_backward])
def test_a_write_in_place_of_a_write(program):
    silu = sferic.Symbol("silu_", torch.ops.aten.silu_.default)
    swap = each_line(lambda b: [b.replace(sym=silu, subsymbols=()) if b.sym.name == "relu_" else b])
    compare(program, swap, torch.relu_, torch.ops.aten.silu_)


def test_a_rewritten_result_is_written_to():
    def program(m, x, linear):
        return linear(x, m[0].weight, m[0].bias).add_(x).sin()

    def other(x, weight, bias):
        return x @ weight - bias

    compare(program, rewriting(F.linear, other), F.linear, other)


def test_a_gradient_where_there_was_none():
    def spike(x):
        return (x > 0).float()

    def surrogate(x):
        return spike(x) + (x.sigmoid() - x.sigmoid().detach())

    compare(plain, PatternRewrite(spike, surrogate), spike, surrogate)


def test_no_gradient_where_there_was_one():
    compare(plain, rewriting(F.gelu, lambda x: x.detach().sin()), new=lambda x: x.detach().sin())


def test_a_random_replacement():
    compare(plain, rewriting(F.gelu, F.dropout), new=F.dropout)
    compare(inner_backward, rewriting(F.gelu, F.dropout), new=F.dropout)


def test_rewrite_under_autocast():
    def program(m, x, linear):
        with torch.autocast("cpu"):
            return linear(x, m[0].weight, m[0].bias)

    def halved(x, weight, bias):
        return F.linear(x, weight) / 2

    compare(program, rewriting(F.linear, halved), F.linear, halved)


@pytest.mark.parametrize(("program", "order"), [(plain, 1), (plain, 2), (inner_backward, 1)])
def test_a_custom_function_as_the_replacement(program, order):
    apply = Cube.apply
    for transform in rewriting(F.gelu, lambda x: apply(x)), calling(F.gelu, Cube.apply):
        compare(program, transform, new=Cube.apply, order=order)


@pytest.mark.parametrize("program", [PROGRAMS[7], PROGRAMS[8], PROGRAMS[13]])
def test_lines_that_only_watch(program):
    seen = []
    watch = sferic.Symbol("watch", seen.append)

    def watched(line):
        return [
            line,
            *(watch.bind(p).replace(effects=Effect.OPAQUE) for p in line.results if type(p) is TensorProxy),
        ]

    compare(program, each_line(watched), new=F.gelu)
    assert seen and {type(tensor) for tensor in seen} <= {torch.Tensor, nn.Parameter}


@pytest.mark.parametrize(("old", "outer"), [(F.gelu, inner_backward), (lambda x: x * x.sigmoid(), plain)])
def test_a_change_to_each_tensor_of_a_subclass(old, outer):
    def program(m, x, act):
        return outer(m, x, lambda h: act(TwoTensor(x.detach(), x.detach() + 1) * h))

    compare(program, PatternRewrite(lambda x: old(x), edited), old)


def test_a_change_to_the_values_of_a_jagged_tensor():
    def program(m, x, act):
        jagged = torch.nested.nested_tensor_from_jagged(m[0](x).flatten(0, 1), offsets)
        return act(jagged * 2).values()

    offsets = torch.tensor([0, 2, 6])
    compare(program, BY_PATTERN)


def test_hooks_fire_in_eagers_order():
    a, b, fired = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3)), []
    a.register_hook(lambda _: fired.append("a"))
    b.register_hook(lambda _: fired.append("b"))
    sferic.jit(
        lambda: F.gelu(a) + b.sin(), ["torch"], strict=True, transforms=[BY_REWRITE]
    )().sum().backward()
    (edited(a) + b.sin()).sum().backward()
    assert fired[:2] == fired[2:] == ["b", "a"]


def test_a_size_that_a_transform_reads_is_fixed():
    scaled = each_line(
        lambda b: rewrite(b, lambda x: x * eval(f"{b.output.shape[1]}")) if b.sym.fn is F.gelu else [b]
    )
    compare(plain, scaled, new=lambda x: x * x.shape[1], rows=(3, 5, 6, 5))


def test_a_custom_forward_changes_and_its_backward_stays():
    x = torch.randn(5, requires_grad=True)
    rule = PatternRewrite(lambda x: x**3, torch.sin)
    y = sferic.jit(lambda x: Cube.apply(x), ["torch"], strict=True, transforms=[rule])(x)
    assert_same((y, *torch.autograd.grad(y.sum(), x)), (x.sin(), 5 * x.detach() ** 2))


@pytest.mark.parametrize("saving", ["checkpoint", "budget"])
def test_only_inputs_are_saved(saving):
    m, x, saved = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(100, 8), []
    program, budget = (PROGRAMS[9], 1) if saving == "checkpoint" else (plain, 0)
    jitted = sferic.jit(program, ["torch"], True, transforms=[BY_REWRITE], activation_memory_budget=budget)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        jitted(m, x, F.gelu)
    assert x.numel() <= sum(saved) < 2 * x.numel()


def test_overwriting_what_the_replacement_saves_raises_as_in_eager():
    transform = rewriting(F.gelu, lambda x: x.exp())
    jitted = sferic.jit(lambda x: F.gelu(x).add_(1), ["torch"], strict=True, transforms=[transform])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        jitted(torch.randn(3, requires_grad=True)).sum().backward()


def test_a_function_with_effects_stays_with_autograd_or_is_refused():
    transform = calling(F.gelu, edited, effects=Effect.OPAQUE)
    m, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(3, 8)
    jitted = sferic.jit(plain, ["torch"], strict=True, transforms=[transform])
    assert_same(outcome(jitted, m, x, F.gelu), outcome(plain, copy.deepcopy(m), x, edited))
    assert "has effects" in sferic.explain(jitted)
    with pytest.raises(sferic.UnsupportedError, match="has effects"):
        sferic.jit(inner_backward, transforms=[transform])(m, x, F.gelu)


def test_another_operand_for_a_custom_function_is_refused():
    jitted = sferic.jit(lambda x: Cube.apply(F.gelu(x)) + x, transforms=[after_gelu(torch.sin)])
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(sferic.UnsupportedError, match="custom function"):
        jitted(x)


def test_a_custom_backward_is_not_traced_again_on_later_state():
    state = {"scale": 2}

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * state["scale"])

    def step(x):
        (gradient,) = torch.autograd.grad(Scaled.apply(F.gelu(x)).sum(), x)
        state["scale"] = 3
        return gradient

    with pytest.raises(sferic.UnsupportedError, match="changes after it"):
        sferic.jit(step, transforms=[BY_REWRITE])(torch.randn(3, requires_grad=True))
    assert state == {"scale": 2}
