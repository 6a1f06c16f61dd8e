"""Symbolic numbers that a dtype cannot hold: eager's result or eager's error, also on a cached call."""

import math

import pytest
import torch
from helpers import assert_same, ran_by, verify_traces

import sferic

INTEGERS = [3, 5, 2**31, 2**63 - 1, 2**63 + 5, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**400, 7]
FLOATS = [0.3, 0.7, 1e39, -1e39, 1e300, 1e-50, 7e4, math.inf, math.nan, 0.9]

USES = {
    "mul": lambda x, n: x * n + 1,
    "add": lambda x, n: (x + n) * 2,
    "rsub": lambda x, n: (n - x) * 2,
    "div": lambda x, n: x / n * 2,
    "alpha": lambda x, n: x.add(x, alpha=n) * 2,
    "number_and_alpha": lambda x, n: x.add(n, alpha=n) * 2,
    "compare": lambda x, n: (x < n) | (x == n),
    "clamp": lambda x, n: x.clamp(max=n) * 2,
    "full": lambda x, n: torch.full_like(x, n) + x,
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n) * 2,
    "where": lambda x, n: torch.where(x > 0, x, n) * 2,
    "addcmul": lambda x, n: x.addcmul(x, x, value=n) * 2,
    "tensor": lambda x, n: torch.tensor([n, 1], dtype=x.dtype) * 2,
    "write": lambda x, n: x.mul_(n) + 1,
    "unused": lambda x, n: (torch.full_like(x, n), x * 2 + 1)[1],
    "square": lambda x, n: x * (n * n) + 1,
    "difference": lambda x, n: x * (n * n - n * (n - 1)) + 1,
}


def outcome(fn, *args):
    try:
        return fn(*args)
    except (RuntimeError, ArithmeticError, ValueError, IndexError, TypeError) as error:
        if type(error).__module__.startswith("sferic"):
            raise
        return type(error).__name__


def elements(dtype):
    return torch.tensor([-3, 0, 1, 2, 100]).to(dtype)


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [(INTEGERS, torch.float64), (INTEGERS, torch.int64), (INTEGERS, torch.int32), (FLOATS, torch.float32)],
    ids=["int-float64", "int-int64", "int-int32", "float-float32"],
)
@pytest.mark.parametrize("name", USES)
def test_a_symbolic_number_may_leave_the_range_of_its_dtype(name, numbers, dtype):
    fn = USES[name]
    jitted = sferic.jit(fn, strict=True)
    for n in numbers:
        compiles = sferic.stats(jitted).compiles
        assert_same(outcome(jitted, elements(dtype), n), outcome(fn, elements(dtype), n))
    assert sferic.stats(jitted).compiles == compiles  # the last number is an ordinary one again
    verify_traces(jitted)


POSITIONS = {
    "stop": lambda x, n: x[:n] * 2,
    "start": lambda x, n: x[n:] * 2,
    "step": lambda x, n: x[::n] * 2,
    "index": lambda x, n: x[n] * 2,
    "roll": lambda x, n: (x * 2).roll(n),
    "tril": lambda x, n: (x * x[:, None]).tril(n),
    "arange": lambda x, n: torch.arange(n - 3, n) * 2,
    "divisor": lambda x, n: x.long() % n + x.long() // n,
    "narrow_integers": lambda x, n: (torch.full((3,), -n, dtype=torch.uint8), x * 2)[1],
}


@pytest.mark.filterwarnings("ignore:Truncating the start")
@pytest.mark.parametrize("name", POSITIONS)
def test_a_symbolic_position_may_pass_64_bits(name):
    fn = POSITIONS[name]
    jitted = sferic.jit(fn, strict=True)
    for n in (2, 3, 9, 2**62, *INTEGERS[2:]):
        x = elements(torch.float32)
        assert_same(outcome(jitted, x, n), outcome(fn, x, n))


def test_a_write_to_an_input_needs_no_branch_on_the_range():
    def fn(x, rate):
        return x.add_(x, alpha=-rate.item())

    jitted = sferic.jit(fn, strict=True)
    for rate in torch.tensor([0.5, 1e39, 0.25], dtype=torch.float64):
        assert_same(*(outcome(f, elements(torch.float32), rate) for f in (jitted, fn)))
    assert "branch" not in str(sferic.last_traces(jitted)[-1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["mul", "alpha", "full", "clamp", "addcmul"])
def test_a_symbolic_float_may_leave_the_range_of_a_half_type(name, dtype):
    fn = USES[name]
    jitted = sferic.jit(fn, strict=True)
    for n in FLOATS:
        assert_same(outcome(jitted, elements(dtype), n), outcome(fn, elements(dtype), n))


@pytest.mark.parametrize("numbers", [[3, 5, 2**40, -(2**63), 2**63 - 1], [0.3, 0.7, 1e39, -1e300, math.inf]])
def test_one_kernel_takes_every_operand_that_fits_in_64_bits(numbers):
    jitted = sferic.jit(USES["mul"], strict=True)
    for n in numbers:
        assert_same(jitted(elements(torch.float32), n), USES["mul"](elements(torch.float32), n))
        assert ran_by(jitted, "c")
    assert sferic.stats(jitted).compiles == 2


@pytest.mark.parametrize("name", ["mul", "full", "alpha", "square"])
def test_a_number_from_data_may_leave_the_range_too(name):
    def fn(x, source):
        return USES[name](x, source.item() * 4)

    for numbers, dtype in (([3, 5, 2**61 + 1, 2**62, 7], torch.int64), ([0.3, 1e38, 0.5], torch.float64)):
        jitted = sferic.jit(fn, strict=True)
        for n in numbers:
            args = elements(torch.float32), torch.tensor(n, dtype=dtype)
            assert_same(outcome(jitted, *args), outcome(fn, *args))


def test_a_huge_number_reaches_gradients_with_symbolic_sizes():
    def fn(x, n):
        return (x * n).tanh().sum() + (x * n).sum()

    jitted = sferic.jit(fn, strict=True)
    for length, n in ((3, 3), (4, 5), (400, 2**63 + 5), (500, 7)):
        x = torch.randn(length, dtype=torch.float64, requires_grad=True)
        assert_same(*(torch.autograd.grad(f(x, n), x) for f in (jitted, fn)))


ARITHMETIC = {
    "division": (lambda n: n / 3, [3, 5, 10**400, 7]),
    "conversion": (lambda n: float(n), [3, 5, 10**400, 7]),
    "mixture": (lambda n: n * 0.5, [3, 5, 10**400, 7]),
    "root": (lambda n: math.sqrt(n), [3, 5, 10**400, -1, 7]),
    "power": (lambda r: r**3, [0.3, 0.5, 1e200, 0.7]),
    "exponent": (lambda r: 10.0**r, [0.3, 0.5, 400.0, 0.7]),
    "reciprocal": (lambda r: r**-1, [0.3, 0.5, 0.0, 5e-324, 0.7]),
    "shift": (lambda n: 1 << n, [3, 5, -1, 7]),
    "floor": (lambda r: math.floor(r), [0.3, 0.5, math.inf, math.nan, 0.7]),
}


@pytest.mark.parametrize("is_used", [True, False])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_raises_where_python_does(name, is_used):
    calculate, numbers = ARITHMETIC[name]

    def fn(x, n):
        try:
            result = calculate(n)
        except (ArithmeticError, ValueError):
            return x - 1
        return x * (result if is_used else 2)

    jitted = sferic.jit(fn, strict=True)
    for n in numbers:
        assert_same(jitted(elements(torch.float64), n), fn(elements(torch.float64), n))
