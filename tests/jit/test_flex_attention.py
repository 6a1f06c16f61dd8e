"""`flex_attention` gives eager's results from one pass over all scores, or is refused."""

import functools
import math
import random

import pytest
import torch
import torch.nn.attention.flex_attention as flex
import torch.nn.functional as F
from helpers import assert_same, check, ran_by, verify_traces
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing._internal.two_tensor import TwoTensor

import sferic

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is")

B, H, Q, KV, E = 2, 4, 7, 11, 8


@pytest.fixture(autouse=True)
def _eager_compiles_anew():
    torch.compiler.reset()


def qkv(batch=B, heads=H, queries=Q, keys=KV, kv_heads=None, dtype=torch.float32):
    shapes = (batch, heads, queries, E), *((batch, kv_heads or heads, keys, width) for width in (E, 6))
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def causal(b, h, i, j):
    return i >= j


def block_mask(mask_mod, queries=Q, keys=KV, **options):
    return create_block_mask(mask_mod, None, None, queries, keys, device="cpu", **options)


def operators(jitted):
    return [op.sym.name for call in sferic.last_traces(jitted)[0].bound_symbols for op in call.operators()]


def test_it_is_two_products_around_a_fused_softmax():
    mask = block_mask(causal)
    jitted = check(lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, i, j: s + (i - j), mask), qkv)
    assert sum("bmm" in name for name in operators(jitted)) == 2
    assert any("softmax" in name for name in ran_by(jitted, "c"))


def shifts_in_place(s, b, h, i, j, table):
    s = s * 2
    s += table[b, h, i, j]
    return s


SCORE_MODS = {
    "alibi": lambda s, b, h, i, j, t: s + torch.exp2(-(h + 1.0)) * (j - i),
    "soft cap": lambda s, b, h, i, j, t: 3 * torch.tanh(s / 3),
    "whole table": lambda s, b, h, i, j, t: s + t[b, h, i, j],
    "chained indices": lambda s, b, h, i, j, t: s + t[b][0][i][j],
    "negative index": lambda s, b, h, i, j, t: s * t[0, h, -1, i - j],
    "index without dimensions": lambda s, b, h, i, j, t: s + t[t.argmax() % B, h, i, j],
    "reduces a captured tensor": lambda s, b, h, i, j, t: s * t.mean() + t.sum((0, 2, 3))[h],
    "reads a captured shape": lambda s, b, h, i, j, t: s + t[0, 0, 0, (i + j) % t.shape[-1]],
    "where": lambda s, b, h, i, j, t: torch.where(i > j, s, -math.inf),
    "masked_fill": lambda s, b, h, i, j, t: s.masked_fill((i + b) % 3 == j % 3, t.min()),
    "conversions": lambda s, b, h, i, j, t: s.float() + (i - j).abs().clamp(max=3).to(s.dtype),
    "activations": lambda s, b, h, i, j, t: F.logsigmoid(s) + F.gelu(s) + torch.full_like(s, 2) ** (j // 4),
    "ignores the score": lambda s, b, h, i, j, t: j * 0.1,
    "constant": lambda s, b, h, i, j, t: t.mean(),
    "gives integers": lambda s, b, h, i, j, t: i - j,
    "promotes like an element": lambda s, b, h, i, j, t: s + t.bfloat16()[b, h, i, j] * t.max(),
    "converts a captured element": lambda s, b, h, i, j, t: s * t[0, 0, 0, 0].type_as(s) + t[b, h, i, j],
    "promotes in where": lambda s, b, h, i, j, t: s + torch.where(i > j, t.half()[b, h, i, j], t.max()),
    "promotes in clamp": lambda s, b, h, i, j, t: s + t.half()[b, h, i, j].clamp(max=t.mean()),
    "promotes in maximum": lambda s, b, h, i, j, t: s + t.half()[b, h, i, j].maximum(t.mean()),
    "in place": shifts_in_place,
}


@pytest.mark.parametrize("mod", SCORE_MODS.values(), ids=SCORE_MODS)
def test_score_mods(mod):
    def attend(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, i, j: mod(s, b, h, i, j, table))

    check(attend, lambda: [*qkv(), torch.randn(B, H, Q, KV)])


MASK_MODS = {
    "window": lambda documents: flex.and_masks(causal, lambda b, h, i, j: i - j < 3),
    "prefix": lambda documents: flex.or_masks(causal, lambda b, h, i, j: j < documents[b, 0] + h),
    "documents": lambda documents: lambda b, h, i, j: documents[b, i] == documents[b, j],
    "empty rows": lambda documents: lambda b, h, i, j: (i > j + 2) & (b == 0),
    "everything": lambda documents: flex.noop_mask,
}


@pytest.mark.parametrize("make", MASK_MODS.values(), ids=MASK_MODS)
@pytest.mark.parametrize("is_inside", [False, True])
def test_block_masks(make, is_inside):
    def make_mask(documents):
        return create_block_mask(make(documents), B, H, Q, KV, device="cpu", BLOCK_SIZE=4)

    def attend(q, k, v, given):
        mask = make_mask(given) if is_inside else given
        return flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))

    jitted = sferic.jit(attend, strict=True)
    for _ in range(3):
        documents = torch.randint(3, (B, KV))
        args = *qkv(), documents if is_inside else make_mask(documents)
        assert_same(jitted(*args), attend(*args))
    assert sferic.stats(jitted).compiles == 1
    assert "sort" not in str(sferic.last_traces(jitted)[-1])  # nothing reads the lists of blocks


