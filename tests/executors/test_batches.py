"""Calls of one kernel on different tensors share a launch."""

import pytest
import torch
from helpers import assert_same, check, ran_by

import sferic
from sferic.executors.kernels.batches import in_batches
from sferic.runtime.linking import linked


def decay(xs, ys, rate):
    for x, y in zip(xs, ys):
        x.lerp_(y.sin(), rate)


def pairs(target, shapes):
    return [[target.randn(*shape) for shape in shapes] for _ in range(2)]


def batch_sizes(jitted):
    lines = [bound for bound in sferic.last_traces(jitted)[-1].bound_symbols if bound.sym.executor]
    return [len(batch) for batch in in_batches(lines)]


def launches(jitted, target):
    return len(ran_by(jitted, target.executor, linked(sferic.last_traces(jitted)[-1])))


def test_tensors_of_one_shape_share_a_launch_whatever_their_order(target):
    jitted = sferic.jit(decay, executors=[target.executor], strict=True)
    for width, rate in [(2, 0.1), (3, 0.2), (700, 0.9)]:
        xs, ys = pairs(target, [(3, width), (5,)] * 3)
        expected = [x.clone() for x in xs]
        jitted(xs, ys, rate), decay(expected, ys, rate)
        assert_same(xs, expected)
        assert [x._version for x in xs] == [x._version for x in expected]
    assert sferic.stats(jitted).compiles == 2 and batch_sizes(jitted)[-2:] == [3, 3]
    assert launches(jitted, target) == (1 if target.executor == "c" else 2)


def test_a_call_that_needs_another_waits_for_it(target):
    def shift(xs):
        totals = [x.sum() for x in xs]
        for x, total in zip(xs, totals[::-1]):
            x[1:].mul_(total)
            x[:-1].add_(totals[0])
        return totals

    jitted = check(shift, lambda: (pairs(target, [(300,)] * 4)[0],), [target.executor], rtol=1e-4, atol=1e-3)
    assert max(batch_sizes(jitted)) > 1


@pytest.mark.parametrize("threads", [2, 7])
def test_threads_take_whole_tensors_that_are_too_small_to_share(c, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        jitted = check(decay, lambda: (*pairs(c, [(9000,)] * 13), 0.3))
    finally:
        torch.set_num_threads(before)
    assert batch_sizes(jitted) == [13]


def test_a_freed_tensor_among_many_is_refused(c):
    jitted, (xs, ys) = sferic.jit(decay, strict=True), pairs(c, [(8,)] * 6)
    jitted(xs, ys, 0.5)
    ys[3].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"storage|memory"):
        jitted(xs, ys, 0.5)
