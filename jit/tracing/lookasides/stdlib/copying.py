"""Lookasides for what `copy` takes objects apart with."""

from __future__ import annotations

import copy
import copyreg
import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import attributes, operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import ONE
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.native import is_builtin_class, mro
from sferic.ir import tree
from sferic.ir.errors import Abort
from sferic.ir.private import torch_private
from sferic.ir.reasons import Reason
from sferic.tracing.ambient import Tracker

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(object.__getstate__)
def _get_state(m: Tracer, value: Any) -> Any:
    own, slots = _own_attributes(m, value), {}
    for name in tree.slots(type(value)):
        if (content := attributes.find(m, value, name)) is not MISSING:
            slots[name] = content
    return (own, slots) if slots else own


@lookaside(object.__reduce_ex__)
def _reduce(m: Tracer, value: Any, protocol: int) -> Any:
    cls = m.type_of(value)
    if (method := m.lookup(cls, "__reduce__")) is not object.__reduce__:
        return m.call_special(method, value)
    base = next(filter(is_builtin_class, mro(cls)))
    has_arguments = m.lookup(cls, "__getnewargs__") is not MISSING
    is_plain = base in (object, list, dict) or (base is tuple and has_arguments)
    if protocol < 2 or not is_plain or m.lookup(cls, "__getnewargs_ex__") is not MISSING:
        raise Abort(Reason.COPIED, cls.__name__)

    def ask(name: str) -> Any:
        return m.invoke(attributes.get(m, value, name))

    return (
        m.provenance.pin(copyreg.__newobj__).value,  # type: ignore[attr-defined]
        (cls, *(ask("__getnewargs__") if has_arguments else ())),
        ask("__getstate__"),
        operations.each(m, value) if base is list else None,
        operations.each(m, ask("items")) if base is dict else None,
    )


def _own_attributes(m: Tracer, value: Any) -> Any:
    return m.invoke(dict, m.instance_dict(value) or {}) or None


lookaside(slice.__reduce__, arity=ONE)(lambda m, value: (slice, (value.start, value.stop, value.step)))
lookaside(types.SimpleNamespace.__reduce__, arity=ONE)(
    lambda m, value: (type(value), (), _own_attributes(m, value))
)
lookaside(BaseException.__reduce__, arity=ONE)(
    lambda m, error: (type(error), m.read_field(error, "args"), _own_attributes(m, error))
)


@lookaside(functools.partial.__reduce__, arity=ONE)
def _reduce_partial(m: Tracer, fn: Any) -> Any:
    return type(fn), (fn.func,), (fn.func, fn.args, fn.keywords, _own_attributes(m, fn))


# ----- Tensors


def _share_no_memory(*tensors: torch.Tensor) -> bool:
    return len(set(map(torch_private.storage_identity, tensors))) == len(tensors)


class _CopiedTensors(Tracker):
    """Deep copies of tensors that share memory would share theirs, which a trace does not arrange."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._inputs: dict[int, torch.Tensor] = {}
        self._copied: list[tuple[Any, Any]] = []

    def add(self, tensor: torch.Tensor, memo: Any) -> None:
        storage = self.m.recorder.proxy(tensor).storage
        if any(storage is other and memo is others for other, others in self._copied):
            raise Abort(Reason.SHARED_TENSORS_COPIED)
        self._copied.append((storage, memo))
        if storage.is_input:
            inputs = self.m.recorder.tensors.inputs.items()
            self._inputs |= {id(real): real for p, real in inputs if getattr(p, "storage", None) is storage}

    def finish(self) -> None:
        with self.m.recorder.paused():
            inputs = tuple(self._inputs.values())
            if len(inputs) > 1 and not self.m.provenance.poll(_share_no_memory, inputs, {}):
                raise Abort(Reason.SHARED_INPUTS_COPIED)


@lookaside(torch.Tensor.__deepcopy__)
def _copy_tensor(m: Tracer, tensor: torch.Tensor, memo: Any) -> torch.Tensor:
    if m.type_of(tensor) is not torch.Tensor or 0 in tensor.stride() or tensor.is_conj() or tensor.is_neg():
        raise Abort(Reason.ODD_TENSOR_COPIED)
    if not tensor.is_leaf:
        raise RuntimeError("only leaves of the graph can be deep-copied")  # the eager run says more
    m.ambient.tracker(_CopiedTensors).add(tensor, memo)
    with torch.no_grad():
        twin = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    twin.requires_grad_(tensor.requires_grad)
    if (gradient := attributes.get(m, tensor, "grad")) is not None:
        attributes.assign(m, twin, "grad", m.invoke(copy.deepcopy, gradient, memo))
    vars(twin).update(m.invoke(copy.deepcopy, _own_attributes(m, tensor) or {}, memo))
    return twin
