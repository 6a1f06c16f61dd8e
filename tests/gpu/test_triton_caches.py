"""Attention with a few queries also computes them, and writes the new rows of its cache."""

import collections
import math
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by, verify_traces

import sferic

pytest.importorskip("triton")
import gpu_report
from triton.runtime.interpreter import InterpreterBuilder

from sferic.executors.triton import blocks
from sferic.ir.control import reads_a_size

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: {"rtol": 1e-5, "atol": 2e-5}, torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2}}
FLOAT = TOLERANCES[torch.float32]
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="watches the interpreter")


@pytest.fixture(autouse=True)
def short_caches_are_split(monkeypatch):
    monkeypatch.setattr(blocks, "splits_of_keys", lambda matrices, keys: 2)
    monkeypatch.setattr(
        blocks, "for_interpreter", lambda on_gpu, lengths: on_gpu._replace(rows=256, columns=16)
    )


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


ROTATIONS = {
    "halves": halves,
    "pairs": lambda x, cos, sin: x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin,
    "a part": lambda x, cos, sin: torch.cat((halves(x[..., :4], cos[:, :4], sin[:, :4]), x[..., 4:]), -1),
    "normed": lambda x, cos, sin: halves(F.rms_norm(x, x.shape[-1:], eps=1e-3), cos, sin),
    "none": lambda x, cos, sin: x,
}


def put(cache, places, start, new):
    cache[:, :, places] = new


WRITES = {
    "index_copy_": lambda cache, places, start, new: cache.index_copy_(2, places, new),
    "scatter_": lambda cache, places, start, new: cache.scatter_(2, places[:, None].expand(new.shape), new),
    "index_put_": put,
    "slice": lambda cache, places, start, new: cache[:, :, start : start + new.shape[2]].copy_(new),
}


def repeated(x, group):
    return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def by_hand(q, k, v, seen, group):
    scores = torch.where(seen, q @ repeated(k, group).mT * 0.3, -math.inf)
    return F.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ repeated(v, group)


ATTENTIONS = {
    "enable_gqa": lambda q, k, v, seen, group: F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True),
    "repeat_kv": lambda q, k, v, seen, group: F.scaled_dot_product_attention(
        q, repeated(k, group), repeated(v, group), seen
    ),
    "by hand": by_hand,
}
CACHES = {
    "two": lambda shape: torch.randn(shape),
    "positions first": lambda shape: torch.randn(shape).transpose(2, 3).contiguous().transpose(2, 3),
}


class Step(NamedTuple):
    rotation: str = "halves"
    write: str = "index_copy_"
    attention: str = "enable_gqa"
    cache: str = "two"
    batch: int = 1
    heads: int = 2
    group: int = 2
    tokens: int = 1
    width: int = 16
    dtype: torch.dtype = torch.float32

    def run(self, q, k, v, keys, values, cos, sin, places, seen, start):
        q, k = (ROTATIONS[self.rotation](x.transpose(1, 2), cos, sin) for x in (q, k))
        WRITES[self.write](keys, places, start, k)
        WRITES[self.write](values, places, start, v.transpose(1, 2))
        return ATTENTIONS[self.attention](q, keys, values, seen, self.group)

    def arguments(self, start=15, length=40, device=DEVICE):
        q, k, v = (
            torch.randn(self.batch, self.tokens, self.heads * n, self.width) for n in (self.group, 1, 1)
        )
        keys, values = CACHES[self.cache]((2, self.batch, self.heads, length, self.width))
        floats = q, k, v, keys, values, *torch.rand(2, self.tokens, self.width)
        places = torch.arange(start, start + self.tokens)
        others = places, torch.arange(length) <= places[:, None]
        return [
            *(x.to(device, self.dtype, copy=True) for x in floats),
            *(x.to(device) for x in others),
            start,
        ]


def random_step(seed):
    choose = random.Random(seed).choice
    tables = (list(table)[seed % len(table)] for table in (ROTATIONS, WRITES, ATTENTIONS))
    sizes = (1, 1, 2), (1, 2), (1, 3, 4), (1, 1, 3), (8, 16, 24), list(TOLERANCES)
    return Step(*tables, choose(list(CACHES)), *map(choose, sizes))


def compare(jitted, fn, args, **tolerance):
    copies = [x.clone() if torch.is_tensor(x) else x for x in args]
    versions = [x._version for x in args[3:5]]
    assert_same((jitted(*args), args), (fn(*copies), copies), **tolerance)
    assert [x._version - before for x, before in zip(args[3:5], versions)] == [1, 1]


