"""Run the samples of PyTorch's operator database through `sferic.jit(strict=True)`, and compare with eager.

    python tools/opinfo.py --dtype float32 bfloat16 int64
    python tools/opinfo.py --variant out in-place gradients [--executor triton] [--dynamic] [--device cuda]
    python tools/opinfo.py --five-sizes --executor torch --samples 1 --variant plain gradients

An operator is *wrong* if any sample gives another result than eager, crashes or meets an internal error, else
*unsupported* if any raises UnsupportedError, else *passed*, or *untried* if eager refuses every sample.
Tolerances are those of `torch.testing.assert_close`, and 1e-4 for gradients. A result that is out of
tolerance of eager's, but within tolerance of eager's in float64, is counted apart as *more accurate*.

With `--five-sizes`, each sample is called at five sizes under `dynamic=True`. An operator that then compiles
more than twice *fixes a size*, and one for which eager accepts no five sizes is *untried*.
"""

import argparse
import collections
import functools
import itertools
import os
import sys
import traceback
import warnings
from unittest import mock

import torch
from batching import collect_garbage_rarely, run_batched
from opinfo_samples import (
    GRADIENTS,
    OPERATORS,
    UNSEEDED,
    five_sizes,
    function,
    other_sizes,
    samples,
    with_out,
)
from torch.utils import _pytree as pytree

import sferic
from sferic.ir import verify

VARIANTS = ("plain", "out", "in-place", *GRADIENTS)
# Of those that an operator's samples get, the last one counts.
VERDICTS = ("untried", "passed", "claimed", "more accurate", "fixes a size", "unsupported", "wrong")
MOST_COMPILATIONS = 2  # over five sizes. The second allows for a comparison, such as with a kernel's width.
_SPARE_SAMPLES = 10  # in place of those whose sizes cannot grow

# Their results hold whatever was in memory.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def observe(fn, arguments, variant):
    """The call's results, its arguments afterwards, which results are arguments, and any gradients."""
    arguments = arguments.copied()
    torch.manual_seed(1)
    result, tensors = fn(*arguments.args, **arguments.kwargs), arguments.tensors()
    results = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    identities = [[i for i, tensor in enumerate(tensors) if tensor is each] for each in results]
    gradients = ()
    if variant in GRADIENTS and (tracked := [each for each in results if each.requires_grad]):
        seeds = [torch.randn(each.shape).to(each) for each in tracked]
        for seed in seeds if variant == "infinite-gradients" else ():
            seed.view(-1)[:1] = torch.inf
        inputs = [tensor for tensor in tensors if tensor.requires_grad]
        gradients = torch.autograd.grad(tracked, inputs, seeds, allow_unused=True)
    if variant == "infinite-gradients":  # the order of a sum decides between infinity and NaN
        gradients = [None if each is None else each.where(each.isfinite(), torch.nan) for each in gradients]
    return (result, tensors, identities, torch.get_rng_state()), gradients


def compare_layouts(got, expected):
    (got, got_spec), (expected, expected_spec) = pytree.tree_flatten(got), pytree.tree_flatten(expected)
    assert got_spec == expected_spec, "the structure or the aliasing differs"
    for a, b in zip(got, expected):
        if not isinstance(b, torch.Tensor):
            assert a == b or (a != a and b != b), f"{a!r} is not {b!r}"
            continue
        assert (a.shape, a.dtype, a.layout) == (b.shape, b.dtype, b.layout), "the shape or dtype differs"
        assert a.requires_grad == b.requires_grad, "requires_grad differs"
        if b.layout is torch.strided and b.numel():
            assert all(n == 1 or s == t for n, s, t in zip(b.shape, a.stride(), b.stride())), "strides differ"


def compare_values(got, expected):
    for ours, eagers, tolerance in zip(got, expected, ({}, {"rtol": 1e-4, "atol": 1e-4})):
        for a, b in zip(pytree.tree_leaves(ours), pytree.tree_leaves(eagers), strict=True):
            assert (a is None) == (b is None), "only one side has a gradient"
            if isinstance(b, torch.Tensor):
                torch.testing.assert_close(a, b.to(a.dtype), equal_nan=True, **tolerance)


