"""Compare the lines that a transform gave with those that it got. A line that it kept is the same object."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from sferic.ir.control import CALL
from sferic.ir.mode import Mode
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.symbols import RETURN, BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves


class Changes:
    def __init__(self, old: Trace, new: Trace) -> None:
        self._old, self._mode = old.bound_symbols, old.mode or Mode.current()
        self._positions = {line: position for position, line in enumerate(self._old)}
        self.producers = {proxy: line for line in self._old for proxy in line.results}
        given = list(_inlined(new.bound_symbols))
        present, defined = set(given), {proxy for line in given for proxy in line.results}
        self.removed = [line for line in self._old if line not in present]
        self.lost = self.producers.keys() - defined
        self.lines = list(self._with_unused_lines(given, old.args))
        self._origins = self._find_origins()

    def is_kept(self, line: BoundSymbol) -> bool:
        return line in self._positions

    def origin(self, line: BoundSymbol) -> BoundSymbol | None:
        """The old line whose result this one makes, or helps to make."""
        return line if self.is_kept(line) else self._origins[line]

    def mode(self, line: BoundSymbol) -> Mode:
        origin = self.origin(line)
        return line.mode or (origin and origin.mode) or self._mode

    def _find_origins(self) -> dict[BoundSymbol, BoundSymbol | None]:
        origins: dict[BoundSymbol, BoundSymbol | None] = {}
        served: dict[Storage, BoundSymbol] = {}
        for line in reversed([line for line in self.lines if not self.is_kept(line)]):
            outputs = leaves((line.results, line.writes), TensorProxy)
            direct = [self.producers.get(p) for p in (*line.results, *line.writes)]
            origins[line] = origin = next(
                filter(None, [*direct, *(served.get(p.storage) for p in outputs)]), None
            )
            for operand in leaves(line.operands, TensorProxy) if origin else ():
                served.setdefault(operand.storage, origin)  # type: ignore[arg-type]
        return origins

    def _with_unused_lines(self, given: list[BoundSymbol], args: Iterable[Proxy]) -> Iterator[BoundSymbol]:
        """A line that a transform drops as unused may make something that backward reads."""
        waiting = collections.deque(b for b in self.removed if b.is_pure and self.lost.issuperset(b.results))
        defined = set(args)
        for line in given:
            position = len(self._old) if line.sym is RETURN else self._positions.get(line, -1)
            while waiting and self._positions[waiting[0]] < position:
                unused = waiting.popleft()
                if unused.results and defined.issuperset(unused.operands):
                    defined.update(unused.results)
                    yield unused
            defined.update(line.results)
            yield line


def _inlined(lines: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
    """What `outline` has moved comes back, since backward needs the values inside."""
    for line in lines:
        body = line.args[0] if line.sym is CALL else None
        if body is not None and _are(body.args, line.args[1:]) and _are(body.output, line.output):
            yield from _inlined(body.bound_symbols[:-1])
        else:
            yield line


def _are(first: object, second: object) -> bool:
    return list(map(id, leaves(first))) == list(map(id, leaves(second)))