def test_a_block_mask_that_leaves_the_call_has_eagers_lists():
    def make(documents):
        mod = MASK_MODS["documents"](documents)
        return create_block_mask(mod, B, None, Q, KV, BLOCK_SIZE=(2, 3)).as_tuple()[:-1]

    check(make, lambda: [torch.randint(3, (B, KV)).sort().values])


@pytest.mark.parametrize("mod", [causal, lambda s, b, h, i, j: torch.where(j > h, s, -math.inf)])
def test_create_mask(mod):
    check(
        lambda x: flex.create_mask(mod, None, H, *x.shape, device=x.device) * x, lambda: [torch.randn(Q, KV)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_grouped_heads_with_a_scale(dtype):
    def attend(q, k, v):
        aux = AuxRequest(lse=True)
        return flex_attention(
            q, k, v, lambda s, b, h, i, j: s * h, scale=0.3, enable_gqa=True, return_aux=aux
        )

    check(attend, lambda: qkv(kv_heads=2, dtype=dtype))


def test_return_lse():
    flex_attention(*qkv(), return_lse=True)  # which warns once
    check(lambda q, k, v: flex_attention(q, k, v, return_lse=True), qkv)


@pytest.mark.filterwarnings("ignore:_compile flag")
def test_the_wrappers_of_torch_compile_are_seen_through():
    compiled = torch.compile(flex_attention, dynamic=False)
    jitted = sferic.jit(lambda *t: compiled(*t, block_mask=block_mask(causal, _compile=True)), strict=True)
    for args in (qkv(), qkv()):
        assert_same(jitted(*args), flex_attention(*args, block_mask=block_mask(causal)))
    assert sferic.stats(jitted).compiles == 1


def test_keys_shared_by_the_batch():
    mask = create_block_mask(causal, B, None, Q, KV, device="cpu")
    check(lambda q, k, v: flex_attention(q, k[:1], v[:1], block_mask=mask), qkv)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (3, 1, 2, 0)])
def test_the_result_is_laid_out_like_the_query(order):
    def make_args():
        q, k, v = qkv()
        return q.permute(order).contiguous().permute([order.index(dim) for dim in range(4)]), k, v

    check(flex_attention, make_args)


def test_autocast():
    def attend(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            result, aux = flex_attention(q, k, v, return_aux=AuxRequest(lse=True))
            return result, aux.lse, q @ k.mT

    check(attend, qkv)


@pytest.mark.parametrize("is_inside", [False, True])
def test_symbolic_lengths_and_captured_numbers(is_inside):
    def attend(q, k, v, slope, mask):
        if is_inside:
            offset = k.shape[2] - q.shape[2]
            mask = block_mask(lambda b, h, i, j: i + offset >= j, q.shape[2], k.shape[2])
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slope * (j - i), mask)

    jitted = sferic.jit(attend, strict=True)
    for step, (batch, queries, keys) in enumerate([(2, 5, 9), (3, 6, 13), (4, 20, 33), (2, 90, 100)]):
        mask = None if is_inside else block_mask(causal, queries, keys)
        args = *qkv(batch, queries=queries, keys=keys), 0.01 * (step + 1), mask
        assert_same(jitted(*args), attend(*args))
    assert sferic.stats(jitted).compiles == 2
    for queries, keys in [(300, 400), (700, 520), (1000, 1100)]:  # several blocks
        mask = None if is_inside else block_mask(causal, queries, keys)
        args = *qkv(2, queries=queries, keys=keys), 0.001, mask
        assert_same(jitted(*args), attend(*args))
    assert sferic.stats(jitted).compiles <= 3


