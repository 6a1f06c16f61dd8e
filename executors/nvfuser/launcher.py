"""The Python around a fusion: it makes the views that nvFuser reads, and holds the results to eager's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from sferic.executors.api import Region
from sferic.executors.nvfuser.script import DISABLED_OPTIONS, Script, View
from sferic.executors.toolkit import Launcher, version_steps
from sferic.ir.sizes import Symbolic


class Successor:
    """Runs a region at the sizes that nvFuser refuses: through `jit` if that has been set, else in torch."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self.jit: Callable[[Callable[..., Any]], Any] = lambda function: function

    @functools.cached_property
    def function(self) -> Any:
        return self.jit(self._region.as_trace().compile().function)

    def __call__(self, *args: Any) -> Any:
        """The launcher has counted the writes, and `data` has a version counter of its own."""
        return self.function(*(x.data if torch.is_tensor(x) else x for x in args))


class FusionLauncher(Launcher):
    """Takes a region's inputs and then the numbers. Its `source` is a program that reproduces the fusion."""

    def __init__(self, script: Script, region: Region, execute: Callable[..., Any]) -> None:
        inputs: Any = region.inputs
        outputs: Any = region.outputs
        device = device_of(region)
        super().__init__(inputs, device, script.standalone(device))
        self._script = script
        self.successor = Successor(region)
        self.namespace |= {"execute": execute, "unshared": unshared, "successor": self.successor}
        written = {target.storage for bound in region.bound_symbols for target in bound.writes}
        for tensor in inputs:
            self.check(tensor, is_written=tensor.storage in written)
        self.note_writes(version_steps(region.bound_symbols).elements())
        self.add(f"inputs = [{', '.join(map(self._input, script.inputs))}]", "results = execute(inputs)")
        if script.may_alias:
            self.add("results = results and unshared(results, inputs)")
        arguments = ", ".join(map(self._argument, region.arguments))
        self.add(line := f"if results is None: results = successor({arguments})")
        self._in_export[line] = ""
        self.define(" ".join(f"{self.restrided(f'results[{i}]', x)}," for i, x in enumerate(outputs)))

    def _argument(self, proxy: Any) -> str:
        """A variable of the region's sizes becomes a parameter."""
        return self.names.get(proxy) or self.numbers.setdefault(proxy, f"n{len(self.numbers)}")

    def _input(self, x: View | Symbolic) -> str:
        if not isinstance(x, View):
            return self.spell(x)
        name, view, base = self.names[x.base], x.layout, x.base.layout
        if view.is_same(base):
            return name
        offset = f"{name}.storage_offset() + {self.spell(view.offset - base.offset)}"
        shape, strides = self.spell_tuple(view.shape), self.spell_tuple(view.strides)
        return f"{name}.as_strided({shape}, {strides}, {offset})"

    def exported_file(self) -> str:
        options = f"device={str(self.device)!r}, _disable_options={DISABLED_OPTIONS}"
        return (
            "import functools\nfrom typing import Any\n\n"
            "import torch\nfrom nvfuser_direct import DataType, FusionDefinition\n\n\n"
            f"{self._script.definition}\n\n"
            "with FusionDefinition() as fd:\n    define(fd)\n"
            f"execute = functools.partial(fd.execute, {options})\n\n\n"
            f"{inspect.getsource(unshared)}\n\n{self.exported_definition()}"
        )


def device_of(region: Region) -> torch.device:
    tensors: Any = (*region.outputs, *region.inputs)
    return tensors[0].device


def unshared(results: list[torch.Tensor], inputs: list[Any]) -> list[torch.Tensor]:
    """The results, each in memory of its own."""
    taken, fresh = {x.untyped_storage().data_ptr() for x in inputs if torch.is_tensor(x)}, []
    for x in results:
        fresh.append(x.clone() if x.untyped_storage().data_ptr() in taken or x.storage_offset() else x)
        taken.add(fresh[-1].untyped_storage().data_ptr())
    return fresh
