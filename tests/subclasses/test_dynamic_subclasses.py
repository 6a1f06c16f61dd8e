"""Subclasses whose outer and inner sizes change from call to call."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from subclass_zoo import PackedInt4, ScaleTensorSubclass, opened
from torch.testing._internal.two_tensor import TwoTensor

import sferic


def scaled(*shape):
    return ScaleTensorSubclass(torch.randn(shape), torch.rand(()))


def compare(fn, all_arguments, compiles, **options):
    jitted = sferic.jit(fn, strict=True, **options)
    for args in all_arguments:
        assert_same(opened(jitted(*args)), opened(fn(*args)), rtol=1e-4, atol=1e-4)
        verify_traces(jitted)
    assert sferic.stats(jitted).compiles == compiles, sferic.explain(jitted)
    return jitted


@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 2), (True, 1), (False, 4)])
def test_sizes_become_symbolic(dynamic, compiles):
    arguments = [(scaled(n, 2 * n),) for n in (3, 5, 8, 4)]
    jitted = compare(lambda x: (x.sin() * x.shape[0], x.t()[1:]), arguments, compiles, dynamic=dynamic)
    assert ran_by(jitted, "c")


def test_a_mark_reaches_inner_tensors_of_the_same_rank():
    first = ScaleTensorSubclass(scaled(3, 4), torch.rand(4))
    sferic.mark_dynamic(first, 0)
    others = [ScaleTensorSubclass(scaled(n, 4), torch.rand(4)) for n in (5, 7)]
    compare(lambda x: x.cos().sum(0), [(x,) for x in (first, *others)], 1)


def test_inner_sizes_are_related_to_outer_ones():
    def weight(columns):
        return PackedInt4.quantize(torch.randn(6, columns), interleaved=True)

    arguments = [(torch.randn(2, columns), weight(columns)) for columns in (64, 128, 192, 256)]
    jitted = compare(lambda x, w: F.linear(x, w) + w.shape[1], arguments, 2)
    x, broken = torch.randn(2, 64), weight(64)
    broken.packed = weight(128).packed
    with pytest.raises(sferic.BrokenSubclassError, match="size"):
        jitted(x, broken)


class Table(torch.Tensor):
    """Only its outer size says how many rows it has, and only its inner size how many distinct ones."""

    def __new__(cls, rows, size):
        return torch.Tensor._make_wrapper_subclass(cls, size, dtype=rows.dtype)

    def __init__(self, rows, size):
        self.rows = rows

    def __tensor_flatten__(self):
        return ["rows"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Table(inner["rows"], outer_size)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        table = args[0]
        if func is torch.ops.aten.neg.default:
            return Table(-table.rows, table.shape)
        return func(table.rows[torch.arange(table.shape[0]) % table.rows.shape[0]], *args[1:])


def test_outer_and_inner_sizes_vary_apart():
    sizes = [(5, 2), (5, 3), (7, 3), (9, 4), (6, 6), (4, 5)]
    compare(
        lambda x: (-x, x.exp()), [(Table(torch.randn(inner, 3), (outer, 3)),) for outer, inner in sizes], 3
    )


def test_gradients_with_changing_sizes():
    def fn(x, w):
        return (x @ w).tanh()

    jitted, w = sferic.jit(fn, strict=True), torch.randn(4, 4, requires_grad=True)
    for rows in (3, 5, 8, 2):
        x = TwoTensor(torch.randn(rows, 4), torch.randn(rows, 4)).requires_grad_()
        seed = TwoTensor(torch.randn(rows, 4), torch.randn(rows, 4))
        got, expected = (torch.autograd.grad(f(x, w), (x, w), seed) for f in (jitted, fn))
        assert_same(opened(got), opened(expected))
    assert sferic.stats(jitted).compiles == 2, sferic.explain(jitted)


def test_sizes_that_torch_leaves_on_a_subclass_are_not_its_attributes():
    def fn(x):
        return torch.nn.functional.interpolate(x.mT, scale_factor=2).mT

    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for length in (5, 400):
        x = TwoTensor(torch.randn(2, length, 8), torch.randn(2, length, 8))
        got, expected = jitted(x), fn(x)
        torch.testing.assert_close((got.a, got.b), (expected.a, expected.b))
