"""Torch's functions for updating parameters, spelled in operators that fuse.

Each formula takes the function's arguments, and records the parts of the user's call. If none of them fuses,
torch runs the call itself. A formula begins with `require`, which leaves all other arguments to torch.

This has to happen before torch parses the arguments. There a learning rate would become a C double, and so
a constant of the trace, and a factor in a tensor would be read back to the host.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sferic.ir.private import torch_private
from sferic.ir.symbolic.traced import is_traced

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

Tensors = Sequence[Tensor]
_FULL = (torch.float32, torch.float64)
_HALF = (torch.float16, torch.bfloat16)


class _NoFormula(Exception):
    """Raised before the formula has written anything."""


def _require(condition: Any) -> None:
    if not condition:
        raise _NoFormula


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _HALF else x


# ----- A factor that is given as a tensor


def _factor(factor: Any, target: Any, *operands: Any) -> Tensor:
    """The factor in the dtype in which eager applies it. That holds it, so eager would not refuse it."""
    _require(isinstance(factor, Tensor) and not factor.dim() and not factor.requires_grad)
    _require(factor.dtype is torch.float32 or factor.dtype is target.dtype is torch.float64)
    _require(all(isinstance(x, Tensor) and x.device == target.device for x in operands))
    _require(all(x.dtype is target.dtype and x.dim() == target.dim() for x in operands))
    _require(target.dtype in _FULL + _HALF and (factor.is_cpu or factor.device == target.device))
    return factor.to(torch.promote_types(target.dtype, torch.float32))


def _add(target: Tensor, other: Any, *, alpha: Any) -> Tensor:
    _require(target.dtype in _FULL)  # the CPU rounds `alpha` to a half type
    return target.add_(_factor(alpha, target, other) * other)


def _addcmul(target: Tensor, a: Any, b: Any, *, value: Any) -> Tensor:
    return target.add_(_factor(value, target, a, b) * _widened(a) * _widened(b))


def _addcdiv(target: Tensor, a: Any, b: Any, *, value: Any) -> Tensor:
    return target.add_(_factor(value, target, a, b) * _widened(a) / _widened(b))


# ----- Fused optimizers


def _require_alike(*lists: Tensors) -> None:
    """Torch's kernels walk the tensors' memory in step, whatever their strides."""
    first = lists[0]
    _require(first and all(len(tensors) == len(first) for tensors in lists))
    for x, *others in zip(*lists):
        _require(x.dtype in _FULL + _HALF and (x.dtype, x.device) == (first[0].dtype, first[0].device))
        _require(all((y.dtype, y.device, y.shape) == (x.dtype, x.device, x.shape) for y in others))
        _require(x.sferic_proxy.layout.is_dense and all(y.stride() == x.stride() for y in others))


def _require_scalars(device: torch.device, *tensors: Tensor | None) -> None:
    given = [x for x in tensors if x is not None]
    _require(all((x.dtype, x.device, x.numel()) == (torch.float32, device, 1) for x in given))


def _require_numbers(*numbers: Any) -> None:
    _require(all(type(number) in (int, float) or is_traced(number) for number in numbers))


class _Step:
    """What the fused optimizers share: the learning rate, and the two tensors from a GradScaler."""

    def __init__(
        self,
        device: torch.device,
        *,
        lr: Any,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        _require_scalars(device, grad_scale, found_inf)
        if isinstance(lr, Tensor):
            _require(not lr.dim() and lr.dtype in _FULL and lr.device == device)
            _require(lr.is_cpu or lr.dtype is torch.float32)
        else:
            _require_numbers(lr)
        self.lr = lr.double() if isinstance(lr, Tensor) else lr
        self._maximize = maximize
        self._scale = None if grad_scale is None else grad_scale.reshape(())
        self._is_skipped = None if found_inf is None else found_inf.reshape(()) == 1

    def gradient(self, grad: Tensor) -> Tensor:
        value = _widened(grad)
        if self._scale is not None:
            self.store(grad, value := value / self._scale)
        return -value if self._maximize else value

    def store(self, target: Tensor, value: Tensor) -> None:
        kept = value if self._is_skipped is None else torch.where(self._is_skipped, _widened(target), value)
        target.data.copy_(kept)  # these kernels do not count as writes for autograd


def _like(x: Tensor, number: Any) -> Any:
    return number.to(x.dtype) if isinstance(number, Tensor) else number


def _adam(
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    counts: Tensors,
    *,
    is_decoupled: bool,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **shared: Any,
) -> None:
    _require_alike(params, grads, means, squares, *([peaks] if amsgrad else []))
    _require(len(counts) == len(params) and (amsgrad or not peaks))
    _require_scalars(params[0].device, *counts)
    _require_numbers(beta1, beta2, weight_decay, eps)
    step = _Step(params[0].device, **shared)
    in_doubles = params[0].is_cpu or params[0].dtype is torch.float64  # a GPU corrects the bias in floats
    if not in_doubles:
        beta1, beta2 = (beta if is_traced(beta) else ctypes.c_float(beta).value for beta in (beta1, beta2))
    for i, param in enumerate(params):
        x, grad = _widened(param), step.gradient(grads[i])
        count = counts[i].reshape(()).to(torch.float64 if in_doubles else torch.float32)
        if weight_decay != 0 and is_decoupled:
            x = x * _like(x, 1 - step.lr * weight_decay)
        elif weight_decay != 0:
            grad = grad + x * weight_decay
        step.store(means[i], mean := _widened(means[i]).lerp(grad, 1 - beta1))
        step.store(squares[i], square := _widened(squares[i]) * beta2 + grad * (1 - beta2) * grad)
        if amsgrad:
            step.store(peaks[i], square := torch.maximum(_widened(peaks[i]), square))
        size = _like(x, step.lr / (1 - torch.pow(beta1, count)))
        correction = _like(x, (1 - torch.pow(beta2, count)).sqrt())
        step.store(param, x - size * mean / (square.sqrt() / correction + eps))


def _sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **shared: Any,
) -> None:
    _require_numbers(weight_decay, momentum, dampening)
    _require(momentum > 0 if velocities else momentum == 0)
    _require_alike(params, grads, *([velocities] if velocities else []))
    _require(params[0].dtype in _FULL or not params[0].is_cpu)  # there it rounds some factors to a half type
    step = _Step(params[0].device, **shared)
    for i, param in enumerate(params):
        x, grad = _widened(param), step.gradient(grads[i])
        if weight_decay != 0:
            grad = grad + x * weight_decay
        if velocities:
            velocity = grad if is_first_step else _widened(velocities[i]) * momentum + grad * (1 - dampening)
            step.store(velocities[i], velocity)
            grad = grad + velocity * momentum if nesterov else velocity
        step.store(param, x - grad * _like(x, step.lr))


def _adagrad(
    params: Tensors,
    grads: Tensors,
    sums: Tensors,
    counts: Tensors,
    *,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    **shared: Any,
) -> None:
    _require_alike(params, grads, sums)
    _require(len(counts) == len(params) and (params[0].dtype in _FULL or not params[0].is_cpu))
    _require_scalars(params[0].device, *counts)
    _require_numbers(lr_decay, weight_decay, eps)
    step = _Step(params[0].device, **shared)
    for param, grad, total, count in zip(params, grads, sums, counts):
        x, grad = _widened(param), step.gradient(grad)
        if weight_decay != 0:
            grad = grad + x * weight_decay
        step.store(total, total := _widened(total) + grad * grad)
        size = _like(x, step.lr / (1 + (count.reshape(()).double() - 1) * lr_decay))
        step.store(param, x - size * grad / (total.sqrt() + eps))


def _unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    _require_alike(grads)
    _require_scalars(grads[0].device, found_inf, inverse_scale)
    flags = []
    for grad in grads:
        value = _widened(grad)
        flags.append((value - value).isnan().any())
        grad.data.copy_(value * inverse_scale.reshape(()))
    found_inf.data.masked_fill_(torch.stack(flags).any(), 1)


FORMULAS: dict[str, Callable[..., Any]] = {
    "add_": _add,
    "addcmul_": _addcmul,
    "addcdiv_": _addcdiv,
    torch_private.FUSED_ADAM: functools.partial(_adam, is_decoupled=False),
    torch_private.FUSED_ADAMW: functools.partial(_adam, is_decoupled=True),
    torch_private.FUSED_SGD: _sgd,
    torch_private.FUSED_ADAGRAD: _adagrad,
    torch_private.CHECK_AND_UNSCALE: _unscale,
}


def run(recorder: Recorder, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`original(*args, **kwargs)`, by its formula if that covers the arguments."""
    if _accepts(FORMULAS[name], len(args), tuple(kwargs)):
        with contextlib.suppress(_NoFormula), recorder.seeing_calls():
            return FORMULAS[name](*args, **kwargs)
    return original(*args, **kwargs)


@functools.cache
def _accepts(formula: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(formula).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
