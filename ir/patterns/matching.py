"""A pattern that is written as torch code.

Its sketch suggests what the parameters stand for. The pattern is then recorded on those very values, and
matches only if the recording is what the trace computes, and would compute the same at its last line.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from sferic.ir.errors import InvalidTraceError
from sferic.ir.patterns.candidates import guesses, last_families
from sferic.ir.patterns.driver import Block
from sferic.ir.patterns.sameness import Sameness
from sferic.ir.patterns.sketches import sketch
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.rewrite import record_under
from sferic.ir.sizes import is_zero
from sferic.ir.symbolic.conditions import Undecided, assuming_for
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, numbers_in
from sferic.ir.tree import leaves

# What torch code raises when it is given a wrong guess, such as a number in place of a tensor.
_MISFITS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, ArithmeticError)


class CodePattern:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._parameters, self._last_step = sketch(fn)
        self._symbol = Symbol(fn.__name__.strip("<>"), fn)
        self.families: Collection[str] = last_families(self._last_step)

    def matches(self, last: BoundSymbol, block: Block) -> Iterator[BoundSymbol]:
        if not _makes_new_tensors(last):
            return
        for guess in guesses(self._last_step, last.results[0], block, {}):
            if all(parameter in guess for parameter in self._parameters):
                captured = tuple(guess[parameter] for parameter in self._parameters)
                match = last.replace(sym=self._symbol, args=captured, kwargs={}, subsymbols=())
                lines = _lines_of(match, block)
                if lines and _can_wait_for(last, lines, block):
                    yield match


def _makes_new_tensors(line: BoundSymbol) -> bool:
    """A view cannot be replaced, since a write through it or to its base would no longer show in both."""
    taken = {tensor.storage for tensor in leaves(line.operands, TensorProxy)}
    return bool(line.results) and all(
        isinstance(p, TensorProxy) and p.storage not in taken and is_zero(p.layout.offset)
        for p in leaves(line.output)
    )


def _only_computes(line: BoundSymbol) -> bool:
    return not line.writes and not line.effects & ~Effect.RAISES


def _lines_of(match: BoundSymbol, block: Block) -> set[BoundSymbol]:
    """The lines that do what the pattern does on the captured values, or none."""
    numbers = numbers_in(match.args)
    try:
        # A guess must not leave an assertion about data behind, which the program itself does not make.
        with assuming_for(match), numbers[0].solver.without_branching_on_data() if numbers else nullcontext():
            return _compare(match, block)
    except Undecided:
        return set()


def _compare(match: BoundSymbol, block: Block) -> set[BoundSymbol]:
    try:
        recorded = record_under(match.mode, match.sym.fn, match.args)
    except _MISFITS:
        return set()
    if not set(recorded.args) <= set(match.operands):
        raise InvalidTraceError(f"the pattern {match.sym.name} reads a tensor that is not its parameter")
    body = recorded.bound_symbols[:-1]
    sameness = Sameness(body, block)
    is_same = sameness.of_values(leaves(recorded.output), leaves(match.output), {})
    return sameness.lines if is_same and all(map(_only_computes, body)) else set()


def _can_wait_for(last: BoundSymbol, lines: Collection[BoundSymbol], block: Block) -> bool:
    """Whether the lines would give the same if all of them ran where the last one does."""
    scopes = {(line.mode.inference, line.mode.checkpoint) for line in lines if line.mode}
    if len(scopes) > 1 or not all(map(_only_computes, lines)):
        return False
    read = {tensor.storage for line in lines for tensor in leaves(line.operands, TensorProxy)}
    between = block.lines[min(block.positions[line] for line in lines) : block.positions[last]]
    return not any(tensor.storage.may_alias(read) for line in between for tensor in _may_change(line))


def _may_change(line: BoundSymbol) -> Sequence[TensorProxy]:
    return leaves(line.operands, TensorProxy) if Effect.OPAQUE in line.effects else line.writes
