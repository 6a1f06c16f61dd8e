"""Run a function that was written for one element of a grid once, on the whole grid.

Its arguments stand for tensors without dimensions, and really have all of the grid's, so that they broadcast.
They, and all that is computed from them, are *varying*. A torch function mode sees each call on one, and
gives up unless the call does to every element what it would have done to that element alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.aten.operators import function_name
from sferic.ir.aten.traits import Trait, operator_name, traits
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording import function_kinds
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def _names(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


# Functions whose results do not depend on the shape or the values of the tensor that they are called on.
_BLIND = _names(
    "dtype device is_cpu is_cuda is_floating_point is_complex requires_grad",
    "new_ones new_zeros new_full new_tensor",
)
# Functions that may give their argument back without running an operator.
_CONVERSIONS = _names("to type type_as contiguous cpu cuda bool int long half bfloat16 float double")
# In eager, these promote dtypes as if the varying tensors had dimensions. The others do not.
_PROMOTING_AS_BROADCAST = _names("where clamp clip")
# Operators that are not marked pointwise, and work on each element alone.
_PER_ELEMENT = _names(
    "_to_copy alias detach scalar_tensor full_like ones_like zeros_like log_sigmoid_forward"
)
# These are marked pointwise, and look at an element's place.
_POSITIONAL = _names("tril triu tril_ triu_")


def grid(shape: Sequence[Any], device: Any) -> list[torch.Tensor]:
    """For each dimension, the positions along it, shaped to broadcast over the others."""
    return [
        torch.arange(size, device=device).view([size if other == dim else 1 for other in range(len(shape))])
        for dim, size in enumerate(shape)
    ]


def call(m: Tracer, fn: Any, args: Sequence[torch.Tensor], role: str) -> torch.Tensor:
    """The result has as many dimensions as `args` have. `role` names `fn` in a refusal."""
    mode, effects = _PerElement(m, args, role), m.side_effect_count()
    m.function_modes.stack.append(mode)
    try:
        with m.recorder.collecting() as parts:
            result = m.call(fn, tuple(args), {})
    finally:
        m.function_modes.stack.remove(mode)
    if m.side_effect_count() != effects:
        mode.refuse("changes a Python object")
    for part in parts:
        mode.check_recorded(part)
    if not kinds.is_tensor(result):
        mode.refuse(f"returns a {type(result).__name__}")
    return mode.spread(result)


class _PerElement:
    def __init__(self, m: Tracer, args: Sequence[torch.Tensor], role: str) -> None:
        self._m, self._role = m, role
        self._rank, self._device = args[0].dim(), args[0].device
        self._varying: set[Storage] = {m.recorder.proxy(arg).storage for arg in args}
        self._checked: set[int] = set()  # the ids of recorded calls
        # `table[i][j]` is looked up as `table[i, j]`. Until then, an empty tensor stands for `table[i]`.
        self._rows: dict[Storage, tuple[torch.Tensor, tuple[Any, ...]]] = {}

    def __torch_function__(self, *call: Any) -> Any:
        raise NotImplementedError("only the tracer calls it, and takes the lookaside")

    def refuse(self, what: str) -> NoReturn:
        self._m.recorder.abort(Reason.NOT_PER_ELEMENT, self._role, what)

    def _proxy(self, tensor: torch.Tensor) -> TensorProxy:
        if not isinstance(proxy := self._m.recorder.proxy(tensor), TensorProxy):
            self.refuse("uses a tensor subclass")
        return proxy

    def _varies(self, tensor: torch.Tensor) -> bool:
        return (storage := self._proxy(tensor).storage) in self._varying or storage in self._rows

    def spread(self, tensor: torch.Tensor) -> torch.Tensor:
        """With the grid's dimensions, a tensor also has the same weight in type promotion as the others."""
        proxy = self._proxy(tensor)
        if proxy.storage in self._rows or (tensor.dim() and not self._varies(tensor)):
            self.refuse("uses a tensor with dimensions as one element")
        return tensor if tensor.dim() else tensor.to(self._device).view([1] * self._rank)

    def handle(self, fn: Any, args: Any, kwargs: Any) -> Any:
        name, tensors = function_name(fn), leaves((args, kwargs), torch.Tensor)
        if not any(map(self._varies, tensors)):
            return self._m.call(fn, args, kwargs)
        with self._m.recorder.collecting() as parts:
            if name in _BLIND and not (name.startswith("new_") and any(map(self._varies, tensors[1:]))):
                result = self._m.call(fn, args, kwargs)
            else:
                result = self._look_up(*args) if name == "__getitem__" else self._map(name, fn, args, kwargs)
                # One without dimensions is a captured tensor, as `x.type_as(score)` may give back.
                self._varying |= {self._proxy(t).storage for t in leaves(result, torch.Tensor) if t.dim()}
        self._checked |= set(map(id, parts))
        return result

    def _map(self, name: str, fn: Any, args: Any, kwargs: Any) -> Any:
        if name in function_kinds.VALUE_READS:
            self.refuse("turns an element into a Python value")
        dtypes = {tensor.dtype for tensor in leaves((args, kwargs), torch.Tensor)}

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            # Some arguments must have no dimensions, and so stay as they are where no dtype is at stake.
            may_stay = name in _PROMOTING_AS_BROADCAST or dtypes <= {tensor.dtype, torch.bool}
            return tensor if may_stay and not (tensor.dim() or self._varies(tensor)) else self.spread(tensor)

        args, kwargs = map_leaves(operand, (args, kwargs), torch.Tensor)
        with self._m.recorder.collecting() as parts:
            try:
                result = self._m.call(fn, args, kwargs)
            except (RuntimeError, IndexError, ValueError) as error:
                self.refuse(f"calls `{name}`, which raised: {error}")
        operators = [op for part in parts for op in part.operators()]
        is_idle = name in _CONVERSIONS or result is NotImplemented
        if not (all(map(self._is_per_element, operators)) if operators else is_idle):
            self.refuse(f"calls `{name}`, which is not pointwise")
        return result

    def _is_per_element(self, op: BoundSymbol) -> bool:
        if not (found := traits(op.sym.fn)) or any(p.storage not in self._varying for p in op.writes):
            return False
        name = operator_name(op.sym.fn)
        return name in _PER_ELEMENT or (Trait.POINTWISE in found and name not in _POSITIONAL)

    def _look_up(self, table: torch.Tensor, key: Any) -> torch.Tensor:
        table, earlier = self._rows.get(self._proxy(table).storage, (table, ()))
        indices = (*earlier, *(key if type(key) is tuple else [key]))
        if self._varies(table) or not all(map(_is_position, indices)):
            self.refuse("indexes with more than whole numbers, or indexes an element")
        indices = tuple(self.spread(index) if kinds.is_tensor(index) else index for index in indices)
        if len(indices) >= table.dim():
            return table[indices]
        row = table.new_empty(())
        self._rows[self._proxy(row).storage] = table, indices
        return row

    def check_recorded(self, part: BoundSymbol) -> None:
        """For what the function did without varying tensors, or out of the mode's sight."""
        operators = list(part.operators())
        if any(Effect.RANDOM in op.effects for op in operators):
            self.refuse("draws random numbers")
        if any(written.storage.is_input for op in operators for written in op.writes):
            self.refuse("writes to a tensor from outside")
        storages = {operand.storage for operand in part.operands if isinstance(operand, TensorProxy)}
        if id(part) not in self._checked and storages & {*self._varying, *self._rows}:
            self.refuse(f"calls `{part.sym.name}`, which is not pointwise")


def _is_position(index: Any) -> bool:
    if kinds.is_tensor(index):
        return index.dtype in (torch.int32, torch.int64)
    return type(index) is int or (is_traced(index) and isinstance(index, torch.SymInt))


@lookaside(_PerElement.__torch_function__)
def _handle(m: Tracer, mode: _PerElement, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return mode.handle(fn, args, kwargs or {})
