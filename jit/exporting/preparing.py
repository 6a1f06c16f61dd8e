"""Write the work on frozen weights as functions of an export's program, which keep their results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch

from sferic.exporting.printing import ProgramPrinter
from sferic.ir.names import Names
from sferic.ir.passes.hoisting import part_for, recipes
from sferic.ir.proxies import Proxy
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

_KEEPING = '''_preparations = []


def _once_for(*names):
    """Keep what a function makes of these weights, until one of them is written or replaced."""

    def decorate(prepare):
        kept = None, None, None

        def prepared(weights):
            nonlocal kept
            sources = [weights[name] for name in names]
            stamp = [(source.data_ptr(), source._version) for source in sources]
            found = kept
            if found[0] != stamp:
                with torch.inference_mode(False), torch.no_grad():
                    # The storages are held, so that no other tensor gets one of their addresses.
                    kept = found = stamp, prepare(weights), [source.untyped_storage() for source in sources]
            return found[1]

        _preparations.append(prepared)
        return prepared

    return decorate
'''


class Preparations:
    """Those of one program. Its examples share a function for each copy that they have in common."""

    def __init__(self) -> None:
        self._functions: list[str] = []
        self._by_recipe: dict[str, str] = {}
        self._names = Names()

    def lines(
        self,
        preparation: Trace,
        weights: Mapping[Proxy, str],
        changing: set[Proxy],
        printer_for: Callable[[Trace], ProgramPrinter],
    ) -> list[str]:
        """The lines that fetch an example's copies. What another example changes is prepared every time."""
        printer, functions, sources = printer_for(preparation), [], dict[str, None]()
        for copy, recipe in zip(preparation.output, recipes(preparation, weights)):
            part = part_for(preparation, [copy])
            sources |= dict.fromkeys(own := _sources(part, weights, printer))
            if recipe not in self._by_recipe:
                self._by_recipe[recipe] = name = self._new_name(copy.name)
                decorator = _decorator(own) if changing.isdisjoint(part.args) else ""
                self._functions.append(decorator + _source(name, part, weights, printer_for(part)))
            functions.append(self._by_recipe[recipe])
        # One look at all the weights is quicker than one for each copy.
        name, calls = (
            self._new_name("all"),
            "".join(f"        {function}(weights),\n" for function in functions),
        )
        decorator = "" if changing else _decorator(sources)
        self._functions.append(f"{decorator}def {name}(weights):\n    return (\n{calls}    )\n")
        copies = (f"    {printer.value(copy)},  # {copy.describe()}" for copy in preparation.output)
        return ["(", *copies, f") = {name}(weights)"]

    def _new_name(self, hint: str) -> str:
        return "_" + self._names.like(f"prepare_{hint}")  # no variable of a trace begins with an underscore

    def definitions(self) -> list[str]:
        return [_KEEPING, *self._functions] if self._functions else []


def _sources(part: Trace, weights: Mapping[Proxy, str], printer: ProgramPrinter) -> list[str]:
    constants = leaves([(op.args, op.kwargs) for op in part.bound_symbols], torch.Tensor)
    return [*(weights[arg] for arg in part.args), *map(printer.constant_name, constants)]


def _decorator(names: Iterable[str]) -> str:
    return f"@_once_for({', '.join(map(repr, names))})\n"


def _source(name: str, part: Trace, weights: Mapping[Proxy, str], printer: ProgramPrinter) -> str:
    layout = part.output[0].layout.evaluated()
    result = f"restride({printer.arguments([part.output[0], layout.shape, layout.strides, layout.dtype])})"
    lines = [
        f"def {name}(weights):",
        *(f"{printer.value(arg)} = weights[{weights[arg]!r}]" for arg in part.args),
        *printer.body(as_operators=True),
        f"return {result}.as_strided({printer.arguments([layout.shape, layout.strides])})",
    ]
    return "\n    ".join(lines) + "\n"
