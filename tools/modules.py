"""Run PyTorch's databases of modules and of optimizers through `sferic.jit(strict=True)`, beside eager.

    python tools/modules.py [--only nn.Linear Adam] [--samples 2] [--executor c]

A module is called twice in each of its modes, and compared in its results, gradients and state. An optimizer
takes three steps. The verdicts are those of tools/opinfo.py.
"""

import argparse
import collections
import copy
import functools
import os
import sys
import traceback
import warnings

import torch
from batching import collect_garbage_rarely
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils import _pytree as pytree

import sferic

VERDICTS = ("untried", "passed", "unsupported", "wrong")  # the last one counts


def tracked(tree):
    return [
        leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    ]


def call_module(info, sample, is_training, jit):
    """Two calls, the second from the cache."""
    made, called = copy.deepcopy(sample.constructor_input), sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).float().train(is_training)
    jitted, seen = jit(module), []
    for _ in range(2):
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (called.args, called.kwargs))
        result = jitted(*args, **kwargs)
        roots, ends = tracked(result), tracked([called.args, called.kwargs, *module.parameters()])
        seeds = [torch.randn(root.shape) for root in roots]
        gradients = torch.autograd.grad(roots, ends, seeds, allow_unused=True) if roots else ()
        seen.append((result, args, gradients, copy.deepcopy(dict(module.state_dict()))))
    return pytree.tree_leaves(seen)


def take_steps(info, sample, jit):
    layer = torch.nn.Linear(4, 3, bias=False)
    if info.only_supports_sparse_grads:
        layer = torch.nn.Embedding(4, 3, sparse=True)
    layer.double()  # LBFGS magnifies the last bit of float32 a thousand times
    optimizer = info.optim_cls(layer.parameters(), **copy.deepcopy(sample.kwargs))

    def loss(x):
        optimizer.zero_grad()
        (value := layer(x).square().mean()).backward()
        return value

    step, seen = jit(lambda x: optimizer.step(functools.partial(loss, x))), []
    for _ in range(3):
        x = torch.randint(4, (2,)) if info.only_supports_sparse_grads else torch.randn(2, 4).double()
        seen.append((step(x), layer.weight.clone()))
    return pytree.tree_leaves(seen)


def module_trials(info, count):
    for is_training in (True, False) if info.train_and_eval_differ else (True,):
        drawn = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=is_training)
        for sample in spread([each for each in drawn if each.forward_input], count):
            yield functools.partial(call_module, info, sample, is_training)


def optimizer_trials(info, count):
    for sample in spread(info.optim_inputs_func(device="cpu", dtype=torch.float32), count):
        yield functools.partial(take_steps, info, sample)


def spread(samples, count):
    return samples[:: max(1, len(samples) // count)][:count]


TRIALS = {info.name: functools.partial(module_trials, info) for info in module_db}
TRIALS |= {info.name: functools.partial(optimizer_trials, info) for info in optim_db}


def judge(trial, executor):
    def run(jit):
        torch.manual_seed(1)
        return [leaf for leaf in trial(jit) if leaf is not None]

    def jit(fn):
        made.append(sferic.jit(fn, [executor], strict=True))
        return made[-1]

    made = []
    try:
        expected = run(lambda fn: fn)
    except Exception:
        return "untried", ""
    try:
        torch.testing.assert_close(run(jit), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except sferic.UnsupportedError as error:
        return "wrong" if sferic.stats(made[0]).internal_errors else "unsupported", str(error)
    except Exception:
        return "wrong", traceback.format_exc(-2)
    stats = sferic.stats(made[0])
    if stats.internal_errors:
        return "wrong", stats.internal_errors[0]
    return ("unsupported", stats.fallbacks[0]) if stats.fallbacks else ("passed", "")


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--executor", default="torch")
    parser.add_argument("--samples", type=int, default=2, help="for each module and mode, and each optimizer")
    parser.add_argument("--only", nargs="+", default=list(TRIALS), choices=TRIALS, metavar="NAME")
    options, counts = parser.parse_args(), collections.Counter()
    collect_garbage_rarely()
    warnings.simplefilter("ignore")
    for name in options.only:
        torch.manual_seed(0)
        verdicts = [judge(trial, options.executor) for trial in TRIALS[name](options.samples)]
        verdict, reason = max(verdicts, key=lambda pair: VERDICTS.index(pair[0]), default=("untried", ""))
        counts[verdict] += 1
        if verdict != "passed":
            print(f"{verdict}: {name}: {reason}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    return int(bool(counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
