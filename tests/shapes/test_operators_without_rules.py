"""Sizes stay symbolic through meta kernels, fake implementations, and calls that are left whole."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from subclass_zoo import ScaleTensorSubclass
from torch.utils import _pytree as pytree
from training_steps import assert_compiled, leaf

import sferic
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording import rehearsal
from sferic.ir.recording.host import Host
from sferic.ir.recording.recorder import Recorder


def observe(fn, args):
    args = pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), args
    )
    torch.manual_seed(1)
    results = fn(*args)
    tracked = [t for t in pytree.tree_leaves(results) if isinstance(t, torch.Tensor) and t.requires_grad]
    inputs = [t for t in args if isinstance(t, torch.Tensor) and t.requires_grad]
    seeds = [torch.randn(t.shape) for t in tracked]
    gradients = torch.autograd.grad(tracked, inputs, seeds, allow_unused=True) if tracked else ()
    return results, args, [None if g is None else g.contiguous() for g in gradients]


def over_sizes(fn, make, compiles=2, sizes=(5, 7, 3, 12, 130), executors=(), **options):
    jitted = sferic.jit(fn, list(executors), strict=True, **options)
    for size in sizes:
        torch.manual_seed(size)
        args = make(size)
        assert_same(observe(jitted, args), observe(fn, args), rtol=1e-4, atol=1e-4)
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == compiles
    return jitted


def whole_calls(jitted):
    names = (bound.sym.name for bound in sferic.last_traces(jitted)[-1].bound_symbols)
    return [name.removesuffix("_with_tape") for name in names if name.startswith("whole_")]


def rows(n):
    return (leaf(n, 4),)


def image(n):
    return (leaf(1, 2, n, n + 3),)


def bags(n):
    return torch.randint(0, 9, (3 * n,)), leaf(9, 4), torch.arange(0, 3 * n + 1, 3)


def groups(n):
    return leaf(n, 8), leaf(2, 8, 4), torch.tensor([n // 2, n], dtype=torch.int32)


PREDICTED = {
    "bags_summed": (lambda i, w, o: F.embedding_bag(i, w, o, mode="sum"), bags),
    "bags_with_a_last_offset": (
        lambda i, w, o: F.embedding_bag(i, w, o, mode="max", include_last_offset=True),
        bags,
    ),
    "grouped_product": (lambda x, w, offsets: F.grouped_mm(x, w, offs=offsets), groups),
    "antialiased": (lambda x: F.interpolate(x, (4, 9), mode="bilinear", antialias=True), image),
    "factor_from_sizes": (
        lambda x: F.interpolate(x, None, 20 / max(x.shape[2:]), "bicubic", False, True, True),
        image,
    ),
    "meta_kernel_in_python": (lambda x: torch.mv(x.unfold(0, 2, 1).sum(-1), x[0]).diag_embed(), rows),
}


@pytest.mark.parametrize("name", PREDICTED)
def test_a_rule_or_a_meta_kernel_gives_the_sizes(name):
    jitted = over_sizes(*PREDICTED[name])
    assert_compiled(jitted)
    assert not whole_calls(jitted)


def test_a_grouped_product_has_eagers_padded_rows():
    def make(n):
        return torch.randn(n, 8), torch.randn(2, 5, 8).mT, torch.tensor([2, n], dtype=torch.int32)

    over_sizes(lambda x, w, offsets: F.grouped_mm(x, w, offs=offsets), make)


# ----- Calls that stay whole

WHOLE = {
    "kron": lambda x: torch.kron(x, x[:2]).tanh() * 2,  # reads sizes in C++
    "cumprod": lambda x: x.tanh().cumprod(0).sin(),  # its gradient's formula does
    "linspace": lambda x: x * torch.linspace(0, 1, len(x))[:, None] + 1,  # takes a plain integer
    "stft": lambda x: torch.stft(x.flatten(), 8, window=torch.ones(8), return_complex=True).abs() * 2 + 1,
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_function_that_would_fix_a_size_stays_whole(name):
    jitted = over_sizes(WHOLE[name], rows, sizes=(5, 7, 3, 12, 40), executors=["c"] * (name == "kron"))
    assert_compiled(jitted)
    assert whole_calls(jitted) == [f"whole_{name}"]
    assert name != "kron" or ran_by(jitted, "c")


def overwriting(x):
    return torch.block_diag(x * 2, x).relu_()


def training_step(x):
    (gradient,) = torch.autograd.grad(torch.block_diag(y := x * 2, y).sin().sum(), y)
    return gradient / max(1.0, gradient.norm().item())


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.linalg.multi_dot([x * 2, x.T, x + 1]).float()


AROUND_A_WHOLE_CALL = {
    "the_result_is_overwritten": overwriting,
    "equal_operands": lambda x: torch.kron(x.sin()[:2].detach(), x.sin()) + torch.kron(x.sin()[:2], x.sin()),
    "random_numbers": lambda x: (
        F.fractional_max_pool3d(x.expand(1, 3, -1, -1), (1, 2, 2), 2) + torch.rand(())
    ),
    "one_tensor_twice": lambda x: torch.block_diag(x, x),
    "its_own_backward_pass": training_step,
    "a_size_from_data": lambda x: torch.block_diag(x[x[:, 0] >= x[:, 0].median()], x),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", AROUND_A_WHOLE_CALL)
def test_a_whole_call_among_other_features(name):
    assert whole_calls(over_sizes(AROUND_A_WHOLE_CALL[name], rows, sizes=(5, 7, 9, 40)))


def test_a_whole_call_beside_a_subclass_and_after_a_write_to_an_input():
    def fn(x, weight, total):
        total.add_(1)
        return torch.kron(F.linear(x, weight), x[:2])

    weight = ScaleTensorSubclass(torch.randn(3, 4), torch.tensor(0.5))
    jitted, total = sferic.jit(fn, [], strict=True), torch.zeros(())
    for x in (torch.randn(n, 4) for n in (5, 7, 9, 40)):
        assert_same(jitted(x, weight, total), fn(x, weight, torch.zeros(())))
    assert (total, sferic.stats(jitted).compiles, whole_calls(jitted)) == (4, 2, ["whole_kron"])


def test_a_second_derivative_through_a_whole_call():
    def fn(x):
        return torch.block_diag(x, x).sin().sum()

    def curvature(fn, x):
        return torch.autograd.grad(torch.autograd.grad(fn(x), x, create_graph=True)[0].square().sum(), x)

    jitted = sferic.jit(fn, [], strict=True)
    for x in (leaf(n, 4) for n in (5, 7, 9)):
        assert_same(curvature(jitted, x), curvature(fn, x))
    assert whole_calls(jitted)


def test_a_size_that_was_equal_by_chance_costs_one_trace():
    over_sizes(lambda x, y: torch.block_diag(x, x) * 2, lambda n: (leaf(n, 4), None), 3, (5, 2, 3, 7, 2, 9))


def test_a_size_that_never_changes_is_fixed_instead():
    def fn(x, y):
        return torch.kron(x, x), y * 2

    assert not whole_calls(over_sizes(fn, lambda n: (leaf(3), leaf(n)), 1, dynamic=True))


def test_a_call_whose_number_of_results_varies_does_not_stay_whole():
    assert not whole_calls(over_sizes(lambda x: torch.unbind_copy(x), rows, 3, (5, 7, 3)))


def test_a_rehearsal_stops_before_a_write_to_an_operand():
    x = torch.ones(3)
    proxy, recorder = TensorProxy(Layout.of(x)), Recorder(Host())
    with recorder.recording(), recorder.paused(), pytest.raises(rehearsal.Unsuitable):
        rehearsal.rehearse(lambda t: t[1:].mul_(2) + 1, ((proxy,), {}), {proxy: x}, [False])
    assert x.tolist() == [1, 1, 1]


def test_a_whole_call_raises_eagers_error():
    jitted = over_sizes(
        lambda x, y: torch.linalg.multi_dot([x.T, y, y.T]), lambda n: rows(n) * 2, sizes=(5, 7)
    )
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        jitted(leaf(5, 4), leaf(6, 4))


# ----- Custom operators

calls = []


@torch.library.custom_op("without_rules::positive", mutates_args=())
def positive(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    calls.append(len(x))
    return x[x[:, 0] > 0], (x[:, 0] > 0).nonzero()[:, 0].clone()


@positive.register_fake
def _(x):
    count = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(count, x.shape[1]), x.new_empty(count, dtype=torch.int64)


def _remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0], output[1])


positive.register_autograd(
    lambda ctx, gradient, _: torch.zeros_like(ctx.saved_tensors[0]).index_add(
        0, ctx.saved_tensors[1], gradient
    ),
    setup_context=_remember,
)


def with_positive_rows(count):
    x = -torch.rand(12, 4)
    x[:count] *= -1
    return (x.requires_grad_(),)


def test_one_trace_serves_every_count_of_a_custom_operator():
    def fn(x):
        found, positions = positive(x)
        return (found * positions[:, None] + 1).sum(0), found[:3] * 2

    counts = (12, 4, 0, 1, 7)
    calls.clear()
    jitted = over_sizes(fn, with_positive_rows, 1, counts, executors=["c"])
    assert len(calls) == 2 * len(counts)
    assert ran_by(jitted, "c")


def test_a_fake_implementation_that_reads_a_size():
    @torch.library.custom_op("without_rules::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        calls.append(len(x))
        return torch.cat([x, x])

    doubled.register_fake(lambda x: x.new_empty(2 * len(x), 4))
    calls.clear()
    assert not whole_calls(over_sizes(lambda x: doubled(x) + 1, lambda n: (torch.randn(n, 4),)))
    assert len(calls) == 10


def test_an_operator_that_nothing_has_used_yet():
    library = torch.library.Library("without_rules", "FRAGMENT")
    library.define("unused(Tensor x) -> Tensor")
    library.impl("unused", lambda x: x + 1, "CompositeExplicitAutograd")
    jitted = sferic.jit(
        lambda x: (torch.ops.without_rules.unused(x), hasattr(torch.ops.aten, "none")), strict=True
    )
    for _ in range(2):
        assert_same(jitted(torch.ones(2)), (torch.full((2,), 2.0), False))
    assert sferic.stats(jitted).hits == 1


def test_other_shapes_from_data_are_measured():
    over_sizes(lambda x: x.unique(dim=0) * 2, lambda n: (torch.arange(200)[:, None].repeat(1, 2) % n,), 1)


# ----- Formulas in place of guards


def test_limits_on_a_count_need_no_branch():
    def fn(x):
        found = x[x[:, 0] > 0]
        result = x * 2
        result[(x[:, 0] > 0).nonzero()[:, 0]] = found.sin()
        return found[:3] + 1, found[-5:] + 1, found[2:] + 1, result

    over_sizes(fn, with_positive_rows, 1, (12, 4, 0, 1, 3, 7))


def test_min_and_max_of_sizes_need_no_guard():
    def fn(x):
        return x.topk(min(len(x), 6), 0).values, x[: max(2, len(x) - 8, 1)] * min(x.shape)

    over_sizes(fn, rows)


ROUNDINGS = [
    lambda n: int(math.ceil(float(n) / 32.0) * 32.0),
    lambda n: (
        math.floor(n / 7),
        math.ceil(n / 7),
        int(n / 7),
        round(n / 2),
        int(3.0 * n),
        math.floor(n * 3.0 / 7),
    ),
    lambda n: (
        int(n / 7 * 7),
        math.floor(n / 49 * 49.0),
        int(n * 0.1),
        int(n * min(128 / (abs(n) + 1), 224 / (abs(n) + 9))),
    ),
]


@pytest.mark.parametrize("fn", ROUNDINGS)
def test_integers_that_pass_through_floats_round_as_in_python(fn):
    jitted = sferic.jit(fn, strict=True)
    for n in [5, 6, *range(-70, 70), 2**52 + 1, 2**53 + 1, -(2**60) - 1]:
        assert jitted(n) == fn(n)
    assert sferic.stats(jitted).hits > 130


def test_a_loop_over_as_many_rows_as_data_says():
    def by_class(x, classes):
        result = torch.zeros_like(x)
        for label in classes.unique():
            members = (classes == label).nonzero()[:, 0]
            result[members] = positive(x[members].detach())[0].sum(0) + x[members].softmax(0)
        return result

    jitted, compiles = sferic.jit(by_class, [], strict=True), []
    for count in (3, 5, 4, 6, 2, 9, 7, 14, 1):
        args = leaf(60, 4), torch.arange(60) % count
        assert_same(observe(jitted, args), observe(by_class, args))
        compiles.append(sferic.stats(jitted).compiles)
    assert compiles[3] == compiles[-2], sferic.explain(jitted)


def test_overwriting_what_a_whole_call_has_saved_raises_as_in_eager():
    def fn(x):
        result = (y := x * 2).cumprod(0)
        y[:, 0] += x[:, 1].sin()
        return result, y

    jitted = sferic.jit(fn, strict=True)
    for run, size in ((fn, 5), (jitted, 5), (jitted, 7), (jitted, 9)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(leaf(size, 4))[0].sum().backward()


def test_an_earlier_line_raises_on_the_values_that_a_whole_call_would_be_tried_on():
    def fn(x, index):
        return torch.kron(x.index_select(0, index), x)

    jitted, x = sferic.jit(fn, dynamic=True, executors=[]), torch.randn(3, 4)
    with pytest.raises(IndexError):
        jitted(x, torch.tensor([0, 7]))
    torch.testing.assert_close(jitted(x, index := torch.tensor([0, 2])), fn(x, index))
