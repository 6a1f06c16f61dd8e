"""Most replacements here differ from their patterns, so that a result shows whether they ran."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.ir import InvalidTraceError, PatternRewrite, outline


def swish(x):
    return x * torch.sigmoid(x)


TO_COSINE = PatternRewrite(swish, torch.cos)


def check(program, expected, *rules, shapes=((4, 8),), dtype=torch.float32, compiles=1, **options):
    """Both functions take two tensors, and may write to them."""
    jitted = sferic.jit(program, transforms=rules, strict=True, **({"executors": ["torch"]} | options))
    for seed, shape in enumerate([*shapes, shapes[-1]]):
        torch.manual_seed(seed)
        args = [torch.randn(shape, dtype=dtype) for _ in range(2)]
        copies = [arg.clone() for arg in args]
        assert_same((jitted(*args), args), (expected(*copies), copies))
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == compiles
    return jitted


def check_unchanged(program, *rules, **options):
    return check(program, program, *rules, **options)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, y: x * torch.sigmoid(x),
        lambda x, y: x.sigmoid().mul(x),
        lambda x, y: torch.multiply(other=F.sigmoid(x), input=x),
        lambda x, y: torch.ops.aten.mul.Tensor(x, torch.special.expit(x)),
    ],
)
def test_spellings_of_one_operation(spelling):
    check(spelling, lambda x, y: x.cos(), TO_COSINE)


@pytest.mark.parametrize(
    ("pattern", "program"),
    [
        (swish, lambda x, y: y * x.sigmoid()),
        (swish, lambda x, y: x * x.tanh()),
        (lambda x: x - x.exp(), lambda x, y: x.exp() - x),
        (lambda x: x + x.exp(), lambda x, y: torch.add(x, x.exp(), alpha=2)),
        (lambda x: torch.add(x, x.exp(), alpha=2), lambda x, y: torch.add(x.exp(), x, alpha=2)),
        (lambda x: x.exp() / 2, lambda x, y: x.exp().div(2, rounding_mode="floor")),
        (lambda x: x * 2, lambda x, y: x * 3),
        (lambda x: x * 0.0, lambda x, y: x * -0.0),
        (lambda x: x.softmax(0), lambda x, y: x.softmax(1)),
        (lambda x: F.gelu(x), lambda x, y: F.gelu(x, approximate="tanh")),
        (lambda x: x.float().exp(), lambda x, y: x.half().exp().half()),
        (lambda x: x.chunk(2)[0].repeat(2, 1), lambda x, y: x.chunk(2)[1].repeat(2, 1)),
        (lambda x: x + torch.tensor(1.0), lambda x, y: x + torch.tensor(2.0)),
        (lambda x: x + x[0], lambda x, y: x + x[1]),
    ],
)
def test_other_computations_do_not_match(pattern, program):
    check_unchanged(program, PatternRewrite(pattern, torch.cos))


def halves(x):
    gate, value = x.chunk(2, -1)
    return torch.cat([F.silu(gate) * value, value], dim=-1)


@pytest.mark.parametrize(
    ("pattern", "program"),
    [
        (lambda x: 1 + x**2, lambda x, y: x.square() + 1.0),
        (lambda x: 1 - x.exp(), lambda x, y: 1.0 - torch.exp(x)),
        (lambda x: F.softmax(x, -1), lambda x, y: x.softmax(dim=-1)),
        (lambda x: x.exp() / math.sqrt(x.shape[-1]), lambda x, y: x.exp() / 8**0.5),
        (lambda x: x + torch.tensor(1.0), lambda x, y: x + torch.tensor(1.0)),
        (lambda x: x @ x.T @ x, lambda x, y: torch.mm(x.mm(x.t()), x)),
        (halves, lambda x, y: halves(x)),
    ],
)
def test_constants_sizes_and_several_results(pattern, program):
    check(program, lambda x, y: x.cos(), PatternRewrite(pattern, torch.cos))


def rms_norm(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_casts_match_whether_or_not_they_do_anything(dtype):
    rule = PatternRewrite(rms_norm, lambda x, weight, eps: x * eps - weight)
    check(lambda x, y: rms_norm(x, y[0], 0.25), lambda x, y: x * 0.25 - y[0], rule, dtype=dtype)


def test_parameters_capture_numbers_dimensions_and_absent_arguments():
    seen = []

    def replacement(x, dim, scale, weight, bias):
        seen.append((dim, scale, bias))
        return x.cumsum(dim) @ weight.T * scale

    rule = PatternRewrite(lambda x, dim, k, w, b: F.linear(k * x.softmax(dim), w, b), replacement)
    check(
        lambda x, y: F.linear(torch.softmax(x, dim=0) * 3, y) + F.linear(0.5 * x.softmax(1), y),
        lambda x, y: x.cumsum(0) @ y.T * 3 + x.cumsum(1) @ y.T * 0.5,
        rule,
    )
    assert seen == [(0, 3, None), (1, 0.5, None)]


def test_an_intermediate_is_kept_only_for_others():
    def shared(x, y):
        gate = x.sigmoid()
        return x * gate, gate.add_(1), swish(y)

    jitted = check(shared, lambda x, y: (x.cos(), x.sigmoid() + 1, y.cos()), TO_COSINE)
    assert [bound.sym.name for bound in sferic.last_traces(jitted)[1].bound_symbols].count("sigmoid") == 1


def test_overlapping_matches_and_no_second_round():
    rule = PatternRewrite(lambda x: x.sin().sin(), lambda x: (2 * x).sin().sin())
    check(lambda x, y: x.sin().sin().sin().sin(), lambda x, y: (2 * (2 * x).sin().sin()).sin().sin(), rule)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y, gate: x.add_(1),
        lambda x, y, gate: x[0].zero_(),
        lambda x, y, gate: y.add_(1),  # which may be `x`
        lambda x, y, gate: gate.mul_(2),
        lambda x, y, gate: gate.T[1].zero_(),
    ],
)
def test_a_write_between_the_lines_prevents_a_match(write):
    def program(x, y):
        gate = x.sigmoid()
        write(x, y, gate)
        return x * gate

    check_unchanged(program, TO_COSINE)


def test_other_writes_do_not():
    def program(x, y, finish=torch.mul):
        other = y.exp()
        gate = x.add_(1).sigmoid()
        other.add_(1)
        result = finish(x, gate)
        x.mul_(2)
        return result.add_(other)

    check(program, lambda x, y: program(x, y, lambda x, gate: x.cos()), TO_COSINE)


def test_a_result_is_new_memory_with_the_old_strides():
    def program(x, y):
        return swish(x.T).add_(1), swish(y.T)

    same, row = PatternRewrite(swish, lambda x: x), PatternRewrite(swish, lambda x: x.contiguous())
    for rule in (same, row):
        check(program, lambda x, y: (x.T + 1, y.T.clone()), rule)


def test_views_and_random_numbers_are_left_alone():
    check_unchanged(lambda x, y: x[:].T.add_(1) * 1, PatternRewrite(lambda x: x.T, lambda x: x.T.cos()))
    rule = PatternRewrite(lambda x: x + torch.rand_like(x), torch.cos)
    jitted, x = sferic.jit(lambda x: x + torch.rand_like(x), transforms=[rule], strict=True), torch.zeros(8)
    torch.manual_seed(0)
    got = jitted(x)
    torch.manual_seed(0)
    assert_same(got, torch.rand(8))


def test_an_index_is_still_checked():
    rule = PatternRewrite(lambda x, index: x[index].sum(), lambda x, index: x.sum())
    jitted, x = sferic.jit(lambda x, i: x[i].sum(), transforms=[rule], strict=True), torch.randn(4)
    assert_same(jitted(x, torch.tensor([1])), x.sum())
    with pytest.raises(IndexError):
        jitted(x, torch.tensor([9]))


def gradients(fn, *rules):
    x = torch.linspace(-2, 2, 12).view(3, 4).requires_grad_()
    result = (sferic.jit(fn, transforms=rules, strict=True) if rules else fn)(x)
    return result, torch.autograd.grad(result.sum(), x)


def with_constant_gate(x):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate


def test_gradients_are_the_replacements():
    assert_same(gradients(lambda x: swish(x + 1) * x, TO_COSINE), gradients(lambda x: (x + 1).cos() * x))
    rule = PatternRewrite(lambda x: x.exp(), with_constant_gate)
    assert_same(gradients(lambda x: x.exp(), rule), gradients(with_constant_gate))


def test_grad_modes_must_agree():
    assert_same(gradients(with_constant_gate, TO_COSINE), gradients(with_constant_gate))
    rule = PatternRewrite(with_constant_gate, torch.cos)
    assert_same(gradients(swish, rule), gradients(swish))
    assert_same(gradients(with_constant_gate, rule), gradients(torch.cos))
    quiet = torch.no_grad()(swish)
    assert_same(gradients(lambda x: quiet(x) * x, TO_COSINE), gradients(lambda x: x.cos().detach() * x))


def test_autocast():
    rule = PatternRewrite(lambda x, y: (x @ y.T).relu(), lambda x, y: F.linear(x, y).tanh())

    def inside(x, y, activation=torch.relu):
        with torch.autocast("cpu"):
            return activation(x @ y.T)

    def across(x, y):
        with torch.autocast("cpu"):
            product = x @ y.T
        return product.relu()

    check(inside, lambda x, y: inside(x, y, torch.tanh), rule)
    check_unchanged(across, rule)


def test_symbolic_sizes_stay_symbolic_and_the_replacement_fuses():
    rule = PatternRewrite(lambda x, n: x.exp().sum(-1) / n, lambda x, n: x.tanh().sum(-1) * n)
    jitted = check(
        lambda x, y: (x + y).exp().sum(-1) / x.shape[0],
        lambda x, y: (x + y).tanh().sum(-1) * x.shape[0],
        rule,
        shapes=[(5, 7), (6, 3), (900, 4)],
        dtype=torch.float64,
        dynamic=True,
        executors=["c"],
    )
    assert any("tanh" in name for name in ran_by(jitted, "c"))


@pytest.mark.parametrize(
    ("pattern", "when"),
    [(lambda x: x.exp() / 6, None), (lambda x: x.exp() / x.shape[0], lambda x: x.shape[0] == 6)],
)
@pytest.mark.parametrize("rows", [(6, 5, 700), (5, 6, 700)])
def test_a_question_about_a_size_becomes_a_guard(pattern, when, rows):
    check(
        lambda x, y: x.exp() / x.shape[0],
        lambda x, y: x.cos() if len(x) == 6 else x.exp() / len(x),
        PatternRewrite(pattern, torch.cos, when=when),
        shapes=[(n, 3) for n in rows],
        compiles=2,
        dynamic=True,
    )


def test_a_subclass_is_matched_by_what_it_does():
    jitted = sferic.jit(lambda x: swish(x) + 1, transforms=[TO_COSINE], strict=True, dynamic=True)
    for rows in (3, 500):
        a, b = torch.randn(2, rows, 4)
        result = jitted(TwoTensor(a.clone(), b.clone()))
        assert_same((result.a, result.b), (a.cos() + 1, b.cos() + 1))
    assert sferic.stats(jitted).compiles == 1


def test_a_nested_trace_is_searched():
    def nest(trace):
        return outline(trace, trace.bound_symbols[:2])

    check(lambda x, y: swish(x) + y, lambda x, y: x.cos() + y, nest, TO_COSINE)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (torch.sin, "must be a Python function"),
        (lambda *xs: xs[0].sin(), "positional parameters"),
        (lambda x: x, "must return the result of one torch operation"),
        (lambda x, y: x.sin(), "does not depend on `y`"),
        (lambda x: x.sin() if x.ndim == 2 else x.cos(), "cannot branch"),
        (lambda x: x.sin().add_(1), "in place"),
        (lambda x: sum(row for row in x), "cannot loop"),
    ],
)
def test_bad_patterns(pattern, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PatternRewrite(pattern, torch.cos)


OUTSIDE = torch.ones(8)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (lambda x: x * OUTSIDE, torch.cos, "reads a tensor that is not its parameter"),
        (lambda x: x * x, torch.sum, "by a function that gives"),
        (lambda x: x * x, torch.cos_, "in place"),
        (lambda x: x * x, lambda x: x * OUTSIDE, "reads other tensors"),
    ],
)
def test_bad_rules_leave_the_arguments_alone(pattern, replacement, message):
    rule, x = PatternRewrite(pattern, replacement), torch.ones(8)
    with pytest.raises(InvalidTraceError, match=message):
        sferic.jit(lambda x: x * x * OUTSIDE, transforms=[rule], strict=True)(x)
    assert_same(x, torch.ones(8))