def test_it_reads_a_cache_after_a_write():
    def attend(q, k, v, length):
        k[:, :, 3] = q[:, :, 0]
        length += 1
        return flex_attention(q, k, v, block_mask=block_mask(lambda b, h, i, j: j < length))

    check(attend, lambda: [*qkv(), torch.randint(3, KV, ())])


@pytest.mark.parametrize("learns_qkv", [False, True])
def test_gradients(learns_qkv, monkeypatch):
    if learns_qkv:  # eager's formulas work on a CPU, though it offers them only elsewhere
        monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    mask = block_mask(lambda b, h, i, j: i > j)  # the first row is empty

    def attend(bias, q, k, v):
        def mod(s, b, h, i, j):
            return torch.where(i == 3, -math.inf, s.tanh() + bias[h, i - j])

        result, aux = flex_attention(q, k, v, mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result * aux.lse.sigmoid().unsqueeze(-1)

    jitted = sferic.jit(attend, strict=True)
    for _ in range(2):
        args, seed = [torch.randn(H, Q + KV), *qkv(kv_heads=2)], torch.randn(B, H, Q, 6)
        learned = [tensor.requires_grad_() for tensor in args[: 4 if learns_qkv else 1]]
        got, expected = (torch.autograd.grad(fn(*args), learned, seed) for fn in (jitted, attend))
        torch.testing.assert_close(got, expected)
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == 1


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["s", "b", "h", "i", "j", "t[b, h, i, j]", "t[0][h][i][0]", "t.std()", "(i > j)"])
    forms = (
        "({} + 0.5 * {})",
        "torch.sin({} * 1.0 * {})",
        "torch.where({} > 1, s, {})",
        "s.maximum({} + 1.0 * {})",
    )
    return rng.choice(forms).format(*(random_expression(rng, rng.randrange(depth)) for _ in range(2)))


@pytest.mark.parametrize("seed", range(8))
def test_random_score_mods(seed):
    rng = random.Random(seed)
    make = eval(f"lambda t: lambda s, b, h, i, j: {random_expression(rng, 3)}")
    sizes = [rng.choice([1, 2, 5]) for _ in range(4)]
    check(lambda t, *tensors: flex_attention(*tensors, make(t)), lambda: [torch.randn(sizes), *qkv(*sizes)])


class CentersGradient(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad - grad.mean())


seen = []
REFUSED = {
    "reduces": (lambda s, i, j, t: s - s.mean(), "`mean`"),
    "reduces, by a pointwise name": (lambda s, i, j, t: s - torch.max(s), "`max`"),
    "softmax": (lambda s, i, j, t: s.softmax(-1), "`softmax`"),
    "reads a shape": (lambda s, i, j, t: s * (1 + len(s.shape)), "`shape`"),
    "counts": (lambda s, i, j, t: s * j.numel(), "`numel`"),
    "counts dimensions": (lambda s, i, j, t: s * s.ndim, "`ndim`"),
    "transposes": (lambda s, i, j, t: s + i.mT, "`mT`"),
    "takes a triangle": (lambda s, i, j, t: s.tril(), "`tril`"),
    "stacks": (lambda s, i, j, t: torch.stack([s, s * 2]).sum(0), "`stack`"),
    "leaves a dimension": (lambda s, i, j, t: s + t[i].sum(), "with dimensions"),
    "adds a row": (lambda s, i, j, t: s + t[i], "with dimensions"),
    "asks for a length": (lambda s, i, j, t: s * len(s), "`__len__`"),
    "asks for a size": (lambda s, i, j, t: s * j.size(-1), "`size`"),
    "indexes a list": (lambda s, i, j, t: s * [2.0][i], "Python value"),
    "returns a row": (lambda s, i, j, t: t[i], "with dimensions"),
    "slices": (lambda s, i, j, t: s + t[:, j].sum(), "indexes"),
    "indexes by a condition": (lambda s, i, j, t: s + t[i > j].sum(), "indexes"),
    "indexes the score": (lambda s, i, j, t: s[..., None][0], "indexes"),
    "indexes by a vector": (lambda s, i, j, t: s + t[i, torch.arange(KV)].sum(), "with dimensions"),
    "broadcasts over a vector": (lambda s, i, j, t: (s * t[0]).sum(), "with dimensions"),
    "branches": (lambda s, i, j, t: s if i > 0 else -s, "Python value"),
    "draws": (lambda s, i, j, t: s + torch.rand(()), "random"),
    "writes": (lambda s, i, j, t: s + t.add_(1)[i, j], "writes"),
    "has an effect": (lambda s, i, j, t: seen.append(1) or s, "Python object"),
    "returns a number": (lambda s, i, j, t: 1.0, "returns a float"),
    "has its own gradient": (lambda s, i, j, t: CentersGradient.apply(s + t[i, j]), "CentersGradient"),
    "captures a subclass": (lambda s, i, j, t: s + TwoTensor(t, t)[i, j], "subclass"),
}


