"""Launch one C kernel: from Python, from an export, or as a step of a run."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from sferic.executors.c.arrays import NO_MEMORY
from sferic.executors.c.compiler import header
from sferic.executors.c.libraries import Address, Library
from sferic.executors.c.steps import NativeStep
from sferic.executors.c.templates import template_for
from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.launcher import KernelLauncher
from sferic.ir import BoundSymbol


class CLauncher(KernelLauncher):
    """It can be called once it has been given the libraries that were built from its `sources`."""

    native_step: Any = None

    def __init__(self, kernel: Kernel, source: str) -> None:
        # By name, since the types' own names, such as c_long, mean other sizes on other systems.
        self._parameters = ["c_void_p" for _ in kernel.names]
        self._parameters += ["c_double" if number.is_float else "c_int64" for number in kernel.numbers]
        self._parameters.append("c_int")
        arguments = [*(f"{name}.data_ptr()" for name in kernel.names.values()), *kernel.numbers.values()]
        launch = [
            f"if error := native({', '.join(arguments)}, threads()):",
            f"    if error < 0: raise MemoryError({NO_MEMORY!r})",
            "    fail(errors[min(error, len(errors)) - 1])",
        ]
        super().__init__(kernel, source, launch)
        self.template = template_for(kernel.product) if kernel.product and kernel.product.weights else None
        self.sources = [source, self.template.source] if self.template else [source]

    def load(self, libraries: Mapping[str, Library]) -> None:
        library = libraries[self.source]
        for template in self.sources[1:]:
            library.point("template", libraries[template].multiply)
        library.kernel.argtypes = [getattr(ctypes, kind) for kind in self._parameters]
        self.namespace |= {"native": library.kernel, "threads": torch.get_num_threads}
        self.native_step = library.step

    def step(self, bound: BoundSymbol) -> NativeStep:
        count = len(self.inputs)
        words = [*bound.args[:count], *bound.results, *bound.args[count:]]
        steps = [bound.args[self.inputs.index(tensor)] for tensor in self.kernel.version_steps]
        return NativeStep(self.native_step, words, self.errors, steps)

    def exported_functions(self) -> dict[Any, str]:
        """How to find each function that a step names in the exported file's globals, by its address."""
        return {Address(self.native_step): '["library"].step'}

    def export(self, name: str) -> dict[str, str]:
        kinds = ", ".join(f"ctypes.{kind}" for kind in self._parameters)
        setup = f'library = load_c("prelude.h", "{name}.c")\n'
        shared = {"prelude.h": header("prelude.h")}
        if self.template:
            shared[file := f"template_{self.template.name}.c"] = self.template.source
            setup += f'multiply = ctypes.cast(load_c("prelude.h", "{file}").multiply, ctypes.c_void_p)\n'
            setup += 'ctypes.c_void_p.in_dll(library, "template").value = multiply.value\n'
        setup += f"native = library.kernel\nnative.argtypes = [{kinds}]\nthreads = torch.get_num_threads"
        return {
            f"{name}.py": self.exported_file("import ctypes\n\n", setup),
            f"{name}.c": f"{self.source}\n",
            **shared,
        }
