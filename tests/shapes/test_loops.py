"""Loops whose number of iterations depends on data or on a symbolic number."""

import contextlib
import functools
import threading
import weakref

import pytest
import torch
from helpers import assert_same, ran_by, verify_traces
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import sferic

POWERS = (3, 9, 5, 40, 1, 0, 17)


def reaching(power, size=4):
    """It takes `power` halvings to bring this to 1 or below."""
    return (torch.rand(size) / 4 + 0.7) * 2.0**power


def halve(x):
    while x.max() > 1:
        x = x * 0.5
    return x


def compare(fn, arguments, most, is_cut=True, **options):
    """`arguments` has a tuple or a tensor for each call."""
    jitted = sferic.jit(fn, **{"strict": True, "executors": []} | options)
    for given in arguments:
        given = given if type(given) is tuple else (given,)
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in given]
        assert_same(jitted(*given), fn(*copies))
        assert_same(list(given), copies)
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles <= most and not sferic.stats(jitted).fallbacks, sferic.explain(
        jitted
    )
    assert any(compilation.site for compilation in jitted.compilations) == is_cut
    return jitted


def with_steps(x):
    steps = 0
    while (error := x.max().item()) > 1:
        x, steps = x * 0.5, steps + 1
    return x, steps, error


def with_break(x):
    for step in range(100):
        if x.max() <= 1:
            break
        x = x * 0.5 + step * 1e-9
    else:
        step = -1
    return x, step


def with_return(x):
    while True:
        x = x * 0.5
        if x.max() > 1:
            continue
        return x


def in_place(x):
    view = x[1:]
    while x.max() > 1:
        x.mul_(0.5)
    return view + 1


def in_closure(x):
    def shrink():
        nonlocal x
        x = x * 0.5

    while x.max() > 1:
        shrink()
    return x


def in_expression(x):
    return {"a": [x + 1, torch.add(x, other=halve(x), alpha=2)], "b": (lambda: halve(x * 4))()}


def in_handled_block(x):
    try:
        while x.max() > 1:
            try:
                x = x * 0.5
                raise KeyError
            except KeyError:
                x = x + 0.01
    finally:
        x = -x
    return x


def with_generator_in_test(x):
    while any(part > 1 for part in x.unbind()[:1]):
        x = x * 0.5
    return x


def with_locals(x):
    unused = x + 1
    while x.max() > 1:
        x = x * 0.5
    return locals()["unused"]


def with_weak_reference(x):
    kept = x + 1
    reference = weakref.ref(kept)
    while x.max() > 1:
        x = x * 0.5
    return reference() * 2


def with_growing_tuple(x):
    seen = ()
    while x.max() > 1:
        x = x * 0.5
        seen += (x,)
    return seen


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Derived(Base):
    def forward(self, x):
        while x.max() > 1:
            x = x * 0.5
        return super().forward(x)


@pytest.mark.parametrize(
    "fn",
    [
        *(with_steps, with_break, with_return, in_place, in_closure, in_expression, in_handled_block),
        *(with_generator_in_test, with_locals, with_weak_reference, with_growing_tuple, Derived().__call__),
    ],
    ids=lambda fn: fn.__name__,
)
def test_any_number_of_iterations_takes_a_few_traces(fn):
    jitted = compare(fn, map(reaching, POWERS), most=8)
    before = sferic.stats(jitted)
    assert_same(jitted((x := reaching(90)).clone()), fn(x))
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (before.compiles, before.hits + 1)


def test_the_body_is_one_fused_trace_for_all_sizes():
    calls = [reaching(power, size) for power, size in ((3, 4), (5, 7), (30, 5000), (9, 2))]
    jitted = compare(halve, calls, most=6, executors=None)
    assert ran_by(jitted, "c") and "s0" in str(sferic.last_traces(jitted)[-1])
    assert "which goes on at" in sferic.explain(jitted) and "ran 8 times in the last call" in sferic.explain(
        jitted
    )


def test_a_loop_that_counts_down_a_tensor():
    def fn(x, left):
        while left > 0:
            x, left = x.sin(), left - 1
        return x

    compare(fn, [(torch.randn(3), torch.tensor(count)) for count in (5, 300, 2, 9)], most=6)


def over_rows(x):
    state = torch.zeros(3)
    for row in range(len(x)):
        state = (state + x[row]).tanh()
    return state


def backwards(x):
    for row in range(len(x) - 1, 0, -2):
        x[row - 1] += x[row]
    return row


def counting_by_hand(x):
    row, total = 0, x[0] * 0
    while row < len(x):
        total, row = total * 0.5 + x[row], row + 1
    return total


@pytest.mark.parametrize(("fn", "is_cut"), [(over_rows, False), (backwards, True), (counting_by_hand, True)])
def test_a_loop_over_a_symbolic_size(fn, is_cut):
    compare(fn, [torch.randn(length, 3) for length in (*range(4, 20), 300, 2)], most=7, is_cut=is_cut)


