"""Spell out a batch norm that updates running statistics, so that all but the two writes can fuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.aten import operators
from sferic.ir.layout import Layout
from sferic.ir.patterns.driver import OperatorPattern, Rule, apply_rules
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.rewrite import rewrite
from sferic.ir.symbols import BoundSymbol, composite

aten = torch.ops.aten
Test = Callable[[BoundSymbol], bool]

_BATCH_NORM = aten.native_batch_norm.default
_DATA = operators.call_symbol(torch.Tensor.data.__get__)  # type: ignore[attr-defined]


def with_fused_statistics(
    lines: Sequence[BoundSymbol], is_fused: Test, is_replaced: Test
) -> list[BoundSymbol]:
    def spelled_out(op: BoundSymbol) -> list[BoundSymbol] | None:
        x, weight, bias, *_, training, momentum, eps = op.args
        if len(op.writes) != 2 or x.device.type != "cpu" or op.differentiable or is_replaced(op):
            return None
        alone = op.replace(args=(x, weight, bias, None, None, training, momentum, eps), writes=())
        return _in_steps(op) if is_fused(alone) else None

    def is_wanted(call: BoundSymbol) -> bool:
        return bool(call.writes) and not call.differentiable and not is_replaced(call)

    rules = [Rule(OperatorPattern(_BATCH_NORM), spelled_out)]
    return apply_rules(lines, rules, enters=is_wanted, opens_calls=True)


def _in_steps(op: BoundSymbol) -> list[BoundSymbol]:
    """A write ends a fused region. So the writes come first, and the result can fuse with its readers."""
    x, weight, bias, *running, _training, momentum, eps = op.args
    out, *saved = op.output

    def vector(dtype: torch.dtype) -> TensorProxy:
        return TensorProxy(Layout.contiguous(x.shape[1:2], dtype, x.device))

    def step(fn: Callable[..., Any], args: Sequence[Any], output: Any) -> list[BoundSymbol]:
        line = op.replace(args=tuple(args), output=output, writes=())
        unnamed = [proxy for proxy in line.operands if not proxy.name]
        made = rewrite(line, fn)
        for proxy in unnamed:
            proxy.name = ""  # recording has named it, without regard to the names of this trace
        return made

    wide = torch.promote_types(x.dtype, torch.float32)
    center, scale = (each if each.dtype is wide else vector(wide) for each in saved)
    updated = [vector(each.dtype) for each in running]
    lines = step(_statistics, (x, *running, momentum, eps), (center, scale, *updated))
    for result, exact in zip(saved, (center, scale)):
        if result is not exact:
            lines += step(torch.Tensor.to, (exact, result.dtype), result)
    for target, value in zip(running, updated):
        lines += _write(target, value, op)
    return lines + step(_normalized, (x, center, scale, weight, bias), out)


def _statistics(x: Any, running_mean: Any, running_variance: Any, momentum: Any, eps: Any) -> list[Any]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    center, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
    count = x.numel() // x.shape[1]
    news = (running_mean, center), (running_variance, variance * count / (count - 1))
    updated = [(old.to(wide.dtype) * (1 - momentum) + new * momentum).to(old.dtype) for old, new in news]
    return [center, (variance + eps).rsqrt(), *updated]


def _normalized(x: Any, center: Any, scale: Any, weight: Any, bias: Any) -> Any:
    shape = -1, *[1] * (x.ndim - 2)
    scale = scale if weight is None else scale * weight
    result = (x - center.view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(x.dtype)


def _write(target: TensorProxy, value: TensorProxy, op: BoundSymbol) -> list[BoundSymbol]:
    """Through `data`, since eager's write does not count as one for a backward pass that is still to come."""
    fields: dict[str, Any] = {"mode": op.mode and op.mode._replace(autocast=()), "location": op.location}
    data = TensorProxy(target.layout, target.storage)
    detach = operators.bind_operator(aten.detach.default, (target,), {}, data, **fields)
    return [
        composite(_DATA, (target,), {}, data, [detach], **fields),
        operators.bind_operator(aten.copy_.default, (data, value), {}, data, **fields),
    ]
