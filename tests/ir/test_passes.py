"""Functionalization, common subexpressions, dead code and lifetimes, through the traces that they leave."""

import weakref

import pytest
import torch
from helpers import check, ran_by

import sferic
from sferic.ir.symbols import DELETE


def compiled(fn, count=1, executor="torch"):
    return check(fn, lambda: tuple(torch.randn(4, 4) for _ in range(count)), [executor])


def operators(jitted):
    """The ATen operators that are left after the passes, views aside."""
    bound_symbols = [bound for bound in sferic.last_traces(jitted)[-1].bound_symbols if bound.sym.executor]
    return [op.sym.name for bound in bound_symbols for op in bound.operators() if not op.is_view]


# ----- Dead code


def test_unused_results_are_not_computed():
    assert operators(compiled(lambda x: (x.sin().cos(), x.exp())[1])) == ["exp"]


def test_an_unused_random_number_still_advances_the_generator():
    assert operators(compiled(lambda x: (torch.rand(3), torch.rand(3))[1])) == ["rand", "rand"]


def test_an_unused_write_to_an_input_stays():
    assert operators(compiled(lambda x: (x[0].add_(1), None)[1])) == ["add_"]


@pytest.mark.parametrize("fn", [lambda x, i: x[i + 4], lambda x, i: i // i], ids=["index", "division"])
def test_an_unused_operator_still_raises(fn):
    jitted = sferic.jit(lambda x, i: (fn(x, i), x + 1)[1], strict=True)
    jitted(torch.ones(4), torch.tensor([-1]))
    with pytest.raises((IndexError, RuntimeError), match=r"out of|ZeroDivision"):
        jitted(torch.ones(4), torch.tensor([0]))


# ----- Common subexpressions


def test_equal_calls_run_once():
    assert operators(compiled(lambda x: x.sin().t().exp() + x.sin().t().exp())) == ["sin", "exp", "add"]


@pytest.mark.parametrize(("a", "b"), [(1, 1.0), (1, True), (0.0, -0.0)], ids=repr)
def test_equal_numbers_that_behave_differently_are_not_merged(a, b):
    jitted = compiled(lambda x: [1 / ((x > 0) * a), ((x > 0) * b).clone(), 1 / ((x > 0) * b)])
    assert operators(jitted).count("gt") == 1
    assert sum(bound.sym.name == "mul" for bound in sferic.last_traces(jitted)[-1].bound_symbols) == 2


def test_returned_tensors_stay_distinct():
    a, b = compiled(lambda x: (x.sin(), x.sin()[:]))(torch.randn(4, 4))
    assert a.data_ptr() != b.data_ptr()


def test_random_operators_are_not_merged():
    assert operators(compiled(lambda x: torch.rand_like(x) - torch.rand_like(x))).count("rand_like") == 2


def test_calls_on_either_side_of_a_write_through_another_input_are_not_merged():
    def fn(x, y):
        before = x.sin()
        y.add_(1)
        return before - x.sin()

    x = torch.randn(4, 4)
    expected = x.sin() - (x + 1).sin()
    torch.testing.assert_close(compiled(fn, 2, "c")(x, x[:]), expected)


def test_a_result_that_is_written_later_is_not_shared():
    def fn(x):
        a, b = x.sin(), x.sin()
        a[0] = 0
        return a + b

    assert operators(compiled(fn)).count("sin") == 2


# ----- Functionalization


def test_writes_to_intermediates_fuse():
    def fn(x, y):
        z = x * 2
        z += y
        z.t().mul_(x).relu_()
        return z.masked_fill_(y > 0, 1)

    jitted = compiled(fn, 2, "c")
    assert len(ran_by(jitted, "c")) == 1 and not ran_by(jitted, "torch")


def test_earlier_views_see_a_rewritten_write_and_still_alias():
    def fn(x):
        y = x + 1
        row, before = y[1], y * 1
        y.mul_(3)
        return y, row, before, y

    jitted = compiled(fn)
    assert "mul_" not in operators(jitted)
    y, row, _, again = jitted(torch.randn(4, 4))
    assert again is y and row.data_ptr() == y[1].data_ptr()


def test_a_rewritten_write_keeps_its_targets_dtype_and_strides():
    jitted = compiled(lambda x, y: x.half().t().add_(y).gt_(0.5), 2)
    assert not any(name.endswith("_") for name in operators(jitted))


@pytest.mark.parametrize(
    "fn", [lambda x: x.add_(1), lambda x: (x * 2)[1:].add_(1)], ids=["an input", "a part of a tensor"]
)
def test_other_writes_stay_writes(fn):
    assert "add_" in operators(compiled(fn))


# ----- Lifetimes


def test_each_intermediate_is_deleted_right_after_its_last_use():
    trace = sferic.last_traces(compiled(lambda x: (lambda y: y.cos().exp() + y)(x.sin())))[-1]
    lines = [len(bound.args) if bound.sym is DELETE else bound.sym.name for bound in trace.bound_symbols]
    assert lines == ["sin", "cos", "exp", 1, "add", 2, "return"]


def test_a_deleted_tensor_is_really_freed():
    made, alive = [], []

    def sine(x):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := x.sin()))
        return result

    watcher = sferic.OperatorExecutor("watcher")
    watcher.register_operator("sine", fn=sine, replaces=torch.sin)
    sferic.jit(lambda x: torch.sin(torch.sin(torch.sin(torch.sin(x)))), [watcher], strict=True)(torch.ones(3))
    assert alive == [0, 1, 1, 1]


def test_a_result_is_the_out_argument_whether_or_not_that_is_also_an_operand():
    def fn(x, y, z):
        torch.ops.aten.hypot.out(x, y, out=x)
        return torch.ops.aten.hypot.out(x, y, out=z) * 2

    compiled(fn, 3)
