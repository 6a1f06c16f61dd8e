"""Print traces as Python. What has no literal is bound to a name in the function's globals."""

from __future__ import annotations

import keyword
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sferic.ir.names import Names, identifier
from sferic.ir.proxies import Proxy
from sferic.ir.sizes import Spelling, Symbolic, SymbolicShape
from sferic.ir.symbols import BoundSymbol, TraceBase

Line = tuple[str, BoundSymbol | None]

# What printed code can call by name. The module of prims adds itself.
MODULES: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "math": math}

_INDENT = "    "
_WIDTH = 100
_REPR_IS_SOURCE = (type(None), bool, int, str, bytes, torch.dtype, torch.layout, torch.memory_format)
_BUILTIN_TYPES = {cls: cls.__name__ for cls in (bool, int, float, str, tuple, list, dict, set, object)}


def is_plain_name(text: Any) -> bool:
    """Whether a user's string can stand in source as an attribute or a keyword argument."""
    return type(text) is str and text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


class Constant:
    """An argument that stands for this very object, even one that a literal could spell."""

    def __init__(self, value: Any, hint: str) -> None:
        self.value, self.hint = value, hint


class Printer:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._constants: dict[int, str] = {}
        self._nested_names: set[str] = set()  # a nested function's variables would hide a global
        self.namespace: dict[str, Any] = dict(MODULES)

    def constant(self, value: Any, hint: str) -> str:
        """The global name by which the printed function refers to `value`."""
        if id(value) not in self._constants:
            name = stem = identifier(hint)
            suffix = 0
            while name in self._names.taken or name in self.namespace or name in self._nested_names:
                suffix += 1
                name = f"{stem}_{suffix}"
            self._constants[id(value)] = name
            self.namespace[name] = value
        return self._constants[id(value)]

    def value(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, Proxy):
            return self._names.assign(value)
        if kind is Symbolic or kind is Spelling:
            return (value.spelling() if kind is Symbolic else value).fill(self.value)
        if issubclass(kind, TraceBase):
            return self.constant(value, value.name)  # its `def` takes this name
        if kind is Constant:
            return self.constant(value.value, value.hint)
        if kind is int and value.bit_length() > 1024:
            return hex(value)  # Python refuses very long decimals
        if kind in _REPR_IS_SOURCE or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind is float and math.isinf(value):
            return "torch.inf" if value > 0 else "-torch.inf"
        if kind is tuple:
            return f"({self.arguments(value)}{',' if len(value) == 1 else ''})"
        if kind is list:
            return f"[{self.arguments(value)}]"
        if kind is dict:
            return "{" + ", ".join(f"{self.value(k)}: {self.value(v)}" for k, v in value.items()) + "}"
        if kind is slice:
            return f"slice({self.arguments((value.start, value.stop, value.step))})"
        if kind is torch.Size or kind is SymbolicShape:
            return f"torch.Size([{self.arguments(value)}])"
        if kind is torch.device:
            return self.constant(_interned(value), str(value))
        if value is Ellipsis:
            return "..."
        if kind is type and value in _BUILTIN_TYPES:
            return _BUILTIN_TYPES[value]
        if issubclass(kind, type):
            return self.constant(value, type.__getattribute__(value, "__name__"))
        if kind.__module__ == "builtins" and type(name := getattr(value, "__name__", None)) is str:
            return self.constant(value, name)
        return self.constant(value, "nan" if kind is float else kind.__name__.lower())

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> str:
        parts = [self.value(arg) for arg in args]
        for key, arg in (kwargs or {}).items():
            parts.append(f"{key}={self.value(arg)}" if is_plain_name(key) else f"**{self.value({key: arg})}")
        return ", ".join(parts)

    def subscript(self, key: Any) -> str:
        """What stands between the brackets of `x[key]`."""
        if type(key) is tuple and len(key) > 1 and not any(type(item) is tuple for item in key):
            return ", ".join(map(self.subscript, key))
        if type(key) is slice:
            bounds = (key.start, key.stop) if key.step is None else (key.start, key.stop, key.step)
            return ":".join("" if bound is None else self.value(bound) for bound in bounds)
        return self.value(key)

    def expression(self, bound: BoundSymbol) -> str:
        sym = bound.sym
        if sym.syntax is not None:
            return sym.syntax(self, bound)
        return f"{sym.path or self.constant(sym.fn, sym.name)}({self.arguments(bound.args, bound.kwargs)})"

    def statement(self, bound: BoundSymbol) -> str:
        if not bound.results:
            return self.expression(bound)
        target = self._target(bound.output, bound.results)
        if isinstance(bound.output, (tuple, list)) and len(bound.output) > 1:
            target = target[1:-1]
        notes = ", ".join(repr(proxy) for proxy in bound.results if proxy.describe())
        return f"{target} = {self.expression(bound)}" + (f"  # {notes}" if notes else "")

    def _target(self, output: Any, results: list[Proxy]) -> str:
        if isinstance(output, (tuple, list)):
            items = ", ".join(self._target(item, results) for item in output)
            return f"({items}{',' if len(output) == 1 else ''})"
        return self.value(output) if isinstance(output, Proxy) and output in results else "_"

    def function(self, trace: TraceBase, depth: int = 0) -> list[Line]:
        """The lines of the function, each with the bound symbol that it prints."""
        self._reserve_names(trace)
        return [(f"# {_comment(trace.origin)}", None), *self._definition(trace, trace.name, depth)]

    def _reserve_names(self, trace: TraceBase) -> None:
        trace.name_proxies()
        for nested in (nested for bound in trace.bound_symbols for nested in bound.nested_traces):
            self._reserve_names(nested)
            self._nested_names |= nested.names.taken

    def _definition(self, trace: TraceBase, name: str, depth: int) -> list[Line]:
        lines: list[Line] = [(line, None) for line in self._signature(trace, name)]
        contexts: list[str] = []
        module = None
        for bound in trace.bound_symbols[:-1]:
            if bound.mode is not None and trace.mode is not None:
                wanted = [] if bound.mode == trace.mode else bound.mode.contexts_from(trace.mode)
                if wanted and wanted != contexts:
                    lines.append((f"{_INDENT}with {', '.join(wanted)}:", bound))
                contexts = wanted
            indent = _INDENT * (2 if contexts else 1)
            if bound.location is not None and (place := bound.location).module != module:
                module = place.module
                lines.append((f"{indent}# {_comment(place.heading())}", None))
            for nested in bound.nested_traces:
                definition = self._definition(nested, self.value(nested), depth)
                lines += [(indent + line, inner) for line, inner in definition]
            lines.append((indent + self.statement(bound), bound))
            lines += [(f"{indent}# {line}", None) for line in self._subsymbols(bound, depth)]
        return lines + [(_INDENT + line, trace.bound_symbols[-1]) for line in self._return(trace)]

    def _signature(self, trace: TraceBase, name: str) -> list[str]:
        one_line = f"def {name}({self.arguments(trace.args)}):"
        is_short, lines = len(one_line) <= _WIDTH, []
        for arg in trace.args:
            role = trace.roles.get(arg, "")
            role = "" if is_short and role.startswith("input ") else role  # a short list's names say as much
            note = _comment(", ".join(filter(None, (arg.describe() and repr(arg), role))))
            if not is_short:
                lines.append(f"{_INDENT}{arg.name}," + (note and f"  # {note}"))
            elif note:
                lines.append(f"{_INDENT}# {note}")
        return [one_line, *lines] if is_short else [f"def {name}(", *lines, "):"]

    def _return(self, trace: TraceBase) -> list[str]:
        one_line, values = self.statement(trace.bound_symbols[-1]), trace.bound_symbols[-1].args[0]
        if type(values) is not tuple or (len(one_line) <= _WIDTH and not trace.result_roles):
            return [one_line]
        notes = [f"  # {_comment(role)}" for role in trace.result_roles] or [""] * len(values)
        return [
            "return (",
            *(f"{_INDENT}{self.value(value)},{note}" for value, note in zip(values, notes)),
            ")",
        ]

    def _subsymbols(self, bound: BoundSymbol, depth: int) -> list[str]:
        # What the user's own code did always shows, since the call alone does not say.
        if depth <= 0 and not bound.sym.runs_users_code:
            return []
        lines = []
        for subsymbol in bound.parts:
            lines.append(f"  {self.statement(subsymbol)}")
            lines += [f"  {line}" for line in self._subsymbols(subsymbol, depth - 1)]
        return lines


def _comment(text: str) -> str:
    """Users' names may hold line breaks, which would end a comment."""
    return text if text.isprintable() else ascii(text)


_devices: dict[torch.device, torch.device] = {}


def _interned(device: torch.device) -> torch.device:
    return _devices.setdefault(device, device)


class _Preview(Printer):
    """Prints a bound symbol outside any trace, without giving lasting names to its proxies."""

    def value(self, value: Any) -> str:
        if isinstance(value, Proxy):
            return value.name or value.hint or value.prefix
        return super().value(value)


def format_bound_symbol(bound: BoundSymbol) -> str:
    return _Preview(Names()).statement(bound)
