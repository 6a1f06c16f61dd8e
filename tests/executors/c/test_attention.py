"""The C templates for torch's flash attention, forward and backward."""

import ctypes
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import C_COMPILERS, assert_same, check, need, ran_by
from torch.nn.attention import SDPBackend, sdpa_kernel

import sferic
from sferic.executors.c import CExecutor, attention, attention_launcher
from sferic.executors.c.compiler import find_compiler, header
from sferic.executors.kernels.cache import cache_folder

aten = torch.ops.aten
flash = aten._scaled_dot_product_flash_attention_for_cpu

TOLERANCES = {torch.float32: {"rtol": 1e-5, "atol": 2e-5}, torch.bfloat16: {"rtol": 1.6e-2, "atol": 1.6e-2}}
FLOAT = TOLERANCES[torch.float32]


@pytest.fixture
def always_chosen(monkeypatch):
    monkeypatch.setattr(attention, "is_worth_it", lambda bound, problem: True)


@pytest.fixture(params=C_COMPILERS)
def each_compiler(request, monkeypatch, always_chosen):
    need(request.param.split()[0])
    monkeypatch.setenv("CC", request.param)
    return [CExecutor()]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


pytestmark = pytest.mark.usefixtures("always_chosen")


def heads(batch, count, length, width, dtype=torch.float32):
    """As a model has them: a slice of a wider projection."""
    return torch.randn(batch, length, count, width + 3).to(dtype)[..., 1:-2].transpose(1, 2)


def window(queries, keys, reach):
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    return (distance >= 0) & (distance < reach)


def bias_of(visible, hidden=-math.inf):
    return torch.randn(visible.shape).masked_fill(~visible, hidden)


MASKS = {
    "none": lambda queries, keys: None,
    "scattered": lambda queries, keys: torch.rand(2, 1, queries, keys) > 0.3,
    "padding": lambda queries, keys: (
        torch.arange(keys) < torch.tensor([keys // 3, keys])[:, None, None, None]
    ),
    "window": lambda queries, keys: window(queries, keys, 21),
    "least float": lambda queries, keys: bias_of(window(queries, keys, 90), torch.finfo(torch.bfloat16).min),
    "for each head": lambda queries, keys: torch.randn(1, 4, keys, queries).mT,
    "window for each head": lambda queries, keys: torch.stack(
        [window(queries, keys, reach) for reach in (5, 300, 9, 100, 300, 5, 100, 9)]
    ).unflatten(0, (2, 4)),
    "for each query": lambda queries, keys: torch.rand(queries, 1) > 0.3,
}


def with_gradients(fn, inputs, seed, *args, **kwargs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = fn(*inputs, *args, **kwargs)
    return out.detach(), *torch.autograd.grad(out, inputs, seed)


def assert_ran(jitted):
    assert "c_attention" in ran_by(jitted, "c")
    assert "c_attention_backward" in ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", MASKS)
def test_any_size_forward_and_backward(each_compiler, dtype, kind):
    rng = random.Random(kind)
    for queries in (
        rng.choice([1, 3]),
        rng.choice([5, 17, 33]),
        rng.choice([64, 113]),
        rng.choice([197, 300]),
    ):
        keys, width = rng.choice([1, 7, 96, 97, 197, 301]), rng.choice([1, 8, 32, 45, 64, 80, 128])
        shared = rng.choice([1, 2, 4])
        inputs = [heads(2, n, length, width, dtype) for n, length in ((4, queries), *[(shared, keys)] * 2)]
        mask, seed = MASKS[kind](queries, keys), heads(2, 4, queries, width, dtype) / queries**0.5
        options = {
            "enable_gqa": True,
            "scale": rng.choice([None, 0.1]),
            "is_causal": kind == "none" and keys > 7,
        }
        if mask is not None and mask.is_floating_point():
            mask = mask.to(dtype)
        jitted = sferic.jit(F.scaled_dot_product_attention, executors=each_compiler, strict=True)
        got = with_gradients(jitted, inputs, seed, mask, **options)
        exact = with_gradients(
            F.scaled_dot_product_attention,
            [x.double() for x in inputs],
            seed.double(),
            mask.double() if mask is not None and mask.is_floating_point() else mask,
            **options,
        )
        for a, b in zip(got, exact, strict=True):
            size = max(1, b.abs().max().item())
            torch.testing.assert_close(a / size, b.to(dtype) / size, **TOLERANCES[dtype])
        assert_ran(jitted)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 1, 16), (1, 700, 64), (4, 9, 45), (2, 300, 520)])
