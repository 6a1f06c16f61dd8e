"""Find attention that is spelled out as a product, pointwise work, a softmax and a product.

One line takes the place of the second product, and has copies of all those lines for its parts. So the
originals are left to dead code removal, and an earlier executor can still take a part for itself.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.api import Region
from sferic.executors.kernels.attention_problem import SAFE_SOFTMAX, SOFTMAX, Problem
from sferic.executors.kernels.attention_scores import Landmarks, read_attention
from sferic.executors.kernels.loops import EXPENSIVE
from sferic.executors.toolkit import composite, leaves, map_leaves, prims_of
from sferic.ir import BoundSymbol, Effect, Level, Proxy, Symbol, TensorProxy, prims
from sferic.ir.sizes import hint, is_zero, surely

aten = torch.ops.aten

_SOFTMAXES = (SOFTMAX, SAFE_SOFTMAX)
_MIXING = (aten.mm.default, aten.bmm.default)
_SCORING = (*_MIXING, aten.baddbmm.default)
_MOVING = (prims.view, prims.copy)
_POINTWISE = (*_MOVING, prims.full, prims.iota, prims.flip, prims.gather)
_MOST_LINES = 128  # of one walk


class Template(NamedTuple):
    """What one executor's attention can run."""

    executor: Any  # whose `can_fuse` says what may lie between the products
    accepts: Callable[[TensorProxy], bool]  # an operand of a product or of the softmax
    is_worth_it: Callable[[BoundSymbol, Problem], bool]
    left_alone: tuple[str, ...] = ()  # names of calls


@dataclasses.dataclass(frozen=True, eq=False)
class Spelled:
    """The function of the new line, which runs its parts one by one."""

    region: Region
    problem: Problem
    finder: Any  # the one executor that may claim it

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return self.region.as_trace().python_callable()

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)[0]


def gather_attention(
    lines: Sequence[BoundSymbol], template: Template, needed: Iterable[Proxy] = ()
) -> list[BoundSymbol]:
    """`needed` are the results that something after the lines reads. A call may hold a whole attention."""
    softmaxes = [line for line in lines if _is_open(line) and _operators_among(line, _SOFTMAXES)]
    softmaxes = [line for line in softmaxes if line.sym.name not in template.left_alone]
    if not softmaxes:
        return list(lines)
    block, replaced = _Block(lines, needed, template), {}
    for line in softmaxes:
        if line.sym.level is Level.CALL and _operators_among(line, _MIXING):
            read = [result for result in line.results if block.readers[result]]
            parts = gather_attention(line.subsymbols, template, read)
            replaced[line] = line.replace(subsymbols=tuple(parts))
        else:
            replaced = block.attention_around(line) | replaced
    return [replaced.get(line, line) for line in lines]


def gather_calls(
    lines: Sequence[BoundSymbol],
    template: Template,
    keys_and_values: Callable[[BoundSymbol], list[Any]],
    read: Callable[[BoundSymbol, list[BoundSymbol]], Problem | None],
) -> list[BoundSymbol]:
    """Each call that has keys and values becomes one line with the moves behind them, if `read` takes it."""
    calls = {line: tensors for line in lines if (tensors := keys_and_values(line)) and _is_open(line)}
    if not calls:
        return list(lines)
    block = _Block(lines, (), template)
    return [block.call_with_moves(line, calls[line], read) if line in calls else line for line in lines]


def _is_open(line: BoundSymbol) -> bool:
    return line.sym.executor is None and not line.differentiable and not isinstance(line.sym.fn, Spelled)


def _operators_among(line: BoundSymbol, kinds: Sequence[Any]) -> list[BoundSymbol]:
    return [op for op in line.operators() if any(op.sym.fn is kind for kind in kinds)]


