"""Cases made from PyTorch's operator database and from the fuzzer's programs, stretched to a given size."""

import contextlib
import functools
import math
import warnings

import torch
import torch.nn.functional as F
from fuzz import Program
from fuzzing.inputs import make_inputs
from opinfo_samples import OPERATORS, function, samples
from torch.utils._python_dispatch import TorchDispatchMode

from sferic.ir.decompositions.registry import RULES
from speeds.timing import Case

_SAMPLES = 12  # of an operator, among which those with the most dimensions are taken


def _stretching(shapes, elements):
    """From a length to the one that gives the largest of the shapes about so many elements."""
    factors = [(elements / math.prod(s)) ** (1 / rank) for s in shapes if (rank := sum(n > 1 for n in s))]
    factor = max(1, min(factors, default=1))
    return lambda length: round(length * factor)


class _Watch(TorchDispatchMode):
    """Collects the operators that do work."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operators += [] if op.is_view else [op]
        return op(*args, **kwargs or {})


def _fusible_work(fn, arguments):
    """What a call runs, if there is a rule for all of it. Other calls cost what they do in eager."""
    with contextlib.suppress(Exception), _Watch() as watch:
        fn(*arguments.args, **arguments.kwargs)
        if all(RULES.find(op) for op in watch.operators):
            return tuple(watch.operators)
    return ()


def operator_cases(names, settings):
    """For each operator, `settings` gives pairs of a dtype and a size. Each takes the next sample."""
    seen = set()
    for name in names:
        for turn, (dtype, elements) in enumerate(settings(name)):
            if (fn := function(OPERATORS[name], dtype, "plain")) is None:
                continue
            with warnings.catch_warnings(action="ignore"):
                drawn = [a for a in samples(OPERATORS[name], dtype, "plain", _SAMPLES) if _is_stretchable(a)]
                drawn.sort(key=lambda a: -min(2, max(sum(n > 1 for n in t.shape) for t in a.tensors())))
                arguments = drawn[turn % len(drawn)] if drawn else None
                work = _fusible_work(fn, arguments) if drawn else ()
            if not work and not turn:
                break
            if work and (key := (work, dtype, elements)) not in seen:  # many operators have a second name
                seen.add(key)
                yield _operator_case(name, fn, arguments, elements)


def _is_stretchable(arguments):
    tensors = arguments.tensors()
    return all(t.layout is torch.strided and t.numel() for t in tensors) and any(
        t.numel() > 1 for t in tensors
    )


def _operator_case(name, fn, arguments, elements):
    stretch = _stretching([tensor.shape for tensor in arguments.tensors()], elements)
    stretched = arguments.resized(stretch)
    label = f"{name} of {stretched}".replace("torch.", "")
    return Case(label, lambda args, kwargs: fn(*args, **kwargs), lambda: tuple(stretched))


def fuzzed_cases(seeds, sizes):
    """Each program takes the next of the sizes."""
    for seed in seeds:
        program, elements = Program.random(seed), sizes[seed % len(sizes)]
        shapes = [spec.shape for spec in program.inputs]
        if all(map(math.prod, shapes)):
            stretch, namespace = _stretching(shapes, elements), {"torch": torch, "F": F}
            exec(program.source(), namespace)
            lengths = {n: stretch(n) for shape in shapes for n in shape if n > 1}
            make = functools.partial(make_inputs, program.inputs, 0, lengths)
            yield Case(f"seed {seed} at {elements}", namespace["program"], make)
