"""The Python around a fusion: it makes the views that nvFuser reads, and holds the results to eager's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from sferic.executors.api import Region
from sferic.executors.kernels.door import door_names, through_door
from sferic.executors.nvfuser.script import DISABLED_OPTIONS, Script, View
from sferic.ir.sizes import Size, Symbolic, identity, is_static, simplified


class Launcher:
    """The source of `run`, which takes a region's inputs and then the values of `numbers`."""

    def __init__(self, script: Script, region: Region) -> None:
        tensors: Any = region.inputs
        outputs: Any = region.outputs
        self.numbers: list[Symbolic] = []
        self._script, self._device = script, outputs[0].device
        self._names: dict[Any, str] = {tensor: f"in{i}" for i, tensor in enumerate(tensors)}
        checks = {
            x: f"{name} = {through_door(name, x, self._size, x.storage.is_input)}"
            for x, name in [*self._names.items()]
        }
        body = [f"inputs = [{', '.join(map(self._input, script.inputs))}]"]
        body.append(
            f"results = {'unshared(execute(inputs), inputs)' if script.may_alias else 'execute(inputs)'}"
        )
        results = (f"{through_door(f'results[{i}]', x, self._size, False)}," for i, x in enumerate(outputs))
        body.append(f"return {' '.join(results)}")
        header = f"def run({', '.join(self._names.values())}):"
        self._text = "\n    ".join([header, *checks.values(), *body])
        # An export's loader checks the inputs itself.
        unguarded = [line for x, line in checks.items() if not x.storage.is_input]
        self._exported_text = "\n    ".join([header, *unguarded, *body])

    def _size(self, size: Size) -> str:
        if is_static(size):
            return str(simplified(size))
        if identity(size) not in self._names:
            self._names[identity(size)] = f"n{len(self.numbers)}"
            self.numbers.append(simplified(size))
        return self._names[identity(size)]

    def _sizes(self, sizes: Iterable[Size]) -> str:
        return f"({''.join(f'{self._size(size)}, ' for size in sizes)})"

    def _input(self, x: View | Symbolic) -> str:
        if not isinstance(x, View):
            return self._size(x)
        name, view, base = self._names[x.base], x.layout, x.base.layout
        if view.is_same(base):
            return name
        offset = f"{name}.storage_offset() + {self._size(view.offset - base.offset)}"
        return f"{name}.as_strided({self._sizes(view.shape)}, {self._sizes(view.strides)}, {offset})"

    def around(self, execute: Callable[..., Any]) -> Callable[..., Any]:
        """The function. Its `source` is a program that reproduces the fusion."""
        namespace = door_names(self._device) | {"execute": execute, "unshared": unshared}
        exec(compile(self._text, "<sferic launcher>", "exec"), namespace)
        run: Any = namespace["run"]
        run.source, run.exported = self._script.standalone(self._device), self.exported
        return run

    def exported(self) -> str:
        """The fusion and its launcher as a file of an export."""
        options = f"device={str(self._device)!r}, _disable_options={DISABLED_OPTIONS}"
        return (
            "import functools\nfrom typing import Any\n\n"
            "import torch\nfrom nvfuser_direct import DataType, FusionDefinition\n\n\n"
            f"{self._script.definition}\n\n"
            "with FusionDefinition() as fd:\n    define(fd)\n"
            f"execute = functools.partial(fd.execute, {options})\n\n\n"
            f"{inspect.getsource(unshared)}\n\n{self._exported_text}\n"
        )


def unshared(results: list[torch.Tensor], inputs: list[Any]) -> list[torch.Tensor]:
    """The results, each in memory of its own."""
    taken, fresh = {x.untyped_storage().data_ptr() for x in inputs if torch.is_tensor(x)}, []
    for x in results:
        fresh.append(x.clone() if x.untyped_storage().data_ptr() in taken or x.storage_offset() else x)
        taken.add(fresh[-1].untyped_storage().data_ptr())
    return fresh
