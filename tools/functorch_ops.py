"""Run the samples of PyTorch's operator database under the transforms of torch.func, inside `sferic.jit`.

    python tools/functorch_ops.py [--transform vmap jvp] [--only softmax] [--executor c]

A transform acts on a sample's first argument. The verdicts are those of tools/opinfo.py.
"""

import argparse
import collections
import functools
import os
import sys
from unittest import mock

import opinfo
import torch
from batching import collect_garbage_rarely, run_batched
from opinfo_samples import OPERATORS, function
from torch.func import grad, jvp, vmap
from torch.utils import _pytree as pytree


def _floats(result):
    return [t for t in pytree.tree_leaves(result) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def _batched(fn, x):
    return vmap(fn, randomness="different")(torch.stack([x, x / 2]))


def _per_sample_gradients(fn, x):
    return _batched(grad(lambda x: sum(result.sin().sum() for result in _floats(fn(x)))), x)


TRANSFORMS = {
    "vmap": _batched,
    "jvp": lambda fn, x: jvp(lambda x: _floats(fn(x)), (x,), (x.cos(),)),
    "vmap-of-grad": _per_sample_gradients,
}


def trial(name, transform, executor, count):
    def transformed(*sample):
        fn = function(*sample)
        return lambda x, *args, **kwargs: TRANSFORMS[transform](lambda x: fn(x, *args, **kwargs), x)

    with mock.patch.object(opinfo, "function", transformed):
        return opinfo.Trial(name, torch.float32, executor, count)


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--transform", nargs="+", default=list(TRANSFORMS), choices=TRANSFORMS)
    parser.add_argument("--executor", default="torch")
    parser.add_argument("--samples", type=int, default=1, help="for each operator")
    parser.add_argument("--only", nargs="+", default=list(OPERATORS), choices=OPERATORS, metavar="OPERATOR")
    options, is_any_wrong = parser.parse_args(), False
    collect_garbage_rarely()
    names = [name for name in options.only if function(OPERATORS[name], torch.float32, "plain")]
    for transform in options.transform:
        counts = collections.Counter()
        make = functools.partial(trial, transform=transform, executor=options.executor, count=options.samples)
        for done, (verdict, reason) in run_batched(map(make, names)):
            counts[verdict] += 1
            if reason:
                print(f"{verdict}: {done.name} under {transform}: {reason}", flush=True)
        print(f"{transform}:", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
        is_any_wrong |= bool(counts["wrong"])
    return int(is_any_wrong)


if __name__ == "__main__":
    sys.exit(main())
