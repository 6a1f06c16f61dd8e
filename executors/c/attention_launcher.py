"""Launch an attention template: from Python, from an export, or as a step of a run."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.c.arrays import NO_MEMORY
from sferic.executors.c.attention_holes import BLOCK_SIZES, Holes
from sferic.executors.c.compiler import header
from sferic.executors.c.libraries import Address, Library
from sferic.executors.c.steps import NativeStep, as_word
from sferic.executors.kernels.attention_problem import LEADS, Problem
from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.launcher import KernelLauncher
from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import Symbolic, is_zero, simplified


class _Function(NamedTuple):
    """A word that is the address of a hole, which is known once that is built."""

    name: str


class AttentionLauncher(KernelLauncher):
    """It can be called once it has been given the libraries that were built from its `sources`."""

    native_step: Any = None

    def __init__(self, problem: Problem, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._holes = holes = Holes(*problem.score) if problem.score else None
        template, self._template = template_for(problem)
        self.sources = [template, *([holes.source] if holes else [])]
        self._words = problem.words()
        if self._template == "forward":
            self._words += _mask_varies(problem, holes)
            self._words += [name and _Function(name) for name in holes.functions] if holes else [None] * 3
            self._words += [len(holes.staged), *holes.words] if holes else [0]
        self._words = [*map(simplified, self._words)]
        self._format = "".join("d" if type(w) is Symbolic and w.is_float else "q" for w in self._words)
        self.kernel = Kernel([*inputs], [*outputs], [holes.nest] if holes else [])
        launch = [
            f"if error := native(pack({', '.join(map(self._spell_word, self._words))}), threads()):",
            f"    if error < 0: raise MemoryError({NO_MEMORY!r})",
            "    fail(errors[min(error, len(errors)) - 1])",
        ]
        super().__init__(self.kernel, self.sources[-1], launch)

    def _spell_word(self, word: Any) -> str:
        if isinstance(word, TensorProxy):
            return f"{self.kernel.names[word]}.data_ptr()"
        if isinstance(word, _Function):
            return word.name
        return self.spell(word) if type(word) is Symbolic else str(as_word(word))

    @property
    def _functions(self) -> list[str]:
        return [word.name for word in self._words if isinstance(word, _Function)]

    def load(self, libraries: Mapping[str, Library]) -> None:
        self.native_step, holes = libraries[self.sources[0]].step, libraries[self.sources[-1]]
        self.namespace |= {name: Address(holes[name]) for name in self._functions}
        self.namespace |= {
            "native": self.native_step,
            "pack": struct.Struct(self._format).pack,
            "threads": torch.get_num_threads,
        }

    def step(self, bound: BoundSymbol) -> NativeStep:
        actual: dict[Any, Any] = {_Function(name): self.namespace[name] for name in self._functions}
        actual |= {**dict(zip(self.inputs, bound.args)), **dict(zip(self.kernel.outputs, bound.results))}
        words = [actual[w] if isinstance(w, TensorProxy | _Function) else w for w in self._words]
        return NativeStep(self.native_step, words, self.errors)

    def exported_functions(self) -> dict[Any, str]:
        """How to find each function that a step names in the exported file's globals, by its address."""
        holes = {self.namespace[name]: f'["holes"].{name}' for name in self._functions}
        return {Address(self.native_step): '["native"]', **holes}

    def export(self, name: str) -> dict[str, str]:
        """Kernels of other sizes share the template's file."""
        template = f"attention_{self._template}_{str(self.kernel.outputs[0].dtype).removeprefix('torch.')}.c"
        files = {"prelude.h": header("prelude.h"), template: f"{self.sources[0]}\n"}
        setup = [f'native = load_c("prelude.h", "{template}").step']
        if self._holes:
            files[f"{name}.c"] = self._holes.source
            setup.append(f'holes = load_c("prelude.h", "{name}.c")')
            setup += [f"{f} = ctypes.cast(holes.{f}, ctypes.c_void_p).value" for f in self._functions]
        setup.append(f"pack, threads = struct.Struct({self._format!r}).pack, torch.get_num_threads")
        return {
            f"{name}.py": self.exported_file("import ctypes\nimport struct\n\n", "\n".join(setup)),
            **files,
        }


def _mask_varies(problem: Problem, holes: Holes | None) -> list[bool]:
    """For each leading index, whether the hidden keys may depend on it."""
    own = holes.mask_varies if holes else [not is_zero(stride) for stride in problem.mask.lead]
    return [False] * (LEADS - len(own)) + own


def template_for(problem: Problem) -> tuple[str, str]:
    """Its source, which is the same for all sizes, and its name."""
    name = "backward" if problem.gradients else "rows" if problem.takes_single_queries else "forward"
    texts = [f"#define IS_FLOAT {int(problem.dtype is torch.float32)}"]
    headers = ["product.h", "elements.h", "attention.h"]
    if name != "rows":
        texts += ["#define MAY_BE_WIDE", BLOCK_SIZES]
        headers.append("attention_blocks.h")
    return "\n".join([*texts, *map(header, [*headers, f"attention_{name}.h"])]), name
