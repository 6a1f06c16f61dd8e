"""A line that cannot be traced runs as it is, and the work before and after it stays compiled."""

import contextlib
import contextvars
import datetime
import inspect
import io
import logging
import sys
import threading
import traceback
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tqdm
from helpers import assert_same, ran_by, verify_traces
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import sferic

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sferic runs .* eagerly for one line", "error:Sferic runs (?!.* for one line)"
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + F.gelu(self.linear(x))


def host(*_):
    """Nothing can trace this."""
    return datetime.datetime.now().year > 2000


def runs_in_python(code, call):
    entered = []
    sys.setprofile(lambda frame, *_: frame.f_code is code and entered.append(1))
    try:
        call()
    finally:
        sys.setprofile(None)
    return bool(entered)


def round_trip(h, log):
    return h + torch.from_numpy(h.detach().numpy().cumsum(1))


def before_a_call(h, log):
    return INNER(h + torch.from_numpy(np.sort(h.detach().numpy())))


def with_a_file(h, log):
    with open(__file__) as file:
        log.append(file.read(3))
        h = INNER(h)
    log.append(file.closed)
    return h


def in_loops(h, log):
    for number, scale in enumerate([2, 3]):
        for _ in range(2):
            log.append((number, host()))
            h = INNER(h / scale)
    return h


class Noting(nn.Module):
    def forward(self, h):
        return h * host()


LAYERS = nn.Sequential(Block(), Noting(), Block(), Noting(), Block())


def among_layers(h, log):
    return LAYERS(h)


def in_handled_blocks(h, log):
    try:
        try:
            log.append(host())
            open("/no such file")  # noqa: SIM115
        except OSError as error:
            log.append((type(error), host(), sys.exception() is error))
        h = INNER(h)
    finally:
        log.append("left")
    return h


