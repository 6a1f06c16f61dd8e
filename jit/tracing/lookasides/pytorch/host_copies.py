"""Arrays, lists and texts that are made from tensors. The epilogue makes those that are only handed on."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, ONE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.sizes import is_static
from sferic.ir.tree import leaves
from sferic.tracing import kinds
from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import Deferred, place
from sferic.tracing.lookasides.stdlib import numpy_arrays, output
from sferic.tracing.snapshots import array_now, as_array, copy_now, is_at_hand, tensor_behind

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_MOST_READ_AT_ONCE = 16  # elements, which cost less as variables than a second attempt would


# ----- Lists


class _Lists(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.ordinals = itertools.count()


@lookaside(torch.Tensor.tolist, arity=ONE)
def _to_list(m: Tracer, tensor: Any) -> Any:
    if not is_at_hand(m, tensor):
        return DECLINED
    proxy = m.recorder.proxy(tensor)
    is_short = all(map(is_static, proxy.shape)) and proxy.numel() <= _MOST_READ_AT_ONCE
    if not proxy.shape or proxy.dtype.is_complex or (is_short and proxy.dtype is not torch.bool):
        return DECLINED
    ordinal = next(m.ambient.tracker(_Lists).ordinals)
    if not m.is_inspected(key := place(m)):
        return Deferred(m, key, [], torch.Tensor.tolist, copy_now(m, tensor))
    with m.recorder.numbers.named_apart(f"list{ordinal}_"):  # the trace for another branch may defer it
        return m.call_torch(torch.Tensor.tolist, (tensor,), {})


# ----- Texts


@lookaside(torch.Tensor.__repr__, arity=ONE)
def _show(m: Tracer, tensor: Any) -> Any:
    return output.text_later(m, torch.Tensor.__repr__, tensor) if is_at_hand(m, tensor) else DECLINED


@lookaside(torch.Tensor.__format__, arity=TWO)
def _format(m: Tracer, tensor: Any, spec: Any) -> Any:
    if not is_at_hand(m, tensor) or type(spec) is not str:
        return DECLINED
    proxy = m.recorder.proxy(tensor)
    if proxy.shape or proxy.device.type == "meta" or m.type_of(tensor) is not torch.Tensor:
        return DECLINED if spec else operations.to_text(m, str, tensor)
    return operations.format_value(m, m.call_torch(torch.Tensor.item, (tensor,), {}), spec)


# ----- Arrays


@lookaside(torch.Tensor.numpy)
def _to_array(m: Tracer, /, *args: Any, force: Any = False, **others: Any) -> Any:
    """The array shares the tensor's memory, so it shows later writes, as it does in eager."""
    if len(args) != 1 or others or type(force) is not bool or not is_at_hand(m, tensor := args[0]):
        return DECLINED
    if m.is_inspected(key := place(m)):
        return DECLINED
    if force:
        for step in (
            torch.Tensor.detach,
            torch.Tensor.cpu,
            torch.Tensor.resolve_conj,
            torch.Tensor.resolve_neg,
        ):
            tensor = m.call_torch(step, (tensor,), {})
    layout = m.recorder.proxy(tensor).layout
    is_tracked = torch.is_grad_enabled() and m.attribute(tensor, "requires_grad")
    if is_tracked or layout.conj or layout.neg or layout.device.type != "cpu":
        return DECLINED
    try:
        with m.recorder.paused():
            example = torch.zeros((), dtype=layout.dtype, device="cpu").numpy()
    except (TypeError, RuntimeError):  # NumPy lacks the dtype, or is not installed
        return DECLINED
    return Deferred(m, key, example, as_array, m.call_torch(torch.Tensor.detach, (tensor,), {}))


def _is_numpys(*names: str) -> Any:
    return lambda fn: getattr(fn, "__name__", None) in names and numpy_arrays.is_numpy_function(fn)


def _is_array(value: Any) -> bool:
    return type(value) is Deferred and kinds.is_array(value.example)


@lookaside(when=_is_numpys("array", "asarray"), stage=BEFORE_C, arity=ONE)
def _convert(fn: Any, m: Tracer, value: Any) -> Any:
    if not _is_array(array := _to_array(m, value) if kinds.is_tensor(value) else value):
        return DECLINED
    return array if fn.__name__ == "asarray" else _copy(fn, m, array)


@lookaside(
    when=_is_numpys("copy", "astype", "flatten", "tolist", "tobytes"), stage=BEFORE_C, arity=range(1, 3)
)
def _copy(fn: Any, m: Tracer, array: Any, *options: Any) -> Any:
    """Whether these fail depends on dtypes alone, and their results share no memory."""
    is_plain = all(type(option) is type or kinds.is_value(option) for option in options)
    if not _is_array(array) or not is_plain or m.is_inspected(key := place(m)):
        return DECLINED
    if (tensor := tensor_behind(array)) is not None and fn.__name__ == "tolist":
        return _as_part_of(array, m.invoke(torch.Tensor.tolist, tensor, *options))
    example = fn(array.example.reshape(1), *options)
    is_of_numbers = not kinds.is_array(example) or example.dtype.kind in "biuf"
    has_dimensions = fn.__name__ != "tolist" or _rank(m, array) > 0
    if not is_of_numbers or not has_dimensions or array.example.dtype.kind == "c":
        return DECLINED
    return Deferred(m, key, example, fn, array_now(m, array), *options)


def _rank(m: Tracer, array: Deferred) -> int:
    """Or one less, for an array that has been flattened."""
    (part,) = leaves(array.recipe[1:2])
    return _rank(m, part) if type(part) is Deferred else len(m.recorder.proxy(part).shape)


def _as_part_of(array: Deferred, result: Any) -> Any:
    if type(result) is Deferred and kinds.is_array(result.example):
        result.keys |= array.keys
    return result


@lookaside(when=_is_numpys("item", "squeeze", "__getitem__"), stage=BEFORE_C, arity=range(1, 3))
def _through_tensor(fn: Any, m: Tracer, array: Any, *index: Any) -> Any:
    """Torch does the same as NumPy for these."""
    if (tensor := tensor_behind(array)) is None:
        return DECLINED
    proxy, name = m.recorder.proxy(tensor), fn.__name__
    if name == "item" and not index and proxy.numel() == 1:
        return m.call_torch(torch.Tensor.item, (tensor,), {})
    is_row = name == "__getitem__" and len(proxy.shape) > 1 and [*map(type, index)] == [int]
    if (is_row and -proxy.shape[0] <= index[0] < proxy.shape[0]) or (name == "squeeze" and not index):
        return _as_part_of(
            array, _to_array(m, m.call_torch(getattr(torch.Tensor, name), (tensor, *index), {}))
        )
    return DECLINED
