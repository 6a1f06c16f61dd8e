"""Arrays, lists and texts that are made from results stay in the one trace."""

import collections
import dataclasses
import io
import json
import logging
import os

import numpy as np
import pytest
import torch
from helpers import assert_same, ran_by, verify_traces
from subclass_zoo import ScaleTensorSubclass

import sferic

LENGTHS = (3, 4, 5, 40, 2, 700)


def plain(value):
    """So that `==` can compare arrays."""
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.strides, value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return {key: plain(item) for key, item in value.items()} if type(value) is dict else value


def compare(fn, most=2, lengths=LENGTHS, strict=True):
    jitted = sferic.jit(fn, executors=["torch"], strict=strict)
    for length in lengths:
        expected = (given := torch.randn(length, 2)).clone()
        assert_same(plain(jitted(given)), plain(fn(expected)))
        assert_same(given, expected)
    assert sferic.stats(jitted).compiles <= most, sferic.explain(jitted)
    if strict:
        verify_traces(jitted)
    return jitted


@dataclasses.dataclass
class Report:
    loss: float
    scores: torch.Tensor


CONSUMERS = {
    "numpy": lambda x: (x * 2).numpy(),
    "numpy of a view": lambda x: {"a": [x.sin().T.cpu().numpy(force=True)]},
    "asarray": lambda x: (np.asarray(x + 1), np.array(x.T)),
    "array methods": lambda x: (
        (a := x.numpy()).astype(np.float64).flatten().tolist(),
        a.copy(),
        a[1],
        a[-1].tolist(),
        x.sum()[None].numpy().squeeze().item(),
    ),
    "array fields": lambda x: ((a := x.numpy()).shape, a.ndim, a.dtype, len(a), np.round(a, 2)),
    "array of one number": lambda x: (
        float(a := x.sum().numpy()),
        f"{a:.2f} {a!r} {a}",
        "%.1f" % a,  # noqa: UP031
        a.tolist(),
    ),
    "shape": lambda x: f"{x.shape} {[len(x)]}",
    "tolist": lambda x: x.exp().tolist(),
    "tolist of bools": lambda x: (x > 0).tolist(),
    "tolist of a selection": lambda x: x[x > 0].tolist(),
    "f-string": lambda x: f"{x.max().item():.2f} of {len(x):>5}, {x.min().item()!r} {x.argmax():03d}",
    "0-d tensor": lambda x: f"{x.sum():.3f} {x.sum()} {x.sum() > 1e9} {x.sum()!s}",
    "tensor": lambda x: (f"{x * 2}", str(x), repr(x.long()), f"{x.numpy()}", f"{x.tolist()}"),
    "percent": lambda x: "%.2f%% %d %5s %r %x" % (x.sum(), x.max().item(), x.min().item(), x[0], len(x)),  # noqa: UP031
    "percent by name": lambda x: "%(a)e %(b)s" % {"a": x.sum().item(), "b": [x.max().item()]},  # noqa: UP031
    "format": lambda x: f"{x.sum():.1f} {len(x)} {x[0]}" + format(x.max().item(), "e"),
    "round": lambda x: (round(x.sum().item(), 2), str(round(x.sum().item()))),
    "join": lambda x: ", ".join(f"{k}={v:.3f}" for k, v in {"a": x.sum(), "b": x.max().item()}.items()),
    "methods": lambda x: f" {x.sum():.4f}e".strip().upper().rjust(12)[:-1],
    "containers": lambda x: str({"a": [x.sum().item(), (x[0], "b")], "c": collections.OrderedDict(n=len(x))}),
    "dataclass": lambda x: repr(Report(x.sum().item(), x[0])),
    "json": lambda x: json.dumps({"a": x.log().min().item(), "b": [x.tolist(), f"{len(x)}"]}, indent=1),
    "json, interpreted": lambda x: json.dumps({"a": x.sum().item(), 1.5: f"{x.sum()}"}, allow_nan=False),
}


