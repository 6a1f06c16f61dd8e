"""Compare random tensor programs with eager: values, dtypes, strides, aliasing and written inputs.

    python tools/fuzz.py --executor c --seeds 0:1000

Results of operators that are correctly rounded must match bit for bit. The others carry a bound on their
error, and feed only operators that pass an error on by a known factor.
"""

import argparse
import dataclasses
import faulthandler
import math
import random
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F

import sferic
from sferic.ir import verify

FLOATS = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, *FLOATS, torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES += [torch.bool] * 2
SIZES = [1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 33]
LARGE_SHAPES = [(300, 257), (3, 9001), (9001, 3), (2**17 + 2**10,), (2, 2**17), (2**17, 2), (6, 40, 18, 20)]
SPECIAL_VALUES = [math.nan, math.inf, -math.inf, -0.0, 0.0]
MOST_ELEMENTS = 2**20
ULPS = 8  # the error that one inexact operator may add, relative to the largest value that it handles


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: torch.dtype
    layout: str
    has_special_values: bool

    def make(self):
        shape = self.shape
        if self.layout == "sliced":
            return self._values([2 * n + 1 for n in shape])[tuple(slice(1, None, 2) for _ in shape)]
        if self.layout == "expanded":
            return self._values([min(n, 1) if d % 2 else n for d, n in enumerate(shape)]).expand(shape)
        if self.layout == "transposed":
            return self._values(shape[::-1]).permute(tuple(reversed(range(len(shape)))))
        if self.layout == "channels last" and len(shape) == 4:
            return self._values(shape).contiguous(memory_format=torch.channels_last)
        return self._values(shape)

    def _values(self, shape):
        if not self.dtype.is_floating_point:
            low, high = (0, 2) if self.dtype is torch.bool else (-9 * self.dtype.is_signed, 10)
            return torch.randint(low, high, shape).to(self.dtype)
        values = torch.randn(shape) * 2
        if self.has_special_values:
            special = torch.tensor(SPECIAL_VALUES)[torch.randint(len(SPECIAL_VALUES), shape)]
            values = torch.where(torch.rand(shape) < 0.1, special, values)
        return values.to(self.dtype)


@dataclasses.dataclass(frozen=True)
class Form:
    """An expression in the tensors {a}, {b} and {c}, with the other fields of `Builder.fields`.

    `gain` is the most by which it multiplies an operand's error; with None, it takes exact operands only.
    """

    text: str
    gain: float | None
    is_exact: bool
    reduces: bool = False


def forms(text, gain=None, is_exact=True, reduces=False):
    return [Form(part.strip(), gain, is_exact, reduces) for part in text.split(";")]