def is_one_kernel(jitted):
    """Besides the one that zeroes the tickets."""
    lines = sferic.last_traces(jitted)[-1].bound_symbols
    working = [
        line.sym.name for line in lines if line.sym.executor and not (line.is_view or reads_a_size(line))
    ]
    return working == ["triton_full", "triton_attention"]


@pytest.mark.parametrize("seed", range(6))
def test_a_step_is_one_kernel(seed):
    step = random_step(seed)
    jitted = sferic.jit(step.run, ["triton"], strict=True)
    for start in 15, 32:
        compare(jitted, step.run, step.arguments(start), **TOLERANCES[step.dtype])
        assert is_one_kernel(jitted), step
    verify_traces(jitted)


@interpreted
@pytest.mark.parametrize("order", [lambda x, count: x, lambda x, count: count - 1 - x])
def test_no_program_touches_a_row_that_another_stores(order, monkeypatch):
    stores, loads = collections.defaultdict(set), collections.defaultdict(set)

    def watch(name, programs, mask_at):
        access = getattr(InterpreterBuilder, name)

        def watched(builder, pointers, *rest):
            for address in pointers.data[rest[mask_at].data.astype(bool)].tolist():
                programs[address].add(builder.grid_idx)
            return access(builder, pointers, *rest)

        monkeypatch.setattr(InterpreterBuilder, name, watched)

    def in_order(builder, x, y, z):
        builder.grid_idx = order(x, builder.grid_dim[0]), y, z

    watch("create_masked_store", stores, 1)
    watch("create_masked_load", loads, 0)
    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", in_order)
    step = Step(tokens=3, attention="repeat_kv")
    jitted, args = sferic.jit(step.run, ["triton"], strict=True), step.arguments()
    compare(jitted, step.run, args, **FLOAT)
    assert is_one_kernel(jitted)
    for cache in args[3:5]:
        new = [address for address in stores if 0 <= address - cache.data_ptr() < cache.nbytes]
        assert len(new) == cache[:, :, :3].numel()
        assert all(len(stores[address]) == 1 and stores[address] == loads[address] for address in new)


