"""Symbols for torch's own operations: Python-level calls, and operators known by their ATen schema."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch

from sferic.ir.aten.traits import Trait, operator_name, traits
from sferic.ir.printer import Printer
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload, OpOverloadPacket
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Symbolic, is_float, surely
from sferic.ir.symbols import BoundSymbol, Effect, Level, Symbol
from sferic.ir.tree import leaves

_NAMESPACES = {
    "torch": torch,
    "F": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}

# The methods behind Python's operators, which read better as functions: `a + b` is `torch.add(a, b)`.
_OPERATOR_METHODS = {
    getattr(torch.Tensor, name): getattr(torch, name)
    for name in ("add", "sub", "mul", "div", "neg", "matmul", "eq", "ne", "lt", "le", "gt", "ge")
}


@functools.cache
def _public_paths() -> dict[Any, str]:
    """By function and name, since aliases such as `mm` and `spmm` compare equal."""
    paths: dict[Any, str] = {}
    for prefix, module in _NAMESPACES.items():
        for name, value in list(vars(module).items()):
            key = value, getattr(value, "__name__", name) if inspect.isroutine(value) else None
            if key[1] is not None and (key not in paths or name == key[1]):
                paths[key] = f"{prefix}.{name}"
    return paths


def _method(name: str) -> Callable[[Printer, BoundSymbol], str]:
    def syntax(printer: Printer, bound: BoundSymbol) -> str:
        return f"{printer.value(bound.args[0])}.{name}({printer.arguments(bound.args[1:], bound.kwargs)})"

    return syntax


def _getitem(printer: Printer, bound: BoundSymbol) -> str:
    return f"{printer.value(bound.args[0])}[{printer.subscript(bound.args[1])}]"


def _setitem(printer: Printer, bound: BoundSymbol) -> str:
    return f"{_getitem(printer, bound)} = {printer.value(bound.args[2])}"


def function_name(fn: Any) -> str:
    """The name of a torch function, method or, for a getter or setter, property."""
    name = getattr(fn, "__name__", type(fn).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(fn.__self__, "__name__", None) or fn.__self__.fget.__name__
    return name


def canonical_function(fn: Any) -> Any:
    """The function by which traces know `fn`."""
    return _OPERATOR_METHODS.get(fn, fn)


@functools.lru_cache(maxsize=4096)
def call_symbol(fn: Any) -> Symbol:
    """The symbol for a function that `__torch_function__` was asked to handle."""
    name = function_name(fn)
    if isinstance(fn, (OpOverload, OpOverloadPacket)):
        return Symbol(name.partition(".")[0], fn, path=_operator_path(fn))
    if getattr(fn, "__name__", None) == "__get__":
        return Symbol(name, fn, syntax=lambda printer, bound: f"{printer.value(bound.args[0])}.{name}")
    if path := _public_paths().get((fn, getattr(fn, "__name__", name))):
        return Symbol(path.rpartition(".")[2], fn, path=path)
    if getattr(torch.Tensor, name, None) is fn:
        special = {"__getitem__": _getitem, "__setitem__": _setitem}
        return Symbol(
            name.strip("_") if name in special else name, fn, syntax=special.get(name, _method(name))
        )
    return Symbol(name, fn)


def is_torch_function(fn: Any) -> bool:
    """Whether it is an operator, or a public function or method of torch's."""
    symbol = call_symbol(fn) if isinstance(fn, Hashable) else Symbol("")
    return symbol.path is not None or symbol.syntax is not None


def _operator_path(op: Any) -> str | None:
    path = str(op)
    if not all(part.isidentifier() and part != "from" for part in path.split(".")):
        return None
    return path if path.startswith("aten.") else f"torch.ops.{path}"


@functools.cache
def aten_symbol(op: OpOverload) -> Symbol:
    return Symbol(operator_name(op), op, Level.ATEN, _operator_path(op))


def named_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by its name in the schema, defaults included."""
    names, defaults = _parameters(op)
    return {**defaults, **dict(zip(names, args)), **kwargs}


@functools.cache
def _parameters(op: OpOverload) -> tuple[list[str], dict[str, Any]]:
    parameters = torch_private.schema(op).arguments
    return [p.name for p in parameters], {p.name: p.default_value for p in parameters}


@functools.cache
def _declared_writes(op: OpOverload) -> tuple[str, ...]:
    parameters = torch_private.schema(op).arguments
    return tuple(p.name for p in parameters if p.alias_info is not None and p.alias_info.is_write)


def written_operands(op: OpOverload, args: Any, kwargs: Any, kind: type = TensorProxy) -> tuple[Any, ...]:
    names = _declared_writes(op)
    is_batch_norm = Trait.UPDATES_STATISTICS in traits(op)
    if not names and not is_batch_norm:
        return ()
    arguments = named_arguments(op, args, kwargs)
    if is_batch_norm and arguments.get("training", True):
        names += ("running_mean", "running_var")
    return tuple(leaves([arguments[name] for name in names], kind))


def operator_effects(op: OpOverload, args: Any, kwargs: Any) -> Effect:
    if op.namespace != "aten":
        return Effect.OPAQUE
    effects = Effect.RAISES if may_raise(op, args) else Effect.NONE
    if torch.Tag.nondeterministic_seeded in op.tags:
        is_attention_without_dropout = named_arguments(op, args, kwargs).get("dropout_p") == 0
        effects |= Effect.NONE if is_attention_without_dropout else Effect.RANDOM
    return effects


def may_raise(op: OpOverload, args: Any) -> bool:
    """Whether the call could raise on some values, and not on others with the same layouts."""
    if Trait.FILLS in traits(op):
        return isinstance(args[-1], TensorProxy) and args[-1].dtype != args[0].dtype
    if Trait.DIVIDES not in traits(op):
        return Trait.NEVER_RAISES not in traits(op)
    tensors, divisor = leaves(args[:2], TensorProxy), args[1]
    if any(t.dtype.is_floating_point or t.dtype.is_complex for t in tensors):
        return False
    if type(divisor) is Symbolic:
        return not is_float(divisor) and not surely(divisor, "!=", 0)
    return isinstance(divisor, TensorProxy)


def has_data_dependent_shape(op: OpOverload, args: Any, kwargs: Any) -> bool:
    name = operator_name(op)
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(args[1], TensorProxy))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return Trait.SHAPE_FROM_DATA in traits(op)


def bind_operator(op: OpOverload, args: Any, kwargs: Any, output: Any, **fields: Any) -> BoundSymbol:
    return BoundSymbol(
        aten_symbol(op),
        tuple(args),
        kwargs,
        output,
        writes=written_operands(op, args, kwargs),
        effects=operator_effects(op, args, kwargs),
        **fields,
    )
