"""Finding an operator in `torch.ops`, and asking about it as the handler of a subclass does."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.printer import Constant
from sferic.ir.private import schema_private, torch_private
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(*schema_private.LAZY_LOOKUPS, arity=TWO, with_original=True)
def _first_lookup(fn: Any, m: Tracer, owner: Any, name: str) -> Any:
    """This fills the owner's `__dict__`, so the guard that the name is missing there would fail at once."""
    m.provenance.forget_absence(vars(owner), name)
    found = m.provenance.poll(getattr, (owner, name, None), {})
    return fn(owner, name) if found is None else found  # which raises


def _is_bound_from_cpp(fn: Any) -> bool:
    return kinds.is_pinned(fn) and not isinstance(fn.__self__, (type, types.ModuleType))


@lookaside(of_class=type(vars(torch.Tag)["__eq__"]), stage=BEFORE_C)
def _unwrap_method(method: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """The getter of an enum's `name` is one."""
    return m.call(method.__func__, args, kwargs)


@lookaside(of_class=types.BuiltinFunctionType, when=_is_bound_from_cpp, stage=BEFORE_C)
def _ask_immutable(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """A property or a method, whose answer depends on its operands alone."""
    if not args:
        return fn() if schema_private.is_made_from_nothing(fn) else DECLINED
    operands = [*args, *kwargs.values()]
    is_comparison = fn.__name__ in ("__eq__", "__ne__")  # which looks no further into another class
    if not _is_immutable(args[0]) or not (is_comparison or all(map(_is_plain, operands))):
        return DECLINED
    for operand in filter(_is_immutable, operands):
        _guard_contents(m, operand)
    return fn(*args, **kwargs)


def _is_immutable(value: Any) -> bool:
    return isinstance(value, schema_private.IMMUTABLE_CLASSES) or kinds.is_pybind_enum(value)


def _is_plain(value: Any) -> bool:
    return _is_immutable(value) or kinds.is_value(value)


def _guard_contents(m: Tracer, value: Any) -> None:
    """An operator is guarded by its identity, and that covers its own schema."""
    outside = m.provenance.find(value)
    if outside is None or type(outside.source) is Constant:
        return
    start = outside.source.start
    if not (type(start) is Constant and isinstance(start.value, torch_private.OpOverload)):
        m.provenance.poll(schema_private.spelling, (value,), {})


@lookaside(schema_private.decompose)
def _decompose(m: Tracer, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A decomposition that is written in Python is interpreted. One in C++ runs on the stand-ins."""
    key = torch_private.COMPOSITE
    if m.invoke(dict.__contains__, m.attribute(op, "py_kernels"), key):
        return DECLINED
    if not m.invoke(m.attribute(op, "has_kernel_for_dispatch_key"), key):
        return NotImplemented
    m.exposure.deeply((args, kwargs))
    args, kwargs = m.recorder.tensors.stand_ins((args, kwargs))
    with torch_private.no_torch_function():
        return m.recorder.tensors.visible(torch_private.call_composite(op, args, kwargs))