def test_a_few_queries(each_compiler, dtype, queries, keys, width):
    def fn(q, k, v, mask):
        options = [{}, {"is_causal": True, "scale": 0.03}, {"attn_mask": mask}]
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **own) for own in options]

    def make_args():
        mask = torch.rand(2, 1, queries, keys) > 0.3
        mask[1, 0, 0] = False  # a query that sees no key
        return *(
            heads(2, n, length, width, dtype) for n, length in ((6, queries), (3, keys), (3, keys))
        ), mask

    assert ran_by(check(fn, make_args, each_compiler, **TOLERANCES[dtype]), "c").count("c_attention") == 3


@pytest.mark.parametrize("queries", [2, 150])
def test_both_results_of_the_operator(each_compiler, queries):
    def fn(q, k, v, mask):
        return flash(q, k, v, is_causal=True, attn_mask=mask), flash(q, k, v, scale=-0.2)

    def make_args():
        mask = bias_of(window(queries, 120, 9))
        mask[1] = -math.inf
        return heads(2, 2, queries, 24), heads(2, 2, 120, 24), heads(2, 2, 120, 24), mask

    assert ran_by(check(fn, make_args, each_compiler, **FLOAT), "c") == ["c_attention"] * 2


def test_a_mask_of_floats_for_bfloat16():
    for queries in (1, 40):
        args = *(heads(1, 2, n, 16, torch.bfloat16) for n in (queries, 50, 50)), torch.randn(queries, 50)
        jitted = check(F.scaled_dot_product_attention, lambda args=args: args, **TOLERANCES[torch.bfloat16])
        assert ran_by(jitted, "c") == ["c_attention"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", ["query", "key", "value", "mask"])
def test_a_mask_does_not_hide_what_is_not_finite(each_compiler, spoiled, value):
    inputs = {name: heads(1, 2, 300, 16) for name in ("query", "key", "value")}
    mask = bias_of(window(300, 300, 20))[None, None]
    mask[:, :, 70] = -math.inf
    (inputs | {"mask": mask})[spoiled][:, -1, 250, 3] = value
    jitted = sferic.jit(F.scaled_dot_product_attention, executors=each_compiler, strict=True)
    seed = torch.randn(1, 2, 300, 16)
    got = with_gradients(jitted, inputs.values(), seed, mask)
    # For an infinite score, the gradients of torch's flash kernel depend on the number of keys.
    with sdpa_kernel(SDPBackend.MATH if spoiled == "mask" else SDPBackend.FLASH_ATTENTION):
        expected = with_gradients(F.scaled_dot_product_attention, inputs.values(), seed, mask)
    torch.testing.assert_close(got, expected, equal_nan=True, **FLOAT)
    assert not got[0].isfinite().all()
    assert_ran(jitted)


def test_keys_past_the_diagonal_are_not_read():
    q, k, v = (heads(1, 1, n, 16) for n in (100, 500, 500))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    v[:, :, 101:] = math.nan
    jitted = sferic.jit(F.scaled_dot_product_attention, strict=True)
    torch.testing.assert_close(jitted(q, k, v, is_causal=True), expected, **FLOAT)


def by_hand(q, k, v, mask):
    hidden = ~window(q.shape[2], k.shape[2], 64) if mask is None else ~mask
    return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v


LONG = 1000
SPARSE = {  # with the share of the scores that may be computed
    "causal": (lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True), 0.55),
    "window": (F.scaled_dot_product_attention, 0.15),
    "least float": (
        lambda q, k, v, mask: F.scaled_dot_product_attention(
            q, k, v, ~mask.new_ones(LONG, LONG).tril() * -3e38
        ),
        0.55,
    ),
    "given by hand": (by_hand, 0.15),
    "indices by hand": (lambda q, k, v, mask: by_hand(q, k, v, None), 0.15),
}