@pytest.mark.parametrize(
    "walk",
    [
        lambda xs: range(3, 0, -1),
        lambda xs: xs,
        lambda xs: tuple(xs),
        lambda xs: reversed(xs),
        lambda xs: enumerate(zip(xs, range(2)), 5),
    ],
)
def test_a_loop_inside_a_loop_over_a_sequence(walk):
    def fn(x):
        items, seen = [1.5, 2.5], []
        for item in walk(items):
            seen.append(item)
            x = halve(x * 8)
            if len(seen) == 1:
                items.append(3.5)
        return x, seen

    compare(fn, map(reaching, POWERS), most=12)


def under_lock(x, lock=threading.Lock()):  # noqa: B008
    with lock:
        return halve(x)


@contextlib.contextmanager
def managed():
    yield


def under_generator(x):
    with managed():
        return halve(x)


def with_shared_iterator(x):
    numbers = iter(range(5))
    for first in numbers:
        return halve(x), first, next(numbers)


def with_address(x):
    addresses = {id(items := [])}
    return halve(x), id(items) in addresses


def in_property(x):
    return sorted([x], key=lambda t: halve(t).sum().item())


def with_fixed_count(x):
    for _ in range(3):
        x = x * 0.5 if x.max() > 1 else x
    return x


def while_handling(x):
    try:
        raise KeyError
    except KeyError:
        return halve(x)


@pytest.mark.parametrize(
    "fn",
    [
        under_lock,
        under_generator,
        with_shared_iterator,
        with_address,
        in_property,
        with_fixed_count,
        while_handling,
    ],
)
def test_other_loops_are_unrolled(fn):
    compare(fn, map(reaching, (2, 4, 2)), most=2, is_cut=False)


def test_a_loop_that_differs_in_each_iteration_is_unrolled_after_a_while():
    rates = [1 - 1 / (n + 2) for n in range(100)]

    def fn(x):
        for step in range(100):
            x = x * rates[step]
            if x.max() < 1:
                break
        return x

    jitted = compare(fn, [torch.full((2,), 90.0)] * 3, most=20)
    assert sferic.stats(jitted).hits == 1


@pytest.mark.parametrize(
    "use",
    [
        len,
        list,
        sum,
        lambda t: t[-1],
        lambda t: isinstance(t, tuple),
        lambda t: t == (),
        lambda t: (0, *t),
        bool,
    ],
)
def test_a_growing_tuple_can_be_read(use):
    def fn(x):
        seen, answers = (), []
        while x.max() > 1:
            x, seen = x * 0.5, (*seen, 2) if use is bool else seen + (2,)  # noqa: RUF005
            answers.append(use(seen))
            match seen:
                case [_, _, _]:
                    answers.append("three")
        return answers

    compare(fn, [reaching(5)], most=8)


def test_a_message_fixes_its_numbers_only_if_it_is_read():
    def fn(x, is_wanted):
        message = "It has "
        message += f"{len(x)} rows of {x.shape[1]}."
        x = halve(x)
        return message if is_wanted else x

    def unread(x):
        message = f"{len(x)} rows"
        if x.ndim > 1:
            raise ValueError(message)
        return x + 1

    compare(fn, [(torch.full((n, 2), 5.0), True) for n in range(2, 6)], most=12)
    compare(unread, [torch.ones(n) for n in range(2, 9)], most=2, is_cut=False)
    compare(lambda x: (text := f"{len(x)} rows", text), [torch.ones(n) for n in range(2, 6)], 4, is_cut=False)


def modes():
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")


# With its cache, torch 2.10 loses the gradient of a weight that was first cast under no_grad.
AUTOCAST = functools.partial(torch.autocast, "cpu", cache_enabled=False)
BLOCKS = [torch.no_grad, torch.inference_mode, AUTOCAST, contextlib.nullcontext]


@pytest.mark.parametrize(("outer", "inner"), [(a, b) for a in BLOCKS[:3] for b in BLOCKS if a is not b])
def test_modes_stay_open_across_iterations(outer, inner):
    weight = (torch.eye(4) / 2).requires_grad_()

    def fn(x):
        with outer():
            with inner():
                while x.max() > 1:
                    x = x @ weight
                inside = modes()
            y = halve(x.float() * 8) @ weight
        return x, y, x.is_inference(), inside, modes(), y.float().sum() + weight

    compare(fn, map(reaching, (3, 9, 5)), most=8)
    assert modes() == (True, False, False) and torch.autocast_increment_nesting() == 1
    torch.autocast_decrement_nesting()


def test_effects_happen_once_and_in_order(capsys):
    def fn(x, log):
        log.append("before")
        while x.max() > 1:
            x = x * 0.5 + torch.rand(()) / 9
            log.append(x)
            print("step")
        log.append("after")

    jitted = sferic.jit(fn, strict=True)
    for power in POWERS:
        x, outcomes = reaching(power), []
        for run in (jitted, fn):
            torch.manual_seed(power)
            run(x, log := [])
            outcomes.append((log, capsys.readouterr().out, torch.rand(1)))
        assert_same(*outcomes)
    assert sferic.stats(jitted).compiles <= 4


