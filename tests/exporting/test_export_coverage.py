"""An export covers more than its example's own path and sizes, and says what it leaves out."""

import copy
import io
import pickle
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from subclass_zoo import ScaleTensorSubclass
from torch import nn, randn

import sferic

pytestmark = pytest.mark.filterwarnings("error:Sferic")


@pytest.fixture
def exported(folder):
    def export_and_load(fn, *args, executor="torch", **options):
        sferic.export(sferic.jit(fn, [executor]), args, folder, **options)
        return sferic.load(folder)

    return export_and_load


def marked(*shape, dims=0):
    sferic.mark_dynamic(x := randn(shape), dims)
    return x


def agrees(loaded, fn, *args):
    copies = copy.deepcopy(args)
    assert_same((loaded(*args), args), (fn(*copies), copies))


def nested(x):
    if x.add_(0.01).sum() > 0:
        return x.exp() if x.max() > 2 else x.sin()
    return x.cos() * (2 if (x < -2).any() else 3)


def on_numbers(x):
    total, count = x.sum().item(), int((x > 0).sum())
    return x * total if total > 0.5 else x + count if count == 1 else x - count


SCALED = ScaleTensorSubclass(randn(1), torch.tensor(2.0))


@pytest.mark.parametrize(
    ("fn", "executor"),
    [(nested, "torch"), (on_numbers, "torch"), (lambda x: x * SCALED if x[0] > 0 else x - SCALED, "c")],
)
def test_both_sides_at_every_size(fn, executor, exported):
    loaded = exported(fn, marked(4), executor=executor)
    assert loaded.uses_kernels == (executor == "c")
    for size in (1, 2, 300):
        for fill in (3.0, 0.1, -0.1, -3.0):
            agrees(loaded, fn, torch.rand(size) / 100 + fill)


@pytest.mark.parametrize(
    ("fn", "examples", "calls"),
    [
        (lambda a, b: (a.view(3, -1) - b).t().reshape(-1), [12, 4], [(3 * n, n) for n in (1, 2, 70)]),
        (lambda a, b: (a.view(2000, -1) - b).t().flatten(), [6000, 3], [(2000, 1), (8000, 4)]),
        (lambda a, b: a[1:] * b, [6, 5], [(n + 1, n) for n in (1, 2, 70)]),
        (lambda a: a.view(4, -1).t().contiguous(), [12], [(4,), (8,), (400,)]),
        (lambda a: F.avg_pool1d(a.expand(2, -1), 3, 2).t().flatten(), [20], [(n,) for n in range(3, 9)]),
        (lambda a: a.exp() if len(a) < 10 else a.sin(), [4], [(1,), (9,), (10,), (3000,)]),
        (lambda a: a.exp() if len(a) % 2 else a.sin(), [4], [(n,) for n in range(1, 7)]),
    ],
    ids=["a multiple", "a large multiple", "an offset", "a quotient", "a window", "a threshold", "parity"],
)
def test_other_sizes(fn, examples, calls, exported):
    loaded = exported(fn, *map(marked, examples))
    for sizes in calls:
        agrees(loaded, fn, *map(randn, sizes))


def test_a_side_on_which_the_program_raises_is_no_assumption(exported):
    def fn(x):
        if x.isnan().any() or len(x) > 8:
            raise ValueError("bad input")
        return x + 1

    loaded = exported(fn, marked(4))
    agrees(loaded, fn, randn(8))
    with pytest.raises(ValueError, match="does not cover"):
        loaded(torch.full((4,), torch.nan))


def halving(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def repeating(x):
    return x.sin() + len([*range(int(x.gt(-9).sum()))])


def counting(x, calls={"count": 1}):  # noqa: B006
    if x.sum() < -99:
        calls["count"] += 1
    return x * calls["count"]


@pytest.mark.parametrize(
    ("fn", "assumption"),
    [
        (
            lambda x: x + 1 if x.sum() > -99 else x + x.data_ptr(),
            r"tensor at test_export_coverage.py:\d+ is True",
        ),
        (lambda x: x + 1 if len(x) <= 5000 else x, r"`x.shape\[0\] <= 5000`.* x.shape\[0\] == 5001"),
        (halving, "is False|is True"),
        (repeating, r"`u0 == \d+` holds"),
        (counting, "is False"),
    ],
    ids=["untraceable", "a large size", "a loop", "a count", "Python state"],
)
def test_what_is_still_assumed_is_said(fn, assumption, exported):
    with pytest.warns(UserWarning, match=f"the export assumes that .*({assumption})") as caught:
        loaded = exported(fn, x := marked(4))
    assert [warning.filename for warning in caught] == [__file__]
    agrees(loaded, fn, x)


def test_another_example_lifts_an_assumption(exported):
    def fn(x):
        return x + 1 if len(x) <= 5000 else x

    agrees(exported(fn, marked(4), more_examples=[(marked(6000),)]), fn, randn(9000))


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))
        self.last_row = self.total[1]

    def forward(self, x):
        self.total += x
        return (self.last_row * x).exp()


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save]
)
def test_a_loaded_export_is_pickled_whole(duplicate, exported, folder):
    model = Accumulating()
    loaded = exported(model, marked(2, 4, dims=[]), executor="c")
    agrees(loaded, model, randn(2, 4))
    shutil.rmtree(folder)
    twin, before = duplicate(loaded), model.total.clone()
    for _ in range(2):
        agrees(twin, model, randn(2, 4))
    assert twin.uses_kernels
    assert_same(loaded.weights["total"], before)
