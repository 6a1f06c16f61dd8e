"""Make the kernels of claimed attention. With a few queries, it takes over the light kernels that feed it."""

from __future__ import annotations

import collections
from typing import Any

import torch

from sferic.executors.api import Region
from sferic.executors.kernels.attention_problem import Problem
from sferic.executors.kernels.elements import is_contraction
from sferic.executors.kernels.form import Kernel, Nest, reachable
from sferic.executors.toolkit import composite, forwarded, leaves, prims_of
from sferic.executors.triton.attention import plan_attention
from sferic.executors.triton.attention_holes import Holes, fill_holes
from sferic.executors.triton.attention_spread import Spread, has_few_queries
from sferic.executors.triton.launcher import TritonLauncher, version_steps_of
from sferic.executors.triton.order import FARTHEST, are_in_one_mode, is_kernel, may_swap
from sferic.executors.triton.partials import Plan
from sferic.ir import BoundSymbol, TensorProxy, prims
from sferic.ir.sizes import identity


def with_attention_kernels(lines: list[BoundSymbol], executor: Any) -> list[BoundSymbol]:
    claimed = {line for line in lines if line.sym.executor is executor and isinstance(line.sym.fn, Problem)}
    if not claimed:
        return lines
    maker = _Maker(lines, executor)
    for line in lines:
        if line in claimed:
            maker.add_attention(line)
        else:
            maker.lines.append(line)
    return maker.lines


class _Maker:
    def __init__(self, lines: list[BoundSymbol], executor: Any) -> None:
        self.lines: list[BoundSymbol] = []
        self._executor = executor
        self._tickets: dict[Any, TensorProxy] = {}
        self._readers: dict[Any, set[BoundSymbol]] = collections.defaultdict(set)  # by storage
        for line in lines:
            for tensor in () if line.is_view else leaves(line.operands, TensorProxy):
                self._readers[tensor.storage].add(line)

    def add_attention(self, line: BoundSymbol) -> None:
        taken, holes = self._take_over(line)
        self.lines = [other for other in self.lines if other not in taken]
        tickets = self._tickets_for(line)
        inputs = [*_given([*taken, line]), *filter(None, [tickets])]
        score = holes.problem.score
        assert score is not None
        nest = Nest((*score.leads, score.query, score.key), [*reachable([score.value, *holes.exprs])])
        nest.body += holes.stores
        kernel = Kernel(inputs, [line.output], [nest], writes=[store.tensor for store in holes.stores])
        kernel.version_steps = [t for other in taken if other.writes for t in version_steps_of(other)]
        plan_attention(plan := Plan(kernel), holes, tickets)
        launcher = TritonLauncher(kernel, plan)
        self.lines.append(
            composite(
                launcher.symbol(line.sym.name, self._executor),
                [*inputs, *launcher.numbers],
                {},
                line.output,
                [*taken, *line.subsymbols],
                mode=line.mode,
                location=line.location,
            )
        )

    def _tickets_for(self, line: BoundSymbol) -> TensorProxy | None:
        """Each kernel leaves them at zero for the next. Each call has its own, so streams share none."""
        spread, device = Spread(line.sym.fn), line.output.device
        if spread.parts == 1:
            return None
        if (key := (identity(spread.matrices), device)) not in self._tickets:
            zeros = prims.full.bind((spread.matrices,), 0, torch.int32, device)
            zeros = zeros.replace(mode=line.mode, location=line.location)
            zeros.output.hint, self._tickets[key] = "tickets", zeros.output
            self.lines += self._executor.fuse(Region((zeros,), (), (zeros.output,)))
        return self._tickets[key]

    def _take_over(self, line: BoundSymbol) -> tuple[list[BoundSymbol], Holes]:
        """As many of the feeding kernels as fit the holes, with the views of their results."""
        problem, window = line.sym.fn, self.lines[-FARTHEST:]
        feeders = self._feeders(line, window) if has_few_queries(problem) else []
        while feeders:
            made = {result.storage for feeder in feeders for result in feeder.results}  # type: ignore[attr-defined]
            taken = [b for b in window if b in feeders or (b.is_view and b.operands[0].storage in made)]  # type: ignore[attr-defined]
            parts = [prim for other in taken for prim in _prims(other)]
            if holes := fill_holes(problem, parts, _given([*taken, line])):
                return taken, holes
            feeders.pop()
        return [], Holes(problem)

    def _feeders(self, line: BoundSymbol, window: list[Any]) -> list[BoundSymbol]:
        """From the last back, the kernels that work only for the queries or the cache, and can wait."""
        problem, found, passed = line.sym.fn, list[BoundSymbol](), list[BoundSymbol]()
        caches, wanted = (
            {problem.key.tensor.storage, problem.value.tensor.storage},
            {problem.query.tensor.storage},
        )
        for other in (other for other in reversed(window) if not other.is_view):
            is_light = is_kernel(other, self._executor) and not any(map(is_contraction, prims_of(other)))
            if (
                is_light
                and other.sym.fn.made  # which no attention has
                and are_in_one_mode(other, line)
                and (other.writes or any(result.storage in wanted for result in other.results))
                and all(tensor.storage in caches for tensor in other.writes)
                and all(self._readers[result.storage] <= {line, *found} for result in other.results)
                and all(may_swap(other, later, self._executor) for later in passed)
            ):
                found.append(other)
                wanted.update(tensor.storage for tensor in other.operands)
            else:
                passed.append(other)
        return found


def _prims(line: BoundSymbol) -> list[BoundSymbol]:
    if line.is_view:
        return [prims.bind_view(line.operands[0], result) for result in line.results]
    return [prim for own in forwarded(line.subsymbols).values() for prim in own]


def _given(lines: list[BoundSymbol]) -> list[TensorProxy]:
    made = {result for line in lines for result in line.results}
    operands = leaves([line.operands for line in lines], TensorProxy)
    return [tensor for tensor in dict.fromkeys(operands) if tensor not in made]
