"""Compare gradients with eager's on the samples of PyTorch's operator database, in float32.

python tools/opinfo_gradients.py --budget 0
"""

import argparse
import collections
import sys
import traceback
import warnings
from unittest import mock

import torch
from opinfo import OPERATORS, database, samples
from torch.utils import _pytree as pytree

import sferic
from sferic.ir import verify


def gradients(fn, sample):
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    tensors = [
        t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad
    ]
    torch.manual_seed(1)
    results = [t for t in pytree.tree_leaves(fn(*args, **kwargs)) if isinstance(t, torch.Tensor)]
    tracked = [result for result in results if result.requires_grad]
    seeds = [torch.randn(result.shape, dtype=result.dtype) for result in tracked]
    found = torch.autograd.grad(tracked, tensors, seeds, allow_unused=True) if tracked else ()
    return [result.requires_grad for result in results], found


def check_operator(name, count, **options):
    """The verdict and its reason."""
    op, verdict = OPERATORS[name], ("passed", "")
    unseeded = mock.patch.object(
        database, "wrapper_set_seed", lambda fn, *args, **kwargs: fn(*args, **kwargs)
    )
    with warnings.catch_warnings(action="ignore"), unseeded:
        for sample, twin in samples(op, torch.float32, count, requires_grad=True):
            try:
                expected = gradients(op.op, twin)
            except Exception:  # the database lists a few samples that this build of torch refuses
                continue
            try:
                jitted = sferic.jit(
                    lambda *args, fn=op.op, **kwargs: fn(*args, **kwargs), strict=True, **options
                )
                torch.testing.assert_close(
                    gradients(jitted, sample), expected, rtol=1e-4, atol=1e-4, equal_nan=True
                )
                for trace in (*sferic.last_traces(jitted), *sferic.last_backward_traces(jitted)):
                    verify(trace)
            except sferic.UnsupportedError as error:
                verdict = "unsupported", str(error).splitlines()[0].split(": ", 1)[-1]
            except Exception:
                return "wrong", f"{twin.summary()}\n{traceback.format_exc(-2)}"
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", type=float, default=1, help="the activation memory budget")
    parser.add_argument("--samples", type=int, default=2, help="for each operator")
    parser.add_argument("--only", nargs="+", default=list(OPERATORS), choices=OPERATORS, metavar="OPERATOR")
    options, counts = parser.parse_args(), collections.Counter()
    for name in options.only:
        if OPERATORS[name].supports_autograd and torch.float32 in OPERATORS[name].supported_backward_dtypes(
            "cpu"
        ):
            verdict, reason = check_operator(name, options.samples, activation_memory_budget=options.budget)
            counts[verdict] += 1
            if reason:
                print(f"{verdict}: {name}: {reason}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("passed", "unsupported", "wrong")))
    return int(bool(counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
