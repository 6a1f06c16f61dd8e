"""Check that `sferic.jit` raises wherever eager does, on the operators of PyTorch's database.

    python tools/bad_values.py [--only linalg.eigh one_hot] [--share 0/2]

The calls are the database's own error inputs, and its samples with one operand spoilt by a bad value. A
spoilt call is made both before and after a good one, so that it meets a cached trace and leaves none that is
wrong. Each is made once with its result returned, and once with its result unused.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import warnings
from unittest import mock

import torch
from opinfo_samples import OPERATORS, UNSEEDED, Arguments, samples

import sferic

BAD_FLOATS, BAD_INTEGERS = (torch.nan, torch.inf, -3.0, 0.0, 1e30), (-100, 0, 1000)
SAMPLES, SECONDS_PER_OPERATOR = 4, 120


def raises(fn, arguments):
    """None if Sferic refuses the call, which is no silent difference."""
    arguments = arguments.copied()
    try:
        fn(*arguments.args, **arguments.kwargs)
    except sferic.UnsupportedError as error:
        return "a bug in Sferic" if "a bug in Sferic" in str(error) else None
    except Exception:
        return True
    return False


def spoilt(arguments):
    """The arguments with a bad value in one tensor's first element, or in all of its elements."""
    for position, tensor in enumerate(arguments.tensors()):
        if tensor.layout is not torch.strided or not tensor.numel() or tensor.dtype is torch.bool:
            continue
        values = BAD_FLOATS if tensor.is_floating_point() else BAD_INTEGERS
        for value, place in itertools.product(values, [(0,) * tensor.ndim, ...]):
            copy = arguments.copied()
            copy.tensors()[position][place].fill_(value)
            yield f"{value} in tensor {position}", copy


def sequences(op):
    """Each with a description, and whether eager raises on each of its calls."""
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        sample = error.sample_input
        arguments = Arguments((sample.input, *sample.args), sample.kwargs)
        yield f"the error input {arguments}", [(arguments, raises(op.op, arguments))] * 2
    for dtype in {torch.float32, torch.int64} & set(op.supported_dtypes("cpu")):
        for good in samples(op, dtype, "plain", SAMPLES):
            faults = () if raises(op.op, good) else spoilt(good)
            for what, bad in itertools.islice((pair for pair in faults if raises(op.op, pair[1])), 4):
                yield f"{what} of {good}", [(bad, True), (good, False), (bad, True)]


def differences(name):
    """Returns the number of sequences of calls that were tried, and those that differ from eager."""
    fn, count, found = OPERATORS[name].op, 0, []
    uses = {"used": lambda *a, **kw: fn(*a, **kw), "unused": lambda *a, **kw: (fn(*a, **kw), None)[1]}
    with warnings.catch_warnings(action="ignore"), mock.patch.object(*UNSEEDED):
        for (what, calls), (use, program) in itertools.product(sequences(OPERATORS[name]), uses.items()):
            jitted, count = sferic.jit(program, strict=True), count + 1
            if any(raises(jitted, arguments) not in (None, expected) for arguments, expected in calls):
                found.append(f"{name}, {use}: {what}")
    return count, found


def _report(name, count):
    count.value, found = differences(name)
    print(*(f"{line}\n" for line in found[:2]), sep="", end="", flush=True)
    sys.exit(bool(found))


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"  # every run is to make its traces
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=list(OPERATORS), choices=OPERATORS, metavar="OPERATOR")
    parser.add_argument("--share", default="0/1", help="I/N takes every Nth operator, for one of N processes")
    options = parser.parse_args()
    first, step = map(int, options.share.split("/"))
    torch.set_num_threads(1)
    differences("add")  # so that each child need not import what a first call does
    forking, total, wrong, ended = multiprocessing.get_context("fork"), 0, [], []
    for name in options.only[first::step]:  # each in a process, since torch trusts some values and crashes
        child = forking.Process(target=_report, args=(name, count := forking.Value("i")))
        child.start()
        child.join(SECONDS_PER_OPERATOR)
        child.kill()
        total += count.value
        if child.exitcode != 0:
            (wrong if child.exitcode == 1 else ended).append(name)
    print(f"{total} sequences of calls. Operators that differ: {wrong}. Crashed or timed out: {ended}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
