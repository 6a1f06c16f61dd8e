"""Threads, forks, kills, Ctrl-C and full disks give the right result or a clear error, and lose nothing."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import time
import types
import warnings

import pytest
import torch
from helpers import assert_same, check, ran_by
from torch import nn

import sferic
from sferic.executors.c import CExecutor
from sferic.executors.c.compiler import find_compiler
from sferic.ir.private import torch_private

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")
PATIENCE = 120  # seconds, after which a process counts as hung


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "c"


def in_children(*functions):
    """Run each in a forked process, all at once. Returns their exit codes, with None for one that hung."""
    children = [FORK.Process(target=function) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(PATIENCE)
    codes = [child.exitcode for child in children]
    for child in children:
        child.kill()
    return codes


def run_kernel(executor="c"):
    """With a new executor, which remembers no kernel."""
    jitted = check(lambda x: (x * 3).softmax(-1), lambda: (torch.randn(4, 8),), [CExecutor()])
    assert ran_by(jitted, executor)


def use_compiler(monkeypatch, path, when_building):
    real = shutil.which("cc")
    path.write_text(f'#!/bin/sh\ncase "$*" in *-shared*) {when_building};; esac\nexec {real} "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CC", str(path))


# ----- Processes and the cache


def test_processes_that_build_the_same_kernel_at_once_share_one_file(cache):
    barrier = FORK.Barrier(3)
    assert in_children(*[lambda: (barrier.wait(), run_kernel())] * 3) == [0] * 3
    assert [path.suffix for path in cache.iterdir()] == [".so"]


def test_a_process_that_is_killed_while_building_leaves_a_usable_cache(cache, tmp_path, monkeypatch):
    trigger = tmp_path / "trigger"
    trigger.touch()
    half_a_file = 'while [ "$1" != -o ]; do shift; done; echo half > "$2"'
    die = f"if [ -e {trigger} ]; then {half_a_file}; kill -9 $PPID; exit; fi"
    use_compiler(monkeypatch, tmp_path / "cc", die)
    assert in_children(run_kernel) == [-signal.SIGKILL]
    trigger.unlink()
    (debris,) = cache.iterdir()
    os.utime(debris, (0, 0))
    run_kernel()
    assert [path.suffix for path in cache.iterdir()] == [".so"]


def test_a_disk_that_fills_during_a_build_costs_one_warning(cache):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with warnings.catch_warnings(record=True, action="always") as caught:
            run_kernel("torch")
        assert len(caught) == 1 and "Torch runs those operations instead" in str(caught[0].message)

    assert in_children(with_little_room) == [0]
    assert not list(cache.iterdir())
    run_kernel()


def test_the_cache_is_private(cache):
    run_kernel()
    assert [path.stat().st_mode & 0o777 for path in (cache.parent, cache)] == [0o700, 0o700]


def test_the_cache_is_keyed_by_source_compiler_flags_and_processor(tmp_path):
    compiler = find_compiler()
    program, *flags = compiler.command
    (tmp_path / "other-cc").symlink_to(program)
    builds = [
        (compiler, "int a;"),
        (compiler, "int b;"),
        (dataclasses.replace(compiler, command=(str(tmp_path / "other-cc"), *flags)), "int a;"),
        (dataclasses.replace(compiler, command=(*compiler.command, "-O1")), "int a;"),
        (dataclasses.replace(compiler, identity=f"{compiler.identity}\n#define __AMX_TILE__ 2"), "int a;"),
    ]
    for each, source in builds * 2:
        each.load(source, tmp_path)
    assert len(list(tmp_path.glob("*.so"))) == len(builds)
    assert "__VERSION__" in compiler.identity and any(
        s in compiler.identity for s in ("__SSE2__", "__ARM_NEON")
    )


# ----- Fork


def test_a_child_can_use_threads_after_a_kernel_of_the_parent_has():
    def parent():
        torch.set_num_threads(2)
        jitted, x = sferic.jit(lambda x: x.sin().cos().erf().tanh(), ["c"], strict=True), torch.randn(2000)
        x = x.repeat(15)  # too short for eager to share among threads
        expected = jitted(x)
        if (pid := os.fork()) == 0:
            signal.alarm(PATIENCE // 4)
            os._exit(not (torch.equal(jitted(x), expected) and torch.ones(2**20).sum() == 2**20))
        assert os.waitpid(pid, 0)[1] == 0 and torch.equal(jitted(x), expected)

    assert in_children(parent) == [0]


def test_a_child_never_inherits_the_writes_of_a_half_made_trace():
    state, is_tracing = types.SimpleNamespace(phase="idle"), threading.Event()

    @functools.cache  # runs natively, in the middle of tracing
    def linger():
        is_tracing.set()
        time.sleep(0.5)

    def f(x):
        state.phase = "busy"
        linger()
        return x + 1, state.__setattr__("phase", "idle")

    def child():
        assert state.phase == "idle" and sys.getrecursionlimit() == limit
        run_kernel()

    limit, released = sys.getrecursionlimit(), threading.Event()
    hold_the_call = lambda trace: (released.wait(1), trace)[1]  # noqa: E731
    jitted = sferic.jit(f, ["torch"], strict=True, transforms=[hold_the_call])
    thread = threading.Thread(target=jitted, args=(torch.ones(2),))
    thread.start()
    is_tracing.wait()
    assert in_children(child) == [0]
    thread.join()
    assert sferic.stats(jitted).compiles == 1


# ----- Threads


@pytest.mark.parametrize("executor", ["c", "triton"])
def test_threads_compile_run_and_differentiate_at_once(executor):
    if executor == "triton":
        pytest.importorskip("triton")
    net, barrier = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)), threading.Barrier(4)

    def f(x):
        y = net(x)
        return y * 2 if x[0, 0] > 0 else y + 1

    jitted = sferic.jit(f, [executor], strict=True, dynamic=False)

    def work(number):
        barrier.wait()
        for step in range(8):
            x = torch.full((2 + number % 2, 4), (-1.0) ** step).add(torch.rand(4) / 2).requires_grad_()
            results = [fn(x) for fn in (jitted, f)]
            assert_same(*results, atol=1e-4, rtol=1e-4)
            assert_same(*(torch.autograd.grad(y[:, 0].sum(), x) for y in results), atol=1e-4, rtol=1e-4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert ran_by(jitted, executor) and not sferic.stats(jitted).fallbacks


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_fallback_inside_a_mode_leaves_the_thread_as_it_was(mode):
    def f(x):
        with mode():
            return x.numpy().sum()

    before = torch_private.dispatch_keys(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    with pytest.warns(UserWarning, match="Sferic runs"):
        assert sferic.jit(f)(torch.ones(2)) == 2
    assert (
        torch_private.dispatch_keys(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
    ) == before


# ----- Ctrl-C


@pytest.fixture(autouse=True)
def control_c_interrupts():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def pressing_control_c(call, moment):
    """Raise SIGINT at the call's nth line of Python. Returns the number of lines, if there were fewer."""
    count = 0

    def on_line(frame, event, arg):
        nonlocal count
        count += 1
        if count == moment:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return on_line

    before = sys.gettrace()
    sys.settrace(on_line)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def test_control_c_at_any_moment_of_tracing_leaves_everything_as_it_was():
    state, x = types.SimpleNamespace(count=0, log=[]), torch.zeros(4)

    class Stop(Exception):
        pass

    def f(x):
        state.count += 1
        state.log.append(x.add_(1))
        with torch.inference_mode(), torch.autocast("cpu"):
            return torch.rand(4) if x.sum() > 0 else x

    def stop_after_tracing(trace):
        raise Stop

    def trace():
        with pytest.raises(Stop):
            sferic.jit(f, ["torch"], strict=True, transforms=[stop_after_tracing])(x)

    def everything():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        process = sys.getrecursionlimit(), signal.getsignal(signal.SIGINT), list(warnings.filters)
        stacks = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return state.count, len(state.log), x.tolist(), torch.get_rng_state().tolist(), modes, process, stacks

    trace()
    before, lines = everything(), pressing_control_c(trace, 0)
    for moment in range(lines // 50, lines - lines // 50, lines // 150):
        with pytest.raises(KeyboardInterrupt):
            pressing_control_c(trace, moment)
        assert everything() == before, f"after line {moment} of {lines}"
    assert sferic.jit(f, strict=True)(x).shape == (4,) and (state.count, x.tolist()) == (1, [1] * 4)


def test_control_c_ends_the_tracing_of_an_endless_loop():
    log = []

    def f():
        log.append(1)
        while True:
            pass

    with pytest.raises(KeyboardInterrupt):
        pressing_control_c(sferic.jit(f, strict=True), 50_000)
    assert log == []


@pytest.mark.filterwarnings("ignore:Sferic runs")  # since what it has read changes meanwhile
def test_the_users_own_handler_of_control_c_runs_once_and_keeps_its_writes():
    flags = {"presses": 0}

    def f(x):
        flags["presses"] += 0
        for _ in range(20):
            x = x + 1
        return x

    jitted, results = sferic.jit(f, ["torch"]), []
    before = signal.signal(signal.SIGINT, lambda *_: flags.update(presses=flags["presses"] + 1))
    try:
        assert pressing_control_c(lambda: results.append(jitted(torch.zeros(()))), 20_000) >= 20_000
    finally:
        signal.signal(signal.SIGINT, before)
    assert (flags, results) == ({"presses": 1}, [20])
