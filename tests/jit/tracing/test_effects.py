"""Python's effects happen exactly once, however the call ends."""

import collections
import contextlib
import datetime
import functools
import gc
import io
import logging
import operator
import os
import random
import threading
import time
import types
import uuid
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from scenarios import between, falls_back, traces, vector
from torch import nn

import sferic

CALLS = 0


def untraceable():
    time.sleep(0)


def outcome(fn, *args):
    try:
        return fn(*args)
    except BaseException as error:
        return type(error), str(error)


@traces
def test_containers(jit):
    log, table, seen, window = [], {"old": 0}, set(), collections.deque(maxlen=2)
    counts, groups = collections.Counter(), collections.defaultdict(list)

    def f(x):
        log.append(x + 1)
        table["last"] = table.pop("old", None)
        seen.add(len(log))
        window.appendleft(x)
        counts["calls"] += 1
        groups[len(log) % 2].append(x * 2)
        return log[0]

    return between(jit(f), log.clear, log.clear), log, table, seen, list(window), dict(counts), dict(groups)


@traces
def test_global_cell_and_class_attribute(jit):
    class Counted:
        calls = 0

    total = torch.zeros(4)

    def f(x):
        global CALLS
        nonlocal total
        CALLS, Counted.calls, total = CALLS + 1, Counted.calls + 1, total + x

    with mock.patch.dict(globals()):
        return between(
            jit(f), lambda: setattr(Counted, "calls", 1), watch=lambda: (CALLS, Counted.calls, total)
        )


@traces
def test_module_state(jit):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.history = nn.BatchNorm1d(1), []
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.last = self.norm(x[:, None])
            self.total = self.total + x
            self.history.append(x)
            return self.last, self.history, self.norm.weight

    model = Remembering()
    f = jit(model)
    last, history, weight = between(f)[-1][0]
    identities = last is model.last, history is model.history, weight is model.norm.weight
    return identities, history, dict(model.state_dict())


@traces
def test_results_are_fresh_and_keep_their_sharing(jit):
    def f(x):
        row = [x + 1]
        return types.SimpleNamespace(a=row, b=row, x=x)

    f, x = jit(f), vector()
    first, second = f(x), f(x)
    return first.a, first.a is first.b, first.a is second.a, second.x is x


@traces
def test_cached_property(jit):
    computed = []

    class Table:
        @functools.cached_property
        def values(self):
            computed.append(1)
            return torch.arange(4)

    table = Table()
    return between(jit(lambda x: x + table.values), lambda: vars(table).clear()), computed


@traces
def test_print(jit):
    def f(x):
        sizes = [len(x)]
        print("sum", x.sum(), sizes, sep="|")
        sizes.append(0)

    with contextlib.redirect_stdout(io.StringIO()) as output:
        between(jit(f))
    return output.getvalue()


@traces
def test_logging(jit):
    logger, handler = logging.Logger("demo", logging.INFO), logging.StreamHandler(io.StringIO())
    handler.setFormatter(logging.Formatter("%(levelname)s %(pathname)s:%(lineno)d %(funcName)s %(message)s"))
    logger.addHandler(handler)

    def f(x):
        sizes = [len(x)]
        logger.debug("hidden")
        logger.warning("%s has %s and %d", x + 1, sizes, 3, extra={"step": 1})
        logger.log(logging.INFO, "%(n)d", {"n": 2})
        sizes.append(0)

    between(jit(f), lambda: setattr(logger, "disabled", True))
    return handler.stream.getvalue()


@traces
def test_warning(jit):
    def f(x):
        try:
            warnings.warn("careful", FutureWarning, stacklevel=1)
        except FutureWarning:
            return x - 1
        return x + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = between(jit(f), lambda: warnings.simplefilter("error", FutureWarning))
    return seen, [(str(w.message), w.category, w.filename, w.lineno) for w in caught]


@traces
def test_effects_before_an_exception(jit):
    log = []

    def f(x, error):
        log.append(x.add_(1))
        if error:
            raise error("stop")
        log.append("done")

    f = jit(f)
    return [outcome(f, vector(), error) for error in (None, ValueError, SystemExit, ValueError, None)], log


@falls_back("raises KeyboardInterrupt")
def test_effects_before_the_program_raises_keyboard_interrupt(jit):
    log = []

    def f(x):
        log.append(x)
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            return x + 1

    f = jit(f)
    return [outcome(f, vector()) for _ in range(2)], log


@traces
def test_effects_before_an_operator_fails_on_a_cached_call(jit):
    log, table = [], vector()

    def f(index):
        log.append("before")
        result = table[index] + torch.rand(1)
        log.append("after")
        return result

    f = jit(f)
    return [outcome(f, torch.tensor([i])) for i in (0, 1, 9, 2)], log


def _scoped(state):
    @contextlib.contextmanager
    def scope():
        state.depth += 1
        try:
            yield
        finally:
            state.depth -= 1

    return scope


