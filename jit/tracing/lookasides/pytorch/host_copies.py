"""Arrays, lists and texts that are made from tensors. The epilogue makes those that are only handed on."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, ONE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.sizes import is_static
from sferic.tracing import kinds
from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import Deferred, place
from sferic.tracing.lookasides.stdlib import numbers, numpy_arrays, output  # noqa: F401  # rows go in front of numbers'
from sferic.tracing.snapshots import (
    array_now,
    as_array,
    copy_now,
    field_of,
    is_at_hand,
    is_single_number,
    tensor_behind,
)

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
            example = torch.zeros([1] * len(layout.shape), dtype=layout.dtype, device="cpu").numpy()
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


_COPYING = ("copy", "astype", "flatten", "round", "tolist", "tobytes")


@lookaside(when=_is_numpys(*_COPYING), stage=BEFORE_C, arity=range(1, 3))
def _copy(fn: Any, m: Tracer, array: Any, *options: Any) -> Any:
    """Whether these fail depends on dtypes alone, and their results share no memory."""
    if not _is_array(array) or m.is_inspected(key := place(m)):
        return DECLINED
    if (tensor := tensor_behind(array)) is not None and fn.__name__ == "tolist" and not options:
        return m.invoke(torch.Tensor.tolist, tensor)
    if array.example.dtype.kind == "c" or not all(type(o) is type or kinds.is_value(o) for o in options):
        return DECLINED
    example = fn(array.example, *options)
    is_copy = kinds.is_array(example) and example is not array.example and example.dtype.kind in "biuf"
    if not is_copy and type(example) not in (list, bytes):
        return DECLINED
    return Deferred(m, key, example, fn, array_now(m, array), *options)


@lookaside(when=_is_numpys("squeeze", "__getitem__"), stage=BEFORE_C, arity=range(1, 3))
def _view(fn: Any, m: Tracer, array: Any, *index: Any) -> Any:
    """Torch does the same as NumPy for these."""
    if (tensor := tensor_behind(array)) is None:
        return DECLINED
    shape, name = m.recorder.proxy(tensor).shape, fn.__name__
    is_row = name == "__getitem__" and len(shape) > 1 and [*map(type, index)] == [int]
    if not (is_row and -shape[0] <= index[0] < shape[0]) and not (name == "squeeze" and not index):
        return DECLINED
    if (
        view := _to_array(m, m.call_torch(getattr(torch.Tensor, name), (tensor, *index), {}))
    ) is not DECLINED:
        view.keys |= array.keys
    return view


@lookaside(when=_is_numpys("item"), stage=BEFORE_C, arity=ONE)
def _item(fn: Any, m: Tracer, array: Any) -> Any:
    if (tensor := tensor_behind(array)) is None or m.recorder.proxy(tensor).numel() != 1:
        return DECLINED
    return m.call_torch(torch.Tensor.item, (tensor,), {})


@lookaside(float, int, format, stage=BEFORE_C, arity=range(1, 3), with_original=True)
def _as_number(fn: Any, m: Tracer, array: Any, *spec: Any) -> Any:
    if not is_single_number(array) or not all(spec):
        return DECLINED
    return m.invoke(fn, _item(fn, m, array), *spec)


@lookaside(len, arity=ONE)
def _length(m: Tracer, array: Any) -> Any:
    is_sized = tensor_behind(array) is not None and array.example.ndim
    return field_of(m, array, "shape")[0] if is_sized else DECLINED