# Which zero the maximum of 0.0 and -0.0 gives is unspecified, and adding 0 makes them one.
POINTWISE = [
    *forms("{a} + {b}; {a} - {b}; -{a}; {a}.abs(); {a} + {n}; {n} - {a}; {a}.relu() + 0", 1) * 2,
    *forms("torch.maximum({a}, {b}) + 0; torch.minimum({a}, {b}) + 0; {a}.clamp(0, 2) + 0; {a} * {n}", 3),
    *forms("{a} * {b}; {a} * {b}; {a} / {b}; {a} * {a}; {a}.sign(); {a}.floor(); {a}.round(); {a}.ceil()"),
    *forms("{a} < {b}; {a} == {b}; {a} >= {n}; {a} != {n}; {a}.isnan(); {a}.isinf(); {a}.logical_not()"),
    *forms("{a} & {b}; {a} | {b}; {a} ^ {b}; ~{a}; {a} << 2; {a} >> 1; {a}.logical_or({b})"),
    *forms("{a}.int() // 3 if not {a}.is_floating_point() else {a}.trunc(); {a} % {n} + 0; {a}.fmod({n})"),
    *forms("torch.where({a} > 0, {b}, {c}); {a}.masked_fill({b} < 0, {n}); {a}.nan_to_num(1.0, 2.0, -3.0)"),
    *forms("{a}.to({float}); {a}.to({float}); {a}.clone(); {a}.tril({k}); {a}.triu({k})", 1),
    *forms(
        "{a}.bool(); {a}.nan_to_num().clamp(0, 100).to({dtype}); {a}.long().to({dtype}) if {is_int} else 0"
    ),
    *forms(
        "torch.mul({n}, {a}); {a} / {n}; {a}.square(); F.threshold({a}, {n}, 1); torch.fmax({a}, {b}) + 0"
    ),
    *forms("torch.zeros_like({a}); torch.full_like({a}, 3); {a} + torch.arange({a}.shape[-1])", 1),
]
INEXACT = [
    *forms(
        "{a}.tanh(); {a}.sigmoid(); {a}.sin(); {a}.cos(); {a}.erf(); F.softplus({a}); F.elu({a})", 2, False
    ),
    *forms("F.silu({a}); F.gelu({a}.nan_to_num(0, 9, -9), approximate='tanh'); F.leaky_relu({a})", 2, False),
    *forms(
        "{a}.clamp(max=4).exp(); {a}.log(); {a}.sqrt(); {a}.rsqrt(); {a}.log1p(); {a}.log2()", None, False
    ),
]
VIEWS = forms(
    "{a}.transpose({d}, {e}); {a}.permute({order}); {a}.unsqueeze({d}); {a}.squeeze(); {a}.flatten();"
    "{a}.reshape({reshaped}); {a}.reshape({reshaped}); {a}.view({reshaped}); {a}.contiguous();"
    "{a}[{slices}]; {a}[{slices}]; {a}.select({d}, -1); {a}.chunk(2, {d})[-1]; {a}.diagonal(0, {d}, {e});"
    "{a}.unsqueeze({d}).expand({expanded}); {a}.unfold({d}, 2, {step}); {a}.expand_as({b}); {a}.detach()",
    1,
)
MOVES = [
    *forms("torch.cat([{a}, {b}], {d}); torch.cat([{a}, -{a}, {b}], {d}); torch.stack([{a}, {b}], {d})", 1),
    *forms("F.pad({a}, {widths}, value=1); {a}.flip({dims}); torch.cat({a}.chunk(2, {d})[::-1], {d})", 1),
    *forms("{a}.roll({k}, {d}); {a}.repeat({repeats}); {a}.repeat_interleave(2, {d})", 1),
    *forms("{a}.gather({d}, {b}.nan_to_num().clamp(0, 99).long() % {a}.shape[{d}])"),
    *forms("{a}[{b}.nan_to_num().clamp(0, 99).long() % len({a}) - 1]"),
    *forms("F.embedding({b}.nan_to_num().clamp(0, 99).long() % len({a}), {a})"),
    *forms("{a}.index_select({d}, {b}.flatten()[:7].nan_to_num().clamp(0, 99).long() % {a}.shape[{d}])"),
]
REDUCTIONS = [
    *forms("{a}.sum({dims}, {keep}); {a}.sum({d}, True); {a}.sum()", 1, False, reduces=True),
    *forms("{a}.mean({dims}, {keep}); {a} - {a}.mean({d}, True); {a}.logsumexp({dims}, {keep})", 2, False),
    *forms("{a}.amax({dims}, {keep}) + 0; {a}.amin({dims}, {keep}) + 0; {a}.max() + 0", 1),
    *forms("{a}.any({d}, {keep}); {a}.all({dims}, {keep}); {a}.any(); ({a} > 0).sum({dims}, {keep})"),
    *forms("{a}.softmax({d}); {a}.softmax(-1); {a}.log_softmax({d})", 2, False),
    *forms("F.layer_norm({a}, {a}.shape[-1:], eps=0.5); F.rms_norm({a}, {a}.shape[-2:], eps=0.5)", 8, False),
    *forms("F.group_norm({a}, 2, eps=0.5); {a}.std({dims}, keepdim={keep})", None, False),
]
WRITES = [
    *forms("{a}.add_({b}); {a}.sub_({n}); {a}.copy_({b}.to({a}.dtype) if {is_int} else {a} + {b})", 1),
    *forms(
        "{a}.neg_(); {a}.zero_(); {a}.fill_(2); {a}[{slices}].add_(1); {a}.__setitem__(({slices}), 3) or {a}",
        1,
    ),
    *forms("{a}.mul_({b}); {a}.masked_fill_({b} > 0, 1); torch.add({b}, {c}, out={a}); {a}.abs_()"),
    *forms("torch.mul({b}, {c}, out=torch.empty(0, dtype=torch.result_type({b}, {c})))"),
]
GROUPS = [POINTWISE] * 5 + [VIEWS] * 4 + [MOVES, REDUCTIONS, WRITES] * 2 + [INEXACT]


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    text: str
    operands: tuple
    form: Form


def memory(tensor):
    return tensor.untyped_storage()._cdata


