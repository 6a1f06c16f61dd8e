"""Gather the files of an export's kernels, each distinct kernel once."""

from __future__ import annotations

import functools
from typing import Any

from sferic.executors.torch_executor import torch_executor
from sferic.ir.names import Names
from sferic.ir.symbols import BoundSymbol


class Kernels:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.files: dict[str, str] = {}
        self._by_contents: dict[Any, str] = {}
        self._by_line: dict[BoundSymbol, str] = {}
        self._runs: set[BoundSymbol] = set()
        self._names = Names()

    def linked(self, lines: list[BoundSymbol]) -> list[BoundSymbol]:
        """As a jitted function runs them, as far as their executors can export that."""
        given = set(lines)
        executors: Any = dict.fromkeys(bound.sym.executor for bound in lines)
        for executor in executors:
            if getattr(executor, "export_run", None) is not None:
                lines = list(executor.link(lines))
        self._runs.update(bound for bound in lines if bound not in given)
        return lines

    def name_of(self, bound: BoundSymbol) -> str | None:
        """None for an operation that torch runs."""
        if bound.sym.executor is None or bound.sym.executor is torch_executor:
            return None
        if bound not in self._by_line:
            self._by_line[bound] = self._add(bound)
        return self._by_line[bound]

    def _add(self, bound: BoundSymbol) -> str:
        executor: Any = bound.sym.executor
        export = executor.export
        if bound in self._runs:
            export = functools.partial(executor.export_run, members=[*map(self.name_of, bound.subsymbols)])
        contents = tuple(export(bound, "kernel").items())
        if contents not in self._by_contents:
            self._by_contents[contents] = name = self._names.like(bound.sym.name.lower())
            self.names.append(name)
            self.files |= export(bound, name)
        return self._by_contents[contents]
