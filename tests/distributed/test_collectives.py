"""Collectives in traces: each runs once and in order, whatever a rank's cache holds."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from helpers import assert_same, verify_traces
from ranks import counting_collectives, names, on_two_ranks
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import sferic


def awaited(tree):
    return pytree.tree_map_only(funcol.AsyncCollectiveTensor, lambda t: t.wait(), tree)


def compare(fn, jitted, x):
    """Results, writes to the input, and the number of collectives."""
    copy = x.clone()
    with counting_collectives() as ours:
        got = jitted(x)
    with counting_collectives() as eagers:
        expected = awaited(fn(copy))
    assert_same(awaited(got), expected)
    assert_same(x, copy)
    assert ours == eagers


def world():
    return dist.group.WORLD


def all_reduce(x):
    y = x.sin()
    dist.all_reduce(y, op=dist.ReduceOp.MAX)
    dist.all_reduce(x)
    return y / dist.get_world_size() + x


def asynchronous(x):
    y = x + dist.get_rank()
    work = dist.all_reduce(y, async_op=True, group=world())
    z = x.cos()
    work.wait()
    return y * z


def gather_and_scatter(x):
    parts, whole, part = [torch.empty_like(x) for _ in range(2)], x.new_empty(8, 6), x.new_empty(2, 6)
    dist.all_gather(parts, x * 2)
    dist.all_gather_into_tensor(whole, x)
    dist.reduce_scatter_tensor(part, x + 1)
    dist.barrier()
    return parts[0] - parts[1], whole + 1, part


def rooted(x):
    y, z, is_root = x + 1, torch.empty_like(x), dist.get_rank() == 0
    dist.broadcast(y, src=1)
    dist.scatter(z, [x, -x] if is_root else None, src=0)
    gathered = [torch.empty_like(x), torch.empty_like(x)] if is_root else None
    dist.gather(x * z, gathered, dst=0)
    swapped = torch.empty_like(x)
    dist.all_to_all_single(swapped, x)
    return y, z, gathered, swapped


def point_to_point(x):
    peer, received, again = 1 - dist.get_rank(), torch.empty_like(x), torch.empty_like(x)
    receiving = dist.irecv(received, peer)
    y = x * 2 if x.sum() > 0 else x * 3  # a wait here would deadlock
    dist.send(y, peer)
    receiving.wait()
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, again, peer)]
    ):
        work.wait()
    return received + again if received.sum() > 0 else again


def functional(x):
    total = funcol.all_reduce(x.t(), "sum", world())
    gathered = funcol.all_gather_tensor(x.sin(), 1, world())
    part = funcol.reduce_scatter_tensor(x, "sum", 0, world())
    swapped = funcol.all_to_all_single(x, None, None, world())
    return total * 2, gathered + 1, part, funcol.broadcast(swapped + 1, 0, world()).relu_()


def unused_and_repeated(x):
    funcol.all_reduce(x, "sum", world())
    return funcol.all_reduce(x, "sum", world()) + funcol.all_reduce(x, "sum", world())


def branch_after_collectives(x):
    dist.all_reduce(x[:2])
    total = funcol.all_reduce(x.sin(), "sum", world())
    total.mul_(2)
    y = x + total if x[2:].sum() > 0 else x - total
    dist.all_reduce(y)
    return y.cos() if x[3].sum() > 0 else y


PROGRAMS = (
    *(all_reduce, asynchronous, gather_and_scatter, rooted, point_to_point, functional),
    *(unused_and_repeated, branch_after_collectives),
)


@pytest.mark.parametrize("name", [program.__name__ for program in PROGRAMS])
@on_two_ranks
def test_collectives_match_eager(rank, name):
    fn = globals()[name]
    jitted = sferic.jit(fn, strict=True)
    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(rank)  # so the ranks take different branches, and trace at different times
    for _ in range(8):
        compare(fn, jitted, torch.randn(4, 6))
        verify_traces(jitted)
    assert sferic.stats(jitted).hits >= 4


@on_two_ranks
def test_waits_sink_to_their_first_use(rank):
    def fn(x):
        first = funcol.all_reduce(x, "sum", world()).t()
        second = x * 2
        dist.all_reduce(second)
        other = x @ x
        return (other @ second) @ first

    jitted = sferic.jit(fn, executors=[], strict=True)
    compare(fn, jitted, torch.randn(4, 4))
    order = [
        "all_reduce",
        "mul",
        "all_reduce_",
        "matmul",
        "wait",
        "matmul",
        "wait_tensor",
        "matmul",
        "return",
    ]
    assert names(sferic.last_traces(jitted)[-1]) == order


@on_two_ranks
def test_a_wait_stays_before_a_collective_of_another_group(rank):
    def fn(x):
        first = funcol.all_reduce(x, "sum", world())
        dist.all_reduce(second := x * 2, group=other)
        third = funcol.all_reduce(x * 3, "sum", world())
        return first + second + third

    other, jitted = dist.new_group([0, 1]), sferic.jit(fn, executors=[], strict=True)
    compare(fn, jitted, torch.randn(4, 4))
    order = ["all_reduce", "mul", "wait_tensor", "all_reduce_", "mul", "wait", "all_reduce"]
    assert names(sferic.last_traces(jitted)[-1])[: len(order)] == order


@on_two_ranks
def test_a_wait_stays_before_a_write_to_what_is_being_sent(rank):
    def fn(x):
        gathered = funcol.wait_tensor(funcol.all_gather_tensor(x, 0, world()))
        x.zero_()
        return gathered + 1

    jitted = sferic.jit(fn, executors=[], strict=True)
    compare(fn, jitted, torch.randn(4, 4))
    order = names(sferic.last_traces(jitted)[-1])
    assert "wait_tensor" not in order[order.index("zero_") :]


@on_two_ranks
def test_one_rank_falls_back_after_a_collective(rank):
    def fn(x):
        dist.all_reduce(x[:2])
        total = funcol.all_reduce(x, "sum", world())
        if x[3].sum() > 0:
            x.numpy().sum()
        dist.all_reduce(x)
        return total + x

    jitted = sferic.jit(fn)
    with pytest.warns(UserWarning, match="numpy") if rank else warnings.catch_warnings():
        for sign in (-1, 1, 1, -1):
            compare(fn, jitted, torch.rand(4, 6) * (sign if rank else -1))
    assert len(sferic.stats(jitted).fallbacks) == rank


@on_two_ranks
def test_one_rank_handles_an_operators_error(rank):
    def fn(x):
        dist.all_reduce(x[1:])
        try:
            return x[x[0, :1].long()]
        except IndexError:
            return -x

    jitted = sferic.jit(fn, strict=True)
    warnings.simplefilter("ignore", UserWarning)
    for index in (1, 99 * rank, 2):
        compare(fn, jitted, torch.randn(4, 6).index_fill(0, torch.tensor(0), index))
    assert len(sferic.stats(jitted).fallbacks) == rank


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return SumOverRanks.apply(gradient)


def block(x):
    return SumOverRanks.apply(x.sin()).tanh().square().sum()


@pytest.mark.parametrize("how", ["default", "no budget", "checkpoint", "second derivative"])
@on_two_ranks
def test_backward_never_recomputes_a_collective(rank, how):
    def gradient(fn, x):
        with counting_collectives() as count:
            (result,) = torch.autograd.grad(fn(x), x, create_graph=how == "second derivative")
            result = torch.autograd.grad(result.sum(), x)[0] if result.requires_grad else result
        return result, count

    fn = (lambda x: checkpoint(block, x, use_reentrant=False)) if how == "checkpoint" else block
    jitted = sferic.jit(fn, strict=True, activation_memory_budget=float(how != "no budget"))
    torch.manual_seed(rank)
    for _ in range(2):
        x = torch.randn(4, 6, requires_grad=True)
        assert_same(gradient(jitted, x), gradient(block, x))
    assert names(sferic.last_backward_traces(jitted)[-1]).count("all_reduce_") == 1


@on_two_ranks
def test_the_group_is_guarded(rank):
    def fn(x, group):
        dist.all_reduce(x, group=group)
        return x * group.size() + dist.get_rank(group)

    alone = [dist.new_group([other]) for other in range(2)][rank]
    jitted = sferic.jit(fn, strict=True)
    for group in (world(), alone, world(), alone):
        x = torch.randn(3)
        assert_same(jitted(x.clone(), group), fn(x, group))
    assert sferic.stats(jitted).compiles == 2


@on_two_ranks
def test_an_unfinished_collective_may_come_in(rank):
    jitted = sferic.jit(lambda x: x.sin() + 1, strict=True)
    for seed in range(3):
        x = torch.randn(64, 64) + rank + seed
        expected = funcol.all_reduce(x, "sum", world()).sin() + 1
        assert_same(jitted(funcol.all_reduce(x, "sum", world())), expected)
    assert sferic.stats(jitted).compiles == 1


@on_two_ranks
def test_sizes_stay_symbolic_around_collectives(rank):
    def fn(x):
        dist.all_reduce(x)
        return funcol.all_gather_tensor(x.sin(), 0, world()) + 1

    warnings.simplefilter("ignore", FutureWarning)
    jitted = sferic.jit(fn, strict=True)
    for rows in range(2, 7):
        compare(fn, jitted, torch.randn(rows, 3) + rank)
    assert sferic.stats(jitted).compiles == 2, sferic.explain(jitted)


@on_two_ranks
def test_work_that_leaves_the_call_is_real(rank):
    def start(x):
        return dist.all_reduce(x, async_op=True)

    x = torch.full((3,), rank + 1.0)
    with pytest.warns(UserWarning, match="Work .* outlives"), counting_collectives() as count:
        sferic.jit(start)(x).wait()
    assert (x.tolist(), count) == ([3, 3, 3], [1])
