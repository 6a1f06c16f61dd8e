"""Draw a random program, step by step, from what eager accepts."""

import dataclasses
import random
import warnings

import torch

from fuzzing.forms import GROUPS, OF_DATA, OF_SIZES, Form
from fuzzing.inputs import LAYOUTS, SHARED_LAYOUTS, Input, make_inputs
from fuzzing.reference import Reference

FLOATS = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, *FLOATS, torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES += [torch.bool] * 2
SIZES = [1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 33]
LARGE_SHAPES = [(300, 257), (3, 9001), (9001, 3), (2**17 + 2**10,), (2, 2**17), (2**17, 2), (6, 40, 18, 20)]
LARGE_SHAPES += [(1100, 5), (700, 12), (64, 77)]  # short rows, few columns, and rows with a tail


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    text: str
    operands: tuple
    form: Form


class Builder:
    def __init__(self, seed, is_dynamic):
        self.random = rng = random.Random(seed)
        self._groups = GROUPS + [OF_SIZES, OF_SIZES, OF_DATA, OF_DATA] * is_dynamic
        shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
        if rng.random() < 0.04:
            shape = rng.choice(LARGE_SHAPES)
        elif shape and rng.random() < 0.04:
            shape[rng.randrange(len(shape))] = 0
        self._trains = rng.random() < 0.3
        self._is_special = not self._trains and rng.random() < 0.3
        dtype = rng.choice(FLOATS if self._trains else DTYPES)
        self.inputs = [self._input(shape, dtype, i > 0) for i in range(rng.randint(1, 3))]
        self.steps = []
        self._replay()

    def _replay(self):
        self.reference = Reference(make_inputs(self.inputs, 0))
        for step in self.steps:
            self.reference.run(step)

    def _input(self, shape, dtype, may_differ):
        rng = self.random
        if may_differ and rng.random() < 0.4:
            shape = [rng.choice([n, n, 1]) for n in shape[rng.randint(0, len(shape)) :]]
        dtype = rng.choice(DTYPES) if may_differ and rng.random() < 0.3 else dtype
        is_shared = may_differ and not self._trains and rng.random() < 0.15
        layout = rng.choice(list(SHARED_LAYOUTS) if is_shared else LAYOUTS)
        requires_grad = self._trains and dtype.is_floating_point and (not may_differ or rng.random() < 0.7)
        return Input(tuple(shape), dtype, layout, self._is_special, requires_grad)

    def fields(self, a):
        rng, rank = self.random, max(a.ndim, 1)
        d = rng.randrange(rank)
        rest, factors = a.numel(), []
        for _ in range(rng.randrange(3)):
            factors.append(rng.choice([n for n in range(1, 34) if rest % n == 0]))
            rest //= factors[-1]
        slices = [":", ":", ":", "1:", ":-1", "::2", "1::3", ":1", "0"]
        return {
            "d": d,
            "e": rng.randrange(-rank, 0),
            "dims": rng.sample(range(rank), rng.randint(1, rank)),
            "order": rng.sample(range(a.ndim), a.ndim),
            "keep": rng.random() < 0.6,
            "n": rng.choice([1, 2, 3, -2, 0.5, -1.3, 0.3]),
            "k": rng.randint(-2, 2),
            "step": rng.randint(1, 2),
            "float": rng.choice(FLOATS),
            "dtype": rng.choice(DTYPES),
            "is_int": not any(t.is_floating_point() for t in self.reference.values.values()),
            "reshaped": rng.sample([*factors, -1 if rest else 0], len(factors) + 1),
            "expanded": [3 if i == d else -1 for i in range(a.ndim + 1)],
            "repeats": [rng.randint(1, 2) for _ in range(rank)],
            "slices": ", ".join(
                f"slice({_bounds(s)})" if ":" in s else s for s in rng.choices(slices, k=rank)
            ),
            "widths": [rng.choice([0, 0, 1, 2, -1]) for _ in range(2 * rng.randint(1, rank))],
        }

    def try_step(self):
        rng, values = self.random, self.reference.values
        form = rng.choice(rng.choice(self._groups))
        recent = list(values)[::-1]
        names = {
            key: recent[int(rng.expovariate(rate)) % len(recent)] for key, rate in zip("abc", (1, 0.4, 0.4))
        }
        names = {key: name for key, name in names.items() if f"{{{key}}}" in form.text}
        operands = tuple(names.values())
        text = form.text.format(**names, **self.fields(values[operands[0]]))
        step = Step(f"v{len(self.steps)}", text, operands, form)
        version = values[operands[0]]._version
        try:
            with warnings.catch_warnings(action="error"):
                self.reference.run(step)
        except Exception:  # eager refuses it
            values.pop(step.name, None)
            if values[operands[0]]._version != version:
                self._replay()
        else:
            self.steps.append(step)


def _bounds(text):
    return ", ".join(bound or "None" for bound in text.split(":"))


def draw(seed, is_dynamic):
    """The inputs, the steps, the names of the outputs, and for each call a map from lengths to others."""
    builder = Builder(seed, is_dynamic)
    rng, length = builder.random, builder.random.choice([2, 4, 6, 8, 12, 20])
    while len(builder.steps) < length:
        builder.try_step()
    read = {name for step in builder.steps for name in step.operands}
    outputs = [step.name for step in builder.steps if step.name not in read or rng.random() < 0.15]
    calls = [{}, {}]
    if is_dynamic and (lengths := sorted({n for spec in builder.inputs for n in spec.shape if n > 1})):
        calls[1:] = [
            {n: n + 2 * rng.randint(1, 3) for n in lengths},
            {n: rng.choice([2, 3, 5, 8, 9, 17]) for n in lengths},
            {rng.choice(lengths): 1},
            {rng.choice(lengths): 0},
        ]
    return builder.inputs, builder.steps, outputs, calls
