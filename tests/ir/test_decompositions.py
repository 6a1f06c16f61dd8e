"""Rules against eager, with torch running the prims, so that no generated kernel is involved."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import check, ran_by

import sferic
from sferic.ir import Proxy, decompose
from sferic.ir.tree import map_leaves


class PrimExecutor(sferic.FusionExecutor):
    def can_fuse(self, bound):
        parts = list(bound.operators())
        return bound.is_view or (parts == [bound] and bool(decompose(bound)))

    def fuse(self, region):
        steps = [prim for bound in region.bound_symbols for op in bound.operators() for prim in decompose(op)]

        def run(*inputs):
            values = dict(zip(region.inputs, inputs))
            for prim in steps:
                values[prim.output] = prim.sym.fn(*map_leaves(values.get, prim.args, Proxy))
            return tuple(values[output] for output in region.outputs)

        return [region.bind(sferic.Symbol("run_prims", run, executor=self))]


UNARY = """
    neg abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos sinh cosh tanh erf floor ceil
    trunc round frac sign sigmoid relu isnan isinf nan_to_num logical_not square
"""
ACTIVATIONS = "silu mish softplus elu celu selu hardtanh hardsigmoid hardswish leaky_relu logsigmoid glu"
BINARY = """
    add sub mul div maximum minimum fmax fmin atan2 fmod remainder logaddexp xlogy
    eq ne lt le gt ge logical_xor
"""

ELEMENTWISE = [
    *(f"x.{name}()" for name in UNARY.split()),
    *(f"F.{name}(x)" for name in ACTIVATIONS.split()),
    *(f"x.{name}(y)" for name in BINARY.split()),
    *(f"x ** {exponent}" for exponent in (0, 1, 2, 3, 4, -1, -2, -0.5, 1.5, "y")),
    *("2 ** x", "3 ** x", "x.clamp(-1, 0.5)", "x.clamp(y)", "F.threshold(x, 0.5, 2)", "F.prelu(x, y[0, :1])"),
    *("torch.where(x > y, x, 2)", "x.masked_fill(y > 0, 3)", "1 - x", "torch.mul(2, x)", "(x > 0) + (y > 0)"),
    *(
        "x.softmax(0)",
        "x.log_softmax(1)",
        "x.logsumexp(1)",
        "x.amax(0)",
        "x.aminmax(dim=1)[0]",
        "x.any((0, 1))",
    ),
]
OTHERS = [
    *(
        "F.gelu(x)",
        "F.gelu(x, approximate='tanh')",
        "x.lerp(y, 0.7)",
        "x.lerp(y, y)",
        "x.addcmul(x, y, value=2)",
    ),
    *(
        "x.sum()",
        "x.prod(1)",
        "x.mean(0, True)",
        "x.var(1)",
        "torch.std_mean(x, 0)",
        "x.norm(1, 0)",
        "x.all(())",
        "torch.isin((x > 0) * 2 + (y > 0), torch.arange(1, 3))",
        "torch.isin((x > 0) * 2, (y > 0).sum() * 0, invert=True)",
    ),
    *("F.layer_norm(x, [8], y[0], y[1])", "F.rms_norm(x, [8], y[0])", "F.group_norm(x, 2, y[0], y[1])"),
    *(
        "F.batch_norm(x, y[0], y[1].abs(), y[2])",
        "F.batch_norm(x, None, None, training=True)",
        "F.normalize(x)",
    ),
    *(
        "F.cross_entropy(x, i, y[0].abs(), ignore_index=1)",
        "F.mse_loss(x, y)",
        "F.huber_loss(x, y, delta=0.5)",
    ),
    *("torch.cat([x, i[None]])", "torch.stack([x, y], -1)", "F.pad(x, [1, 2], value=3)", "x.flip(0, -1)"),
    *(
        "x.roll(3)",
        "x.roll((1, -2), (0, 1))",
        "x.repeat(2, 1, 3)",
        "x.tril(1)",
        "x.triu(-2)",
        "x.contiguous()",
    ),
    *("x[i - 4]", "x[:, i.view(2, 4)]", "F.embedding(i, x)", "x.gather(1, i[None])", "x.index_select(-1, i)"),
    *(
        "(i - 4) // 3",
        "(i - 4) % -3",
        "(i - 4).div(3, rounding_mode='trunc')",
        "~i & 5 | i << 2",
        "i / 3",
        "i**2",
    ),
    *("torch.arange(2, 26, 3) + i", "x.new_full([2], 3)", "torch.ones_like(x)", "x.to(torch.float16)"),
]
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -30.0, 0.5])


def check_with_prims(text, make_args):
    fn = eval(f"lambda x, y, i: {text}", {"torch": torch, "F": F})
    return check(fn, make_args, [PrimExecutor("prims")], calls=2)


def check_rule(text, make_args):
    jitted = check_with_prims(text, make_args)
    assert ran_by(jitted, "prims") and not ran_by(jitted, "torch")


@pytest.mark.parametrize("text", ELEMENTWISE + OTHERS)
def test_on_ordinary_values(text):
    check_rule(text, lambda: (torch.randn(8, 8).t(), torch.randn(8, 8), torch.randperm(8)))


@pytest.mark.parametrize("text", ELEMENTWISE)
def test_on_every_pair_of_special_values(text):
    check_rule(text, lambda: (SPECIAL.repeat(8, 1), SPECIAL.repeat(8, 1).t(), None))


@pytest.mark.parametrize("text", ["i // i", "i % -1", "i << i", "x.to(torch.complex64) * 2", "x[:0].sum(0)"])
def test_what_a_kernel_could_get_wrong_stays_whole(text):
    jitted = check_with_prims(text, lambda: (torch.randn(8, 8), None, torch.randperm(8) + 1))
    assert ran_by(jitted, "torch") and not ran_by(jitted, "prims")