@falls_back("`numpy`")
def test_fallback_inside_a_generator_based_context(jit):
    state = types.SimpleNamespace(depth=0, log=[])
    scope = _scoped(state)

    def f(x):
        state.log.append(x.mul_(2) + torch.rand(4))
        with scope():
            return torch.from_numpy(x.numpy()) * state.depth

    seen = between(jit(f))
    gc.collect()
    return seen, vars(state)


@falls_back("time.sleep")
def test_untraceable_cleanup_of_a_dropped_generator(jit):
    output = io.StringIO()

    def numbers():
        try:
            yield 1
        finally:
            output.write("closed ")
            untraceable()

    return between(jit(lambda x: x + next(numbers()))), output.getvalue()


@falls_back("`Noisy.__hash__`")
def test_effect_in_a_special_method_that_c_calls(jit):
    log = []

    class Noisy:
        def __hash__(self):
            log.append("hashed")
            return 1

    key = Noisy()
    return between(jit(lambda x: x + len({key}))), log


@falls_back("__init_subclass__")
def test_subclass_hook(jit):
    log = []

    class Registered:
        def __init_subclass__(cls):
            log.append(cls.__name__)

    def f(x):
        class Local(Registered):
            pass

        return x + 1

    return between(jit(f)), log


@traces
def test_in_place_concatenation_by_name(jit):
    log = []
    return between(jit(lambda x: len(operator.iconcat(log, [x]))), log.clear), log


STREAMS = {
    "generator": lambda: functools.partial(next, (i for i in range(9))),
    "file": lambda: lambda file=io.StringIO("1\n2\n"): int(file.readline()),  # noqa: B008
}


@pytest.mark.parametrize("name", STREAMS)
def test_outside_streams_advance_once(name):
    def scenario(jit):
        draw = STREAMS[name]()
        return between(jit(lambda x: x + draw()))

    falls_back("from outside the call")(scenario)()


@pytest.mark.parametrize(
    "source",
    [
        time.time,
        time.perf_counter,
        datetime.datetime.now,
        random.random,
        np.random.rand,
        uuid.uuid4,
        os.times,
    ],
)
def test_clocks_and_entropy_are_never_baked_in(source):
    with pytest.raises(sferic.UnsupportedError):
        sferic.jit(lambda: len(str(source())), strict=True)()


@falls_back("time.sleep")
def test_fallback_inside_a_device_context(jit):
    def f(x):
        with torch.device("meta"):
            untraceable()
            return torch.ones(1).device

    return between(jit(f), watch=torch.get_default_device), between(jit(lambda x: x + torch.ones(1)))


@traces
def test_method_called_by_name(jit):
    log = []
    return between(jit(lambda x: operator.methodcaller("append", x + 1)(log))), log


def test_fallback_warns_once_with_the_line_and_the_cause():
    f = sferic.jit(lambda x: (untraceable(), x + 1)[1])
    with pytest.warns(UserWarning) as caught:
        assert [f(torch.zeros(size)).sum() for size in (1, 1, 2)] == [1, 1, 2]
    (warning,) = caught
    assert f"{__file__}:{untraceable.__code__.co_firstlineno + 1}: time.sleep" in str(warning.message)
    assert warning.filename == __file__


def _busy(log, then):
    def f(x):
        log.append(x.add_(1) + torch.rand(4))
        torch.set_grad_enabled(False)
        then()

    return f


def _assert_untouched(log, x, random_state):
    assert not log and not x.any() and torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_strict_refusal_leaves_everything_as_it_was():
    log, x, random_state = [], torch.zeros(4), torch.get_rng_state()
    f = sferic.jit(_busy(log, untraceable), strict=True)
    for _ in range(2):
        with pytest.raises(sferic.UnsupportedError, match=r"test_effects.py:\d+: time.sleep"):
            f(x)
    _assert_untouched(log, x, random_state)


def test_interrupt_while_tracing_leaves_everything_as_it_was():
    log, x, random_state, presses = [], torch.zeros(4), torch.get_rng_state(), [KeyboardInterrupt]

    @functools.cache  # runs natively, in the middle of tracing
    def press_control_c():
        if presses:
            raise presses.pop()

    f = sferic.jit(_busy(log, press_control_c), strict=True)
    with torch.enable_grad():
        with pytest.raises(KeyboardInterrupt):
            f(x)
        _assert_untouched(log, x, random_state)
        f(x)
        assert (len(log), x.tolist(), torch.is_grad_enabled()) == (1, [1] * 4, False)


def test_tracing_loses_nothing_that_another_thread_writes():
    log, state = [], types.SimpleNamespace(ours=0, theirs=0)

    def write():
        log.append("theirs")
        state.theirs, state.new = 1, 2

    @functools.cache  # runs natively, in the middle of tracing
    def meanwhile():
        thread = threading.Thread(target=write)
        thread.start()
        thread.join()

    def f():
        log.append("ours")
        state.ours = 1
        meanwhile()

    sferic.jit(f, strict=True)()
    assert (sorted(log), vars(state)) == (["ours", "theirs"], {"ours": 1, "theirs": 1, "new": 2})
