"""Compare one call of a jitted program with eager."""

import math
import warnings

import torch

import sferic
from fuzzing.inputs import make_inputs
from fuzzing.reference import Reference, Undefined, gradients, magnitude, memory, plain_parts, rounding

STATED_LIMIT = "a branch follows a write to an input that autograd has recorded"
SPREADS = 4  # how many times further from eager than its disturbed self a result may be
_MOST_TRIALS = 16


def compare_call(program, jitted, seed, sizes):
    """Raises if anything differs. Returns words for what the comparison covered."""

    def eagerly(is_precise=False):
        reference = Reference(make_inputs(program.inputs, seed, sizes, program.device), is_precise)
        with warnings.catch_warnings(action="ignore"):
            for step in program.steps:
                reference.run(step)
        reference.check_usable(program.outputs)
        return reference

    inputs = make_inputs(program.inputs, seed, sizes, program.device)
    try:
        reference = eagerly()
    except Undefined:
        return set()
    except Exception as error:  # at these sizes, or on this path
        expect_error(jitted, inputs, error)
        return {"an error"}
    try:
        with warnings.catch_warnings(action="ignore" if sizes else "error", category=UserWarning):
            got = [*inputs, *jitted(*inputs)]
    except sferic.UnsupportedError as refusal:
        if STATED_LIMIT not in str(refusal):
            raise
        return {f"the stated refusal that {STATED_LIMIT}"}
    names = [*(f"x{i}" for i in range(len(inputs))), *program.outputs]
    expected, covered = [reference.values[name] for name in names], set()
    for name, a, b in zip(names, got, expected, strict=True):
        try:
            _compare(name, a, b, reference.error(b))
        except AssertionError:
            # Eager's own error can pass the bound, as in a long sum. Then it must hold against float64.
            _compare(name, a, eagerly(is_precise=True).values[name], reference.error(b))
            covered.add("a result nearer to float64 than to eager")
    assert aliasing(got) == aliasing(expected), "the aliasing differs"
    return covered | _compare_gradients(got, expected, len(inputs), reference)


def assert_no_internal_error(jitted):
    """Sferic works round its own bugs, so the results do not show them."""
    bugs = sferic.stats(jitted).internal_errors
    assert not bugs, f"Sferic had {bugs[0]}"


def expect_error(jitted, inputs, expected):
    try:
        with warnings.catch_warnings(action="ignore"):
            jitted(*inputs)
    except sferic.UnsupportedError:
        raise
    except type(expected):
        return
    raise AssertionError(f"eager raises {expected!r}")


def compare_within_spread(got, expected, disturbed, has_layout=True):
    """Each is a dict of tensors, and `disturbed(trial)` is what eager gives with other roundings.

    Trials are added only while a result is out of bounds. It takes several to tip a near tie the other way.
    """
    trials = []
    for name, right in expected.items():
        assert type(got[name]) is type(right), f"{name}: a {type(got[name])}, and in eager a {type(right)}"
        if right is None:
            continue
        assert got[name].requires_grad == right.requires_grad, f"{name}: requires_grad differs"
        for i, (a, b) in enumerate(zip(plain_parts(got[name]), plain_parts(right), strict=True)):
            a, b = (a, b) if has_layout else (a.contiguous(), b.contiguous())
            bound = rounding(b.dtype) * magnitude(b) if b.is_floating_point() else 0.0
            for number in range(_MOST_TRIALS):
                if a.shape == b.shape and torch.allclose(a.to(b.dtype), b, 0, bound, equal_nan=True):
                    break
                trials += [disturbed(number)] if number == len(trials) else []
                moved = trials[number][name]
                if moved is None or moved.shape != right.shape:
                    return {"a branch too close to call"}
                bound = max(bound, SPREADS * magnitude(plain_parts(moved)[i].double() - b.double()))
            _compare(name, a, b, bound or math.ulp(0.0))
    return {"results that needed the bound from disturbed roundings"} if trials else set()


def _compare(name, got, expected, error):
    assert got.requires_grad == expected.requires_grad, f"{name}: requires_grad differs"
    got, expected = got.detach(), expected.detach()
    is_alike = (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if not (is_alike and torch.equal(got, expected)):
        torch.testing.assert_close(
            got, expected, rtol=0, atol=error, equal_nan=True, msg=lambda m: f"{name}: {m}"
        )
    if not error and got.is_floating_point():
        assert not ((got.signbit() != expected.signbit()) & (got == 0)).any(), f"{name}: a zero's sign"
    strides = zip(got.shape, got.stride(), expected.stride())
    assert not got.numel() or all(n == 1 or a == b for n, a, b in strides), f"{name}: the strides differ"


def aliasing(tensors):
    """For each tensor, the first that is the same object, the first in the same memory, and the offset."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    objects, memories = list(map(id, tensors)), list(map(memory, tensors))
    return [(objects.index(id(t)), memories.index(memory(t)), t.storage_offset()) for t in tensors]


def _compare_gradients(got, expected, input_count, reference):
    def split(tensors):
        parts = tensors[input_count:], tensors[:input_count]
        return [[tensor for tensor in part if tensor.requires_grad] for part in parts]

    try:
        results, inputs = split(expected)
        seeds = [torch.randn(result.shape).to(result) for result in results]
        rightly = gradients(results, inputs, seeds) if results else None
    except RuntimeError:  # a tensor that the backward pass needs was overwritten
        return set()
    if rightly is None:
        return set()
    found, spreads = gradients(*split(got), seeds), None
    for i, (a, b) in enumerate(zip(found, rightly, strict=True)):
        assert (a is None) == (b is None), f"gradient {i}: only one side has it"
        if b is None or torch.allclose(a, b, 0, rounding(b.dtype) * magnitude(b), equal_nan=True):
            continue
        spreads = spreads or reference.gradient_spread(results, inputs, seeds, rightly)
        bound = SPREADS * magnitude(spreads[i])
        is_close = torch.isclose(a, b, 0, bound, equal_nan=True) | (spreads[i].isinf() & ~a.isfinite())
        distance = (a - b)[~is_close].abs().nan_to_num(math.inf, math.inf)
        assert is_close.all(), f"gradient {i}: off by {distance.max().item():.3g}, with {bound:.3g} allowed"
    return {"gradients", *["gradients that needed the bound from disturbed roundings"] * bool(spreads)}