@pytest.mark.filterwarnings("ignore:__array__")
@pytest.mark.parametrize("name", CONSUMERS)
def test_a_consumer_of_results_stays_in_the_trace(name):
    compare(CONSUMERS[name])


def test_with_kernels_and_gradients():
    def step(x):
        y = (x * 2).relu()
        return y.sum(), y.detach().numpy(), y.tolist(), f"{y} {y[0, 0]:.2f} {x}"

    jitted = sferic.jit(step, strict=True)
    for length in LENGTHS:
        x = torch.randint(-9, 9, (length, 2)).float().requires_grad_()
        got, expected = jitted(x), step(x)
        assert_same(plain(got), plain(expected))
        assert_same(torch.autograd.grad(got[0], x), torch.autograd.grad(expected[0], x))
    assert sferic.stats(jitted).compiles == 2 and ran_by(jitted, "c"), sferic.explain(jitted)


def test_parameters_and_subclasses_print_as_in_eager():
    class Shown(ScaleTensorSubclass):
        def __repr__(self):
            return f"Shown({self.x}, {self.scale:.2f})"

    weight, shown = torch.nn.Parameter(torch.randn(2)), Shown(torch.randn(3), torch.tensor(2.0))
    compare(lambda x: (repr(weight), f"{weight} {[weight, x * weight]}", repr(shown)))


def test_a_later_write_shows_in_an_array_and_nowhere_else():
    def f(x):
        y = x + 1
        seen = y.numpy(), x.numpy(), y.numpy().copy(), y.tolist(), f"{y} {x} {y.numpy()}"
        y.mul_(3).unsqueeze_(0)
        x.add_(1)
        return seen

    compare(f)


def test_an_array_shares_memory_with_its_tensor():
    jitted = sferic.jit(lambda x: (y := x + 1, y.numpy(), a := x[1:].numpy(), a), strict=True)
    for _ in range(2):
        y, array, part, again = jitted(x := torch.zeros(3))
        array[0], part[0] = 7, 8
        assert y[0] == 7 and x[1] == 8 and part is again


def test_print_options_apply_where_the_text_is_made():
    def f(x):
        torch.set_printoptions(precision=1)
        text = str(x)
        torch.set_printoptions(precision=4)
        return text, str(x)

    compare(f)


def test_logs_and_streams_get_the_values_of_the_time(capsys):
    def run(jit):
        stream, logger = io.StringIO(), logging.Logger("metrics")
        logger.addHandler(logging.StreamHandler(stream))

        @jit
        def step(x):
            metrics = collections.defaultdict(float, loss=x.sum().item())
            logger.info(f"loss {metrics['loss']:.3f}")
            logger.info("%s %s %s", metrics, x, x.numpy())
            metrics["loss"] += 1
            x.add_(1)
            stream.write(json.dumps(metrics) + "\n")
            print(f"{x.max():.1f}", x.tolist())

        for length in LENGTHS:
            step(torch.arange(length) / 3)
        return step, stream.getvalue(), capsys.readouterr().out

    step, *got = run(lambda fn: sferic.jit(fn, executors=["torch"], strict=True))
    assert got == [*run(lambda fn: fn)[1:]] and sferic.stats(step).compiles == 2


class Heads:
    size2, size3, size4 = 1.0, 2.0, 3.0


def _handles_type_errors(x):
    try:
        return x * len(os.fspath(f"{len(x)}"))
    except TypeError:
        return x - 1


def _changes_its_list(x):
    values = (x > 0).tolist()
    values.append(1)
    return values


LOOKING = {
    "length": lambda x: x * len(f"{x.sum().item():.0f}"),
    "comparison": lambda x: x + (f"{len(x)}" == "3"),
    "attribute": lambda x: x * getattr(Heads, f"size{len(x)}"),
    "key": lambda x: x * {"2": 1, "3": 2, "4": 3}[str(len(x))],
    "elements": lambda x: [round(a, 2) for a, _ in x.tolist()],
    "tensor": lambda x: torch.tensor(x.repeat(9, 1).tolist()),
    "class": lambda x: (isinstance(t := x.repeat(9, 1).tolist(), list), type(f"{x}") is str, t is None),
    "change": _changes_its_list,
    "handler": _handles_type_errors,
    "character": lambda x: f"{len(x) + 65:c}",
}


