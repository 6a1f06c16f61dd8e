"""Run the samples of PyTorch's operator database through `sferic.jit(strict=True)`, and compare with eager.

    python tools/opinfo.py --executor c --dtype float32 bfloat16 int64

An operator is *wrong* if any sample gives another result than eager or crashes, else *unsupported* if
any raises UnsupportedError, else *passed*. Tolerances are those of `torch.testing.assert_close`. Kernels
keep intermediates in float32 where eager may round them to half precision, so a result that is out of
tolerance of eager's, but within tolerance of eager's in float64, is counted apart as *more accurate*.
"""

import argparse
import collections
import random
import sys
import traceback
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import sferic
from sferic.ir import verify

OPERATORS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in database.op_db}

# Their results hold whatever was in memory.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def samples(op, dtype, count, requires_grad=False):
    """Two lists of the same samples, since a call may write to its arguments."""

    def draw():
        torch.manual_seed(0)
        drawn = list(op.sample_inputs("cpu", dtype, requires_grad))
        return random.Random(0).sample(drawn, min(count, len(drawn)))

    return zip(draw(), draw())


def compare(got, expected, compares_values):
    (got, got_spec), (expected, expected_spec) = pytree.tree_flatten(got), pytree.tree_flatten(expected)
    assert got_spec == expected_spec, "the structure differs"
    for a, b in zip(got, expected):
        if not isinstance(b, torch.Tensor):
            assert a == b or (a != a and b != b), f"{a!r} is not {b!r}"
            continue
        assert (a.shape, a.dtype, a.layout) == (b.shape, b.dtype, b.layout), "the shape or dtype differs"
        if compares_values:
            torch.testing.assert_close(a, b, equal_nan=True)
        if b.layout is torch.strided and b.numel():
            assert all(n == 1 or s == t for n, s, t in zip(b.shape, a.stride(), b.stride())), "strides differ"


class MoreAccurate(Exception):
    pass


def matches_float64(fn, sample, got):
    def widened(tensor):
        return tensor.double() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, widened, ((sample.input, *sample.args), sample.kwargs))
    try:
        for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(fn(*args, **kwargs)), strict=True):
            torch.testing.assert_close(a, b.to(a.dtype), equal_nan=True)
    except Exception:
        return False
    return True


def check_sample(op, sample, twin, executor):
    """Whether the executor ran any of it."""
    fn = op.op
    torch.manual_seed(1)
    try:
        expected = fn(twin.input, *twin.args, **twin.kwargs)
    except Exception:  # the database lists a few samples that this build of torch refuses
        return False
    jitted = sferic.jit(lambda *args, **kwargs: fn(*args, **kwargs), executors=[executor], strict=True)
    torch.manual_seed(1)
    got = jitted(sample.input, *sample.args, **sample.kwargs)
    try:
        compare(got, expected, op.name not in UNINITIALIZED)
    except AssertionError as difference:
        compare(got, expected, compares_values=False)
        raise (MoreAccurate(difference) if matches_float64(fn, twin, got) else difference) from None
    written, rightly = (pytree.tree_leaves((s.input, s.args, s.kwargs)) for s in (sample, twin))
    compare(*([t for t in leaves if isinstance(t, torch.Tensor)] for leaves in (written, rightly)), True)
    traces = sferic.last_traces(jitted)
    for trace in traces:
        verify(trace)
    return any(
        bound.sym.executor and bound.sym.executor.name == executor for bound in traces[-1].bound_symbols
    )


def _call(fn, *args, **kwargs):
    return fn(*args, **kwargs)


def check_operator(name, dtype, executor, count):
    """The verdict and its reason. An operator that passed in a kernel of the executor is *claimed*."""
    op, verdict = OPERATORS[name], ("passed", "")
    # The database wraps random operators in a function that seeds the generator. Here the caller does that.
    with warnings.catch_warnings(action="ignore"), mock.patch.object(database, "wrapper_set_seed", _call):
        for sample, twin in samples(op, dtype, count):
            try:
                if check_sample(op, sample, twin, executor) and verdict[0] == "passed":
                    verdict = "claimed", ""
            except sferic.UnsupportedError as error:
                verdict = "unsupported", str(error).splitlines()[0].split(": ", 1)[-1]
            except MoreAccurate as error:
                verdict = "more accurate", " ".join(str(error).split())
            except AssertionError as error:
                return "wrong", f"{twin.summary()}\n{str(error) or traceback.format_exc(-2)}"
            except Exception:
                return "wrong", f"{twin.summary()}\n{traceback.format_exc(-2)}"
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--executor", default="c", choices=["c", "triton", "torch"])
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--only", nargs="+", default=list(OPERATORS), choices=OPERATORS, metavar="OPERATOR")
    options, is_any_wrong = parser.parse_args(), False
    for dtype in (getattr(torch, name) for name in options.dtype):
        counts = collections.Counter()
        for name in options.only:
            if dtype in OPERATORS[name].supported_dtypes("cpu"):
                verdict, reason = check_operator(name, dtype, options.executor, options.samples)
                counts[verdict] += 1
                if reason:
                    print(f"{verdict}: {name} in {dtype}: {reason}", flush=True)
        print(
            f"{dtype} through {options.executor}: {counts['passed'] + counts['claimed']} passed"
            f" ({counts['claimed']} claimed), {counts['more accurate']} more accurate,"
            f" {counts['unsupported']} unsupported, {counts['wrong']} wrong",
            flush=True,
        )
        is_any_wrong |= bool(counts["wrong"])
    return int(is_any_wrong)


if __name__ == "__main__":
    sys.exit(main())