def magnitude(tensor):
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


class Reference:
    """Runs steps eagerly, and bounds how far the contents of each storage may rightly be from these."""

    def __init__(self, inputs):
        self.values = {f"x{i}": tensor for i, tensor in enumerate(inputs)}
        self._errors = {}

    def error(self, tensor):
        return self._errors.get(memory(tensor), 0.0)

    def run(self, step):
        operands = [self.values[name] for name in step.operands]
        before = max(map(magnitude, operands))
        result = eval(step.text, {"torch": torch, "F": F}, dict(self.values))
        self.values[step.name] = result
        error = sum(map(self.error, operands)) * (step.form.gain or 0)
        is_new = memory(result) not in map(memory, operands) or step.form in WRITES
        if is_new and result.is_floating_point() and (error or not step.form.is_exact):
            terms = operands[0].numel() / max(1, result.numel()) if step.form.reduces else 1
            wide = min(torch.finfo(result.dtype).eps, torch.finfo(torch.float32).eps)
            # Eager adds the terms of some softmaxes one by one, so its own error grows with their number.
            length = max((terms, *operands[0].shape)) if step.form in REDUCTIONS else 1
            rounding = wide * ULPS * (before + 1) * math.sqrt(length)
            error = error * terms + rounding + torch.finfo(result.dtype).eps * ULPS * magnitude(result)
            self._errors[memory(result)] = error + self.error(result)


class Builder:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
        if rng.random() < 0.08:
            shape = rng.choice(LARGE_SHAPES)
        elif shape and rng.random() < 0.04:
            shape[rng.randrange(len(shape))] = 0
        dtype, is_special = rng.choice(DTYPES), rng.random() < 0.25
        self.inputs = [self._input(shape, dtype, is_special, i > 0) for i in range(rng.randint(1, 3))]
        self.steps = []
        self.reference = Reference(make_inputs(self.inputs, 0))

    def _input(self, shape, dtype, is_special, may_differ):
        rng = self.random
        if may_differ and rng.random() < 0.4:
            shape = [rng.choice([n, n, 1]) for n in shape[rng.randint(0, len(shape)) :]]
        dtype = rng.choice(DTYPES) if may_differ and rng.random() < 0.3 else dtype
        layout = rng.choice(["plain"] * 4 + ["sliced", "expanded", "transposed", "channels last"])
        return Input(tuple(shape), dtype, layout, is_special)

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
            "reshaped": rng.sample([*factors, rest], len(factors) + 1),
            "expanded": [*a.shape[:d], 3, *a.shape[d:]],
            "repeats": [rng.randint(1, 2) for _ in range(rank)],
            "slices": ", ".join(
                f"slice({_bounds(s)})" if ":" in s else s for s in rng.choices(slices, k=rank)
            ),
            "widths": [rng.choice([0, 0, 1, 2, -1]) for _ in range(2 * rng.randint(1, rank))],
        }

    def try_step(self):
        rng, values = self.random, self.reference.values
        form = rng.choice(rng.choice(GROUPS))
        recent = list(values)[::-1]
        names = {
            key: recent[int(rng.expovariate(rate)) % len(recent)] for key, rate in zip("abc", (1, 0.4, 0.4))
        }
        names = {key: name for key, name in names.items() if f"{{{key}}}" in form.text}
        operands = [values[name] for name in names.values()]
        if form.gain is None and any(map(self.reference.error, operands)):
            return
        is_large = math.prod(operand.numel() for operand in operands) > 2**24
        if is_large and (len({operand.shape for operand in operands}) > 1 or form in MOVES[-3:]):
            return  # the result could exhaust memory
        if form in WRITES and "a" in names and not _is_defined_write(*operands):
            return
        if "out={a}" in form.text and len({operand.shape for operand in operands}) > 1:
            return  # the target would be resized
        text = form.text.format(**names, **self.fields(operands[0]))
        step = Step(f"v{len(self.steps)}", text, tuple(names.values()), form)
        try:
            with warnings.catch_warnings(action="error"):
                self.reference.run(step)
            is_good = values[step.name].numel() <= MOST_ELEMENTS and values[step.name].ndim <= 6
        except Exception:  # eager refuses it
            is_good = False
        if is_good:
            self.steps.append(step)
        else:
            values.pop(step.name, None)


def _bounds(text):
    return ", ".join(bound or "None" for bound in text.split(":"))