def under_modes(h, log):
    with torch.no_grad(), torch.autocast("cpu"):
        log.append((host(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        scale = (h[:1, :1] * 0 + 2) @ torch.ones(1, 1)
    log.append(scale.dtype)
    return h * scale


VARIABLE = contextvars.ContextVar("variable")


def with_a_context_variable(h, log):
    outer, inner = VARIABLE.set(1), VARIABLE.set(2)
    log.append((host(), VARIABLE.get()))
    h = INNER(h)
    VARIABLE.reset(inner)
    log.append(VARIABLE.get())
    VARIABLE.reset(outer)
    log.append(VARIABLE.get(None))
    return h


def writing_through_numpy(h, log):
    copy = h.detach() * 1
    view = copy[0]
    copy.numpy()[0] = 7
    return h + view


def with_a_progress_bar(h, log):
    for _ in tqdm.tqdm(range(3), file=io.StringIO()):
        h = INNER(h / 2)
    return h


def with_a_backward_pass(h, log):
    leaf = h.detach().requires_grad_()
    with torch.enable_grad():
        y = leaf.sin()
        host(y)
        y.square().sum().backward()
    return h + leaf.grad


@contextlib.contextmanager
def managed(log):
    log.append("entered")
    try:
        yield 2
    except KeyError:
        log.append("caught")
    finally:
        log.append("left")


def under_generators(h, log):
    with managed(log) as scale:
        h = INNER(h / scale * host())
        with managed(log):
            log.append(host())
        log.append("between")
    return h


def over_a_generator(h, log):
    def steps(h):
        for step in range(3):
            log.append(step)
            yield h / (step + 2)

    for part in steps(h):
        h = INNER(h * host() - part) / 2
    return h


INNER = Block()
LINES = [round_trip, before_a_call, with_a_file, in_loops, among_layers, in_handled_blocks, under_modes]
LINES += [with_a_context_variable, writing_through_numpy, with_a_progress_bar, with_a_backward_pass]
LINES += [under_generators, over_a_generator]


@pytest.mark.parametrize("line", LINES)
def test_the_work_around_a_line_stays_compiled(line):
    first, last = Block(), Block()

    def fn(x, log):
        return last(line(first(x), log))

    jitted, weights = sferic.jit(fn, executors=[]), [*first.parameters(), *last.parameters()]
    for rows in (3, 3, 5, 2, 400):
        x, outcomes = torch.randn(rows, 8), []
        for run in (jitted, fn):
            result = run(x, log := [])
            outcomes.append((result, log, torch.autograd.grad(result.mean(), weights)))
        assert_same(*outcomes)
    before = sferic.stats(jitted)
    assert before.fallbacks and not runs_in_python(
        Block.forward.__code__, lambda: jitted(torch.randn(9, 8), [])
    )
    assert sferic.stats(jitted).compiles == before.compiles and VARIABLE.get(None) is None
    verify_traces(jitted)
    with pytest.raises(sferic.UnsupportedError):
        sferic.jit(fn, strict=True)(x, [])


def test_one_warning_names_the_line_and_both_sides_are_fused():
    def fn(x):
        y = (x * 2).tanh()
        y.numpy().sum()
        return (y + 1).sin()

    jitted = sferic.jit(fn)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            assert_same(jitted(x := torch.randn(4)), fn(x))
    (warning,) = caught
    assert f"test_breaks.py:{fn.__code__.co_firstlineno + 2}: `numpy`" in str(warning.message)
    assert warning.filename == __file__ and "which goes on at" in sferic.explain(jitted)
    kernels = {name for trace in sferic.last_traces(jitted) for name in ran_by(jitted, "c", trace)}
    assert kernels == {"c_mul_tanh", "c_add_sin"} and sferic.stats(jitted).hits == 2


def test_a_disabled_function_gives_no_warning():
    hidden = torch.compiler.disable(lambda h: h * h.numpy().size)
    jitted = sferic.jit(fn := lambda x: hidden(x.sin()).cos())
    with warnings.catch_warnings(action="error"):
        assert_same(jitted(x := torch.randn(3)), fn(x))
    assert sferic.stats(jitted).compiles


def test_what_the_line_changes_is_seen_and_effects_happen_once(capsys):
    class State:
        scale = 1.0

        def bump(self):
            self.scale += host()
            print("bump")

    def fn(pair, cache, state):
        print("before")
        cache += torch.rand(3) * state.scale
        pair = pair * state.scale
        state.bump()
        print("after")
        return (pair * state.scale).b + cache.mul_(2)

    jitted, outcomes = sferic.jit(fn), []
    for run in (jitted, fn):
        torch.manual_seed(0)
        cache, state = torch.zeros(3), State()
        results = [run(TwoTensor(torch.randn(3), torch.randn(3)), cache, state) for _ in range(5)]
        outcomes.append((results, cache, cache._version, state.scale, capsys.readouterr().out))
    assert_same(*outcomes)


def test_a_custom_operator_runs_once():
    calls = []

    @torch.library.custom_op("sferic_breaks::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    counted.register_fake(torch.empty_like)

    def inner(x, lock=threading.Lock()):  # noqa: B008
        with lock:
            return host() if counted(x).sum() > 0 else 0

    jitted = sferic.jit(lambda x: counted(x) * (counted(x).sum() > 0).item() * inner(x))
    for count in (3, 6):
        jitted(torch.ones(2))
        assert len(calls) == count


def under_a_lock(h, lock=threading.Lock()):  # noqa: B008
    with lock:
        return h * host()


def in_a_generator(h):
    return sum(h * host() for _ in range(2))


def in_a_callback(h):
    return max([h], key=lambda t: t.detach().numpy().sum())


@pytest.mark.parametrize("inner", [under_a_lock, in_a_generator, in_a_callback])
def test_a_function_that_cannot_stop_runs_whole_and_its_caller_stays_compiled(inner):
    jitted = sferic.jit(fn := lambda x: INNER(inner(INNER(x))), executors=[])
    for _ in range(2):
        assert_same(jitted(x := torch.randn(2, 8)), fn(x))
    assert not runs_in_python(Block.forward.__code__, lambda: jitted(x))


def test_a_helper_that_cannot_stop_in_one_place_still_stops_in_another():
    def helper(h):
        return INNER(h * host())

    def locked(h, lock=threading.Lock()):  # noqa: B008
        with lock:
            return helper(h)

    jitted = sferic.jit(fn := lambda x, is_locked: (locked if is_locked else helper)(x), executors=[])
    for is_locked in (False, True, False):
        assert_same(jitted(x := torch.randn(2, 8), is_locked), fn(x, is_locked))
    assert not runs_in_python(Block.forward.__code__, lambda: jitted(x, False))


def test_the_line_sees_its_callers(caplog):
    def look():
        host()
        caller = inspect.currentframe().f_back
        return caller.f_code.co_name, caller.f_lineno, caller.f_locals["name"], caller.f_back.f_code.co_name

    def middle(x, name):
        logging.getLogger("breaks").warning("here", stack_info=True)
        return x + 1, look()

    def outer(x):
        return middle(x * 2, "mine")

    assert_same(sferic.jit(outer)(x := torch.randn(2)), outer(x))
    assert len({(record.funcName, record.lineno) for record in caplog.records}) == 1


def test_an_error_of_the_line_has_eagers_traceback_and_leaves_the_blocks():
    def middle(x, log):
        try:
            with torch.no_grad():
                return x + open("/no such file").read()
        finally:
            log.append("left")

    def outer(x, log):
        return middle(x * 2, log)

    jitted, outcomes = sferic.jit(outer), []
    for run in (jitted, jitted, outer):
        with pytest.raises(FileNotFoundError) as raised:
            run(torch.ones(2), log := [])
        own = [(f.name, f.lineno) for f in traceback.extract_tb(raised.tb) if f.filename == __file__]
        outcomes.append((own[1:], log, torch.is_grad_enabled()))
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_a_generator_that_is_open_at_the_line_sees_a_later_error():
    def fn(x, log):
        with managed(log):
            x = x * host()
            raise KeyError
        return x + 1

    jitted = sferic.jit(fn)
    with pytest.warns(UserWarning, match="eagerly"):
        for _ in range(2):
            assert_same((jitted(x := torch.randn(2), log := []), log), (fn(x, eagers := []), eagers))


def test_what_keeps_missing_after_a_line_runs_eagerly():
    def fn(x):
        text = str(x.numpy().sum())
        return x * len(set(text))

    jitted = sferic.jit(fn, executors=[])
    with pytest.warns(
        UserWarning,
        match="was traced again in 8 calls, for one reason; the last time, it no longer holds that fn.text",
    ):
        for _ in range(20):
            assert_same(jitted(x := torch.randn(3)), fn(x))
    assert sferic.stats(jitted).compiles == 9


def test_a_hook_in_each_layer_of_a_language_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=3, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    model, seen = transformers.GPT2LMHeadModel(config).eval(), []
    for block in model.transformer.h:
        block.mlp.register_forward_hook(lambda module, args, y: seen.append(y.detach().numpy().sum()))
    jitted = sferic.jit(model, executors=[])
    for length in (4, 6, 30):
        tokens, outcomes = torch.randint(50, (2, length)), []
        for run in (jitted, model):
            seen.clear()
            loss = run(tokens, labels=tokens).loss
            outcomes.append((loss, torch.tensor(seen), torch.autograd.grad(loss, [*model.parameters()])))
        assert_same(*outcomes)
    assert not runs_in_python(
        inspect.unwrap(type(block.attn).forward).__code__, lambda: jitted(tokens, labels=tokens)
    )
