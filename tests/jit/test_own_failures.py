"""Sferic's own bugs show, a signal handler's exception gets through, and a call never waits for itself."""

import functools
import logging
import signal
import sys
import threading
import types
import warnings

import pytest
import torch
from helpers import assert_same

import sferic
from sferic import pipeline
from sferic.ir.aten import layouts
from sferic.ir.recording.operators import OperatorRecorder

# ----- Bugs


def plant_bug(monkeypatch, owner, name, only_if=lambda *args: True):
    """The function fails as a slip in its own module would make it."""
    original = getattr(owner, name)
    slip = eval("lambda: {}['missing']", original.__globals__)
    monkeypatch.setattr(owner, name, lambda *args: slip() if only_if(*args) else original(*args))


def careful(x):
    try:
        return x.sin()
    except Exception:
        return x


STAGES = {"tracing": (OperatorRecorder, "record"), "compiling": (pipeline, "remove_dead_code")}


@pytest.mark.parametrize("stage", STAGES)
def test_a_bug_gives_the_right_result_and_one_warning(stage, monkeypatch, internal_errors):
    plant_bug(monkeypatch, *STAGES[stage])
    jitted, x = sferic.jit(careful), torch.randn(4)
    with pytest.warns(sferic.InternalErrorWarning, match=f"while {stage}: KeyError.*report it") as caught:
        assert_same([jitted(x), jitted(x)], [x.sin()] * 2)
    assert [warning.filename for warning in caught] == [__file__]
    assert len(sferic.stats(jitted).internal_errors) == 1 and "A bug in Sferic" in sferic.explain(jitted)
    with pytest.raises(sferic.UnsupportedError, match="a bug in Sferic") as raised:
        sferic.jit(careful, strict=True)(x)
    assert type(raised.value.__cause__) is KeyError and internal_errors
    internal_errors.clear()


@pytest.mark.parametrize("stage", STAGES)
def test_a_bug_on_symbolic_sizes_warns_even_if_strict(stage, monkeypatch, internal_errors):
    if stage == "tracing":
        plant_bug(monkeypatch, layouts, "_lifted")
    else:
        plant_bug(monkeypatch, *STAGES[stage], only_if=lambda trace: not trace.args[0].layout.is_static)
    jitted, x = sferic.jit(careful, strict=True, dynamic=True), torch.randn(4)
    with pytest.warns(sferic.InternalErrorWarning, match=f"{stage} with symbolic numbers.*fixed sizes"):
        assert_same([jitted(x), jitted(x)], [x.sin()] * 2)
    assert sferic.stats(jitted).hits == 1 and internal_errors
    internal_errors.clear()


def test_the_error_of_a_transform_is_the_users_own():
    with pytest.raises(KeyError):
        sferic.jit(careful, transforms=[lambda trace: {}[1]])(torch.ones(1))


# ----- Signals


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGTERM)
    yield functools.partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


def signalling(call, is_moment):
    """Send SIGTERM at each line of Python whose number is a moment. Returns the number of lines."""
    count = 0

    def on_line(frame, event, arg):
        nonlocal count
        count += event == "line"
        if event == "line" and is_moment(count):
            signal.raise_signal(signal.SIGTERM)
        return on_line

    before = sys.gettrace()
    sys.settrace(on_line)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def time_out(number, frame):
    raise TimeoutError


@pytest.mark.parametrize(
    ("handler", "error"), [(lambda *_: sys.exit(1), SystemExit), (time_out, TimeoutError)]
)
@pytest.mark.parametrize("is_cached", [False, True])
def test_the_exception_of_a_signal_handler_gets_through_at_any_moment(handler, error, is_cached, on_signal):
    state = types.SimpleNamespace(busy=False)

    def f(x):
        state.busy = True
        try:
            return (x + 1).relu()
        except BaseException:
            return x
        finally:
            state.busy = False

    make = functools.partial(sferic.jit, f, ["torch"], dynamic=False)
    make = functools.cache(make) if is_cached else make
    for _ in range(3):  # by when the guards have been compiled
        make()(x := torch.ones(3))
    on_signal(handler)
    lines = signalling(functools.partial(make(), x), lambda count: False)
    for moment in range(1, lines, 1 + lines // 60):
        with pytest.raises(error):
            signalling(functools.partial(make(), x), moment.__eq__)
        assert signal.getsignal(signal.SIGTERM) is handler and (is_cached or not state.busy)


def test_a_signal_ends_the_tracing_of_an_endless_loop(on_signal):
    def f():
        while True:
            pass

    on_signal(time_out)
    with pytest.raises(TimeoutError):
        signalling(sferic.jit(f, strict=True), (30_000).__eq__)


def test_a_timer_does_not_keep_tracing_from_its_end(on_signal):
    ticks, jitted = [], sferic.jit(careful, ["torch"], strict=True)
    on_signal(lambda *_: ticks.append(1))
    signalling(lambda: jitted(torch.ones(2)), lambda count: count % 500 == 0)
    assert ticks and sferic.stats(jitted).compiles == 1


# ----- Locks


def on_a_thread(call):
    """What the call gives or raises. A thread that hangs fails the test, and not the whole run."""
    outcome = []

    def run():
        try:
            outcome.append(call())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(60)
    assert outcome, "the call hangs"
    return outcome[0]


class Counting(logging.Handler):
    def __init__(self, guard):
        super().__init__()
        self.guard, self.count = guard, 0

    def emit(self, record):
        self.guard.acquire()
        self.count += 1
        self.guard.release()


def logging_beside(lock, handlers_lock):
    logger, state = logging.Logger("mine"), {}
    logger.addHandler(handler := Counting(handlers_lock))

    def f(x):
        with lock:
            state["last"] = x + 1
        logger.warning("done")
        return x * 2

    return sferic.jit(f, strict=True), handler


def test_a_handler_that_takes_the_calls_lock_is_an_error():
    lock = threading.Lock()
    error = on_a_thread(functools.partial(logging_beside(lock, lock)[0], torch.ones(2)))
    assert (
        isinstance(error, sferic.UnsupportedError) and "`self.guard`" in str(error) and "RLock" in str(error)
    )
    assert not lock.locked()


@pytest.mark.parametrize("locks", [[threading.RLock()] * 2, [threading.Lock(), threading.Lock()]])
def test_a_reentrant_lock_or_another_one_is_fine(locks):
    (jitted, handler), debugger = logging_beside(*locks), sys.gettrace()
    assert_same([jitted(torch.ones(2)) for _ in range(2)], [torch.full((2,), 2.0)] * 2)
    assert (handler.count, sferic.stats(jitted).hits, sys.gettrace()) == (2, 1, debugger)


@pytest.mark.parametrize("has_branch", [False, True])
def test_a_custom_operator_that_takes_the_calls_lock_does_not_hang(has_branch):
    lock = threading.Lock()

    @torch.library.custom_op(f"own_failures::locked_{has_branch}", mutates_args=())
    def locked(x: torch.Tensor) -> torch.Tensor:
        with lock:
            return x + 1

    locked.register_fake(torch.empty_like)

    def f(x):
        with lock:
            x = x * 2
        y = locked(x)
        return y if not has_branch or y.sum() > 0 else x

    with warnings.catch_warnings(action="ignore"):
        outcome = on_a_thread(lambda: sferic.jit(f)(torch.ones(2)))
    if has_branch:  # the operator runs while tracing, which can still give way to eager
        assert_same(outcome, torch.full((2,), 3.0))
    else:
        assert isinstance(outcome, sferic.UnsupportedError) and "`lock`" in str(outcome)
