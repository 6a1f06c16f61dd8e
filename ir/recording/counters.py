"""Know the number in a tensor that only counts, such as an optimizer's steps, before the trace runs.

`step += 1; step.item()` would be a number from data. The checks on whatever is computed from it would come
after the call has begun to write, and could be taken back only from copies of all that it wrote. Yet the
number is just the tensor's value before the call, plus one. So the host reads that along with its guards.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sferic.ir.aten.operators import named_arguments
from sferic.ir.aten.traits import table_keys
from sferic.ir.distributed import collectives
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.sizes import identity
from sferic.ir.symbols import BoundSymbol, Effect

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

# Up to these, a tensor adds whole numbers exactly as Python does.
_LARGEST = {torch.float32: 2**24, torch.float64: 2**53, torch.int32: 2**31 - 1, torch.int64: 2**53}
_SIGNS = {"add": 1, "sub": -1}
_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")


class _Count(NamedTuple):
    """What a tensor holds: `offset` more than the input `origin` did before the call, or just `offset`."""

    dtype: torch.dtype
    origin: TensorProxy | None
    before: float = 0  # what `origin` held in this call
    offset: int = 0
    distance: int = 0  # the sum of the steps' sizes, which bounds every value on the way


class Counters:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counts: dict[Storage, _Count | None] = {}  # None after any other write
        self._comparisons: dict[Storage, tuple[Any, _Count, int]] = {}
        self._has_written = self._has_run_unknown_code = False

    def note(self, bound: BoundSymbol) -> None:
        """Follow an operation that has been recorded."""
        if Effect.OPAQUE in bound.effects and not _communicates(bound.sym.fn):
            self._has_run_unknown_code = True
        may_count = self._recorder.host.reads_symbolically and isinstance(bound.sym.fn, OpOverload)
        name = next(reversed(table_keys(bound.sym.fn)), None) if may_count else None
        count = self._after(name, bound) if _is_scalar(bound.output) else None
        for tensor in bound.writes:
            self._counts[tensor.storage] = None
            self._comparisons.pop(tensor.storage, None)
            self._has_written |= tensor.storage.is_input
        if count is not None and count.dtype is bound.output.dtype:
            self._counts[bound.output.storage] = count
        if name in _RELATIONS and not bound.writes:
            compared, limit = self._count_in(bound.args[0]), _whole(bound.args[1])
            if compared is not None and limit is not None:
                self._comparisons[bound.output.storage] = getattr(operator, name), compared, limit

    def value(self, tensor: TensorProxy) -> Any:
        """The number in a tensor that the call has counted with, or None if it is for the trace to read."""
        count = self._count_in(tensor)
        return self._number(count) if count is not None and count.distance else None

    def truth(self, tensor: TensorProxy) -> bool | None:
        """The same for a comparison with a constant. After a write, that of any integer input will do."""
        if tensor.storage not in self._comparisons:
            return None
        relation, count, limit = self._comparisons[tensor.storage]
        is_wanted = count.distance or (self._has_written and not count.dtype.is_floating_point)
        number = self._number(count) if is_wanted and self._recorder.has_values else None
        return None if number is None else relation(number, limit)

    def _number(self, count: _Count) -> Any:
        if self._has_run_unknown_code or not _is_exact(count.before, count):
            return None
        start: Any = 0.0 if count.dtype.is_floating_point else 0
        if count.origin is not None:
            start = self._recorder.host.number_before_call(count.origin, count.before)
        is_known = start is not None and _is_exact(start, count)  # which becomes a guard
        return start + count.offset if is_known else None

    def _count_in(self, tensor: Any) -> _Count | None:
        if not _is_scalar(tensor):
            return None
        if tensor.storage in self._counts:
            count = self._counts[tensor.storage]
            return count if count is not None and count.dtype is tensor.dtype else None
        if (real := self._recorder.tensors.inputs.get(tensor)) is None:
            return None
        with self._recorder.unrecorded():
            return _Count(tensor.dtype, tensor, real.item())

    def _after(self, name: str | None, bound: BoundSymbol) -> _Count | None:
        op, dtype = bound.sym.fn, bound.output.dtype
        if name == "zeros":
            return _Count(dtype, None)
        if name == "lift_fresh_copy" and isinstance(bound.args[0], torch.Tensor):
            with self._recorder.unrecorded():
                start = _whole(bound.args[0].item())
            return None if start is None else _Count(dtype, None, offset=start)
        if name not in _SIGNS:
            return None
        given = named_arguments(op, bound.args, bound.kwargs)
        count, other, alpha = self._count_in(given["self"]), given["other"], _whole(given["alpha"])
        constant = self._count_in(other)
        amount = constant.offset if constant and constant.origin is None else _whole(other)
        if count is None or not amount or not alpha:
            return None
        step = _SIGNS[name] * amount * alpha
        distance = count.distance or abs(count.offset)
        return count._replace(offset=count.offset + step, distance=distance + abs(step))


def _is_scalar(tensor: Any) -> bool:
    """One number on the host, in memory that holds nothing else."""
    return (
        type(tensor) is TensorProxy
        and tensor.dtype in _LARGEST
        and identity(tensor.storage.nbytes) == tensor.dtype.itemsize
        and identity(tensor.numel()) == 1
        and tensor.device.type == "cpu"
        and not tensor.layout.neg
    )


def _is_exact(start: Any, count: _Count) -> bool:
    return 0 <= start <= _LARGEST[count.dtype] - count.distance and start % 1 == 0


def _whole(number: Any) -> int | None:
    is_small = type(number) in (int, float) and abs(number) < min(_LARGEST.values())
    return int(number) if is_small and number % 1 == 0 else None


def _communicates(op: Any) -> bool:
    return collectives.is_in_place(op) or collectives.is_functional(op) or collectives.is_wait(op)
