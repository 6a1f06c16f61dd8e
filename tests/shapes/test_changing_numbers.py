"""Python numbers that change between calls, and the options that decide what is symbolic."""

import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces

import sferic

ARITHMETIC = {
    "scale": lambda x, n, r: x * r + n,
    "alpha": lambda x, n, r: x.add(x.sin(), alpha=-r),
    "schedule": lambda x, n, r: x * (r * (1 + math.cos(math.pi * n / 100)) / math.sqrt(n + 1)),
    "powers": lambda x, n, r: x / (1 - 0.9 ** (n + 1)) ** 0.5,
    "rounding": lambda x, n, r: (
        x + int(r * 7) + round(r, 1),
        math.floor(r * 9),
        n // 2,
        n % 3,
        divmod(n, 4),
    ),
    "fill": lambda x, n, r: torch.full_like(x, r).masked_fill(x > 0, n) + torch.tensor([r, n, 2]).sum(),
    "clamp": lambda x, n, r: x.clamp(-r, r) * (x > r),
    "slice": lambda x, n, r: x[:, n : n + 2] * r,
    "kinds": lambda x, n, r: (
        x + n,
        isinstance(n, int),
        type(r) is float,
        isinstance(r, (int, str)),
        [n, {"r": r}],
    ),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_a_number_that_has_changed_is_an_input(name):
    fn = ARITHMETIC[name]
    jitted = sferic.jit(fn, strict=True)
    for n in range(2, 9):
        args = torch.randn(2, 12), n, n / 10
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles == 2
    assert ran_by(jitted, "c")
    verify_traces(jitted)


NEEDS_THE_VALUE = {
    "text": lambda n, r: (f"{n:03d} {r:.2f} {n} {r!r}", str([n, (r,)]), "%d %s" % (n, r)),  # noqa: UP031
    "containers": lambda n, r: (
        [0] * n,
        list(range(n)),
        {2: "a", 3: "b"}.get(n),
        "abcdefghij"[n],
        n in (3, 4),
    ),
    "methods": lambda n, r: (n.bit_length(), r.is_integer(), n.real, r.as_integer_ratio(), hash(r)),
    "numpy": lambda n, r: (float(np.sqrt(n) * r), type(np.float32(2) * r).__name__, str(np.arange(n).dtype)),
    "others": lambda n, r: (
        n * 1j,
        pow(n, 3, 5),
        (-r) ** 0.5,
        n**-1,
        1 << n,
        ~n,
        max(n, 4),
        sorted([r, 0.35]),
    ),
    "errors": lambda n, r: (inverse(n - 3), root(r - 0.35)),
}


def inverse(n):
    try:
        return 1 / n
    except ZeroDivisionError:
        return None


def root(r):
    try:
        return math.sqrt(r)
    except ValueError:
        return None


@pytest.mark.parametrize("name", NEEDS_THE_VALUE)
def test_python_sees_a_plain_number(name):
    fn = NEEDS_THE_VALUE[name]
    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for n in (2, 3, 4, 5, 3):
        assert_same(jitted(n, n / 10), fn(n, n / 10))


def test_floats_keep_their_corners():
    def fn(x, r):
        return x * r, x / r, r if r > 0 else -r

    jitted, x = sferic.jit(fn, strict=True), torch.ones(2)
    for r in (1.0, 2.0, 0.0, -0.0, math.inf, math.nan, 1e-50, 1e50, 3, True):
        assert repr(jitted(x, r)) == repr(fn(x, r))


def test_attributes_globals_and_closures_vary_too():
    class Counter:
        __slots__ = ("steps",)

    def make():
        state, counter, calls = types.SimpleNamespace(rate=1.0, betas=(0.9, 0.5)), Counter(), 0
        counter.steps, table = 0, {"warmup": 0}

        def step(x):
            nonlocal calls
            calls += 1
            counter.steps += 2
            table["warmup"] = table.get("warmup") + 1
            state.rate *= 0.9
            first, second = state.betas
            return x * state.rate * first + second + counter.steps + calls * table["warmup"]

        return step, state, lambda: (state.rate, counter.steps, calls, table)

    (step, state, read), (twin, other, expected) = make(), make()
    jitted = sferic.jit(step, strict=True)
    for n in range(8):
        state.betas = other.betas = (n / 8, 0.5)
        x = torch.randn(3)
        assert_same((jitted(x), read()), (twin(x), expected()))
    assert sferic.stats(jitted).compiles == 2


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_learning_rate_that_changes_on_each_step(optimizer, foreach):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        chosen = optimizer(model.parameters(), lr=0.1, foreach=foreach)

        def step(x):
            chosen.zero_grad()
            model(x).square().mean().backward()
            chosen.step()

        return model, chosen, step

    (model, first, step), (twin, second, eager) = make(), make()
    jitted = sferic.jit(step, strict=True)
    for n in range(1, 13):
        first.param_groups[0]["lr"] = second.param_groups[0]["lr"] = 0.1 / n
        x = torch.randn(5, 4)
        jitted(x), eager(x)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert sferic.stats(jitted).compiles <= 3


def double(x):
    return x * 2


@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 2), (True, 1), (False, 4)])
def test_dynamic_decides_how_often_sizes_compile(dynamic, compiles):
    jitted = sferic.jit(double, strict=True, dynamic=dynamic)
    for n in (3, 4, 5, 6, 3):
        x = torch.randn(n, 2)
        assert_same(jitted(x), x * 2)
    assert sferic.stats(jitted).compiles == compiles


