import int8_weight
import pytest
import torch
import torch.nn.functional as F
from helpers import ran_by, verify_traces
from subclass_zoo import PackedInt4
from torchao import quantization

import sferic
from sferic.executors.triton import compiling


def intx(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    layer.weight.data = weight
    quantization.quantize_(layer, quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)))
    return layer.weight


def by_columns(weight):
    quantized = int8_weight.quantize(weight)
    return int8_weight.Int8Weight(quantized.codes.t().contiguous().t(), quantized.scale)


WEIGHTS = {
    "own_int8": int8_weight.quantize,
    "own_int8_by_columns": by_columns,
    "own_int4_interleaved": lambda weight: PackedInt4.quantize(weight, interleaved=True),
    "own_int4_halves": lambda weight: PackedInt4.quantize(weight, interleaved=False),
    "torchao_int8": lambda weight: quantization.Int8Tensor.from_hp(weight, quantization.PerRow()),
    "torchao_int4": intx,
    "torchao_float8": quantization.Float8Tensor.from_hp,
    "torchao_nf4": quantization.to_nf4,
}


def check_fused(quantize, executor, tokens, rows, length, dtype):
    def fn(x, weight, bias):
        return F.linear(x.sin(), weight, bias).relu()

    jitted = sferic.jit(fn, executors=[executor], strict=True)
    for _ in range(2):
        x, bias = torch.randn(*tokens, length, dtype=dtype), torch.randn(rows, dtype=dtype)
        weight = quantize(torch.randn(rows, length, dtype=dtype))
        with torch.no_grad():
            got, expected = jitted(x, weight, bias), fn(x, weight, bias)
        assert (got - expected).norm() <= (1e-5 if dtype is torch.float32 else 8e-3) * expected.norm()
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == 1
    assert not ran_by(jitted, "torch")
    last = sferic.last_traces(jitted)[-1]
    made = [result for bound in last.bound_symbols if not bound.is_view for result in bound.results]
    assert max(result.numel() for result in made) < rows * length / 4
    return last


@pytest.mark.parametrize("executor", ["c", "triton"])
@pytest.mark.parametrize(("tokens", "dtype"), [((1, 1), torch.float32), ((2, 4), torch.bfloat16)])
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_float_weight_is_never_written(name, tokens, dtype, executor):
    last = check_fused(WEIGHTS[name], executor, tokens, 128, 256, dtype)
    for bound in last.bound_symbols if executor == "triton" else ():
        for function in getattr(bound.sym.fn, "functions", ()):
            assert compiling.compile_for(function, 90).asm["cubin"]


@pytest.mark.parametrize("executor", ["c", "triton"])
@pytest.mark.parametrize(("tokens", "rows", "length"), [((), 51, 7), ((5,), 301, 1003), ((3,), 14, 33000)])
def test_odd_sizes(tokens, rows, length, executor):
    check_fused(int8_weight.quantize, executor, tokens, rows, length, torch.float32)


SLICES = {
    "last": lambda x: x[:, -1:],
    "last_three": lambda x: x[:, -3:],
    "second_half": lambda x: x[:, x.shape[1] // 2 :][:, :2],
}


@pytest.mark.parametrize("executor", ["c", "triton"])
@pytest.mark.parametrize("name", ["own_int8", "own_int4_interleaved", "torchao_nf4"])
@pytest.mark.parametrize("take", SLICES.values(), ids=SLICES)
@torch.no_grad()
def test_rows_that_start_at_a_symbolic_offset(take, name, executor):
    def fn(x, weight):
        return F.linear(take(x * 2), weight)

    jitted = sferic.jit(fn, executors=[executor], strict=True)
    weight = WEIGHTS[name](torch.randn(128, 256))
    for length in (6, 7, 9, 40, 2000 if executor == "c" else 100):
        x = torch.randn(1, length, 256)
        torch.testing.assert_close(jitted(x, weight), fn(x, weight), atol=1e-3, rtol=1e-4)
    assert sferic.stats(jitted).hits >= 2
    assert set(ran_by(jitted, "torch")) <= {"size"}


def test_many_tokens_and_float_weights_stay_with_the_library():
    for x, weight in [
        (torch.randn(200, 64), int8_weight.quantize(torch.randn(32, 64))),
        (torch.randn(1, 64), torch.randn(32, 64)),
    ]:
        jitted = sferic.jit(F.linear, strict=True)
        torch.testing.assert_close(jitted(x, weight), F.linear(x, weight))
        assert ran_by(jitted, "torch") in (["mm"], ["linear"])


def test_the_example_runs(capsys):
    int8_weight.main()
    assert "c_mul_mm_silu(" in capsys.readouterr().out