def _is_defined_write(target, *others):
    """What eager gives is undefined if the target overlaps itself or what is being read."""
    reach = 0
    for stride, size in sorted(zip(target.stride(), target.shape)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return all(other is target or memory(other) != memory(target) for other in others)


def make_inputs(inputs, seed):
    torch.manual_seed(seed)
    return [spec.make() for spec in inputs]


@dataclasses.dataclass
class Program:
    inputs: list
    steps: list
    outputs: list

    @classmethod
    def random(cls, seed):
        builder = Builder(seed)
        length = builder.random.choice([2, 4, 6, 8, 12, 20])
        while len(builder.steps) < length:
            builder.try_step()
        read = {name for step in builder.steps for name in step.operands}
        outputs = [s.name for s in builder.steps if s.name not in read or builder.random.random() < 0.15]
        return cls(builder.inputs, builder.steps, outputs)

    def source(self):
        lines = [f"def program({', '.join(f'x{i}' for i in range(len(self.inputs)))}):"]
        lines += [f"{step.name} = {step.text}" for step in self.steps]
        return "\n    ".join([*lines, f"return [{', '.join(self.outputs)}]"])

    def __str__(self):
        return "\n".join([*(f"# x{i}: {spec}" for i, spec in enumerate(self.inputs)), self.source()])

    def check(self, executor):
        """Raises unless a first and a cached call both match eager. Returns the jitted function."""
        namespace = {"torch": torch, "F": F}
        exec(self.source(), namespace)
        jitted = sferic.jit(namespace["program"], executors=[executor], strict=True)
        names = [*(f"x{i}" for i in range(len(self.inputs))), *self.outputs]
        for seed in range(2):
            reference, inputs = Reference(make_inputs(self.inputs, seed)), make_inputs(self.inputs, seed)
            for step in self.steps:
                reference.run(step)
            with warnings.catch_warnings(action="error", category=UserWarning):
                got = [*inputs, *jitted(*inputs)]
            expected = [reference.values[name] for name in names]
            for name, a, b in zip(names, got, expected, strict=True):
                _compare(name, a, b, reference.error(b))
            assert _aliasing(got) == _aliasing(expected), "the aliasing differs"
        assert sferic.stats(jitted).compiles == 1
        for trace in sferic.last_traces(jitted):
            verify(trace)
        return jitted

    def shrunk(self, executor):
        """A program with as few steps as will still fail."""
        program = self
        for step in reversed(self.steps):
            steps = [other for other in program.steps if other is not step]
            if not any(step.name in other.operands for other in steps):
                outputs = [name for name in program.outputs if name != step.name]
                for extra in ([], [name for name in step.operands if name not in outputs]):
                    smaller = Program(self.inputs, steps, outputs + extra)
                    if smaller.failure(executor):
                        program = smaller
                        break
        return program

    def failure(self, executor):
        try:
            self.check(executor)
        except AssertionError as error:
            return str(error) or traceback.format_exc(-2)
        except Exception:
            return traceback.format_exc(-3)
        return None


def _compare(name, got, expected, error):
    torch.testing.assert_close(
        got, expected, rtol=0, atol=error, equal_nan=True, msg=lambda m: f"{name}: {m}"
    )
    if not error and got.is_floating_point():
        assert torch.equal(got.signbit() & (got == 0), expected.signbit() & (got == 0)), (
            f"{name}: a zero's sign"
        )
    strides = zip(got.shape, got.stride(), expected.stride())
    assert not got.numel() or all(n == 1 or a == b for n, a, b in strides), f"{name}: the strides differ"


def _aliasing(tensors):
    """For each tensor, the first that is the same object, the first in the same memory, and the offset."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    objects, memories = list(map(id, tensors)), list(map(memory, tensors))
    return [(objects.index(id(t)), memories.index(memory(t)), t.storage_offset()) for t in tensors]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--executor", default="c", choices=["c", "triton", "torch"])
    parser.add_argument("--seeds", default="0:200", help="a range, as start:stop")
    options = parser.parse_args()
    seeds, failures = range(*map(int, options.seeds.split(":"))), 0
    for seed in seeds:
        faulthandler.dump_traceback_later(300, exit=True)  # a hang is a failure too
        program = Program.random(seed)
        if program.failure(options.executor):
            failures += 1
            program = program.shrunk(options.executor)
            print(f"# seed {seed}\n{program}\n{program.failure(options.executor)}\n", flush=True)
    print(f"{len(seeds)} programs through {options.executor}: {failures} differ from eager")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
