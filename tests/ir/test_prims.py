"""Each prim's meta rule predicts what its torch implementation gives."""

import pytest
import torch

from sferic.ir import TensorProxy, prims
from sferic.ir.layout import Layout
from sferic.ir.tree import map_leaves

CPU = torch.device("cpu")
FLOATS, ROW = torch.rand(4, 3).t() + 1, torch.rand(4) + 1
INTEGERS, FLAGS = torch.randint(1, 3, (4, 3)).t(), torch.rand(3, 1) > 0.5

ARGUMENTS = {
    "neg abs exp exp2 expm1 log log2 log10 log1p sqrt sin cos tanh erf floor ceil trunc round": [(FLOATS,)],
    "add sub mul div fmod pow atan2 logaddexp maximum minimum eq ne lt le": [
        (FLOATS, ROW),
        (2.0, ROW),
        (ROW[0], 2.0),
    ],
    "quotient bitwise_and bitwise_or bitwise_xor shift_left shift_right": [
        (INTEGERS, INTEGERS[:1]),
        (INTEGERS, 2),
    ],
    "bitwise_not": [(INTEGERS,), (FLAGS,)],
    "where": [(FLAGS, FLOATS, ROW), (FLAGS, 1, INTEGERS.to(torch.int8))],
    "cast": [(FLOATS, torch.bfloat16), (INTEGERS, torch.bool)],
    "full": [((2, 3), 1, torch.int8, CPU), ((), 0.5, torch.float64, CPU)],
    "iota": [(5, CPU)],
    "copy": [(ROW, (2, 4), (1, 2))],
    "view": [(ROW[1:], (2, 2), (0, 1), 1)],
    "cat": [([FLOATS, FLOATS[:, :1]], 1)],
    "quantized_product": [
        (torch.ones(3, 64, dtype=torch.int8), torch.ones(2, 2, 5, 16, 4, dtype=torch.uint8), 20, None)
    ],
    "product": [(FLOATS.contiguous(), FLOATS)],
    "matmul": [(FLOATS[None], FLOATS.t()[None])],
    "convolution": [
        (torch.ones(2, 5, 1, 3), torch.ones(1, 1, 6, 16, 1), 7, [(4, 2, 1, 0, 1)], is_transposed)
        for is_transposed in (False, True)
    ],
    "stencil": [(torch.ones(2, 5, 16), torch.ones(3, 16), [(3, 3, 2, 1, 1)], False)],
    "correlation": [(torch.ones(4, 6), torch.ones(2, 5, 32), [(3, 3, 2, 1, 1)])],
    "flip": [(FLOATS, (0,))],
    "gather": [(FLOATS, 1, INTEGERS[:2], IndexError)],
    "bits": [(FLOATS,)],
    "write": [(FLOATS.clone()[:, 1:], FLOATS[:, :3].contiguous())],
    "scatter": [(FLOATS.clone(), 0, INTEGERS, FLOATS, combine, IndexError) for combine in (None, "add")],
    "cumsum cumprod logcumsumexp": [(FLOATS, 0)],
    "sum prod amax amin": [(FLOATS, (0,)), (INTEGERS.int(), (0, 1))],
}
CASES = {name: cases for names, cases in ARGUMENTS.items() for name in names.split()}


def meta(prim, *args):
    return prim.meta(*map_leaves(lambda tensor: TensorProxy(Layout.of(tensor)), args, torch.Tensor))


@pytest.mark.parametrize("name", [name for name, prim in vars(prims).items() if isinstance(prim, prims.Prim)])
def test_meta_matches_the_result(name):
    prim = getattr(prims, name)
    for args in CASES[name]:
        assert meta(prim, *args).layout == Layout.of(prim(*args))


@pytest.mark.parametrize(
    ("prim", "args", "complaint"),
    [
        (prims.add, (FLOATS, INTEGERS), "one dtype"),
        (prims.add, (FLOATS, ROW[:3]), "do not broadcast"),
        (prims.where, (FLOATS, FLOATS, FLOATS), "boolean condition"),
        (prims.cat, ([FLOATS, INTEGERS], 0), "one dtype"),
        (prims.copy, (ROW, (4,), (2,)), "cannot copy"),
        (prims.copy, (FLOATS, (4,), (1,)), "cannot copy"),
    ],
)
def test_meta_rejects_bad_operands(prim, args, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        meta(prim, *args)


def test_gather_raises_the_error_that_it_is_given():
    with pytest.raises(KeyError):
        prims.gather(ROW, 0, torch.tensor([-1]), KeyError)


def test_a_scatter_into_an_expanded_view_meets_in_memory():
    total, index = torch.zeros(3), torch.tensor([[0, 2], [2, 2]])
    prims.scatter(total.expand(2, 3), 1, index, torch.ones(2, 2), "add", IndexError)
    assert total.tolist() == [1, 0, 3]