@pytest.mark.parametrize("name", LOOKING)
def test_a_value_that_the_program_looks_at_is_real(name):
    compare(LOOKING[name], most=8, lengths=(2, 3, 4, 3, 2))


@pytest.mark.parametrize(("make", "most"), [(lambda x: x.repeat(9, 1), 3), (lambda x: x > 9, 20)])
def test_a_list_that_only_one_branch_looks_at(make, most):
    def f(x):
        values = make(x).tolist()
        return values[0][0] if x[0, 0] > 0 and x[0, 1].item() > 0 else values

    compare(f, most, lengths=[2] * 20)


def _writes_through(x):
    y = x + 1
    y.numpy()[0] = 5
    return y * 2


@pytest.mark.parametrize("fn", [_writes_through, lambda x: x * x.numpy().max(), lambda x: x * len(str(x))])
def test_looking_at_an_array_or_a_tensors_text_breaks_the_line(fn):
    with pytest.raises(sferic.UnsupportedError, match=r"hands out a tensor's memory|formats a tensor's"):
        compare(fn)
    with pytest.warns(UserWarning, match="for one line"):
        compare(fn, most=12, lengths=(2, 2, 2), strict=False)


@pytest.mark.parametrize(
    "risky",
    [
        lambda x: f"{x.sum().item():d}",
        lambda x: f"{x:.2f}",
        lambda x: "%d" % (x.sum() / (x[0, 0] > 0)).item(),  # noqa: UP031
        lambda x: "%s %s" % (x.sum().item(),),  # noqa: F507, UP031
        lambda x: json.dumps([(x.sum() / (x[0, 0] > 0)).item()], allow_nan=False),
        lambda x: json.dumps({"a": x}),
        lambda x: x.bfloat16().numpy(),
        lambda x: x.clone().requires_grad_().numpy(),
    ],
)
@pytest.mark.filterwarnings("ignore:Sferic runs")
def test_an_error_is_raised_where_eager_raises_it(risky):
    def f(x):
        try:
            text = risky(x)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            return type(error), x.add_(1)
        return text, x.add_(2)

    compare(f, most=12, lengths=[2] * 8, strict=False)


def test_an_unused_text_costs_nothing_and_a_raised_one_is_right():
    def f(x):
        message = f"{len(x)} rows are too many in {x.shape}"
        if len(x) > 700:
            raise ValueError(message)
        return x + 1

    jitted = compare(f)
    assert not sferic.last_epilogue_traces(jitted)
    with pytest.raises(ValueError, match="701 rows"):
        jitted(torch.ones(701, 2))


def test_across_the_pieces_of_a_loop():
    def f(x):
        notes, first = [], x.tolist()
        while x.abs().max() > 0.1:
            notes.append(f"{x.sum():.3f}")
            x = x / 2
        return notes, first, x.numpy()

    compare(f, most=6)


def test_in_a_long_loop():
    def f(x):
        notes, text = [], ""
        for _ in range(40):
            x = (x * 0.9).tanh()
            notes.append(x.numpy())
            text += f"{x[0, 0]:.2f} "
        return notes, text

    compare(f, lengths=(2, 3, 4))


def test_a_rolled_loop_carries_them_along():
    def f(x):
        y = x + 1
        kept = y.numpy(), f"{y}"
        for _ in range(400):
            kept = (kept[0], kept[1])
            y.mul_(0.99).add_(x)
        return kept

    assert len(sferic.last_traces(compare(f, lengths=(2, 3, 4)))[0].bound_symbols) < 50


def test_a_stored_trace_makes_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_STORE_TRACES", "1")
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    for name in ("array methods", "percent", "format", "methods", "containers", "json", "tensor"):
        sferic.explain(compare(CONSUMERS[name], lengths=(3, 4)))  # which waits for the files
        assert sferic.stats(compare(CONSUMERS[name], lengths=(9, 20))).loads == 1, name
