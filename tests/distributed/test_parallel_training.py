"""A small Llama under DDP, FSDP2 and tensor parallelism, against the same run in eager."""

import pytest
import torch
import torch.distributed as dist
from helpers import ran_by, verify_traces
from ranks import counting_collectives, names, on_two_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import llama

import sferic

STEPS = 5


def small_llama():
    torch.manual_seed(0)
    return llama(32, 2, vocabulary=64).train()


def device_mesh():
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (2,))


def jit_blocks(model):
    blocks = model.model.layers
    for position, block in enumerate(blocks):
        blocks[position] = sferic.jit(block, strict=True)
    return list(blocks)


def loss_of(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def train(model, seed, lengths=(8,) * STEPS, accumulates=False):
    """The losses, the whole weights at the end, and the number of collectives."""
    torch.manual_seed(seed)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), []
    with counting_collectives() as count:
        for length in lengths:
            if accumulates:
                with model.no_sync():
                    loss_of(model, torch.randint(64, (2, length))).backward()
            loss = loss_of(model, torch.randint(64, (2, length)))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    weights = {name: getattr(p, "full_tensor", p.detach)() for name, p in model.named_parameters()}
    return losses, weights, count


def assert_same_run(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    untrained = small_llama().lm_head.weight
    assert not torch.allclose(
        next(w for name, w in got[1].items() if "lm_head" in name), untrained, atol=1e-3
    )


def assert_compiled(jitted, compiles=1):
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == compiles
    assert ran_by(jitted, "c") and ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("accumulates", [False, True])
@on_two_ranks
def test_ddp(rank, accumulates):
    jitted = sferic.jit(small_llama(), strict=True)
    got = train(DistributedDataParallel(jitted), rank, accumulates=accumulates)
    assert_same_run(got, train(DistributedDataParallel(small_llama()), rank, accumulates=accumulates))
    assert_compiled(jitted)


@on_two_ranks
def test_only_one_rank_compiles_again_under_ddp(rank):
    jitted, lengths = sferic.jit(small_llama(), strict=True), (8, 8, 8 + 4 * rank, 8, 8)
    got = train(DistributedDataParallel(jitted), rank, lengths)
    assert_same_run(got, train(DistributedDataParallel(small_llama()), rank, lengths))
    assert_compiled(jitted, compiles=1 + rank)


@on_two_ranks
def test_ddp_sends_one_blocks_gradients_before_the_next_blocks_backward(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model, events = small_llama(), []
    first, second = jit_blocks(model)
    late_weight = second.mlp.up_proj.weight

    def send(state, bucket):
        events.extend("second block sent" for p in bucket.parameters() if p is late_weight)
        return allreduce_hook(None, bucket)

    ddp = DistributedDataParallel(model, bucket_cap_mb=0.001)
    ddp.register_comm_hook(None, send)
    first.mlp.up_proj.weight.register_hook(lambda gradient: events.append("first block done"))
    train(ddp, rank, (8, 8))  # DDP sorts its buckets after the first step
    assert events[-2:] == ["second block sent", "first block done"]


@on_two_ranks
def test_ddp_sends_a_whole_models_gradients_while_its_backward_trace_runs(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    class CountingProducts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is torch.ops.aten.mm.default
            return op(*args, **kwargs or {})

    def run(wrap):
        """The gradients, and for each bucket its parameters and the products that ran before it was sent."""
        torch.manual_seed(0)
        model, sent = llama(256, 2, vocabulary=1024).train(), []
        name_of = {p: name for name, p in model.named_parameters()}

        def send(state, bucket):
            sent.append(([name_of[p] for p in bucket.parameters()], products.count))
            return allreduce_hook(None, bucket)

        ddp = DistributedDataParallel(wrap(model), bucket_cap_mb=1)
        ddp.register_comm_hook(None, send)
        torch.manual_seed(rank)
        for _ in range(2):  # DDP sorts its buckets by the order of the first step
            loss = loss_of(ddp, torch.randint(1024, (2, 8)))
            sent.clear()
            with CountingProducts() as products:
                loss.backward()
        return [p.grad for p in model.parameters()], *zip(*sent)

    gradients, buckets, products = run(lambda model: sferic.jit(model, executors=["torch"], strict=True))
    eagers_gradients, eagers_buckets, eagers_products = run(lambda model: model)
    torch.testing.assert_close(gradients, eagers_gradients)
    assert buckets == eagers_buckets and len(set(products)) > 4
    assert all(abs(ours - eagers) <= 2 for ours, eagers in zip(products, eagers_products)), (
        products,
        eagers_products,
    )


@pytest.mark.parametrize("jits_first", [True, False])
@on_two_ranks
def test_fsdp(rank, jits_first):
    from torch.distributed.fsdp import fully_shard

    def sharded(is_jitted):
        model, mesh = small_llama(), device_mesh()
        if is_jitted and jits_first:
            jit_blocks(model)
        for block in model.model.layers:
            fully_shard(block, mesh=mesh)
        if is_jitted and not jits_first:
            jit_blocks(model)
        return fully_shard(model, mesh=mesh)

    model = sharded(True)
    assert_same_run(train(model, rank), train(sharded(False), rank))
    for block in model.model.layers:
        assert_compiled(block)


def tensor_parallel_llama():
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(small_llama(), device_mesh(), plan)


@on_two_ranks
def test_tensor_parallel(rank):
    jitted = sferic.jit(tensor_parallel_llama(), strict=True)
    assert_same_run(train(jitted, 0), train(tensor_parallel_llama(), 0))
    assert_compiled(jitted)
    forward = names(sferic.last_traces(jitted)[-1])
    assert (forward.count("all_reduce"), forward.count("wait_tensor")) == (5, 6)
    assert "all_reduce" in names(sferic.last_backward_traces(jitted)[-1])


@on_two_ranks
def test_only_one_rank_compiles_again_in_tensor_parallel(rank):
    def run(model, blocks):
        train(model, 0, (8, 8))
        for block in blocks if rank else ():
            block.eval()  # changes nothing but a guard
        return train(model, 1, (8, 8, 8))

    model = tensor_parallel_llama()
    blocks = jit_blocks(model)
    assert_same_run(run(model, blocks), run(tensor_parallel_llama(), []))
    assert_compiled(blocks[1], compiles=1 + rank)


@on_two_ranks
def test_wrappers_inside_a_trace_say_what_to_jit(rank):
    from torch.distributed.fsdp import fully_shard

    x, inner = torch.ones(2, 4), fully_shard(torch.nn.Linear(4, 4), mesh=device_mesh())
    with pytest.raises(sferic.UnsupportedError, match="jit each sharded module"):
        sferic.jit(torch.nn.Sequential(inner), strict=True)(x)
    with pytest.raises(sferic.UnsupportedError, match="jit the module that it wraps"):
        sferic.jit(DistributedDataParallel(torch.nn.Linear(4, 4)), strict=True)(x)
    dist.barrier()