def with_mod(mod, q, k, v, table):
    return flex_attention(q, k, v, lambda s, b, h, i, j: mod(s, i, j, table))


@pytest.mark.parametrize(("mod", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_broadcasting_would_change_is_refused(mod, cause):
    table = torch.randn(Q, KV, requires_grad=cause == "CentersGradient")
    before = table.clone()
    with pytest.raises(sferic.UnsupportedError, match=f"`score_mod`.*{cause}"):
        sferic.jit(with_mod, strict=True)(mod, *qkv(), table)
    assert torch.equal(table, before) and not seen


def test_a_refused_function_runs_eagerly():
    attend, args = functools.partial(with_mod, REFUSED["leaves a dimension"][0]), [*qkv(), torch.randn(Q, KV)]
    with pytest.warns(UserWarning, match="score_mod"):
        assert_same(sferic.jit(attend)(*args), attend(*args))


def test_a_mask_mod_is_checked_too():
    mask = block_mask(lambda b, h, i, j: i >= j.max())
    with pytest.raises(sferic.UnsupportedError, match="`mask_mod` calls `max`"):
        sferic.jit(flex_attention, strict=True)(*qkv(), block_mask=mask)


def test_subclasses_are_refused():
    with pytest.raises(sferic.UnsupportedError, match="tensor subclass"):
        sferic.jit(flex_attention, strict=True)(*(TwoTensor(t, t.clone()) for t in qkv()))


ERRORS = {
    "no keys": (lambda q, k, v: flex_attention(q, k[:, :, :0], v[:, :, :0]), IndexError, "non-zero size"),
    "heads": (lambda q, k, v: flex_attention(q, k[:, :2], v[:, :2]), ValueError, "enable_gqa"),
    "lengths": (
        lambda *t: flex_attention(*t, block_mask=block_mask(causal, 3)),
        ValueError,
        "smaller length",
    ),
    "gradients": (
        lambda q, k, v: flex_attention(q.clone().requires_grad_(), k, v),
        NotImplementedError,
        "CPU",
    ),
    "maximum": (
        lambda *t: flex_attention(*t, return_aux=AuxRequest(max_scores=True)),
        NotImplementedError,
        "max",
    ),
    "index": (
        lambda *t: flex_attention(*t, lambda s, b, h, i, j: t[0][0, 0, j, 0]),
        IndexError,
        "out of bounds",
    ),
}


@pytest.mark.parametrize(("fn", "error", "text"), ERRORS.values(), ids=ERRORS)
def test_errors_are_eagers(fn, error, text):
    for run in (fn, sferic.jit(fn, strict=True)):
        with pytest.raises(error, match=text):
            run(*qkv())


def test_a_transformer_that_uses_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaModel(config).eval()
    ids, mask = torch.randint(50, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])
    with torch.no_grad():
        expected = model(ids, mask, use_cache=False)[0]
        model.set_attn_implementation("flex_attention")
        jitted = sferic.jit(model, strict=True)
        for _ in range(3):
            torch.testing.assert_close(jitted(ids, mask, use_cache=False)[0], expected)
    assert sferic.stats(jitted).hits
