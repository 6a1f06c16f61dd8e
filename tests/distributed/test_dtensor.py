"""DTensor, as a subclass whose handlers issue collectives."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from int8_weight import Int8Weight, quantize
from ranks import counting_collectives, names, on_two_ranks
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils import _pytree as pytree

import sferic


@functools.cache
def line():
    return init_device_mesh("cpu", (2,))


def opened(tree):
    def open_one(tensor):
        if isinstance(tensor, DTensor):
            facts = repr((tensor.placements, tensor.shape, tensor.stride(), tensor.requires_grad))
            return facts, open_one(tensor.to_local())
        return (tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor).detach()

    return pytree.tree_map_only(torch.Tensor, open_one, tree)


def compare(fn, jitted, *args, leaves=(), seed=lambda result: result):
    """Results, gradients and the number of collectives."""

    def observed(f):
        with counting_collectives() as count:
            result = f(*args)
            gradients = torch.autograd.grad(result, leaves, seed(result.detach())) if leaves else ()
            return opened((result, gradients)), count

    assert_same(observed(jitted), observed(fn))
    verify_traces(jitted)
    assert "again under torch's autograd" not in sferic.explain(jitted)


@on_two_ranks
def test_redistribute_between_any_placements(rank):
    def fn(x, placements):
        return (x * 2).redistribute(placements=placements) * 3

    jitted = sferic.jit(fn, strict=True)
    targets = [Shard(0), Shard(1), Replicate()]
    for source, target in itertools.product([*targets, Partial()], targets):
        for _ in range(2):
            whole = torch.randn(5, 7)  # shards are uneven
            is_partial = source.is_partial()
            x = (
                DTensor.from_local(whole + rank, line(), [source])
                if is_partial
                else distribute_tensor(whole, line(), [source])
            )
            compare(fn, jitted, x.requires_grad_(), [target], leaves=[x])
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (12, 12)


@on_two_ranks
def test_placements_are_guarded(rank):
    def fn(x):
        return x.sum(0).full_tensor()

    jitted, local = sferic.jit(fn, strict=True), torch.randn(4, 4) + rank
    for placement in (Replicate(), Partial(), Partial("max"), Replicate()):
        compare(fn, jitted, DTensor.from_local(local, line(), [placement]))
    assert sferic.stats(jitted).compiles == 3
    assert "P(sum)" in sferic.explain(jitted)


@on_two_ranks
def test_dtensors_made_and_taken_apart_inside(rank):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))

    def fn(x, weight):
        x = DTensor.from_local(x, mesh["tensor"], [Shard(-1)])
        weight = DTensor.from_local(weight, x.device_mesh, [Shard(0)])
        y = (x @ weight).sin()
        assert y.placements[0].is_replicate() or y.placements[0].dim in (0, 1)
        return y.full_tensor() * mesh.size(1) + mesh.get_local_rank("tensor")

    jitted = sferic.jit(fn, strict=True)
    for _ in range(2):
        x, weight = (torch.randn(4, 4).add(rank).requires_grad_() for _ in range(2))
        compare(fn, jitted, x, weight, leaves=[x, weight])
    assert sferic.stats(jitted).compiles == 1


@on_two_ranks
def test_a_mesh_of_two_dimensions(rank):
    def fn(x):
        return (x.t() @ x).redistribute(placements=[Replicate(), Replicate()]).relu()

    mesh, jitted = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b")), sferic.jit(fn, strict=True)
    for _ in range(2):
        x = distribute_tensor(torch.randn(6, 4), mesh, [Shard(0), Shard(0)]).requires_grad_()
        compare(fn, jitted, x, leaves=[x])


@on_two_ranks
def test_a_gradient_with_other_placements_repeats_no_collective(rank):
    def fn(x):
        return x.redistribute(placements=[Replicate()]).sin()

    def partial(result):
        return DTensor.from_local(result.to_local() + rank, line(), [Partial()])

    jitted = sferic.jit(fn, strict=True)
    for _ in range(3):
        x = distribute_tensor(torch.randn(4, 4), line(), [Shard(0)]).requires_grad_()
        compare(fn, jitted, x, leaves=[x], seed=partial)
    assert sferic.stats(jitted).compiles == 2
    assert "the placements that were expected" in sferic.explain(jitted)
    assert "reduce_scatter_tensor" in names(sferic.last_backward_traces(jitted)[-1])


@on_two_ranks
def test_changing_sizes_are_static_where_they_meet_a_dtensor(rank):
    model = parallelize_module(torch.nn.Linear(8, 4), line(), RowwiseParallel(input_layouts=Replicate()))
    jitted = sferic.jit(model, strict=True)
    for rows in (3, 5, 6, 5):
        compare(model, jitted, torch.randn(rows, 8), leaves=[model.weight])
    assert sferic.stats(jitted).compiles == 3


@on_two_ranks
def test_sequence_parallel(rank):
    layers = torch.nn.LayerNorm(8), torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallelize_module(torch.nn.Sequential(*layers), line(), plan)
    jitted = sferic.jit(model, strict=True)
    for _ in range(2):
        x = torch.randn(2, 3, 8).add(rank).requires_grad_()
        compare(model, jitted, x, leaves=[x, *model.parameters()])
    assert "reduce_scatter_tensor" in names(sferic.last_traces(jitted)[-1])
    assert ran_by(jitted, "c")


@on_two_ranks
def test_loss_parallel(rank):
    def fn(logits, targets):
        return F.cross_entropy(logits * 2, targets)

    jitted = sferic.jit(fn, strict=True)
    for _ in range(2):
        logits = distribute_tensor(torch.randn(6, 8), line(), [Shard(1)]).requires_grad_()
        with loss_parallel():
            compare(fn, jitted, logits, torch.randint(8, (6,)), leaves=[logits])


@pytest.mark.parametrize("foreach", [False, True])
@on_two_ranks
def test_a_whole_step_with_its_optimizer(rank, foreach):
    def run(wrap):
        torch.manual_seed(0)
        model = parallelize_module(torch.nn.Linear(8, 4), line(), RowwiseParallel(input_layouts=Replicate()))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)

        @wrap
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for n in range(1, 5):
            optimizer.param_groups[0]["lr"] = 0.1 / n
            step(torch.randn(5, 8))
        return opened(list(model.parameters())), step

    (ours, jitted), (eagers, _) = run(sferic.jit(strict=True)), run(lambda step: step)
    assert_same(ours, eagers)
    assert sferic.stats(jitted).compiles == 2


class ViewableInt8Weight(Int8Weight):
    """`DTensor.from_local` takes a view of the whole."""

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return ViewableInt8Weight(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.view.default and args[1] == list(args[0].shape):
            return cls(args[0].codes, args[0].scale)
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.parametrize("dim", [0, 1])
@on_two_ranks
def test_a_dtensor_around_a_quantized_weight(rank, dim):
    def fn(x, weight):
        return F.linear(x, weight).full_tensor()

    jitted = sferic.jit(fn, strict=True)
    for _ in range(2):
        shard = quantize(torch.randn(64, 64).chunk(2, dim)[rank].contiguous())
        weight = DTensor.from_local(ViewableInt8Weight(shard.codes, shard.scale), line(), [Shard(dim)])
        assert type(weight.to_local()) is ViewableInt8Weight
        compare(fn, jitted, distribute_tensor(torch.randn(2, 64), line(), [Replicate()]), weight)
    assert sferic.stats(jitted).compiles == 1
    assert any("mm" in name for name in ran_by(jitted, "c"))


@on_two_ranks
def test_an_unreduced_lookup_cannot_leave_a_trace(rank):
    def fn(ids, table):
        return F.embedding(ids, table)

    table = distribute_tensor(torch.randn(8, 4), line(), [Shard(0)])
    ids = distribute_tensor(torch.tensor([1, 7]), line(), [Replicate()])
    with pytest.warns(UserWarning, match="before it is reduced"):
        got = sferic.jit(fn)(ids, table).full_tensor()
    assert_same(got, fn(ids, table).full_tensor())
