"""Print a trace as Python that needs torch and nothing of Sferic's but the names in `runtime`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any

import torch

from sferic.exporting.folder import ExportError
from sferic.exporting.kernels import Kernels
from sferic.exporting.weights import Weights
from sferic.ir import prims
from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.passes.old_values import saves_old_values
from sferic.ir.printer import Printer
from sferic.ir.private.torch_private import OpOverload, OpOverloadPacket
from sferic.ir.proxies import NumberProxy, Proxy, SubclassTensorProxy
from sferic.ir.runtime import exits
from sferic.ir.symbols import DELETE, BoundSymbol, Level
from sferic.ir.trace import Trace
from sferic.tracing.sources import Source

HEADER = '''"""{}

Written by sferic.export. sferic.load runs it, and supplies the names that it does not define.
"""

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten
'''
_GLOBALS = {"named_tuple", "math", "kernels", "weights", "result", "restride", "Mismatch", "Record"}
_GLOBALS |= {"code", "instance"}


class _Unprintable(Exception):
    pass


class ProgramPrinter(Printer):
    def __init__(self, trace: Trace, weights: Weights, kernels: Kernels) -> None:
        super().__init__(trace.names)
        self.operators: set[str] = set()
        self._trace, self._weights, self._kernels = trace, weights, kernels

    def for_trace(self, trace: Trace) -> ProgramPrinter:
        """A printer for another function of the same example."""
        printer = ProgramPrinter(trace, self._weights, self._kernels)
        printer.operators = self.operators
        return printer

    def constant_name(self, tensor: torch.Tensor) -> str:
        return self._weights.name(tensor, "constant")

    def constant(self, value: Any, hint: str) -> str:
        raise _Unprintable(f"it uses {value!r:.80}")

    def value(self, value: Any) -> str:
        if isinstance(value, SubclassTensorProxy):
            raise _Unprintable(f"a {value.cls.__name__} would be needed: return plain tensors")
        if isinstance(value, Trace):
            raise _Unprintable("the format has no nested traces")
        if isinstance(value, Proxy):
            name = super().value(value)
            return f"{name}_" if name in _GLOBALS else name
        if isinstance(value, torch.Tensor):
            return f"weights[{self.constant_name(value)!r}]"
        if isinstance(value, float) and math.isnan(value):
            return "math.nan"
        if type(value) is complex:
            return f"complex({self.arguments([value.real, value.imag])})"
        if type(value) is torch.device:
            return f"torch.device({str(value)!r})"
        if type(value).__module__ == "numpy" and not value.shape:
            return self.value(value.item())
        return super().value(value)

    def literal(self, value: Any, place: str) -> str:
        try:
            return self.value(value)
        except _Unprintable as error:
            raise ExportError(f"{place} cannot be exported, since {error}") from None

    def size_checks(self, guards: list[Source], inputs: dict[Source, Any]) -> list[str]:
        """The lines that check what the trace assumes about symbolic sizes and numbers."""
        numbers = {str(source): proxy for source, proxy in inputs.items() if type(proxy) is NumberProxy}

        def is_symbolic(operand: Any) -> bool:
            """A second read of a number has another source, which is spelled alike."""
            if type(operand) is not Source:
                return False
            is_size = operand.template in ("{}.shape[{}]", "{}.stride({})")
            return (
                is_size
                or bool(numbers and str(operand) in numbers)
                or any(map(is_symbolic, operand.operands))
            )

        def spell(operand: Any) -> str:
            if numbers and type(operand) is Source and str(operand) in numbers:
                return self.value(numbers[str(operand)])
            if type(operand) is not Source or operand in inputs:
                return self.literal(inputs[operand] if type(operand) is Source else operand, "a size")
            return operand.template.format(*map(spell, operand.operands))

        # The loader sees to the strides.
        wanted = (g for g in guards if is_symbolic(g) and not g.template.startswith("{}.stride()"))
        conditions = dict.fromkeys(map(spell, wanted))
        return [line for condition in conditions for line in _check(condition, "the sizes").split("\n")]

    def body(self, as_operators: bool) -> list[str]:
        """The statements, without the last. `as_operators` spells out every call in ATen's operators."""
        lines = (bound for bound in self._trace.bound_symbols if bound.sym is not DELETE)
        # The loader sees to old values.
        *body, final = self._kernels.linked([bound for bound in lines if not saves_old_values(bound)])
        portable = [part for bound in body for part in self._portable(bound, as_operators)]
        trace = delete_after_last_use(self._trace.derive([*portable, final], self._trace.origin))
        return [line for bound in trace.bound_symbols[:-1] for line in self.statement(bound).split("\n")]

    def _portable(self, bound: BoundSymbol, as_operators: bool) -> Iterator[BoundSymbol]:
        """A public call is kept as it was written, and so picks the best operator for each machine."""
        is_call = bound.sym.level is Level.CALL and bound.subsymbols and not self._kernels.name_of(bound)
        is_private = bound.sym.name.startswith("_") and not bound.sym.name.endswith("__")
        is_librarys = (bound.sym.path or "").startswith("torch.ops.")  # which may be made of torch's own
        if not (
            is_call and (as_operators or is_private or is_librarys or (bound.mode and bound.mode.autocast))
        ):
            try:
                self.statement(bound)
            except _Unprintable as error:
                if not is_call:
                    raise ExportError(
                        f"`{bound.sym.name}` at {bound.location} cannot be exported, since {error}"
                    ) from None
            else:
                yield bound
                return
        for part in bound.subsymbols:
            yield from self._portable(part, as_operators)

    def expression(self, bound: BoundSymbol) -> str:
        fn, args = bound.sym.fn, bound.args
        if kernel := self._kernels.name_of(bound):
            return f"kernels.{kernel}({self.arguments(args)})"
        if fn is exits.guard:
            return self._guard(bound)
        if fn in (exits.branch, exits.runtime_assert):
            return _check(self.value(args[0]), f"a number read from a tensor{_place(bound)}")
        if fn is exits.geometry:
            return "tuple({0}.shape), {0}.stride()".format(self.value(args[0]))
        if fn is prims.view:
            return "{0}.as_strided({1}, {2}, {0}.storage_offset() + {3})".format(*map(self.value, args))
        if bound.sym.level is Level.PRIM:
            raise _Unprintable("it is one of Sferic's prims")
        if isinstance(fn, OpOverload | OpOverloadPacket):
            self.operators.add(str(fn))
            if bound.sym.path is None:  # such as `aten.random_.from`
                packet, _, overload = str(fn).rpartition(".")
                return f"getattr(torch.ops.{packet}, {overload!r})({self.arguments(args, bound.kwargs)})"
        return super().expression(bound)

    def _guard(self, bound: BoundSymbol) -> str:
        found, expected = self.value(bound.args[0]), exits.outcome_key(bound.args[1])
        reason = f"the value read from a tensor{_place(bound)} must be {expected:.80}, and is "
        return f"if repr({found}) != {expected!r}:\n    raise Mismatch({reason!r} + repr({found})[:80])"


def _place(bound: BoundSymbol) -> str:
    """Without the folder, which means nothing where the export is loaded."""
    location = bound.location
    return "" if location is None else f" at {os.path.basename(location.filename)}:{location.line}"


def _check(condition: str, subject: str) -> str:
    return f"if not ({condition}):\n    raise Mismatch({f'{subject} must satisfy `{condition}`'!r})"
