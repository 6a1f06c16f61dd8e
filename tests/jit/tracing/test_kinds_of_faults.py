"""Kinds of programs on which compilers silently differ from eager, through the default executors.

Each scenario makes several calls, so that cached traces meet new values. Kinds that need more than a few
lines have their tests beside the feature: guards, effects, exits and gradients.
"""

import contextlib
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import sferic

SCENARIOS = []


def scenario(fn):
    SCENARIOS.append(fn)
    return fn


def matrix(rows=3, columns=5):
    return torch.randn(rows, columns)


def gradients(f, *shapes, pick=lambda result: result):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    pick(f(*inputs)).sum().backward()
    return [tensor.grad for tensor in inputs]


# ----- Memory


@scenario
def reads_between_writes_to_an_input(jit):
    f = jit(lambda x: (x.exp(), x.abs_().sqrt(), x.add_(2).div_(3) - 1, x.neg_().sum()))
    return [(f(x), x) for x in (matrix(), matrix())]


@scenario
def views_of_an_intermediate_see_each_other(jit):
    def f(x):
        y = x.cos()
        transposed, corner = y.t(), y[1:, 2:]
        corner.add_(4)
        transposed[2].zero_()
        return y + 1, corner.sum(0), transposed * 2

    f = jit(f)
    return f(matrix()), f(matrix())


@scenario
def arguments_that_come_to_share_memory(jit):
    f, seen = jit(lambda a, b: (b.cos(), a.sub_(1).sum(), b.sin(), b.mul_(3) + a)), []
    for shift in (4, 0, 1, None, 4):
        whole = torch.randn(8)
        first = whole[:4]
        seen += [f(first, first if shift is None else whole[shift : shift + 4]), whole]
    return seen


@scenario
def results_share_memory_only_where_eagers_do(jit):
    f, seen = jit(lambda x: (x / 1, x - 0, x**1, x.clone(), x[1], x.float())), []
    for x in (matrix(), matrix()):
        seen += [[y.untyped_storage().data_ptr() == x.data_ptr() for y in f(x)]]
    return seen


@scenario
def layouts_follow_the_input(jit):
    f = jit(lambda x: (y := x.tanh() + 1, y.contiguous(), y.flip(0), y[:, torch.tensor([1, 0])]))
    return [f(x) for x in (matrix(4, 4), matrix(4, 4).t(), matrix(4, 4).t())]


@scenario
def rebinding_a_buffer_is_not_writing_to_it(jit):
    state = nn.Module()
    state.register_buffer("total", torch.zeros(5))
    state.register_buffer("recent", torch.zeros(3, 5))

    def f(x):
        state.total = state.total + x
        state.recent[:] = torch.cat([state.recent[1:], x[None]])
        return state.recent * state.total

    f, first = jit(f), (state.total, state.recent)
    return [f(torch.randn(5)) for _ in range(3)], first, state.total


# ----- Gradients


@scenario
def custom_gradient_of_a_repeated_argument(jit):
    class Skewed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a)
            return a * b

        @staticmethod
        def backward(ctx, gradient):
            return gradient.sign(), gradient * ctx.saved_tensors[0] * 7

    f = jit(lambda x: Skewed.apply(x, x).sin())
    return gradients(f, 4), gradients(f, 4)


@scenario
def statistics_under_no_grad_are_constants(jit):
    def f(x):
        with torch.no_grad():
            centre = x.mean()
        return (x - centre).square(), centre

    f = jit(f)
    return [gradients(f, 4, pick=lambda pair: pair[0] * (1 + pair[1].requires_grad)) for _ in range(2)]


@scenario
def one_block_checkpointed_several_times(jit):
    block = nn.Sequential(nn.Linear(4, 4), nn.SiLU())

    def f(x):
        for _ in range(3):
            x = checkpoint(block, x, use_reentrant=False) * x
        return x

    f = jit(f)
    return gradients(f, 4), gradients(f, 4), block[0].weight.grad


# ----- Data and sizes


@scenario
def counts_and_bounds_that_come_from_data(jit):
    def f(x, groups):
        width, total = groups.sum().item(), torch.zeros_like(x)
        for group in (0, 1):
            (rows,) = torch.nonzero(groups == group, as_tuple=True)
            total.index_add_(0, rows, x[rows] * (group + 2))
        kept = x[groups > 0]
        return x[:, :width] * width, width, kept.sum(0), len(kept), total

    f = jit(f)
    return [f(matrix(), torch.tensor(groups)) for groups in ([0, 1, 1], [1, 1, 1], [0, 0, 0], [1, 0, 0])]


@scenario
def arithmetic_on_a_length(jit):
    f = jit(lambda x: F.pad(x, (0, 3 - len(x) % 3)).reshape(-1, 3).amax(1) * len(x))
    return [f(torch.randn(length)) for length in (4, 4, 6, 1, 10, 4)]


@scenario
def numbers_that_change_on_each_call(jit):
    f = jit(
        lambda x, rate, step: F.leaky_relu(x, rate) * rate + torch.full((5,), step) + torch.arange(step)[-1]
    )
    return [f(matrix(), 1 / step, step) for step in (2, 3, 4, 5, 3)]


# ----- State that a trace read


@scenario
def training_and_evaluation(jit):
    model = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.5))
    f = jit(model)
    return [(model.train(mode), f(matrix()))[1] for mode in (False, True, True, False)], model.state_dict()