@interpreted
def test_each_block_size(monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    step = Step(heads=1, width=128, dtype=torch.bfloat16)
    jitted = sferic.jit(step.run, ["triton"], strict=True)
    jitted(*step.arguments(0, 150))
    (launcher,) = (line.sym.fn for line in sferic.last_traces(jitted)[-1].bound_symbols if line.writes)
    assert len({chosen.columns for chosen in launcher.functions[0].candidates}) > 1
    for chosen in launcher.functions[0].candidates:
        launcher.namespace["run0"].use(chosen)
        compare(jitted, step.run, step.arguments(100, 150), **TOLERANCES[step.dtype])


@pytest.mark.parametrize("write", ["index_copy_", "slice"])
def test_symbolic_lengths_batches_and_positions(write):
    step = Step(write=write, attention="repeat_kv", heads=1)
    jitted = sferic.jit(step.run, ["triton"], strict=True)
    for batch, start, length in (2, 3, 9), (3, 9, 10), (2, 117, 120):
        compare(jitted, step.run, step._replace(batch=batch).arguments(start, length), **FLOAT)
        assert is_one_kernel(jitted)
    assert sferic.stats(jitted).compiles == 2


@interpreted
@pytest.mark.parametrize("place", [-1, 40])
def test_a_bad_position_raises_and_writes_nothing(place):
    jitted, args = sferic.jit(Step().run, ["triton"], strict=True), Step().arguments()
    jitted(*args)
    before = [cache.clone() for cache in args[3:5]]
    args[7].fill_(place)
    with pytest.raises(IndexError):
        jitted(*args)
    assert is_one_kernel(jitted) and all(map(torch.equal, before, args[3:5]))


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def in_one_tensor(q, new, cache, place):
    cache[0].index_copy_(2, place, new * 2)
    cache[1].index_copy_(2, place, new * 3)
    return attend(q, *cache)


def keys_that_are_values(q, new, cache, place):
    keys = cache[0].index_copy_(2, place, new * 2)
    return attend(q, keys, keys)


def only_a_prefix(q, new, cache, place):
    cache[0].index_copy_(2, place, new * 2)
    return attend(q, *cache[..., :25, :])


def from_another_head(q, new, cache, place):
    cache[0, :, 1:].index_copy_(2, place, new[:, 1:] * 2)
    return attend(q, *cache)


def a_later_window(q, new, cache, place):
    cache[0].index_copy_(2, place, new * 2)
    return attend(q, *cache[..., 7:, :])


def read_in_between(q, new, cache, place):
    cache[0].index_copy_(2, place, new * 2)
    return cache[0].median(), attend(q, *cache)


def from_the_cache_itself(q, new, cache, place):
    cache[0].index_copy_(2, place, new * 2)
    return attend(q + cache[0, :, :, 20:21].flip(1), *cache)


def with_a_moving_position(q, new, cache, place):
    cache[0].index_copy_(2, place, new * 2)
    place.add_(1)
    return attend(q, *cache)


def with_a_returned_query(q, new, cache, place):
    cache[0].index_copy_(2, place, new * 2)
    return (q := q * 2), attend(q, *cache)


def added_to(q, new, cache, place):
    cache[0].index_add_(2, place, new)
    return attend(q, *cache)


@pytest.mark.parametrize(
    ("fn", "writes"),
    [
        *((fn, True) for fn in (in_one_tensor, keys_that_are_values, only_a_prefix, with_a_returned_query)),
        *((fn, False) for fn in (from_another_head, a_later_window, read_in_between, added_to)),
        *((fn, False) for fn in (from_the_cache_itself, with_a_moving_position)),
    ],
)
def test_only_writes_that_can_wait_for_attention_join_it(fn, writes):
    def arguments():
        floats = (torch.randn(shape, device=DEVICE) for shape in [*[(1, 2, 1, 8)] * 2, (2, 1, 2, 40, 8)])
        return *floats, torch.randint(16, 32, (1,), device=DEVICE)

    lines = sferic.last_traces(check(fn, arguments, ["triton"], calls=2, **FLOAT))[-1].bound_symbols
    (attention,) = (line for line in lines if line.sym.name == "triton_attention")
    assert bool(attention.writes) == writes


def test_gradients_of_the_queries():
    step, results = Step(attention="by hand"), []
    args = step.arguments()
    args[0].requires_grad_()
    for fn in sferic.jit(step.run, ["triton"], strict=True), step.run:
        caches = [cache.clone() for cache in args[3:5]]
        out = fn(*args[:3], *caches, *args[5:])
        results.append((out, caches, torch.autograd.grad(out.square().sum(), args[0])))
    assert_same(*results, **FLOAT)


@pytest.mark.parametrize("options", [{"verify": True}, {"functionalize": False}])
def test_options_that_keep_the_writes_apart(options):
    jitted = sferic.jit(Step().run, ["triton"], strict=True, **options)
    compare(jitted, Step().run, Step().arguments(), **FLOAT)
    assert "triton_attention" in ran_by(jitted, "triton") and not is_one_kernel(jitted)


@interpreted
def test_a_lost_contest_gives_the_writes_back(monkeypatch):
    from sferic.executors.triton import TritonExecutor, contests, executor

    class Timed(TritonExecutor):
        def gpu_of(self, kernel):
            return 0

        def load(self, functions, gpu):
            return [executor._interpreted(collections.namedtuple("Fine", "errors")([]), f) for f in functions]

    def lose(line, gpu):
        """Both sides run, on tensors of their own."""
        examples = [{p: contests._example(p).fill_(1) for p in line.operands} for _ in range(2)]
        for lines, values in zip(([line], line.subsymbols), examples):
            values[line.operands[-1]].zero_()  # the tickets
            contests._run(lines, values)
        assert_same(*([*values.values()] for values in examples))
        lost.append(line.writes)
        return b"torch"

    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    monkeypatch.setattr(contests, "winner", lose)
    jitted, lost = sferic.jit(Step().run, [Timed(on_cpu=True)], strict=True), []
    compare(jitted, Step().run, Step().arguments(), **FLOAT)
    assert [*map(len, lost)] == [2] and "triton_attention" not in ran_by(jitted, "triton")


def test_grouped_and_normed_heads_compile_for_a_gpu(monkeypatch):
    """The benchmark's decoder has plain heads, and is compiled for every generation."""
    monkeypatch.undo()
    step = Step("normed", heads=8, group=8, width=128, dtype=torch.bfloat16)
    _, function = gpu_report.functions_of(gpu_report.planned(step.run, step.arguments(9, 8192, "meta")))
    assert function.writes and "ticket" in function.source
    assert not gpu_report.faults(function, 90, gpu_report.inspect(function, 90))
