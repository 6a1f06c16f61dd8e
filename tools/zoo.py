"""Compare the architectures of transformers, timm and torchvision with eager, under `strict=True`.

    python tools/zoo.py transformers timm torchvision [--only NAME ...] [--every N] [--executors torch]

Each is built small, and called at three sizes in inference and once in training. One that cannot be built
small, or that eager refuses, is left out. The exit status is 1 if any differs or cannot be traced whole.
"""

import argparse
import collections
import copy
import importlib
import multiprocessing
import os
import resource
import sys
import warnings

import numpy as np
import torch

import sferic

MOST_SECONDS = 240  # of the processor's
MOST_BYTES = 12 * 2**30
TOLERANCE = 2e-3  # of the largest element
BATCHES = (2, 3, 4)


class LeftOut(Exception):
    pass


def tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def observe(run, model, call):
    """The results and, in training, the gradients and buffers."""
    torch.manual_seed(1), np.random.seed(1)
    args, kwargs = copy.deepcopy(call)
    with torch.set_grad_enabled(model.training):
        results = tensors_in(run(*args, **kwargs))
    if not model.training:
        return {"result": results}
    sum(t.nan_to_num(0, 0, 0).sin().mean() for t in results if t.requires_grad).backward()
    gradients = [p.grad for p in model.parameters()]
    return {"result": results, "gradient": gradients, "buffer": list(model.buffers())}


def _has_floats(tensor):
    return tensor is not None and tensor.numel() and tensor.is_floating_point()


def require_close(got, expected):
    for kind, wanted in expected.items():
        sizes = [t.nan_to_num(0, 0, 0).abs().max().item() for t in wanted if _has_floats(t)]
        largest = max(sizes, default=0)  # a gradient that should be zero is all rounding
        torch.testing.assert_close(
            got[kind],
            wanted,
            rtol=TOLERANCE,
            atol=TOLERANCE * largest,
            equal_nan=True,
            msg=f"a {kind} differs: {{}}".format,
        )


def in_eager(action, *args):
    try:
        return action(*args)
    except Exception as error:
        raise LeftOut(repr(error)) from error


def build_small(build, most_parameters):
    try:
        with torch.device("meta"):
            count = sum(p.numel() for p in build().parameters())
    except Exception:  # some read their own tensors while they are built
        count = 0
    if count > most_parameters:
        raise LeftOut(f"it has {count:,} parameters")
    return in_eager(build).eval()


def first_that_runs(zoo, name):
    """A model, and the maker of its inputs."""
    for build in zoo.builders(name):
        try:
            return (model := build_small(build, zoo.MOST_PARAMETERS)), in_eager(zoo.inputs, model)
        except LeftOut as error:
            last = error
    raise last


def check(zoo, name, executors):
    torch.manual_seed(0)
    model, make = first_that_runs(zoo, name)
    twin = in_eager(copy.deepcopy, model)
    jitted = sferic.jit(twin, strict=True, executors=executors)
    for step, batch in enumerate(BATCHES):
        expected = in_eager(observe, model, model, call := make(batch, step))
        require_close(observe(jitted, twin, call), expected)
    model.train(), twin.train()
    try:
        expected = observe(model, model, call := make(2, 0))
    except Exception:
        return f"{sferic.stats(jitted).compiles} traces; eager cannot train it"
    require_close(observe(jitted, twin, call), expected)
    if fallbacks := sferic.stats(jitted).fallbacks:
        raise sferic.UnsupportedError(fallbacks[0])
    return f"{sferic.stats(jitted).compiles} traces"


def judge(zoo, name, executors, connection):
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", sferic.InternalErrorWarning)
    verdicts = {LeftOut: "left out", AssertionError: "differs", sferic.UnsupportedError: "not whole"}
    try:
        connection.send(("right", check(zoo, name, executors)))
    except Exception as error:
        connection.send((verdicts.get(type(error), "fails"), " ".join(f"{error}".split())[:400]))


def in_own_process(*args):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=judge, args=(*args, sender))
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else ("fails", f"its process ended with {process.exitcode}")


def warm_up(executors):
    """What torch and Sferic load on first use is then loaded once, and not in each process."""
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    sferic.jit(layer, dynamic=True, executors=executors)(torch.ones(2, 3, 8)).sum().backward()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("libraries", nargs="+", choices=["transformers", "timm", "torchvision"])
    parser.add_argument("--only", nargs="+", help="the names of architectures")
    parser.add_argument("--every", type=int, default=1, help="take one in so many")
    parser.add_argument("--first", type=int, default=0, help="the position of the first one to take")
    parser.add_argument("--executors", nargs="+")
    options = parser.parse_args()
    os.environ["SFERIC_STORE_TRACES"] = "0"
    torch.set_num_threads(1)  # a forked process could not use a pool that has started
    warm_up(options.executors)
    counts = collections.Counter()
    for library in options.libraries:
        zoo = importlib.import_module(f"zoos.from_{library}")
        for name in options.only or zoo.names()[options.first :: options.every]:
            verdict, detail = in_own_process(zoo, name, options.executors)
            counts[library, verdict] += 1
            print(f"{verdict:9} {library} {name}: {detail}", flush=True)
    print(
        *(f"{library}: {count} {verdict}" for (library, verdict), count in sorted(counts.items())), sep="\n"
    )
    return any(verdict not in ("right", "left out") for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
