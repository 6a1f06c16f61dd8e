"""A single row's norm is computed by the kernel of the products that read it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by
from int8_weight import quantize

import sferic

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOAT = {"rtol": 1e-4, "atol": 1e-4}
NORMS = {
    "rms": lambda x, scale: F.rms_norm(x, x.shape[-1:], scale),
    "layer": lambda x, scale: F.layer_norm(x, x.shape[-1:], scale, scale),
}


def arguments(rows=1, dtype=torch.float32, convert=lambda weight: weight):
    x, scale, *weights = (
        torch.randn(shape).to(DEVICE, dtype) for shape in [(rows, 72), (72,), *[(72, 72)] * 3]
    )
    return x, scale, *(convert(weight / 8) for weight in weights)


def block(x, scale, out, gate, up, norm=NORMS["rms"]):
    hidden = x + F.linear(x, out)
    normal = norm(hidden, scale)
    return hidden, F.silu(F.linear(normal, gate)) * F.linear(normal, up)


@pytest.mark.parametrize(
    ("norm", "options", "tolerance"),
    [
        ("rms", {}, FLOAT),
        ("layer", {}, FLOAT),
        ("rms", {"convert": quantize}, FLOAT),
        ("rms", {"dtype": torch.bfloat16}, {"rtol": 3e-2, "atol": 3e-2}),
    ],
)
def test_the_residual_and_the_norm_take_no_launch(norm, options, tolerance):
    def fn(*args):
        return block(*args, NORMS[norm])

    jitted = sferic.jit(fn, ["triton"], strict=True)
    for args in arguments(**options), arguments(**options):
        assert_same(jitted(*args), fn(*args), **tolerance)
    assert len(ran_by(jitted, "triton")) == 2 and not ran_by(jitted, "torch")


@pytest.mark.parametrize(("results", "launches"), [(3 * 72, 1), (4 * 72, 2)])
def test_one_weight_takes_the_norm_unless_it_is_long(results, launches):
    def fn(x, scale, weight):
        return F.linear(NORMS["rms"](x, scale), weight)

    jitted = check(
        fn, lambda: (*arguments()[:2], torch.randn(results, 72, device=DEVICE)), ["triton"], 1, **FLOAT
    )
    assert len(ran_by(jitted, "triton")) == launches


def test_a_row_that_is_returned_or_overwritten():
    def fn(x, scale, gate, up, _):
        normal = NORMS["rms"](x, scale)
        gated = F.linear(normal, gate) * F.linear(normal, up)
        x.add_(gated)
        again = NORMS["rms"](x, scale)
        return again, F.linear(again, gate) + F.linear(again, up)

    assert not ran_by(check(fn, arguments, ["triton"], calls=2, **FLOAT), "torch")


def test_a_statistic_of_a_larger_tensor_is_not_repeated_in_the_products():
    def fn(x, scale, large, gate, up):
        scaled = x / large.abs().amax()
        return F.linear(scaled, gate) * F.linear(scaled, up)

    names = ran_by(check(fn, arguments, ["triton"], calls=1, **FLOAT), "triton")
    assert not any("amax" in name and "mm" in name for name in names) and len(names) > 1


def test_gradients_and_more_rows_later():
    jitted = sferic.jit(block, ["triton"], strict=True)
    for rows in 1, 5:
        args = [tensor.requires_grad_() for tensor in arguments(rows)]
        results = [(y := fn(*args)[1], torch.autograd.grad(y.sum(), args)) for fn in (jitted, block)]
        assert_same(*results, **FLOAT)
        assert ran_by(jitted, "triton")
