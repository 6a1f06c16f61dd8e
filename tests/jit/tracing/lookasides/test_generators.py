"""What differs on each call is an input of the trace, and is drawn exactly once. Locks keep working."""

import functools
import io
import itertools
import logging
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from helpers import assert_same
from scenarios import between, falls_back, traces, vector

import sferic

DRAWS = {
    "random": lambda: random.random,
    "own generator": lambda: random.Random(0).random,
    "uniform": lambda: functools.partial(random.uniform, 1, 2),
    "integer": lambda: functools.partial(random.randint, 2, 1000),
    "gauss": lambda: random.gauss,
    "beta": lambda: functools.partial(random.betavariate, 0.4, beta=0.4),
    "seeded in the call": lambda: lambda: (random.seed("text"), random.random())[1],
    "made in the call": lambda: lambda: random.Random(3).gauss(),
    "by sentinel": lambda: lambda: next(iter(random.random, None)),
    "numpy": lambda: np.random.rand,
    "numpy generator": lambda: functools.partial(np.random.default_rng(0).uniform, 0, high=2),
    "count": lambda: itertools.count(0.25, 0.125).__next__,
    "range": lambda: functools.partial(next, iter(range(99))),
    "tensors": lambda: functools.partial(next, iter(list(torch.randn(20, 4)))),
    "slice of an iterator": lambda: lambda items=iter(range(99)): sum(itertools.islice(items, 2)),  # noqa: B008
}


def _drawing(name, program, jit):
    """The program's results, and then the next draw."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    draw = DRAWS[name]()
    f = jit(functools.partial(program, draw))
    return f, ([f(vector()) for _ in range(6)], draw())


@pytest.mark.parametrize("name", DRAWS)
def test_draws_compile_once(name):
    def program(draw, x):
        return x * draw() + draw()

    f, seen = _drawing(name, program, functools.partial(sferic.jit, executors=["torch"], strict=True))
    assert_same(seen, _drawing(name, program, lambda fn: fn)[1])
    assert sferic.stats(f).compiles == 1


def _branches(draw, x):
    y = x * draw() if draw() < 0.5 else x
    return y + draw() if x.sum() > 0 else y


def _is_untraceable(draw, x):
    y = x * draw()
    time.sleep(0)
    return y


def _handles_an_error(draw, x):
    y = x * draw()
    try:
        return y[(x[:1] > 0).long() * 9]
    except IndexError:
        return y + draw()


@pytest.mark.filterwarnings("ignore:Sferic runs")
@pytest.mark.parametrize("program", [_branches, _is_untraceable, _handles_an_error])
@pytest.mark.parametrize("name", ["random", "count"])
def test_draws_happen_once_whichever_way_the_call_goes(name, program):
    _, seen = _drawing(name, program, functools.partial(sferic.jit, executors=["torch"]))
    assert_same(seen, _drawing(name, program, lambda fn: fn)[1])


@traces
def test_random_choices(jit):
    random.seed(0)
    f = jit(lambda x: random.choice([torch.sin, torch.cos])(x)[random.randrange(3) :])
    return [f(vector()) for _ in range(10)], random.random()


def test_random_number_reaches_a_kernel_and_its_gradient():
    f, x = sferic.jit(lambda x: (x.sin() * random.random()).sum(), strict=True), vector().requires_grad_()
    for seed in range(3):
        random.seed(seed)
        assert_same(torch.autograd.grad(f(x), x)[0], x.detach().cos() * random.Random(seed).random())
    assert sferic.stats(f).compiles == 1


@traces
def test_iterator_that_runs_out(jit):
    items = iter(["a", "b", "c"])
    f = jit(lambda x: (x + 1, next(items, None), list(zip("z", items))))
    return [f(vector()) for _ in range(4)]


@falls_back("a list is changed")
def test_list_that_grows_under_its_iterator(jit):
    queue = [1]
    items = iter(queue)
    return between(jit(lambda x: (queue.append(next(items) + 1), x * next(items), queue.append(7))))


@traces
def test_draws_are_printed_and_logged_by_the_epilogue(jit):
    stream, messages, logger = io.StringIO(), [], logging.Logger("mine")
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    random.seed(0)
    f = jit(lambda x: (print([random.random()], file=stream), logger.warning("%.3f", random.random()), x + 1))
    return between(f), stream.getvalue(), messages


def test_a_look_at_a_formatted_float_runs_eagerly_without_compiling_again():
    f = sferic.jit(lambda: f"{random.random():.3f} {time.time():.0f}".split()[0])
    random.seed(0)
    with pytest.warns(UserWarning, match="cannot stay symbolic") as caught:
        seen = [f() for _ in range(70)]
    assert seen == [f"{number:.3f}" for number in itertools.islice(iter(random.Random(0).random, None), 70)]
    assert (len(caught), sferic.stats(f).compiles) == (1, 0)


# ----- Clocks


@pytest.mark.parametrize("clock", [time.time, time.perf_counter, time.monotonic_ns])
def test_clock_is_read_on_every_call(clock):
    f = sferic.jit(lambda x: (x * (now := clock()), now), strict=True)
    for _ in range(3):
        before, (product, now), after = clock(), f(torch.ones(2, dtype=torch.float64)), clock()
        assert before <= now <= after and type(now) is type(before)
        assert product.tolist() == [float(now)] * 2
    assert sferic.stats(f).compiles == 1


def test_clocks_enclose_the_work_between_them():
    def f(x):
        start = time.perf_counter()
        y = torch.mm(x.sin() + 1, x).cos() + 1
        return y, time.perf_counter() - start

    jitted = sferic.jit(f, strict=True)
    assert jitted(torch.eye(2))[1] > 0
    steps = [b for b in sferic.last_traces(jitted)[-1].bound_symbols if b.sym.name not in ("del", "return")]
    assert len(steps) > 2 and steps[0].sym.fn is steps[-1].sym.fn is time.perf_counter


def test_branch_on_a_clock():
    f = sferic.jit(lambda x, deadline: x + (time.time() > deadline), strict=True)
    assert [f(torch.zeros(()), time.time() + offset).item() for offset in (999, -999) * 2] == [0, 1] * 2


# ----- Locks


@traces
def test_locks(jit):
    lock, reentrant, done = threading.Lock(), threading.RLock(), threading.Event()

    def f(x):
        with lock, reentrant, reentrant, threading.Lock():
            y = x + lock.locked()
        done.set()
        return y

    return between(jit(f), done.clear, watch=lambda: (lock.locked(), done.is_set()))


@falls_back("not released")
def test_lock_that_stays_acquired(jit):
    lock = threading.Lock()
    return between(jit(lambda x: x + lock.acquire()), watch=lambda: (lock.locked(), lock.release()))


def test_threads_lose_no_update_and_share_no_number():
    lock, state, tickets, seen = threading.Lock(), {"total": torch.zeros(())}, itertools.count(), []

    @sferic.jit(executors=["torch"], strict=True)
    def add(x):
        with lock:
            state["total"] = state["total"] + x

    take = sferic.jit(lambda x: (x + 1, next(tickets)), executors=["torch"], strict=True)

    def work():
        for _ in range(200):
            add(torch.ones(()))
            seen.append(take(torch.ones(()))[1])

    threads, interval = [threading.Thread(target=work) for _ in range(4)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert state["total"] == 800 and sorted(seen) == list(range(800))
    assert sferic.stats(add).hits > 700 < sferic.stats(take).hits