@pytest.mark.parametrize("dynamic", [None, False])
def test_a_marked_dimension_is_symbolic_from_the_start(dynamic):
    jitted, x = sferic.jit(double, strict=True, dynamic=dynamic), torch.randn(3, 2)
    sferic.mark_dynamic(x, -2)
    for tensor in (x, torch.randn(9, 2)):
        assert_same(jitted(tensor), tensor * 2)
    assert sferic.stats(jitted).compiles == 1
    assert "f32[s0, 2]" in str(sferic.last_traces(jitted)[0])


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((3, 0), TypeError, "takes a tensor"),
        ((torch.ones(2), 1), IndexError, "has 1"),
        ((torch.ones(2), "0"), TypeError, "'0'"),
    ],
)
def test_mark_dynamic_names_a_bad_argument(args, error, words):
    with pytest.raises(error, match=words):
        sferic.mark_dynamic(*args)


def test_shape_guards_read_as_python_and_explain_names_them():
    def fn(x, y):
        return F.pad(x + y, (0, 1)) if x.shape[0] < 6 else x

    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for n in (3, 4, 9):
        x, y = torch.randn(n), torch.randn(n)
        assert_same(jitted(x, y), fn(x, y))
        if n == 4:
            prologue = str(sferic.last_prologue_traces(jitted)[-1])
            assert (
                "s0 = v0.shape[0]" in prologue and "if not (s0 == s1)" in prologue and "(s0 < 6)" in prologue
            )
    line = fn.__code__.co_firstlineno + 1
    assert f"args[0].shape[0] < 6, as {__file__}:{line} assumed" in str(sferic.explain(jitted))


def test_strides_follow_sizes_and_slices_of_buffers():
    buffer = torch.randn(4, 40)
    layouts = {
        "transposed": lambda n: torch.randn(n, 4).t(),
        "slice": lambda n: buffer[:, :n],
        "last column": lambda n: torch.randn(4, n)[:, -1:],
        "every other": lambda n: torch.randn(4, 2 * n)[:, ::2],
        "expanded": lambda n: torch.randn(n).expand(4, n),
    }
    for make in layouts.values():
        jitted = sferic.jit(double, strict=True)
        for n in (3, 5, 8, 40, 7):
            x = make(n)
            assert_same(jitted(x), x * 2)
        assert sferic.stats(jitted).compiles == 2
    for make in layouts.values():
        assert_same(jitted(x := make(6)), x * 2)


def test_a_size_that_torch_must_read_is_fixed_and_the_others_are_not():
    def fn(x, y):
        return torch.kron(x, x).diag_embed().sum(), torch.quantile(x, 0.5), y * 2

    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for n, m in ((3, 4), (3, 5), (4, 6), (4, 7)):
        args = torch.randn(n), torch.randn(m)
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles <= 2


def test_an_executor_or_a_transform_for_plain_ints_gets_only_those():
    seen = []

    def transform(trace):
        seen.append(trace.args[0].shape)
        return trace

    class Plain(sferic.FusionExecutor):
        def can_fuse(self, bound):
            seen.append(bound.results[0].shape)
            return False

    for options in ({"transforms": [transform]}, {"executors": [Plain("plain")]}):
        jitted = sferic.jit(double, strict=True, **options)
        for n in (3, 4, 5):
            jitted(torch.randn(n))
    assert {type(size) for shape in seen for size in shape} == {int}


def test_a_single_row_may_be_cut_at_a_symbolic_position():
    def fn(x, n):
        return (x[1:].sin()[n:] * 2).sum()

    jitted = sferic.jit(fn, strict=True)
    for rows, n in (6, 4), (2, 1), (2, 0):
        x = torch.randn(rows, 40, requires_grad=True)
        assert_same(*(torch.autograd.grad(f(x, n), x) for f in (jitted, fn)))
    assert not any(compilation.fixed_because for compilation in jitted.compilations)
