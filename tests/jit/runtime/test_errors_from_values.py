"""An error that depends on a tensor's values comes on exactly the calls on which eager raises it."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by

import sferic
from sferic.ir.aten import traits
from sferic.ir.decompositions.registry import RULES

pytestmark = pytest.mark.filterwarnings("ignore:Sferic runs")
GOOD, BAD = torch.eye(4), torch.full((4, 4), torch.nan)


def outcome(fn, *args):
    try:
        return fn(*args)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        assert not isinstance(error, sferic.UnsupportedError)
        return type(error).__name__


def assert_like_eager(fn, calls, **options):
    """Each call's arguments are copied for each side, and compared afterwards too."""
    jitted = sferic.jit(fn, strict=True, **options)
    for args in calls:
        ours, eagers = ([a.clone() if isinstance(a, torch.Tensor) else a for a in args] for _ in range(2))
        torch.manual_seed(0)
        got = outcome(jitted, *ours)
        torch.manual_seed(0)
        assert_same((got, ours), (outcome(fn, *eagers), eagers))
    assert sferic.stats(jitted).hits
    return jitted


CHECKING = {
    "division": (lambda t: 10 // t, [1, 2], [1, 0]),
    "remainder": (lambda t: 10 % t, [1, 2], [1, 0]),
    "binary cross entropy": (lambda t: F.binary_cross_entropy(t, t * 0), [0.1, 0.2], [0.1, 1.5]),
    "cross entropy": (lambda t: F.cross_entropy(torch.ones(len(t), 3), t), [1, 2], [1, 7]),
    "inverse": (lambda t: torch.linalg.inv(t.diag()), [1.0, 2.0], [1.0, 0.0]),
    "cholesky": (lambda t: torch.linalg.cholesky(t.diag()), [1.0, 2.0], [1.0, -1.0]),
    "svd": (lambda t: torch.linalg.svdvals(t.diag()), [1.0, 2.0], [1.0, torch.nan]),
    "embedding bag": (lambda t: F.embedding_bag(t[None], torch.ones(3, 2)), [1, 2], [1, 9]),
    "index_add": (lambda t: torch.zeros(3).index_add(0, t, t.float()), [1, 2], [1, -1]),
    "bincount": (torch.bincount, [1, 2], [1, -2]),
    "multinomial": (lambda t: torch.multinomial(t, 1), [1.0, 2.0], [1.0, -2.0]),
    "bernoulli": (torch.bernoulli, [0.5, 0.2], [0.5, 2.0]),
    "one_hot, too high": (lambda t: F.one_hot(t, 3).float() * 0.9, [0, 1], [0, 3]),
    "one_hot, negative": (lambda t: F.one_hot(t, num_classes=3) + 1, [0, 1], [-100, 1]),
    "one_hot, no count": (lambda t: F.one_hot(t) + 1, [0, 1], [-1, 1]),
    "masked_fill": (lambda t: torch.ones(3).char().masked_fill(t[:1] > 0, t[1]) * 2, [1, 2], [1, 300]),
    "int": (lambda t: int(t.sum() * 0), [0.0, 1.0], [0.0, torch.nan]),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("use", ["used", "unused", "handled"])
@pytest.mark.parametrize("name", CHECKING)
def test_bad_values_on_first_and_cached_calls(name, use, dynamic):
    fn, good, bad = CHECKING[name]

    def handled(t, count):
        count.add_(1)
        try:
            fn(t)
        except (RuntimeError, IndexError, ValueError):
            return count.mul_(10) + 0
        return count.add_(2) + 0

    programs = {"used": lambda t, _: fn(t), "unused": lambda t, _: (fn(t), t + 1)[1], "handled": handled}
    values = [bad, good, good, bad, good * 2, good * 50, bad * 50, good]
    assert_like_eager(programs[use], [(torch.tensor(v), torch.zeros(1)) for v in values], dynamic=dynamic)


def test_one_hot_still_fuses():
    jitted = assert_like_eager(lambda t: F.one_hot(t, 3) * 0.9, [(torch.tensor([0, 1]),)] * 2)
    assert ran_by(jitted, "c")


def test_a_symbolic_divisor_of_an_unused_result():
    assert_like_eager(lambda t, n: (t // n, t + 1)[1], [(torch.arange(3), n) for n in (2, 3, 4, 0, 5)])


def test_a_handler_of_an_error_in_shapes_is_traced():
    def f(x):
        try:
            return x @ x[1:]
        except RuntimeError:
            return x + 1

    assert not sferic.stats(assert_like_eager(f, [(GOOD,), (BAD,)])).fallbacks


def test_unused_result_in_a_call_that_needs_gradients():
    weight = torch.ones(4, requires_grad=True)
    assert_like_eager(lambda a: (torch.linalg.eigh(a * weight), a @ weight)[1], [(GOOD,), (GOOD,), (BAD,)])


class Ignoring:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return kind is not None


@contextlib.contextmanager
def ignoring():
    try:  # noqa: SIM105
        yield
    except torch.linalg.LinAlgError:
        pass


def stacked():
    stack = contextlib.ExitStack()
    stack.enter_context(Ignoring())
    return stack


def under(manager):
    def f(calls, a):
        calls.add_(1)
        with torch.no_grad(), manager():
            return torch.linalg.eigvalsh(a)
        return calls * 2

    return f


def returning_in_finally(calls, a):
    result = calls.add_(1) * 2
    try:
        result = torch.linalg.eigvalsh(a)
    finally:
        return result  # noqa: B012


def catching_many(calls, a):
    calls.add_(1)
    try:
        return torch.linalg.eigvalsh(a)
    except (warnings._OptionError, torch.cuda.OutOfMemoryError, torch.jit.Error, torch.linalg.LinAlgError):
        return calls * 2


def catching_a_group(calls, a):
    result = calls.add_(1) * 2
    try:
        result = torch.linalg.eigvalsh(a)
    except* RuntimeError:
        pass
    return result


HANDLERS = [
    *map(under, (lambda: contextlib.suppress(RuntimeError), Ignoring, ignoring, stacked)),
    returning_in_finally,
    catching_many,
    catching_a_group,
]


@pytest.mark.parametrize("fn", HANDLERS)
def test_every_kind_of_handler_runs_after_a_write(fn):
    assert_like_eager(fn, [(torch.zeros(1), a) for a in (GOOD, GOOD, BAD, GOOD)])


def test_blocks_that_let_errors_pass_cost_no_copy_of_what_is_written():
    @contextlib.contextmanager
    def tidying():
        try:
            yield
        finally:
            torch.ones(1)

    def f(cache, position):
        try:
            with torch.no_grad(), torch.autocast("cpu"), tidying(), contextlib.nullcontext():
                return cache.index_fill_(0, position, 1)[position]
        finally:
            torch.ones(1)

    jitted = sferic.jit(f, strict=True)
    jitted(torch.zeros(4), torch.tensor([1]))
    with torch.profiler.profile() as profile:
        assert jitted(torch.zeros(4), torch.tensor([2])) == 1
    assert "aten::clone" not in {event.name for event in profile.events()}


def test_the_table_of_traits_names_real_operators_once():
    names = [name for _, row in traits._ROWS for name in row.split()]
    assert len(names) == len(set(names))
    assert [
        name for name in names if name[0] != "*" and not hasattr(torch.ops.aten, name.split(".")[0])
    ] == []


def test_a_fused_operator_either_never_raises_or_checks_an_index():
    """A rule that dropped a check of its operator's would lose the error."""
    packets = [getattr(torch.ops.aten, name.partition(".")[0], None) for name in RULES]
    overloads = [getattr(packet, name) for packet in packets if packet for name in packet.overloads()]
    fused = [op for op in overloads if RULES.find(op)]
    raising = {traits.operator_name(op) for op in fused if traits.Trait.NEVER_RAISES not in traits.traits(op)}
    assert raising == {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
