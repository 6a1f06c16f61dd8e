"""Tensors that are made from lists of changing numbers. The prologue makes each one, and it is an input."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import DECLINED, ONE
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.recording.numbers import MOST_STACKED
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import is_traced
from sferic.tracing import kinds
from sferic.tracing.deferred import examples
from sferic.tracing.lookasides.stdlib import numpy_arrays  # noqa: F401  # whose rows are to come after these
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_NUMBERS = {int, float, bool}
_NESTING = {list, tuple}
_MOST_DIMENSIONS = 16  # since a list may hold itself
_LEGACY = (torch.FloatTensor, torch.DoubleTensor, torch.LongTensor, torch.IntTensor, torch.BoolTensor)


def _are_numbers(data: Any, changed: tuple[Any, ...], depth: int = _MOST_DIMENSIONS) -> bool:
    if type(data) not in _NESTING or not depth or any(data is other for other in changed):
        return False
    classes = set(map(type, data)) - _NUMBERS
    if classes & _NESTING:
        return all(_are_numbers(row, changed, depth - 1) for row in data)
    return all(map(kinds.is_numpy_scalar_class, classes))


def tensor_of(data: Any, dtype: torch.dtype | None, changed: tuple[Any, ...]) -> torch.Tensor | None:
    """None if that would run Python, or read one of the lists that the call has `changed` by then."""
    return torch.tensor(data, dtype=dtype, device="cpu") if _are_numbers(data, changed) else None


class _Spelling:
    """How the prologue finds the data. `operand` gives None if it cannot."""

    def __init__(self, m: Tracer) -> None:
        self.m = m
        self.has_outside_list = self.is_nested = False
        self.symbolic = 0

    def operand(self, data: Any, depth: int = _MOST_DIMENSIONS) -> Any:
        if is_traced(data):
            self.symbolic += 1
            return self.m.variation.in_prologue(from_torch(data))
        if type(data) not in _NESTING or not depth:
            return data if type(data) in _NUMBERS else None
        self.is_nested |= depth < _MOST_DIMENSIONS
        if (outside := self.m.provenance.find(data)) is not None:
            self.has_outside_list = True
            return outside.source
        items = [self.operand(item, depth - 1) for item in data]
        return None if any(item is None for item in items) else Source(f"[{'{}, ' * len(items)}]", *items)


def _as_input(m: Tracer, data: Any, dtype: Any) -> torch.Tensor | None:
    """None while the numbers have not changed, or if the trace can build the tensor from a few of them."""
    if type(data) not in _NESTING or not m.has_own_python or not m.recorder.has_values:
        return None
    spelling = _Spelling(m)
    if (operand := spelling.operand(data)) is None or m.function_modes.stack:
        return None
    is_unwieldy = spelling.symbolic and (spelling.is_nested or len(data) > MOST_STACKED)
    if not (spelling.has_outside_list or is_unwieldy):
        return None
    changed = tuple(
        value for value in m.provenance.adopted(list) if m.provenance.pin(value).original is not None
    )
    try:
        with m.recorder.paused():
            tensor = tensor_of(given := examples(data) if spelling.symbolic else data, dtype, changed)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # which torch will raise again
        return None
    if tensor is None or (spelling.symbolic and spelling.has_outside_list and changed):
        return None
    label = "tensor({1})"
    source = Source("{}({}, {}, {})", tensor_of, operand, dtype, m.provenance.operand(changed), label=label)
    with m.recorder.paused():
        has_changed = m.variation.has_changed(
            (str(source), "numbers"), zlib.crc32(repr(given).encode()), source
        )
        if has_changed or spelling.symbolic:
            return m.provenance.adopt(tensor, source)
        m.variation.note_sizes(tensor.shape, source)
    return None


def _construct(
    m: Tracer, data: Any, dtype: Any = None, device: Any = None, requires_grad: Any = False
) -> Any:
    is_plain = type(dtype) in (torch.dtype, type(None)) and type(requires_grad) is bool
    if not is_plain or (tensor := _as_input(m, data, dtype)) is None:
        return DECLINED
    device = torch.get_default_device() if device is None else device
    tensor = m.call_torch(torch.Tensor.to, (tensor,), {"device": device, "copy": True})
    return tensor.requires_grad_(True) if requires_grad else tensor


@lookaside(torch.tensor, torch.as_tensor, with_original=True)
def _tensor(fn: Any, m: Tracer, /, *args: Any, **options: Any) -> Any:
    known = {"dtype", "device", *["requires_grad"] * (fn is torch.tensor)}
    return _construct(m, *args, **options) if len(args) == 1 and options.keys() <= known else DECLINED


@lookaside(torch.Tensor.new_tensor)
def _new_tensor(m: Tracer, /, *args: Any, **options: Any) -> Any:
    if len(args) != 2 or m.type_of(args[0]) is not torch.Tensor or options.keys() - {"dtype", "device"}:
        return DECLINED
    like = {name: m.attribute(args[0], name) for name in ("dtype", "device") if options.get(name) is None}
    return _construct(m, args[1], **options | like)


@lookaside(torch.Tensor, *_LEGACY, arity=ONE, with_original=True)
def _legacy_tensor(cls: Any, m: Tracer, data: Any) -> Any:
    return _construct(m, data, torch.get_default_dtype() if cls is torch.Tensor else cls.dtype, "cpu")


@lookaside(torch.ctc_loss, torch.nn.functional.ctc_loss, with_original=True)
def _ctc_loss(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Given lists of lengths, torch fills a tensor without an operator."""

    def convert(lengths: Any) -> Any:
        is_listed = m.type_of(lengths) in (list, tuple, torch.Size)
        return m.invoke(torch.tensor, lengths, device="cpu") if is_listed else lengths

    kwargs |= {name: convert(value) for name, value in kwargs.items() if name.endswith("_lengths")}
    return m.call_torch(fn, (*args[:2], *map(convert, args[2:4]), *args[4:]), kwargs)
