"""torch.cond, while_loop, scan and map are one line each, whatever their data.

In eager each call of one starts Dynamo, so most tests compare with the same program in plain Python.
"""

import types

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as torch_map
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

import sferic
from sferic.backend.graphs import compile_graph


def plain_while_loop(goes_on, step, carries):
    while goes_on(*carries):
        carries = step(*carries)
    return carries


def plain_scan(step, carry, xs):
    rows = []
    for x in xs:
        carry, row = step(carry, x)
        rows.append(row)
    return carry, pytree.tree_map(lambda *column: torch.stack(column), *rows)


TORCH = types.SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, scan=scan, map=torch_map)
PLAIN = types.SimpleNamespace(
    cond=lambda pred, a, b, operands=(): (a if pred else b)(*operands),
    while_loop=plain_while_loop,
    scan=plain_scan,
    map=lambda fn, xs, *others: torch.stack([fn(x, *others) for x in xs]),
)


def operands(n):
    return torch.randn(n, 4, requires_grad=True), (torch.randn(4, 4) / 2).requires_grad_()


def observe(fn, args, order=1):
    result = fn(*args)
    found = [t for t in pytree.tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    for remaining in reversed(range(order if found else 0)):
        loss = sum(t.cos().sum() for t in found)
        found = torch.autograd.grad(loss, args[:2], create_graph=bool(remaining), materialize_grads=True)
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().contiguous(), (result, found, torch.rand(()))
    )


def check(program, sizes=(3, 3, 5, 6, 40), make_args=operands, order=1, reference=PLAIN, **options):
    jitted = sferic.jit(
        lambda *args: program(TORCH, *args), strict=True, **{"executors": ["torch"], **options}
    )
    for seed, size in enumerate(sizes):
        seen = []
        for fn in (jitted, lambda *args: program(reference, *args)):
            torch.manual_seed(seed)
            seen.append(observe(fn, make_args(size), order))
        assert_same(*seen, rtol=1e-3, atol=1e-3)
    verify_traces(jitted)
    return jitted


def bodies(trace):
    return [body for line in trace.bound_symbols for body in line.nested_traces]


def branches(ops, x, w):
    for column in range(3):
        x = ops.cond(x[0, column] > 0, lambda x: (x @ w).tanh(), lambda x: x.cos() * len(x), (x,))
    return x


def counted(ops, x, w):
    steps = (x[0, 0].abs() * 3).long()  # which may be none
    return ops.while_loop(lambda i, x: i < steps, lambda i, x: (i + 1, (x @ w).tanh()), (steps * 0, x))


def recurrence(ops, x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, {"sum": state.sum(), "place": state.argmax()}

    return ops.scan(step, torch.zeros(4), x.T.contiguous().T)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def then_a_python_branch(ops, x, w):
    y = branches(ops, x, w)
    return y * 2 if y.isfinite().all() else y


def written_inside(ops, x, w):
    def step(state, row):
        state = state * w[0]
        state[1:] += row[1:]
        return state.tanh(), row * 2

    return ops.scan(step, x[0], x)


def in_a_python_loop(ops, x, w):
    state = x[0] * 1
    for index in range(len(x)):
        state = ops.cond(x[index].sum() > 0, lambda s: (s @ w).tanh(), torch.cos, (state,))
    return state


NESTED = {
    "cond": branches,
    "while_loop": counted,
    "scan": recurrence,
    "map": lambda ops, x, w: ops.map(lambda row, w: (row @ w).sin(), x, w),
    "cond in scan": lambda ops, x, w: ops.scan(
        lambda s, row: (ops.cond(row.sum() > 0, lambda: s * w[0], lambda: s + row), s.sin()), x[0], x
    ),
    "structures and layouts": lambda ops, x, w: ops.cond(
        x.sum() > 0, lambda: {"a": (x * 2, w.T * 3)}, lambda: {"a": (x[:1].expand_as(x).exp(), w + 1)}
    ),
    "custom function": lambda ops, x, w: ops.map(lambda row: Doubled.apply(row @ w), x),
    "a value afterwards": then_a_python_branch,
    "writes": written_inside,
    "cond in a Python loop": in_a_python_loop,
    "an inner backward pass": lambda ops, x, w: torch.autograd.grad(recurrence(ops, x, w)[0].sum(), w),
}


@pytest.mark.parametrize("name", NESTED)
def test_outcomes_and_lengths_cost_no_trace(name):
    jitted = check(NESTED[name])
    assert sferic.stats(jitted).compiles == 2  # for one size, and then for all
    assert bodies(sferic.last_traces(jitted)[-1])


def test_against_torchs_own_operator():
    check(
        lambda ops, x, w: ops.cond(x.sum() > 0, lambda: x.sum(), lambda: w.sum()), sizes=[2], reference=TORCH
    )


def test_bodies_are_fused_in_both_passes():
    jitted = check(recurrence, sizes=(3, 3), executors=["c"])
    for trace in (sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1]):
        assert all(ran_by(jitted, "c", body) for body in bodies(trace)) and bodies(trace)
    assert "tanh" in sferic.explain(jitted) and "cannot see into" not in sferic.explain(jitted)