def test_a_custom_operator_runs_once_in_each_iteration():
    calls = []

    @torch.library.custom_op("sferic_loops::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x / 2

    halved.register_fake(torch.empty_like)

    def fn(x):
        while x.max() > 1:
            x = halved(x)
            x = x + 1e-3 if int(x.log2().max()) % 3 else x
        return halved(x) if x[0] > x[1] else x

    jitted = sferic.jit(fn, strict=True, executors=[])
    for power in (1, *POWERS):
        x, outcomes = reaching(power), []
        for run in (jitted, fn):
            calls.clear()
            outcomes.append((run(x), calls.copy()))
        assert_same(*outcomes)


def test_gradients_flow_through_the_iterations():
    cell = nn.Linear(3, 3)

    def fn(x):
        state, states = x[0], []
        for row in range(len(x)):
            state = cell(state + x[row]).tanh()
            states.append(state)
        return halve(state.exp() * 9), states[len(states) // 2]

    jitted = sferic.jit(fn, strict=True)
    for length in (2, 3, 5, 40):
        x = torch.randn(length, 3, requires_grad=True)
        results = [run(x) for run in (jitted, fn)]
        assert_same(*results)
        losses = [last.sum() + middle.square().sum() for last, middle in results]
        assert_same(*(torch.autograd.grad(loss, [x, *cell.parameters()]) for loss in losses))
    assert len(sferic.last_prologue_traces(jitted)) > 2
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


def test_a_subclass_goes_round_a_loop():
    def fn(pair, x):
        while x.max() > 1:
            pair, x = pair * 2, x * 0.5
        return pair.a, pair.b

    compare(fn, [(TwoTensor(torch.randn(3), torch.randn(3)), reaching(power)) for power in POWERS], most=4)


@pytest.mark.filterwarnings("error:Sferic")
def test_a_backward_pass_inside_the_call_keeps_the_loop_in_its_trace():
    weight = torch.ones(4, requires_grad=True)

    def slope(loss):
        return torch.autograd.grad(loss, weight)

    compare(lambda x: torch.autograd.grad(halve(x * weight).sum(), weight), [reaching(3)], 1, is_cut=False)
    hidden = sferic.jit(lambda x: slope(halve(x * weight).sum()), strict=True)
    x = reaching(3)
    assert_same(hidden(x), (x / 8,))
    assert "after a loop was cut" in sferic.explain(hidden)
    assert_same(hidden(x), (x / 8,))
    assert_same(hidden(x), (x / 8,))
    assert sferic.stats(hidden).hits == 1


def test_an_error_in_a_late_iteration_is_raised_at_its_line_after_the_effects_before_it():
    @torch.no_grad()
    def fn(x, log):
        index = torch.zeros((), dtype=torch.long)
        try:
            while x.max() > 1:
                log.append(torch.ones(6).index_select(0, index))
                x, index = x * 0.5, index + 1
        finally:
            log.append("left")

    jitted = sferic.jit(fn, strict=True)
    jitted(reaching(5), [])
    with pytest.raises(IndexError) as raised:
        jitted(reaching(9), log := [])
    assert len(log) == 7 and log[-1] == "left" and torch.is_grad_enabled()
    assert [entry.name for entry in raised.traceback][-2:] == ["decorate_context", "fn"]


def test_an_interrupted_call_leaves_its_blocks(monkeypatch):
    log = []

    @torch.inference_mode()
    def fn(x):
        try:
            return halve(x)
        finally:
            log.append("left")

    jitted = sferic.jit(fn, strict=True, executors=[])
    jitted(reaching(5))

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(jitted.compilations[1].entry, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jitted(reaching(5))
    assert log == ["left", "left"] and modes() == (True, False, False)


def test_a_call_is_finished_eagerly_where_compiling_is_switched_off():
    jitted = sferic.jit(torch.no_grad()(with_break), executors=[])
    jitted(reaching(2))
    sferic.set_compiling(False)
    try:
        with pytest.warns(UserWarning, match="compiling is switched off"):
            assert_same(jitted(x := reaching(30, size=9)), with_break(x))
    finally:
        sferic.set_compiling(True)
    assert torch.is_grad_enabled()


def test_an_iteration_does_not_keep_the_tensors_of_earlier_ones():
    references, most = [], []

    @torch.library.custom_op("sferic_loops::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        references.append(weakref.ref(y := x / 2))
        most.append(sum(reference() is not None for reference in references))
        return y

    noted.register_fake(torch.empty_like)

    def fn(x):
        while x.max() > 1:
            x = noted(x)

    jitted = sferic.jit(fn, strict=True, executors=[])
    for _ in range(2):
        references.clear(), most.clear()
        jitted(reaching(9))
    assert len(most) == 9 and max(most) == 2
