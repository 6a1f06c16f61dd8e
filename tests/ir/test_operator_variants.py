"""Less travelled ways to call an operator: `out=`, in place, `dtype=`, devices, odd dtypes and layouts."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by

import sferic

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


def matrix(*shape):
    return torch.randn(shape or (3, 3))


@pytest.mark.parametrize(
    ("fn", "make_args"),
    [
        (lambda a, out: torch.add(a, 1, out=out), lambda: (matrix(), matrix().double().t())),
        (lambda a, b, out: torch.matmul(a, b, out=out), lambda: (matrix(2, 4, 3), matrix(), matrix(2, 4, 3))),
        (
            lambda a, out: torch.linalg.matrix_rank(a, hermitian=True, out=out),
            lambda: (matrix(), torch.tensor(9)),
        ),
        (lambda a, *out: tuple(torch.svd(a, out=out)), lambda: (matrix(), matrix(), matrix(3), matrix())),
        (lambda a, *out: tuple(torch.max(a, 0, out=out)), lambda: (matrix(), matrix(3), matrix(3).long())),
        (lambda out: torch.randn(3, 3, out=out), lambda: (matrix(),)),
        (lambda a: torch.matmul(a, a, out=torch.empty(0)) + 1, lambda: (matrix(),)),
        (lambda a, out: torch.mul(a, 2, out=out).t().add_(1), lambda: (matrix(2, 3).t(), torch.empty(0))),
    ],
)
def test_out(fn, make_args):
    check(fn, make_args)


def test_a_view_of_a_resized_out_argument_shares_its_memory():
    out = torch.empty(0)
    row = sferic.jit(lambda a, out: torch.neg(a, out=out)[1], strict=True)(torch.ones(2, 3), out)
    row.zero_()
    assert out.tolist() == [[-1] * 3, [0] * 3]


@pytest.mark.parametrize(
    "reshape",
    [
        lambda x: x.unsqueeze_(0),
        lambda x: x.t_().mul_(torch.arange(4)),
        lambda x: x.transpose_(0, 1).unsqueeze_(1).squeeze_(),
        lambda x: x.as_strided_((2, 2), (1, 2), 1),
        lambda x: x.resize_(2, 5),
        lambda x: x.resize_as_(torch.ones(12)),
        lambda x: F.dropout3d(x.view(2, 2, 3, 1), inplace=True),
    ],
)
@pytest.mark.parametrize("is_input", [True, False])
def test_reshaping_in_place(reshape, is_input):
    def f(x):
        x = x if is_input else x.clone()
        before = x + 1
        return before, reshape(x) is x, x, x.shape, x.sum(0)

    check(f, lambda: (matrix(4, 3),))


def test_an_input_that_is_reshaped_may_later_be_passed_twice():
    jitted, x = sferic.jit(lambda a, b: (a.t_(), b + 1)[1], strict=True), matrix(2, 3)
    assert jitted(matrix(2, 3), x).shape == (2, 3)
    assert jitted(x, x).shape == x.shape == (3, 2)


def test_reshaping_an_input_that_the_backward_pass_reads_runs_eagerly():
    weight, x = matrix(3).requires_grad_(), matrix(3)
    with pytest.warns(UserWarning, match="changes the shape of an input"):
        sferic.jit(lambda x: (x.unsqueeze_(0) * weight).sum())(x).backward()
    assert_same(weight.grad, x[0])


def test_a_branch_after_a_tracked_write_to_an_input_counts_the_gradient_once():
    def f(x, total):
        total.add_(x)
        return total * 2 if total.sum() > 0 else total * 3

    jitted = sferic.jit(f, strict=True)
    for sign, slope in ((1, 2), (-1, 3), (1, 2)):
        x = torch.full((2,), float(sign), requires_grad=True)
        jitted(x, torch.zeros(2)).sum().backward()
        assert x.grad.tolist() == [slope] * 2


def test_a_result_whose_earlier_contents_are_saved_for_backward():
    def f(x):
        return (x @ x).abs_()

    x = matrix().requires_grad_()
    results = sferic.jit(f, strict=True)(x), f(x)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(result.sum(), x) for result in results))


@pytest.mark.parametrize(
    ("fn", "given", "wanted"),
    [
        (torch.sum, torch.int8, torch.int8),
        (torch.sum, torch.float32, torch.int32),
        (torch.sum, torch.bool, torch.float16),
        (torch.sum, torch.int64, torch.bool),
        (torch.mean, torch.int64, torch.float64),
        (torch.mean, torch.float64, torch.bfloat16),
        (torch.softmax, torch.bfloat16, torch.float32),
        (torch.log_softmax, torch.int32, torch.float64),
    ],
)
def test_an_explicit_dtype_overrides_promotion(fn, given, wanted):
    jitted = check(lambda x: fn(x, 1, dtype=wanted) * 1, lambda: ((matrix(3, 9) * 50).to(given),))
    assert ran_by(jitted, "c")


@pytest.mark.parametrize("device", ["cpu", "cpu:0", torch.device("cpu", 0), "meta", "meta:1"], ids=str)
def test_devices_with_and_without_an_ordinal(device):
    def f(x):
        moved, made = x.to(device), torch.ones(3, device=device)
        return moved is x, [(t.device, t.device.index, t.get_device()) for t in (moved, made, moved + made)]

    check(f, lambda: (matrix(3),))


@pytest.mark.filterwarnings("ignore:Casting complex|.*experimental")
@pytest.mark.parametrize("dtype", [d for d in DTYPES if not str(d).startswith("torch.q")], ids=str)
def test_every_dtype(dtype):
    x = torch.randint(2, (4, 4 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    for f in (lambda x: x[1:], lambda x: torch.cat([x, x]).flip(0), lambda x: x.float() * 2, lambda x: x + x):
        try:
            expected = f(x)
        except (RuntimeError, NotImplementedError) as error:
            with pytest.raises(type(error)):
                sferic.jit(f, strict=True)(x)
        else:
            got = sferic.jit(f, strict=True)(x)
            assert got.dtype is expected.dtype and torch.equal(
                got.view(torch.uint8), expected.view(torch.uint8)
            )


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_empty_and_zero_dimensional_tensors(shape):
    check(
        lambda x: ((x * 2).softmax(-1), x.sum(), x.mean(), (x + 1).all(), x[None].t() if x.ndim < 2 else x),
        lambda: (torch.randn(shape),),
    )


@pytest.mark.parametrize(("rank", "format"), [(4, torch.channels_last), (5, torch.channels_last_3d)])
def test_channels_last_survives(rank, format):
    def f(x, bias):
        y = torch.cat([F.group_norm(x, 2).relu() + bias, x], 1)
        return (
            y,
            y.is_contiguous(memory_format=format),
            y.contiguous().to(torch.float16, memory_format=format),
        )

    shape = (2, 4, 3, 5, 2)[:rank]
    jitted = check(f, lambda: (matrix(*shape).to(memory_format=format), matrix(4, *[1] * (rank - 2))))
    assert ran_by(jitted, "c")


@torch.library.custom_op("sferic_variants::scale_into", mutates_args=["out"])
def scale_into(x: torch.Tensor, factor: float, out: torch.Tensor) -> None:
    out.copy_(x * factor)


@torch.library.custom_op("sferic_variants::positives", mutates_args=[])
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def test_a_custom_operator_that_writes():
    def f(x, out):
        scratch = x + 1
        before = scratch * 2
        scale_into(x, 3.0, scratch)
        scale_into(scratch, 0.5, out[0])
        return before, scratch + out

    check(f, lambda: (matrix(3), matrix()))


def test_a_custom_operator_whose_shape_depends_on_data():
    jitted = sferic.jit(lambda x: positives(x) * 2, strict=True)
    for x in ([1.0, -1, 2], [1.0, 2, 3], [-1.0, 2, 3], [-1.0, -2, -3]):
        assert jitted(torch.tensor(x)).tolist() == [2 * value for value in x if value > 0]


def test_a_slice_that_skips_an_operand_of_a_concatenation():
    jitted = check(lambda a, b: torch.stack([1 - a, b])[1:].relu(), lambda: (matrix(), matrix()), ["c"])
    assert "empty_strided" in sferic.last_traces(jitted)[-1].format(depth=1)


def test_batch_norm_in_evaluation_leaves_the_batch_size_open():
    norm = torch.nn.BatchNorm2d(3).eval().requires_grad_(False)
    jitted = sferic.jit(norm, strict=True, dynamic=True)
    for batch in (2, 5, 7):
        x = matrix(batch, 3, 4, 4)
        assert_same(jitted(x), norm(x))
    assert sferic.stats(jitted).compiles == 1 and ran_by(jitted, "c")