@pytest.mark.parametrize("program", [branches, counted, recurrence])
def test_second_derivatives(program):
    check(program, sizes=(2, 2), order=2)


def test_draws_without_gradients():
    def noisy(ops, x, w):
        return ops.map(lambda row: F.dropout(row.detach()), x.detach())

    assert sferic.stats(check(noisy)).compiles == 2


def test_a_captured_subclass():
    def program(ops, x, w, pair):
        return ops.cond(x.sum() > 0, lambda: x * (pair * 2).b, lambda: x @ w)

    jitted = check(program, (2, 2, 2), lambda n: (*operands(n), TwoTensor(torch.randn(4), torch.randn(4))))
    assert sferic.stats(jitted).compiles == 1


def test_a_captured_subclass_that_needs_gradients():
    pair = TwoTensor(torch.randn(4), torch.randn(4)).requires_grad_()
    jitted = sferic.jit(lambda x: torch.cond(x.sum() > 0, lambda: pair * x, lambda: pair + x), strict=True)
    jitted(torch.full((4,), 3.0)).sum().backward()
    assert_same(pair.grad.b if type(pair.grad) is TwoTensor else pair.grad, torch.full((4,), 3.0))


AS_PYTHON = {
    "a number as a carry": lambda ops, x, w: ops.while_loop(
        lambda i, x: x.abs().sum() < 99, lambda i, x: (i + 1, x * 2), (0, x)
    ),
    "a value in a branch": lambda ops, x, w: ops.cond(x.sum() > 0, lambda: x[x > 0].sum(), lambda: w.sum()),
    "results of two shapes": lambda ops, x, w: ops.cond(x.sum() > 0, lambda: x * 2, lambda: w * 2),
    "a constant": lambda ops, x, w: ops.cond(len(x) > 9, lambda: x * 2, lambda: w * 2),
}


@pytest.mark.parametrize("name", AS_PYTHON)
def test_a_body_that_cannot_be_nested_is_traced_as_python(name):
    jitted = check(AS_PYTHON[name], sizes=[2] * 12)
    assert sferic.stats(jitted).hits >= 6 and not bodies(sferic.last_traces(jitted)[-1])


@pytest.mark.parametrize("is_around", [False, True])
def test_a_truth_value_that_differs_within_a_batch(is_around):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.randn(8, 3)
    batched = (
        torch.vmap(sferic.jit(fn, strict=True)) if is_around else sferic.jit(torch.vmap(fn), strict=True)
    )
    assert_same(batched(x), torch.where(x.sum(1, keepdim=True) > 0, x.sin(), x.cos()))


def test_associative_scan():
    def fn(x):
        return associative_scan(lambda a, b: a + b, x, 0, combine_mode="generic")

    x = torch.randn(5, 3)
    assert_same(sferic.jit(fn, executors=["torch"], strict=True)(x), x.cumsum(0))


def test_an_operand_that_is_overwritten_fails_the_backward_pass():
    def fn(x):
        y = x * 2
        z = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        y.zero_()
        return z

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sferic.jit(fn, strict=True)(torch.ones(2, requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("branch", "reason"),
    [(F.dropout, "draws random numbers"), (lambda x: print(1) or x * 2, "Python object")],
)
def test_bodies_that_are_refused(branch, reason):
    with pytest.raises(sferic.UnsupportedError, match=reason):
        sferic.jit(lambda x: torch.cond(x.sum() > 0, branch, torch.cos, (x,)), strict=True)(operands(2)[0])


def test_the_operators_in_a_graph_of_dynamos():
    def program(ops, x, w):
        x = ops.map(torch.sin, ops.cond(x.sum() > 0, torch.exp, torch.cos, (x,)))
        return ops.scan(lambda s, row: (s * row, s + row), x[0].clone(), x)[1], counted(ops, x, w)[1]

    graphs = []

    def backend(graph, inputs):
        compiled = compile_graph(graph, inputs, options={"executors": ["torch"], "strict": True})
        graphs.append(compiled.function)
        return compiled

    compiled = torch.compile(lambda x, w: program(TORCH, x, w), backend=backend, fullgraph=True)
    for _ in range(3):
        args = operands(3)
        assert_same(observe(compiled, args)[:2], observe(lambda *a: program(PLAIN, *a), args)[:2])
    assert sferic.stats(graphs[0]).compiles == 1 and len(bodies(sferic.last_traces(graphs[0])[-1])) == 6
