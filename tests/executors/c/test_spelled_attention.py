"""Attention that is spelled out as a product, a softmax and a product runs in the C template."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import C_COMPILERS, assert_same, check, need, ran_by, verify_traces
from torch import nn

import sferic
from sferic.executors.c import CExecutor, attention

FLOAT, BFLOAT = {"rtol": 1e-5, "atol": 2e-5}, {"rtol": 1.6e-2, "atol": 1.6e-2}
LEAST = torch.finfo(torch.float32).min
HEADS = 4


@pytest.fixture(autouse=True)
def always_chosen(monkeypatch):
    monkeypatch.setattr(attention, "is_worth_it", lambda bound, problem: True)


def distance(scores):
    return torch.arange(scores.shape[-2])[:, None] - torch.arange(scores.shape[-1])


def causal(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).tril()


# Each takes the scores, a tensor of their shape but for the heads, and a table of numbers.
SCORE_FUNCTIONS = {
    "none": lambda s, given, table: s,
    "scaled": lambda s, given, table: s / math.sqrt(24),
    "added mask": lambda s, given, table: s * 0.2 + given,
    "padding": lambda s, given, table: s + (given[:, :, :1] > 0) * LEAST,
    "boolean mask": lambda s, given, table: s.masked_fill(given > 1, -math.inf),
    "lower triangle": lambda s, given, table: torch.where(causal(s), s / 5, torch.full([], LEAST)),
    "window": lambda s, given, table: s.masked_fill(distance(s).abs() > 10, -math.inf),
    "window for each head": lambda s, given, table: (s * s).masked_fill(
        distance(s).abs() > torch.arange(HEADS)[:, None, None] * 60, -math.inf
    ),
    "soft cap": lambda s, given, table: ((s / 5).tanh() * 5).masked_fill(distance(s) < 0, -math.inf),
    "alibi": lambda s, given, table: s - distance(s).abs() * table[:HEADS, None, None].abs(),
    "relative bias": lambda s, given, table: s + table[distance(s).clamp(-8, 8) + 8],
    "by its own value": lambda s, given, table: torch.where((s > 0) | (distance(s) == 0), s, -math.inf),
    "logarithm": lambda s, given, table: s.abs().log() + given,
    "in place": lambda s, given, table: s.mul_(0.3).add_(given),
}


def attend(q, k, v, modify=lambda s: s):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = F.softmax(modify(q @ k.mT), -1, dtype=torch.float32).to(q.dtype)
    return F.dropout(weights, 0.0) @ v


def operands(queries, keys, dtype=torch.float32, batch=2):
    shapes = [(batch, length, HEADS, width) for length, width in ((queries, 24), (keys, 24), (keys, 40))]
    return [(torch.randn(shape) * 0.7).to(dtype) for shape in shapes]


def holes_of(jitted):
    (line,) = (b for b in sferic.last_traces(jitted)[-1].bound_symbols if b.sym.name == "c_attention")
    return line.sym.fn.source


def assert_fused(jitted, count=1):
    names = [bound.sym.name for bound in sferic.last_traces(jitted)[-1].bound_symbols]
    assert names.count("c_attention") == count
    assert not [name for name in names if "softmax" in name or "matmul" in name or "bmm" in name]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_score_functions(name, dynamic):
    def fn(q, k, v, given, table):
        return attend(q, k, v, lambda s: SCORE_FUNCTIONS[name](s, given, table))

    jitted = sferic.jit(fn, strict=True, dynamic=dynamic)
    for queries, keys in [(9, 11), (300, 413), (70, 97)] if dynamic else [(133, 210)] * 2:
        args = *operands(queries, keys), torch.randn(2, 1, queries, keys), torch.randn(17)
        assert_same(jitted(*args), fn(*args), **FLOAT)
    assert sferic.stats(jitted).compiles == 1
    assert_fused(jitted)
    verify_traces(jitted)


@pytest.mark.parametrize("compiler", C_COMPILERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, FLOAT), (torch.bfloat16, BFLOAT)])
def test_each_compiler_and_dtype(monkeypatch, compiler, dtype, tolerance):
    def fn(q, k, v, bias, mask):
        return attend(q, k, v, lambda s: (s / 4 + bias).masked_fill(mask, -math.inf))

    need(compiler.split()[0])
    monkeypatch.setenv("CC", compiler)
    for queries, keys in ((1, 1), (1, 50), (30, 1), (197, 197)):
        mask = distance(torch.empty(queries, keys)).abs() > 33
        args = *operands(queries, keys, dtype), torch.randn(HEADS, queries, keys).to(dtype), mask
        assert_fused(check(fn, lambda args=args: args, [CExecutor()], **tolerance))


@pytest.mark.parametrize("is_exact", [True, False])
def test_scores_in_float32_for_values_in_bfloat16(is_exact):
    def fn(q, k, v):
        q, k = (x.float() if is_exact else x.float() * 1.001 for x in (q, k))
        return (q @ k.mT).softmax(-1).to(v.dtype) @ v

    jitted = check(fn, lambda: [*torch.randn(3, 2, 70, 16).bfloat16()], **BFLOAT)
    assert (ran_by(jitted, "c") == ["c_attention"]) is is_exact


def grouped(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k[:, :, :2], v[:, :, :2]))
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(len(x), HEADS, *x.shape[2:]) for x in (k, v))
    return (q @ k.mT * torch.arange(HEADS)[:, None, None]).softmax(-1) @ v


def stacked(q, k, v):
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    scores = torch.baddbmm(k[:, None, :, 0], q, k.mT, beta=2, alpha=0.3)
    return torch.bmm(scores.unflatten(0, (-1, HEADS)).softmax(3).flatten(0, 1), v)


SPELLINGS = {
    "einsum": lambda q, k, v: torch.einsum(
        "bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1), v
    ),
    "one matrix": lambda q, k, v: (q[0, :, 0] @ k[0, :, 1].T).softmax(1) @ v[1, :, 2],
    "grouped heads": grouped,
    "stacked heads": stacked,
    "keys by columns": lambda q, k, v: (
        (q[:, :, 0] @ (k[:, :, 0].mT.contiguous() * 2)).softmax(-1) @ v[:, :, 0]
    ),
    "torch's own": lambda q, k, v: F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, dynamic):
    fn, jitted = SPELLINGS[name], sferic.jit(SPELLINGS[name], strict=True)
    for queries, keys in [(9, 11), (300, 413)] if dynamic else [(70, 101)] * 2:
        args = operands(queries, keys)
        for x in args * dynamic:
            sferic.mark_dynamic(x, 1)
        assert_same(jitted(*args), fn(*args), **FLOAT)
    assert sferic.stats(jitted).compiles == 1
    assert_fused(jitted)
    verify_traces(jitted)


@torch.no_grad()
def test_torchs_module_whose_weights_are_dropped():
    module = nn.MultiheadAttention(32, HEADS)
    jitted = check(
        lambda x, m: module(x, x, x, attn_mask=m)[0], lambda: (torch.randn(30, 2, 32), torch.randn(30, 30))
    )
    assert_fused(jitted)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.ops.aten._safe_softmax])
def test_a_query_that_sees_no_key(softmax):
    def fn(q, k, v):
        return softmax((q @ k.mT).masked_fill(distance(q @ k.mT) < 70, -math.inf), -1) @ v

    jitted = check(fn, lambda: [*torch.randn(3, 2, 150, 8)], **FLOAT)
    blind = jitted(*torch.randn(3, 2, 150, 8))[:, :70]
    assert blind.isnan().all() if softmax is torch.softmax else not blind.any()
    assert_fused(jitted)


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("name", ["window", "padding"])
def test_nan_behind_a_mask(name, spoiled):
    def fn(q, k, v, given):
        return attend(q, k, v, lambda s: SCORE_FUNCTIONS[name](s, given, None))

    args = *operands(300, 300), (torch.arange(300.0) - 100).expand(2, 1, 1, 300)
    args[spoiled][0, 250, 1, 3] = math.nan
    assert_fused(check(fn, lambda: args, **FLOAT))


def test_masks_from_indices_reach_no_memory_and_hide_blocks():
    def fn(q, k, v):
        for _ in range(2):  # which share their mask
            q = attend(q, k, v[..., :24], lambda s: SCORE_FUNCTIONS["soft cap"](s, None, None)).transpose(
                1, 2
            )
        return q

    jitted = check(fn, lambda: operands(100, 100), **FLOAT)
    assert ran_by(jitted, "c") + ran_by(jitted, "torch") == ["c_attention"] * 2
    lines = sferic.last_traces(jitted)[-1].bound_symbols
    assert all("int probe(" in line.sym.fn.source for line in lines if line.sym.name == "c_attention")


def test_as_many_keys_and_queries_as_the_data_says():
    def fn(q, k, rows, columns):
        return (q[rows] @ k[columns].T).softmax(-1) @ k[columns]

    jitted, args = sferic.jit(fn, strict=True), torch.randn(2, 150, 8)
    for queries, keys in ((20, 30), (150, 149), (0, 9), (9, 0), (1, 1)):
        masks = torch.arange(150) < queries, torch.arange(150) < keys
        assert_same(jitted(*args, *masks), fn(*args, *masks), **FLOAT)
        assert not queries * keys or "c_attention" in ran_by(jitted, "c")


def test_a_bad_index_raises():
    def fn(q, k, v, table, shift):
        return attend(
            q, k, v, lambda s: (s + table[distance(s) + shift]).masked_fill(distance(s) < 0, -math.inf)
        )

    args = *operands(200, 200), torch.randn(399)
    jitted = check(fn, lambda: (*args, torch.tensor(199)), **FLOAT)
    assert ran_by(jitted, "c") + ran_by(jitted, "torch") == ["c_attention"]
    for shift in (200, -300):  # the second is bad for hidden keys alone
        with pytest.raises(IndexError):
            jitted(*args, torch.tensor(shift))


def weights_returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def scores_returned(q, k, v):
    scores = q @ k.mT * 2
    return scores.softmax(-1) @ v, scores.amax()


OTHER_THINGS = {
    "weights returned": weights_returned,
    "scores returned": scores_returned,
    "softmax over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "scores transposed": lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
    "scores flipped": lambda q, k, v: (q @ k.mT).flip(0).softmax(-1) @ v,
    "symmetric scores": lambda q, k, v: ((s := q @ k.mT) + s.mT).softmax(-1) @ v,
    "weights transposed": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "weights scaled": lambda q, k, v: ((q @ k.mT).softmax(-1) * q) @ v,
    "weights on the right": lambda q, k, v: v @ (q @ k.mT).softmax(-1),
    "weights twice": lambda q, k, v: (w := (q @ k.mT).softmax(-1)) @ w,
    "scores as values": lambda q, k, v: (s := q @ k.mT).softmax(-1) @ s,
    "weights as integers": lambda q, k, v: (q @ k.mT).softmax(-1).int().float() @ v,
    "dropout": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    "doubles": lambda q, k, v: (q.double() @ k.double().mT).softmax(-1) @ v.double(),
}


@pytest.mark.parametrize("name", OTHER_THINGS)
def test_what_only_looks_like_attention(name):
    jitted = check(OTHER_THINGS[name], lambda: [*torch.randn(3, 2, 16, 16)], **FLOAT)
    assert "c_attention" not in ran_by(jitted, "c")


@pytest.mark.parametrize("functionalize", [True, False])
def test_operands_that_are_overwritten_on_the_way(functionalize):
    def fn(q, k, v):
        scores = q @ k.mT
        k.mul_(2)
        weights = scores.softmax(-1)
        v.add_(1)
        return weights @ v

    jitted, args = sferic.jit(fn, strict=True, functionalize=functionalize), torch.randn(3, 2, 16, 16)
    got, expected = ([x.clone() for x in args] for _ in range(2))
    assert_same((jitted(*got), got), (fn(*expected), expected), **FLOAT)


@pytest.mark.parametrize("budget", [1, 0])
def test_gradients(budget):
    def fn(q, k, v):
        return attend(q, k, v, lambda s: SCORE_FUNCTIONS["soft cap"](s, None, None))

    jitted = sferic.jit(fn, strict=True, activation_memory_budget=budget)
    args, seed = [x.requires_grad_() for x in operands(40, 50)], torch.randn(2, HEADS, 40, 40)
    assert_same(*((out := f(*args), torch.autograd.grad(out, args, seed)) for f in (jitted, fn)), **FLOAT)
    assert ("c_attention" in ran_by(jitted, "c")) is (budget == 0)  # else the weights are saved
    verify_traces(jitted)


@pytest.mark.parametrize("replaced", [F.softmax, torch.matmul])
def test_an_earlier_executor_keeps_what_it_replaces(replaced):
    mine = sferic.OperatorExecutor("mine")
    mine.register_operator("mine", fn=lambda *args, **kwargs: replaced(*args, **kwargs), replaces=replaced)
    jitted = check(attend, lambda: operands(20, 30), [mine, "c"], **FLOAT)
    assert ran_by(jitted, "mine") == ["mine"] * (1 if replaced is F.softmax else 2)
    assert "c_attention" not in ran_by(jitted, "c")


def test_it_can_be_verified_and_explained():
    jitted = sferic.jit(lambda *args: attend(*args, lambda s: s + distance(s) / 9), strict=True, verify=True)
    jitted(*operands(20, 30))
    assert "c_attention" in str(sferic.explain(jitted))
    assert "int modify(" in holes_of(jitted)
