"""Torch function modes are interpreted into the trace. Dispatch modes see every operator, in eager."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by
from scenarios import between, falls_back, traces, vector
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import sferic


class Scaling(TorchFunctionMode):
    def __init__(self, factor):
        self.factor = factor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * self.factor if func in (torch.sin, F.linear) else result


class Logging(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


@traces
def test_modes_that_the_program_enters(jit):
    outer = Scaling(2)

    def f(x):
        with outer, Scaling(3):
            inside = torch.sin(x)
        return inside, torch.sin(x)

    return between(jit(f), lambda: setattr(outer, "factor", 5))


@traces
def test_mode_sees_the_calls_that_it_would_in_eager(jit):
    model, x, mode = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), vector(), Logging()

    def f(x):
        with torch.no_grad():
            y = nn.init.constant_(torch.empty(x.shape[0]), 2)
        return (1 - model(x) * y)[1:].sum() / len(x)

    f = jit(f)
    with mode:
        results = f(x), f(x)
    return results, [repr(fn).partition(" at 0x")[0] for fn in mode.calls]


def test_modes_of_the_caller_come_and_go():
    def run(f):
        seen, x = [], torch.linspace(0, 1, 8, requires_grad=True)
        for mode in (torch.enable_grad(), Scaling(2), Scaling(2), Scaling(3), Logging(), torch.enable_grad()):
            with mode:
                y = f(x)
                seen += [y, *torch.autograd.grad(y, x)]
        return seen

    def f(x):
        return (torch.sin(x) + 1).square().sum()

    jitted = sferic.jit(f, strict=True)
    assert_same(run(jitted), run(f))
    assert ran_by(jitted, "c") and sferic.stats(jitted).hits >= 2


@traces
def test_mode_with_a_default_device(jit):
    f = jit(lambda x: (torch.sin(x), torch.ones(1).device))
    with torch.device("meta"), Scaling(2):
        return f(torch.ones(2, device="cpu")), f(torch.zeros(2, device="cpu"))


@falls_back("turned off")
def test_mode_that_is_turned_off(jit):
    f, x = jit(lambda x: torch.sin(x)), vector()
    with Scaling(2):
        first = f(x)
        with torch._C.DisableTorchFunction():
            return first, f(x)


class Counting(TorchDispatchMode):
    def __init__(self):
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_inside", [False, True])
def test_dispatch_mode_sees_every_operator(is_inside):
    def under(mode, fn, x):
        with mode:
            return fn(x)

    def scenario(jit):
        mode, x, f = Counting(), vector(), jit(lambda x: x.sin() + 1)
        counted = functools.partial(under, mode, f)
        counted = jit(counted) if is_inside else counted
        return f(x), counted(x), counted(x), f(x), mode.names

    falls_back("dispatch mode")(scenario)()
