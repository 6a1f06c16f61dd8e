"""What most tests need: compare a jitted function with eager, and see who ran it."""

import shutil

import pytest
import torch
from torch.utils import _pytree as pytree

import sferic
from sferic.ir import verify

# Products have code for two widths of vector, and a processor with the wider can run both.
C_COMPILERS = ["gcc", "clang", *["gcc -mno-avx512f"] * (torch.backends.cpu.get_cpu_capability() == "AVX512")]


def verify_traces(jitted):
    for trace in (*sferic.last_traces(jitted), *sferic.last_prologue_traces(jitted)):
        verify(trace)
    for trace in (*sferic.last_epilogue_traces(jitted), *sferic.last_backward_traces(jitted)):
        verify(trace)


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def ran_by(jitted, executor, trace=None):
    """The names of the operations that an executor ran in the last call, views left out."""
    trace = trace or sferic.last_traces(jitted)[-1]
    claimed = (bound for bound in trace.bound_symbols if bound.sym.executor is not None and not bound.is_view)
    return [bound.sym.name for bound in claimed if bound.sym.executor.name == executor]


def _copy(tensor):
    if type(tensor) is not torch.Tensor or 0 in tensor.stride():
        return tensor.clone() if type(tensor) is not torch.Tensor else tensor
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def assert_same(got, expected, **tolerance):
    """Equal in structure, values, dtypes and the strides that matter."""
    (got, got_spec), (expected, expected_spec) = pytree.tree_flatten(got), pytree.tree_flatten(expected)
    assert got_spec == expected_spec
    for a, b in zip(got, expected, strict=True):
        assert type(a) is type(b)
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, equal_nan=True, **tolerance)
            assert a.requires_grad == b.requires_grad
            assert not b.numel() or all(n == 1 or s == t for n, s, t in zip(b.shape, a.stride(), b.stride()))
        else:
            assert a == b


def check(fn, make_args, executors=None, calls=3, **tolerance):
    """Compare results and mutated arguments with eager, on new values each call. Returns the jitted one."""
    jitted = sferic.jit(fn, executors=executors, strict=True)
    for seed in range(calls):
        torch.manual_seed(seed)
        args = make_args()
        copies = pytree.tree_map_only(torch.Tensor, _copy, args)
        state = torch.get_rng_state()
        got = jitted(*args)
        torch.set_rng_state(state)
        assert_same(got, fn(*copies), **tolerance)
        assert_same(args, copies, **tolerance)
        verify_traces(jitted)
    assert sferic.stats(jitted).compiles == 1
    assert sferic.stats(jitted).hits == calls - 1
    return jitted