@pytest.mark.parametrize("name", SPARSE)
def test_hidden_blocks_are_skipped(monkeypatch, threads, name):
    opening = "ROUTINE void multiply(const Product *p) {"
    counting = f"i64 counted;\n{opening} counted += p->rows * p->lanes * p->terms;"
    monkeypatch.setattr(attention_launcher, "header", lambda file: header(file).replace(opening, counting))
    threads(1)
    (fn, share), mask = SPARSE[name], window(LONG, LONG, 64)
    jitted = check(fn, lambda: (*torch.randn(3, 1, 2, LONG, 16), mask), [CExecutor()], **FLOAT)
    (line,) = (b for b in sferic.last_traces(jitted)[-1].bound_symbols if b.sym.name == "c_attention")
    counted = ctypes.c_int64.in_dll(
        find_compiler().load(line.sym.fn.sources[0], cache_folder("c")), "counted"
    )
    counted.value = 0
    jitted(*torch.randn(3, 1, 2, LONG, 16), mask)
    assert 0 < counted.value <= share * 2 * 2 * LONG * LONG * 16


def test_one_compilation_for_all_lengths():
    def fn(q, k, v):
        mask = window(q.shape[2], k.shape[2], 50)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).tanh()

    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for batch, queries, keys in ((3, 9, 11), (2, 2, 5), (2, 700, 650), (5, 65, 97)):
        inputs = [torch.randn(batch, n, length, 16) for n, length in ((8, queries), (4, keys), (4, keys))]
        seed = torch.randn(batch, 8, queries, 16)
        assert_same(*(with_gradients(f, inputs, seed) for f in (jitted, fn)), **FLOAT)
    assert sferic.stats(jitted).compiles == 1
    assert_ran(jitted)


def test_one_tensor_for_all_three_and_a_gradient_that_is_broadcast():
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).sum()

    jitted, x = sferic.jit(fn, strict=True), torch.randn(1, 2, 70, 20)
    assert_same(*(with_gradients(f, [x], torch.tensor(0.1)) for f in (jitted, fn)), **FLOAT)
    assert_ran(jitted)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", ["none", "window", "least float"])
def test_threads_change_no_bit(threads, dtype, kind):
    inputs, seed = [heads(2, n, 333, 32, dtype) for n in (4, 2, 2)], heads(2, 4, 333, 32, dtype)
    jitted, mask, results = sferic.jit(F.scaled_dot_product_attention, strict=True), MASKS[kind](333, 333), []
    for count in (1, 2, 3, 40):
        threads(count)
        results.append(with_gradients(jitted, inputs, seed, mask, is_causal=mask is None, enable_gqa=True))
        assert_same(results[-1], results[0], rtol=0, atol=0)
    assert_ran(jitted)


def test_a_cache_that_is_written_first():
    def fn(q, new, cache):
        cache[:, :, -20:] = new
        out = F.scaled_dot_product_attention(q, cache, cache)
        cache.mul_(2)
        return out

    jitted = check(fn, lambda: [torch.randn(1, 2, n, 16) for n in (20, 20, 130)], **FLOAT)
    assert "c_attention" in ran_by(jitted, "c")


def test_other_dtypes_stay_with_torch():
    for dtype in (torch.float64, torch.float16):
        jitted = check(F.scaled_dot_product_attention, lambda d=dtype: [*torch.randn(3, 1, 2, 9, 8, dtype=d)])
        assert not ran_by(jitted, "c")


@pytest.mark.parametrize("kernels", [True, False])
def test_an_export_ships_the_templates(tmp_path, kernels):
    def fn(x):
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        x = (x @ x.mT / 4).masked_fill(x[..., 0, None] > x[..., None, :, 0], -math.inf).softmax(-1) @ x
        return F.scaled_dot_product_attention(x[:, :, -1:], x, x)

    x = torch.randn(2, 3, 20, 16)
    sferic.mark_dynamic(x, 2)
    sferic.export(fn, (x,), tmp_path / "model")
    shipped = {path.name for path in tmp_path.rglob("attention_*.c")}
    assert shipped == {"attention_forward_float32.c", "attention_rows_float32.c"}
    loaded = sferic.load(tmp_path / "model", kernels=kernels)
    assert loaded.uses_kernels is kernels
    for length in (20, 250):
        x = torch.randn(2, 3, length, 16)
        torch.testing.assert_close(loaded(x), fn(x), **FLOAT)