@scenario
def callbacks_with_the_same_code(jit):
    f = jit(lambda x, callback: callback(x))

    def make(k, n):
        return lambda x, n=n: x * k - n

    return [f(matrix(), make(k, n)) for k, n in ((1, 1), (1, 2), (3, 2), (1, 1))]


@scenario
def counters_in_modules_properties_and_closures(jit):
    calls = {"count": 0}

    class Counting(nn.Module):
        steps = reads = 0

        @property
        def ticket(self):
            self.reads += 1
            return self.reads

        def forward(self, x):
            class Helper:
                def note(self):
                    calls["count"] += len(x)

            Helper().note()
            self.steps += 1
            return x * max(0.5, 1 / self.steps) + self.ticket - 2 * self.ticket

    model = Counting()
    f = jit(model)
    return [f(matrix()) for _ in range(4)], model.steps, model.reads, calls


# ----- Numerics


@scenario
def promotion_by_scalars_and_zero_dimensional_tensors(jit):
    f = jit(lambda x, n, s: (x * s, n + s, n * 3, n / 2, n + s.long(), torch.where(n > 0, n, 0.5)))
    wide = torch.tensor(1.5, dtype=torch.float64)
    return [f(torch.randn(3).half(), torch.randint(-9, 9, (3,), dtype=torch.int8), wide) for _ in range(2)]


@scenario
def signs_in_integer_division(jit):
    f = jit(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")))
    a, b = torch.cartesian_prod(torch.arange(-5, 6), torch.tensor([-4, -1, 3])).t()
    return f(a, b), f(a * 3, -b)


@scenario
def values_that_are_not_finite(jit):
    def f(x):
        identities = 0 * x, x / x, x + -x, x != x, ~(x >= 0), x.relu()
        return identities, x.amax(1), x.argmin(1), x.log_softmax(1), x.softmax(1), x.logsumexp(1)

    f, x = jit(f), torch.tensor([[1, math.nan], [math.inf, 0], [-math.inf] * 2, [3e4, 3e4 - 1]])
    return f(x), f(x.flip(0, 1))


@scenario
def reductions_of_nothing(jit):
    f = jit(lambda x: [reduce(x.exp(), 0) for reduce in (torch.sum, torch.mean, torch.prod, torch.any)])
    return [f(matrix(*shape)) for shape in ((0, 2), (3, 0), (3, 2), (0, 2))]


def test_small_spread_around_a_large_mean():
    """Eager's own layer norm loses digits here, so the reference is float64."""

    def f(x):
        return (x + 8192).std(1), F.layer_norm(x + 8192, (4,))

    jitted = sferic.jit(f, strict=True)
    for x in (torch.randperm(8).view(2, 4) / 2 for _ in range(2)):
        assert_same(jitted(x), tuple(result.float() for result in f(x.double())))


@scenario
def half_precision_accumulates_widely_and_casts_round(jit):
    f = jit(lambda h, x: ((h + h).sum(), x.half().float() - x))
    return [f(torch.full((3000,), n, dtype=torch.bfloat16), matrix() * 5000) for n in (1, 2)]


# ----- The language


@scenario
def errors_and_cleanup(jit):
    log = []

    def f(x, weight, is_allowed):
        try:
            x.mul_(2)
            try:
                y = x @ weight
            except RuntimeError:
                y = x.t() @ weight
            if not is_allowed:
                raise PermissionError
            return y + x.zero_().sum()
        finally:
            log.append(is_allowed)

    f = jit(f)
    for rows, is_allowed in ((5, True), (3, True), (3, False), (5, False), (3, True)):
        with contextlib.suppress(PermissionError):
            log.append(f(x := matrix(), matrix(rows, 2), is_allowed))
        log.append(x)
    return log


@scenario
def generators_and_context_managers(jit):
    log, settings = [], {"power": 2}

    @contextlib.contextmanager
    def powered(power):
        before, settings["power"] = settings["power"], power
        yield
        settings["power"] = before

    def endless(x):
        try:
            while True:
                yield x ** settings["power"]
        finally:
            log.append("stopped")

    def f(x):
        with contextlib.closing((lambda: (yield from endless(x)))()) as terms:
            with powered(3):
                first = next(terms)
            return first + next(terms)

    f = jit(f)
    return f(matrix()), f(matrix()), settings.update(power=1), f(matrix()), log, settings


@scenario
def matching_dataclasses(jit):
    @dataclasses.dataclass
    class State:
        phase: str
        value: torch.Tensor

    def f(state):
        match state:
            case State("rising", value):
                return dataclasses.replace(state, phase="falling", value=value + 2)
            case State(value=value):
                return State("rising", value / 2)

    f, state = jit(f), State("rising", matrix())
    return [(type(state := f(state)) is State, state.phase, state.value) for _ in range(4)]


@pytest.mark.parametrize("run", SCENARIOS, ids=lambda run: run.__name__)
def test_same_as_eager(run):
    made = []

    def jit(fn):
        made.append(sferic.jit(fn, strict=True))
        return made[-1]

    expected = run(lambda fn: fn)
    torch.manual_seed(0)
    assert_same(run(jit), expected)
    assert made and all(sferic.stats(f).compiles and not sferic.stats(f).fallbacks for f in made)