class _Block:
    """The lines of a trace or of one call. None among the `readers` stands for whatever follows them."""

    def __init__(self, lines: Sequence[BoundSymbol], needed: Iterable[Proxy], template: Template) -> None:
        self._lines, self._template = lines, template
        self._position = {line: position for position, line in enumerate(lines)}
        self._producer = {result: line for line in lines for result in line.results}
        self.readers: dict[Proxy, set[Any]] = collections.defaultdict(set, {p: {None} for p in needed})
        for line in reversed(lines):
            if not line.results or not line.is_pure or self._readers_of([line]):
                for operand in line.operands:
                    self.readers[operand].add(line)

    def attention_around(self, line: BoundSymbol) -> dict[BoundSymbol, BoundSymbol]:
        """The lines to replace, if this one has the softmax of an attention."""
        softmax, after = self._landmark(line, _SOFTMAXES), self._way_to_mixing(line)
        before = self._way_from_scoring(line) if softmax and after else []
        if softmax is None or not before:
            return {}
        first, last = before[0], after[-1]
        (scoring,), (mixing,) = _operators_among(first, _SCORING), _operators_among(last, _MIXING)
        if not _is_whole_view(last.output, mixing.output):
            return {}
        core = {*before, line, *after}
        large = hint(softmax.output.shape[-1]) * hint(scoring.output.shape[-2])
        moved = self._behind([first, last], self._only_moves)
        if scoring.output.dtype is not mixing.output.dtype:
            moved |= self._behind([first], lambda line: self._only_moves(line) or self._only_widens(line))
        masks = {own for reader in (*before[1:], line) for own in self._light_inputs(reader, large)}
        for extra in (moved | masks, moved, set()):
            lines = sorted(core | extra, key=self._position.__getitem__)
            reading = read_attention(lines, Landmarks(scoring, softmax, mixing), last.output)
            if reading is not None and not self._is_disturbed(lines):
                bound = _as_one_line(lines, reading.problem, self._template.executor)
                if not self._template.is_worth_it(bound, reading.problem):
                    return {}
                # A lookup no longer has to run for its errors alone.
                checked = [own for own in lines if own.effects and reading.checks_all_indices]
                return {own: _without_effects(own) for own in checked} | {last: bound}
        return {}

    def call_with_moves(self, call: BoundSymbol, moved: list[Any], read: Callable[..., Any]) -> BoundSymbol:
        behind = self._behind([call.replace(args=tuple(moved), kwargs={})], self._only_moves)
        for moves in (sorted(behind, key=self._position.__getitem__), []):
            if not self._is_disturbed([*moves, call]) and (problem := read(call, moves)) is not None:
                bound = _as_one_line([*moves, call], problem, self._template.executor)
                return bound if self._template.is_worth_it(bound, problem) else call
        return call

    # ----- Kinds of lines

    def _is_pointwise(self, line: Any, but: BoundSymbol | None = None) -> bool:
        if line is None or not line.results or not _is_open(line):
            return False
        if line.writes or line.effects & ~Effect.RAISES:
            return False
        operators = [op for op in line.operators() if op is not but]
        return all(map(self._template.executor.can_fuse, operators)) and all(
            prim.sym.fn in _POINTWISE or isinstance(prim.sym.fn, prims.Elementwise)
            for op in operators
            for prim in prims_of(op)
        )

    def _only_moves(self, line: BoundSymbol) -> bool:
        return self._is_pointwise(line) and all(prim.sym.fn in _MOVING for prim in prims_of(line))

    def _only_widens(self, line: BoundSymbol) -> bool:
        is_cast = self._is_pointwise(line) and all(p.sym.fn in (*_MOVING, prims.cast) for p in prims_of(line))
        return is_cast and all(prim.output.dtype is torch.float32 for prim in prims_of(line)[-1:])

    def _landmark(self, line: BoundSymbol | None, kinds: Sequence[Any]) -> BoundSymbol | None:
        """The line's one operator of these kinds, if the rest is pointwise."""
        found = _operators_among(line, kinds) if line else []
        tensors: list[Any] = found[0].operands if found else []
        is_plain = all(self._template.accepts(t) and not t.layout.neg and hint(t.numel()) for t in tensors)
        return found[0] if found and is_plain and self._is_pointwise(line, but=found[0]) else None

    # ----- Walks

    def _readers_of(self, lines: Iterable[BoundSymbol]) -> set[Any]:
        return {reader for line in lines for result in line.results for reader in self.readers[result]}

    def _behind(self, lines: Sequence[BoundSymbol], accepts: Callable[[Any], bool]) -> set[BoundSymbol]:
        found, waiting = set[BoundSymbol](), list(lines)
        while waiting and len(found) < _MOST_LINES:
            for producer in map(self._producer.get, waiting.pop(0).operands):
                if producer is not None and producer not in found and accepts(producer):
                    found.add(producer)
                    waiting.append(producer)
        return found

    def _way_to_mixing(self, softmax: BoundSymbol) -> list[BoundSymbol]:
        """The lines after the softmax up to the second product, if nothing else reads the weights."""
        way = [softmax]
        while len(readers := self._readers_of(way[-1:])) == 1:
            way += readers
            if self._landmark(way[-1], _MIXING):
                return way[1:]
            if not self._is_pointwise(way[-1]):
                break
        return []

    def _way_from_scoring(self, softmax: BoundSymbol) -> list[BoundSymbol]:
        """The first product and the lines up to the softmax, if nothing else reads the scores."""
        pointwise = self._behind([softmax], self._is_pointwise)
        producers = {self._producer.get(p) for line in (softmax, *pointwise) for p in line.operands}
        products: list[Any] = [line for line in producers if self._landmark(line, _SCORING)]
        for product in sorted(products, key=self._position.__getitem__):
            way = {product}
            while (fresh := self._readers_of(way) - way - {softmax}) and fresh <= pointwise:
                way |= fresh
            (scores,), (weights,) = _operators_among(product, _SCORING), _operators_among(softmax, _SOFTMAXES)
            if not fresh and surely(scores.output.numel(), "==", weights.output.numel()):
                return sorted(way, key=self._position.__getitem__)
        return []

    def _light_inputs(self, reader: BoundSymbol, large: int) -> set[BoundSymbol]:
        """The lines that make its operands, where a few cheap steps save reading a `large` tensor."""

        @functools.cache
        def making(tensor: Any, depth: int = 0) -> frozenset[BoundSymbol] | None:
            line: Any = self._producer.get(tensor)
            is_small = hint(tensor.numel()) < large
            is_cheap = self._is_pointwise(line) and not any(
                prim.sym.name in EXPENSIVE for prim in prims_of(line)
            )
            if not is_cheap or depth > _MOST_LINES // 4 or (is_small and line.operands and not line.is_view):
                return frozenset() if is_small else None
            parts = [making(operand, depth + 1) for operand in line.operands]
            if None in parts:
                return frozenset() if is_small else None
            return frozenset([line]).union(*filter(None, parts))

        return {line for operand in reader.operands for line in making(operand) or ()}

    def _is_disturbed(self, lines: Sequence[BoundSymbol]) -> bool:
        """Whether something may write to what the lines read, or act ahead of their errors, on the way."""
        first = next(line for line in lines if not line.is_view)  # a view reads nothing yet
        may_raise = any(line.effects for line in lines)
        read = {p.storage for line in lines for p in line.operands if isinstance(p, TensorProxy)}
        return any(
            Effect.OPAQUE in line.effects or any(may_raise or t.storage.may_alias(read) for t in line.writes)
            for line in self._lines[self._position[first] : self._position[lines[-1]]]
        )


