"""Attention that is spelled out, and so `flex_attention`, is one Triton kernel with eager's results."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import sferic
from sferic.executors.c import attention as c_attention

pytest.importorskip("triton")
import gpu_report

from sferic.executors.triton import blocks

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {
    torch.float32: {"rtol": 1e-5, "atol": 2e-5},
    torch.bfloat16: {"rtol": 1.6e-2, "atol": 1.6e-2},
    torch.float16: {"rtol": 2e-3, "atol": 2e-3},
}
FLOAT = TOLERANCES[torch.float32]


def distance(s):
    return torch.arange(s.shape[-2], device=s.device)[:, None] - torch.arange(s.shape[-1], device=s.device)


def causal(s):
    return (s * 0.2).masked_fill(distance(s) < 0, -math.inf)


def attend(q, k, v, modify=causal):
    return F.softmax(modify(q @ k.mT), -1, dtype=torch.float32).to(q.dtype) @ v


def operands(queries=37, keys=70, widths=(24, 40), dtype=torch.float32, heads=(2, 2), device=DEVICE):
    shapes = (heads[0], queries, widths[0]), (heads[1], keys, widths[0]), (heads[1], keys, widths[1])
    return [(torch.randn(1, *shape) * 0.7).to(device, dtype) for shape in shapes]


def names(jitted):
    return [bound.sym.name for bound in sferic.last_traces(jitted)[-1].bound_symbols]


def launcher_of(jitted, name="triton_attention"):
    assert not [n for n in names(jitted) if "softmax" in n or "matmul" in n or "bmm" in n]
    (line,) = (bound for bound in sferic.last_traces(jitted)[-1].bound_symbols if bound.sym.name == name)
    return line.sym.fn


def use(jitted, chosen):
    if DEVICE == "cpu":  # the interpreter would take all keys in one block
        launcher_of(jitted).namespace["run0"].use(chosen)


def compare(fn, *args):
    jitted, tolerance = sferic.jit(fn, ["triton"], strict=True), TOLERANCES[args[0].dtype]
    assert_same(jitted(*args), fn(*args), **tolerance)
    (function,) = launcher_of(jitted).functions
    for chosen in function.candidates:
        use(jitted, chosen)
        args = args[0].flip(-2), *args[1:]
        assert_same(jitted(*args), fn(*args), **tolerance)
    verify_traces(jitted)
    return jitted


# With the number of tests that skip a block.
SCORES = {
    "plain": (lambda s, given, table: s / 5, 0),
    "causal": (lambda s, given, table: causal(s), 1),
    "window": (lambda s, given, table: s.masked_fill(distance(s).abs() > 5, -math.inf), 1),
    "alibi": (lambda s, given, table: s - distance(s).abs() * table[:2, None, None].abs(), 0),
    "soft cap": (lambda s, given, table: causal((s / 5).tanh() * 25), 1),
    "added mask": (lambda s, given, table: s * 0.2 + given, 2),
    "least number": (lambda s, given, table: s.masked_fill(distance(s) < 3, torch.finfo(s.dtype).min), 1),
    "by its own value": (lambda s, given, table: torch.where(s + distance(s) > -9, s, -math.inf), 1),
    "relative bias": (lambda s, given, table: causal(s + table[distance(s).clamp(-8, 8) + 8]), 2),
}


@pytest.mark.parametrize("name", SCORES)
def test_score_functions(name):
    modify, branches = SCORES[name]
    given, table = torch.randn(37, 70, device=DEVICE), torch.randn(17, device=DEVICE)
    given[:, :33] = -math.inf
    jitted = compare(
        lambda q, k, v, *rest: attend(q, k, v, lambda s: modify(s, *rest)), *operands(), given, table
    )
    assert launcher_of(jitted).source.count(" if ") == branches


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_each_dtype_with_each_block_size(dtype, monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    assert ran_by(compare(attend, *operands(70, 75, dtype=dtype)), "triton") == ["triton_attention"]


@pytest.mark.parametrize("sizes", [(16, 2, (3, 5)), (17, 33, (130, 256), torch.float16), (33, 17, (16, 1))])
def test_odd_sizes(sizes):
    compare(attend, *operands(*sizes))


def test_grouped_heads():
    def fn(q, k, v):
        return attend(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1))

    assert ran_by(compare(fn, *operands(heads=(6, 2))), "triton") == ["triton_attention"]


@pytest.mark.parametrize("softmax", [torch.softmax, torch.ops.aten._safe_softmax])
def test_rows_that_see_no_key_or_a_nan(softmax):
    def fn(q, k, v):
        s = q @ k.mT
        return softmax(s.masked_fill(distance(s) < 34, -math.inf), -1) @ v

    q, k, v = operands()
    q[0, 0, -1, 0] = math.nan
    compare(fn, q, k, v)


@pytest.mark.skipif(DEVICE != "cpu", reason="chooses the blocks, and a GPU's assertion ends the process")
def test_hidden_blocks_are_not_read_but_their_indices_are_checked():
    def fn(q, k, v, table, picks):
        return attend(q, k, v, lambda s: causal(s + table[picks]))

    (q, k, v), table, picks = operands(), torch.randn(5), torch.randint(5, (70,))
    expected, jitted = fn(q, k, v, table, picks), compare(attend, q, k, v)
    clean, spoiled = attend(q, k, v), v.clone()
    spoiled[..., 64:, :] = math.nan
    assert_same(jitted(q, k, spoiled), clean, **FLOAT)
    jitted = compare(fn, q, k, v, table, picks)
    assert_same(jitted(q, k, spoiled, table, picks), expected, **FLOAT)
    picks[-1] = 5
    with pytest.raises(IndexError):
        jitted(q, k, v, table, picks)


def test_symbolic_lengths():
    jitted = sferic.jit(attend, ["triton"], strict=True)
    for queries, keys, heads in (20, 30, 2), (21, 35, 3), (150, 203, 2), (3, 18, 5):
        args = operands(queries, keys, heads=(heads, heads))
        assert_same(jitted(*args), attend(*args), **FLOAT)
        use(jitted, launcher_of(jitted).functions[0].candidates[0])
    assert sferic.stats(jitted).compiles == 2 and launcher_of(jitted).functions[0].sizes


def test_a_cache_that_is_written_before_and_after():
    def fn(q, k, v):
        k[..., :3, :] = 1
        out = attend(q, k[..., 1:, :], v[..., 1:, :])
        v.mul_(2)
        return out

    jitted, args = sferic.jit(fn, ["triton"], strict=True), operands()
    copies = [x.clone() for x in args]
    for _ in range(2):
        assert_same((jitted(*args), args), (fn(*copies), copies), **FLOAT)
    assert launcher_of(jitted)


def flex(device):
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 37, 70, device=device)
    return lambda q, k, v: flex_attention(
        q, k, v, lambda s, b, h, i, j: s + (j - i) / (h + 2), mask, enable_gqa=True
    )


def test_flex_attention():
    assert " if " in launcher_of(compare(flex(DEVICE), *operands(heads=(4, 2)))).source


def test_flex_attention_is_one_c_kernel(monkeypatch):
    monkeypatch.setattr(c_attention, "is_worth_it", lambda bound, problem: True)  # on any processor
    fn, args = flex("cpu"), operands(heads=(4, 2), device="cpu")
    jitted = sferic.jit(fn, ["c"], strict=True)
    assert_same(jitted(*args), fn(*args), **FLOAT)
    assert launcher_of(jitted, "c_attention")


@pytest.mark.parametrize(
    ("executors", "options", "expected"),
    [
        (["c"], {"dtype": torch.float16}, []),
        (["c", "triton"], {}, ["c_attention"]),
        (["triton", "c"], {}, ["triton_attention"]),
        (["triton"], {"queries": 15}, ["triton_attention"]),
        (["triton"], {"widths": (257, 8), "dtype": torch.float16}, []),
        (["triton"], {"widths": (8, 129)}, []),
        (["triton"], {"dtype": torch.float64}, []),
    ],
)
def test_who_takes_it(executors, options, expected, monkeypatch):
    monkeypatch.setattr(c_attention, "is_worth_it", lambda bound, problem: True)
    jitted, args = sferic.jit(attend, executors, strict=True), operands(**options, device="cpu")
    assert_same(jitted(*args), attend(*args), **TOLERANCES.get(args[0].dtype, {}))
    assert [name for name in names(jitted) if name.endswith("_attention")] == expected


def test_torch_keeps_its_own_attention_and_gradients_are_right():
    jitted, args = (
        sferic.jit(lambda *x: F.scaled_dot_product_attention(*x), ["triton"], strict=True),
        operands(),
    )
    assert_same(jitted(*args), F.scaled_dot_product_attention(*args), **FLOAT)
    assert "triton_attention" not in names(jitted)
    args = [x.requires_grad_() for x in args]
    results = (fn(*args).square().sum() for fn in (sferic.jit(attend, ["triton"], strict=True), attend))
    assert_same(*(torch.autograd.grad(result, args) for result in results), **FLOAT)


def split_kernel(jitted):
    launcher = launcher_of(jitted)
    assert [function.schedule for function in launcher.functions] == [
        "attention"
    ] and "ticket" in launcher.source
    if DEVICE == "cpu":
        launcher.namespace["run0"].use(launcher.functions[0].candidates[0]._replace(columns=128))


@pytest.mark.parametrize(("queries", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
def test_the_keys_of_a_few_queries_are_split(queries, dtype):
    def fn(q, k, v, hidden):
        return attend(q, k, v, lambda s: (s * 0.2).tanh().mul(9).masked_fill(hidden, -math.inf))

    jitted, places = sferic.jit(fn, ["triton"], strict=True), torch.arange(600, device=DEVICE)
    for hidden in places > 500, places > 9, places >= 0:  # in the end a part sees no key, and then none does
        args = (*operands(queries, 600, dtype=dtype), hidden)
        assert_same(jitted(*args), fn(*args), **TOLERANCES[dtype])
        split_kernel(jitted)


MASKS = {
    "none": lambda keys: None,
    "boolean": lambda keys: torch.arange(keys) < torch.tensor([keys // 3, 0]).view(2, 1, 1, 1),
    "added": lambda keys: torch.randn(4, 1, keys).masked_fill(torch.arange(keys) % 5 == 1, -math.inf),
}


@pytest.mark.parametrize("mask", MASKS)
def test_decoding_with_torchs_attention_a_written_cache_and_growing_lengths(mask, monkeypatch):
    def fn(q, k, v, mask):
        k[:, :, -1] = q[:, :2, 0]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    monkeypatch.setattr("sferic.executors.triton.contests.winner", lambda bound, gpu: b"kernel")
    jitted = sferic.jit(fn, ["triton"], strict=True)
    for keys in 9, 300:
        q, k, v = (
            torch.randn(2, n, h, 16, device=DEVICE).transpose(1, 2) for n, h in [(1, 4), (keys, 2), (keys, 2)]
        )
        given = None if mask == "none" else MASKS[mask](keys).to(DEVICE)
        for tensor, dim in ((k, 2), (v, 2), (given, -1))[: 2 + (given is not None)]:
            sferic.mark_dynamic(tensor, dim % tensor.ndim)
        assert_same(jitted(q, k, v, given), fn(q, k.clone(), v, given), **FLOAT)
        split_kernel(jitted)
    assert sferic.stats(jitted).compiles == 1


def test_torch_keeps_decoding_that_is_not_timed_or_needs_gradients(monkeypatch):
    def is_ours(*args):
        jitted = sferic.jit(lambda *x: F.scaled_dot_product_attention(*x), ["triton"], strict=True)
        jitted(*args)
        return "triton_attention" in names(jitted)

    args = operands(1, 40, (16, 16), device="cpu")
    assert not is_ours(*args)
    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    assert not is_ours(*args, None, 0.0, True) and not is_ours(*args, None, 0.5)
    assert is_ours(*args) and not is_ours(args[0].clone().requires_grad_(), *args[1:])
    monkeypatch.setenv("SFERIC_AUTOTUNE", "0")
    assert not is_ours(*args)


def test_split_attention_compiles_for_gpus():
    q, k = (torch.empty(1, 32, n, 128, dtype=torch.bfloat16, device="meta") for n in (1, 4096))
    mask = torch.empty(4096, dtype=torch.bool, device="meta")
    traces = gpu_report.planned(
        lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask), (q, k, mask)
    )
    functions = gpu_report.functions_of(traces)
    assert [function.schedule for function in functions] == [
        "tiles",
        "attention",
    ]  # the first zeroes the tickets
    for function, capability in itertools.product(functions, gpu_report.MOST_SHARED_BYTES):
        assert not gpu_report.faults(function, capability, gpu_report.inspect(function, capability))


def test_an_export_launches_the_kernel(driver, tmp_path, monkeypatch):
    from fake_driver import OnFakeGpu, load_on_fake_gpu

    sferic.export(sferic.jit(attend, [OnFakeGpu(1)], strict=True), tuple(operands()), tmp_path)
    loaded, args = load_on_fake_gpu(tmp_path, driver, monkeypatch), operands()
    driver.launches.clear()
    assert_same(loaded(*args), attend(*args), **FLOAT)
    assert len(driver.launches) == 1 and driver.compiled[-1][0].function.schedule == "attention"


@pytest.mark.parametrize(
    ("dtype", "width", "name"),
    [(torch.bfloat16, 128, "causal"), (torch.float16, 256, "added mask"), (torch.float32, 128, "plain")],
)
def test_it_compiles_for_gpus(dtype, width, name):
    def fn(q, k, v, given):
        return attend(q, k, v, lambda s: SCORES[name][0](s, given, None))

    shapes = *[(2, 8, 2048, width)] * 3, (2048, 2048)
    traces = gpu_report.planned(fn, [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes])
    (function,) = gpu_report.functions_of(traces)
    for capability in (80, 90):
        facts = gpu_report.inspect(function, capability)
        assert facts.uses_tensor_cores == (dtype is not torch.float32)
        assert facts.narrowest_access == 16
        assert facts.shared_bytes <= gpu_report.MOST_SHARED_BYTES[capability]
