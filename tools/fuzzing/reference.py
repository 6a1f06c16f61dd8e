"""What eager gives for a program, and how far from that a right result may be."""

import functools
import math

import torch
import torch.nn.functional as F

from fuzzing.forms import REDUCTIONS, WRITES

ULPS = 8  # the error that one inexact operator may add, relative to the largest value that it handles
MOST_ELEMENTS = 2**20


class Undefined(Exception):
    """Eager promises nothing for the step, or it is too large to try."""


def memory(tensor):
    return tensor.untyped_storage()._cdata


def plain_parts(tensor):
    """The tensors inside a subclass, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name))]


def magnitude(tensor):
    return tensor.detach().double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def rounding(dtype):
    """Half types compute in float32, and round once."""
    return torch.finfo(dtype).eps * (ULPS if dtype.itemsize > 2 else 1)


@functools.lru_cache(maxsize=4096)
def _code(text):
    return compile(text, "<step>", "eval")


def _evaluate(step, values):
    return eval(_code(step.text), {"torch": torch, "F": F}, dict(values))


class Reference:
    """Runs steps eagerly, and bounds how far the contents of each storage may rightly be from these.

    With `is_precise`, each inexact step is computed in float64 and then rounded.
    """

    def __init__(self, inputs, is_precise=False):
        self.values = {f"x{i}": tensor for i, tensor in enumerate(inputs)}
        self._errors = {}
        self._is_precise = is_precise

    def error(self, tensor):
        return self._errors.get(memory(tensor), 0.0)

    def run(self, step):
        form, operands = step.form, [self.values[name] for name in step.operands]
        error = sum(map(self.error, operands))
        self._check_defined(step, operands, error)
        before = max(map(magnitude, operands)) if error or not form.is_exact else 0.0
        self.values[step.name] = result = _evaluate(step, self.values)
        if result.numel() > MOST_ELEMENTS or result.ndim > 6:
            raise Undefined
        is_new = memory(result) not in map(memory, operands) or form in WRITES
        if is_new and result.is_floating_point() and (error or not form.is_exact):
            terms = operands[0].numel() / max(1, result.numel()) if form.reduces else 1
            wide = min(torch.finfo(result.dtype).eps, torch.finfo(torch.float32).eps)
            # Eager adds the terms of some softmaxes one by one, so its own error grows with their number.
            length = max((terms, *operands[0].shape)) if form in REDUCTIONS else 1
            added = wide * ULPS * (before + 1) * math.sqrt(length)
            added += torch.finfo(result.dtype).eps * ULPS * magnitude(result)
            self._errors[memory(result)] = error * (form.gain or 0) * terms + added + self.error(result)
            if self._is_precise and not form.is_exact:
                wide_operands = {name: self.values[name].detach().double() for name in step.operands}
                result.data.copy_(_evaluate(step, wide_operands))

    def _check_defined(self, step, operands, error):
        form, shapes = step.form, {operand.shape for operand in operands}
        needs_exact = form.gain is None or (form.has_kink and any(t.requires_grad for t in operands))
        is_large = math.prod(operand.numel() for operand in operands) > 2**24
        if (
            (error and needs_exact)
            or (is_large and (len(shapes) > 1 or ".long() %" in form.text))  # it could exhaust memory
            or (form in WRITES and "{a}" in form.text and not _is_defined_write(*operands))
            or ("out={a}" in form.text and len(shapes) > 1)  # the target would be resized
        ):
            raise Undefined

    def check_usable(self, names):
        """Once the base of one of several views is written, autograd refuses every use of that view."""
        try:
            return [self.values[name].grad_fn for name in names]
        except RuntimeError:
            raise Undefined from None

    def gradient_spread(self, results, inputs, seeds, expected):
        """How far each of eager's gradients moves when every node of its graph rounds otherwise."""
        forward_error = max(self._errors.values(), default=0.0)

        def disturb(given, received):
            present = [grad for grad in (*given, *received) if grad is not None]
            level = max(rounding(grad.dtype) for grad in present) + forward_error if present else 0
            scale = level * max(map(magnitude, present), default=0)
            return tuple(None if grad is None else grad + scale * torch.randn_like(grad) for grad in given)

        for node in _nodes(results):
            node.register_hook(disturb)
        trials = [gradients(results, inputs, seeds) for _ in range(4)]
        pairs = (pair for trial in trials for pair in zip(trial, expected) if pair[1] is not None)
        if any(grad.isfinite().all() and not moved.isfinite().any() for moved, grad in pairs):
            forward_error = 0.0  # with it the disturbance overflows, and says nothing
            trials = [gradients(results, inputs, seeds) for _ in range(4)]
        return [
            None if grad is None else torch.stack([(t[i] - grad).double().abs() for t in trials]).amax(0)
            for i, grad in enumerate(expected)
        ]


def gradients(results, inputs, seeds):
    return torch.autograd.grad(results, inputs, seeds, retain_graph=True, allow_unused=True)


def _nodes(results):
    found, waiting = set(), [result.grad_fn for result in results]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and node.next_functions:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return found


def _is_defined_write(target, *others):
    """What eager gives is undefined if the target overlaps itself or what is being read."""
    reach = 0
    for stride, size in sorted(zip(target.stride(), target.shape)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return all(other is target or memory(other) != memory(target) for other in others)