def _without_effects(line: BoundSymbol) -> BoundSymbol:
    return line.replace(effects=Effect.NONE, subsymbols=tuple(map(_without_effects, line.subsymbols)))


def _is_whole_view(view: Any, base: TensorProxy) -> bool:
    if not isinstance(view, TensorProxy) or view.storage is not base.storage or view.dtype is not base.dtype:
        return False
    is_dense = surely(view.numel(), "==", base.numel()) and is_zero(view.layout.offset)
    return is_dense and not view.layout.neg


def _as_one_line(lines: Sequence[BoundSymbol], problem: Problem, finder: Any) -> BoundSymbol:
    made = {result for line in lines for result in line.results}
    inputs = dict.fromkeys(operand for line in lines for operand in line.operands if operand not in made)
    last = lines[-1]
    region = Region((*_copies(lines[:-1], last),), tuple(inputs), (last.output,))
    symbol = Symbol("attention", Spelled(region, problem, finder))
    return composite(
        symbol,
        region.arguments,
        {},
        last.output,
        region.bound_symbols,
        mode=last.mode,
        location=last.location,
    )


def _copies(lines: Sequence[BoundSymbol], last: BoundSymbol) -> list[BoundSymbol]:
    """With new proxies for all that `lines` make, since another reader may keep the originals alive."""
    proxies: dict[Any, Any] = {}
    storages: dict[Any, Any] = {}
    for op in (op for line in lines for op in line.operators()):
        for result in leaves(op.results, TensorProxy):
            storage = storages.get(result.storage, result.storage) if op.is_view else None
            proxies[result] = TensorProxy(result.layout, storage, result.hint)
            storages[result.storage] = proxies[result].storage

    def swap(proxy: Any) -> Any:
        if proxy not in proxies and storages.get(proxy.storage, proxy.storage) is not proxy.storage:
            proxies[proxy] = TensorProxy(proxy.layout, storages[proxy.storage], proxy.hint)
        return proxies.get(proxy, proxy)

    def copy(line: BoundSymbol) -> BoundSymbol:
        args, kwargs, output = map_leaves(swap, (line.args, line.kwargs, line.output), TensorProxy)
        parts = tuple(map(copy, line.subsymbols)) if line.sym.level is Level.CALL else ()
        return line.replace(args=args, kwargs=kwargs, output=output, subsymbols=parts)

    return [*map(copy, (*lines, last))]