def matches_float64(fn, arguments, variant, got):
    def widened(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor

    try:
        compare_values(got, observe(fn, arguments.mapped(widened), variant))
    except Exception:
        return False
    return True


class Trial:
    """One operator's samples. After an interruption, it carries on with the call that it was making."""

    def __init__(self, name, dtype, executor, count, variant="plain", device="cpu", **options):
        self.name, self._variant, self._executor = name, variant, executor
        self._fn = fn = function(OPERATORS[name], dtype, variant, device)
        self._calls, self._verdicts = collections.deque(), [("untried", "")]
        with warnings.catch_warnings(action="ignore"):
            draw = functools.partial(samples, OPERATORS[name], dtype, variant, device=device)
            for calls in self._series(draw, count, options.get("dynamic")):
                jitted = sferic.jit(lambda *a, **kw: fn(*a, **kw), [executor], strict=True, **options)
                self._calls += [(jitted, each) for each in calls]

    def _series(self, draw, count, is_dynamic):
        """The calls of each jitted function."""
        return [[first, *(other_sizes(first) if is_dynamic else [first])] for first in draw(count)]

    def __call__(self):
        """The verdict and its reason. An operator that passed in a kernel of the executor is *claimed*."""
        with warnings.catch_warnings(action="ignore"), mock.patch.object(*UNSEEDED):
            while self._calls:
                jitted, arguments = self._calls[0]
                try:
                    verdict, reason = self._check(jitted, arguments)
                except sferic.UnsupportedError as error:
                    verdict, reason = "unsupported", str(error).splitlines()[0].split(": ", 1)[-1]
                except AssertionError as error:
                    verdict, reason = "wrong", f"{arguments}\n{str(error) or traceback.format_exc(-2)}"
                except Exception:
                    verdict, reason = "wrong", f"{arguments}\n{traceback.format_exc(-3)}"
                if bugs := sferic.stats(jitted).internal_errors:
                    verdict, reason = "wrong", f"{arguments}\nSferic had {bugs[0]}"
                self._verdicts.append((verdict, reason))
                self._calls.popleft()
        return max(reversed(self._verdicts), key=lambda pair: VERDICTS.index(pair[0]))

    def _check(self, jitted, arguments):
        try:
            arguments = with_out(self._fn, arguments) if self._variant == "out" else arguments
            expected = observe(self._fn, arguments, self._variant)
        except Exception:  # the database lists a few samples that this build of torch refuses
            return "untried", ""
        got = observe(jitted, arguments, self._variant)
        compare_layouts(got[0], expected[0])
        for trace in (*sferic.last_traces(jitted), *sferic.last_backward_traces(jitted)):
            verify(trace)
        try:
            if OPERATORS[self.name].name not in UNINITIALIZED:
                compare_values(got, expected)
        except AssertionError as difference:
            if not matches_float64(self._fn, arguments, self._variant, got):
                raise
            return "more accurate", " ".join(str(difference).split())
        executors = {bound.sym.executor for bound in sferic.last_traces(jitted)[-1].bound_symbols}
        return "claimed" if any(e and e.name == self._executor for e in executors) else "passed", ""


class SizeTrial(Trial):
    """Also counts the compilations that five sizes take."""

    def _series(self, draw, count, is_dynamic):
        grown = (five_sizes(self._fn, arguments) for arguments in draw(count + _SPARE_SAMPLES))
        return itertools.islice(filter(None, grown), count)

    def _check(self, jitted, arguments):
        verdict = super()._check(jitted, arguments)
        if (count := sferic.stats(jitted).compiles) <= MOST_COMPILATIONS:
            return verdict
        last = jitted.compilations[-1]
        return "fixes a size", f"{count} compilations, since {'; '.join((last.reason, *last.fixed_because))}"


def check_operator(name, dtype, executor, count, variant="plain", **options):
    return Trial(name, dtype, executor, count, variant, **options)()


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"  # every run is to make its traces
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--executor", default="c")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--variant", nargs="+", default=["plain"], choices=VARIANTS)
    parser.add_argument("--dynamic", action="store_true", help="call each sample at other sizes too")
    parser.add_argument("--five-sizes", action="store_true", help="count compilations over five sizes")
    parser.add_argument("--budget", type=float, default=1, help="the activation memory budget")
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--only", nargs="+", default=list(OPERATORS), choices=OPERATORS, metavar="OPERATOR")
    parser.add_argument("--share", default="0/1", help="I/N takes every Nth operator, for one of N processes")
    options, is_any_wrong = parser.parse_args(), False
    collect_garbage_rarely()
    first, step = map(int, options.share.split("/"))
    trial = functools.partial(
        SizeTrial if options.five_sizes else Trial,
        device=options.device,
        dynamic=options.dynamic or options.five_sizes,
        activation_memory_budget=options.budget,
    )
    for dtype_name, variant in itertools.product(options.dtype, options.variant):
        dtype, counts = getattr(torch, dtype_name), collections.Counter()
        names = [
            name
            for name in options.only[first::step]
            if function(OPERATORS[name], dtype, variant, options.device)
        ]
        trials = (trial(name, dtype, options.executor, options.samples, variant) for name in names)
        for done, (verdict, reason) in run_batched(trials):
            counts[verdict] += 1
            if reason:
                print(f"{verdict}: {done.name} in {dtype_name}, {variant}: {reason}", flush=True)
        print(
            f"{dtype_name}, {variant}, through {options.executor}:"
            f" {counts['passed'] + counts['claimed']} passed ({counts['claimed']} claimed),",
            ", ".join(f"{counts[verdict]} {verdict}" for verdict in (*VERDICTS[3:], "untried")),
            flush=True,
        )
        is_any_wrong |= bool(counts["wrong"])
    return int(is_any_wrong)


if __name__ == "__main__":
    sys.exit(main())
