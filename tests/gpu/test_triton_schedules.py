"""Each schedule is chosen where it should be, and gives eager's results with all of its block sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by
from int8_weight import quantize
from subclass_zoo import PackedInt4
from triton_kernels import each_candidate, launchers, schedules

import sferic

pytest.importorskip("triton")
from sferic.executors.triton import blocks, compiling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(DEVICE, dtype)


@pytest.fixture(autouse=True)
def every_candidate_at_any_size(monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)


def rows_with_infinities():
    x = randn(6, 9001)
    x[0, :5000], x[1], x[2, 8500], x[3, 17] = -math.inf, -math.inf, math.inf, math.nan
    x[4] = torch.linspace(-300, 300, 9001)  # the maximum grows with every block
    return [x]


def norm_gradients(x, grad, weight):
    scaled = grad * weight
    for_columns = (scaled * x).sum(0, keepdim=True), scaled.sum(0, keepdim=True)
    return *for_columns, scaled - x * (scaled * x).sum(1, keepdim=True)


CASES = {
    "flat": ("tiles", lambda x, y: (z := x * y, z - y), lambda: [randn(5001), randn(5001)]),
    "broadcast": ("tiles", lambda x, y, z: x * y + z, lambda: [randn(9, 1280), randn(1280), randn(9, 1)]),
    "pieces of unequal length": (
        "tiles",
        lambda x, y, z: torch.cat([x, y * 2, z], 1),
        lambda: [randn(5, 1100), randn(5, 1), randn(5, 70)],
    ),
    "transpose": ("transposed_tiles", lambda x, y: y + x.t(), lambda: [randn(70, 130), randn(130, 70)]),
    "permutation": (
        "transposed_tiles",
        lambda x: x.permute(2, 1, 0).contiguous(),
        lambda: [randn(35, 3, 67)],
    ),
    "transpose into long rows": ("transposed_tiles", lambda x: x.t().contiguous(), lambda: [randn(16400, 3)]),
    "short rows": ("held_rows", lambda x: (y := x.softmax(1), y.amin(1)), lambda: [randn(300, 21)]),
    "online softmax": ("looped_rows", lambda x: x.log_softmax(1), rows_with_infinities),
    "long norm": ("looped_rows", lambda x: F.layer_norm(x, [9001]), lambda: [randn(3, 9001)]),
    "maximum of columns": ("columns", lambda x: x.amax(1), lambda: [randn(2, 150, 70)]),
    "softmax of columns": ("columns", lambda x: x.softmax(0), lambda: [randn(60, 70)]),
    "total": ("split_rows rows_from_parts", lambda x: x.sum(), lambda: [whole(40001)]),
    "any": ("split_rows rows_from_parts", lambda x: (x > 4).any(1), lambda: [randn(2, 33000)]),
    "softmax of one row": (
        "split_rows split_rows split_rows",
        lambda x: x.softmax(0),
        lambda: [randn(66000)],
    ),
    "few long columns": ("split_columns rows_from_parts", lambda x: x.amin(0), lambda: [randn(1700, 20)]),
    "column sums": (
        "tiles_with_column_sums sums_of_parts",
        lambda x, y: (z := x * y, z.sum((0, 1), keepdim=True)),
        lambda: [whole(3, 45, 300), whole(3, 45, 300)],
    ),
    "column sums beside row sums": (
        "rows_with_column_sums sums_of_parts",
        norm_gradients,
        lambda: [whole(133, 200), whole(133, 200), whole(200)],
    ),
    "column sums of a half type": (
        "tiles_with_column_sums sums_of_parts",
        lambda x, y: (z := x * y, z.sum(0)),
        lambda: [whole(70, 300, dtype=torch.bfloat16), whole(300, dtype=torch.bfloat16)],
    ),
    "products of one row": (
        "tiles held_rows",
        lambda x, *weights: [F.linear(y, weight) for y in [x + 1] for weight in weights],
        lambda: [whole(*shape, dtype=torch.bfloat16) for shape in [(1, 1, 300), *[(70, 300)] * 3]],
    ),
    "products of one row with weights of two sizes": (
        "tiles shared_looped_rows",
        lambda x, *weights: [weight @ y for y in [x + 1] for weight in weights],
        lambda: [whole(8200), whole(130, 8200), whole(64, 8200), whole(64, 8200)],
    ),
    "a product of one row that feeds another's weight": (
        "held_rows held_rows",
        lambda x, a, b: (y := a @ x, (b + y) @ x),
        lambda: [whole(64), whole(64, 64), whole(64, 64)],
    ),
    "column sums of quotients": (  # idle lanes compute 0 / 0
        "tiles_with_column_sums sums_of_parts",
        lambda x: (x / x).sum(0, keepdim=True),
        lambda: [whole(67, 40) * 2 + 1],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_schedule(name):
    expected, fn, make_args = CASES[name]
    jitted = check(fn, make_args, ["triton"], calls=2)
    assert schedules(jitted) == expected and not ran_by(jitted, "torch")
    for _ in each_candidate(jitted):
        assert_same(jitted(*(args := make_args())), fn(*args))
    for function in (function for launcher in launchers(jitted) for function in launcher.functions):
        assert compiling.compile_for(function, 90).asm["cubin"]


def test_a_long_softmax_finds_its_maximum_and_its_sum_in_one_pass():
    def fn(x, targets):
        return F.cross_entropy(x, targets)

    jitted = check(fn, lambda: [randn(4, 9001), torch.randint(9001, (4,), device=DEVICE)], ["triton"])
    first, *others = (function for launcher in launchers(jitted) for function in launcher.functions)
    assert max(elements for _, elements in first.traffic) == 4 * 9001
    assert sum(elements for function in (first, *others) for _, elements in function.traffic) < 4 * 9001 + 64


WEIGHTS = {"int8": quantize, "int4": lambda weight: PackedInt4.quantize(weight, interleaved=True)}


@pytest.mark.parametrize(
    ("weight", "tokens", "rows", "length", "dtype", "expected"),
    [
        ("int8", 5, 70, 300, torch.bfloat16, "product"),
        ("int8", 33, 40, 1100, torch.float16, "product sums_of_parts"),
        ("int8", 1, 70, 300, torch.bfloat16, "held_rows"),
        ("int4", 1, 48, 320, torch.float16, "held_rows"),
        ("int4", 16, 48, 320, torch.bfloat16, "product"),
    ],
)
def test_products_with_a_quantized_weight(weight, tokens, rows, length, dtype, expected):
    jitted = sferic.jit(lambda x, weight: F.linear(x, weight), executors=["triton"], strict=True)

    def compare():
        x, quantized = whole(tokens, length, dtype=dtype), WEIGHTS[weight](randn(rows, length, dtype=dtype))
        exact = x.double() @ quantized.dequantize().double().t()
        torch.testing.assert_close(jitted(x, quantized), exact.to(dtype))

    compare()
    assert schedules(jitted) == expected and not ran_by(jitted, "torch")
    for _ in each_candidate(jitted):
        compare()
