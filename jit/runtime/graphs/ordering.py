"""Move the lines that no graph can hold towards a trace's ends, so that they cut it into fewer parts."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sferic.ir.passes.old_values import may_restart_at
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.symbols import RETURN, BoundSymbol, Effect
from sferic.runtime.graphs import safety

_MOST_LAUNCHES_OF_TESTS = 32  # what else they make stays in memory until its readers' turn


def in_fewest_parts(lines: Sequence[BoundSymbol], left_out: Collection[BoundSymbol]) -> list[BoundSymbol]:
    return _host_work_last(_tests_first(lines), left_out)


def _tests_first(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Such as whether a mask hides anything. They keep their order, and pass nothing that leaves a mark."""
    first, written = set[BoundSymbol](), set[Storage]()
    makers: dict[Proxy, BoundSymbol] = {}
    for bound in lines:
        if Effect.EXITS in bound.effects:
            needed = first | _with_makers(bound, makers)
            is_small = safety.launch_count(needed) <= _MOST_LAUNCHES_OF_TESTS
            if not is_small or not all(_only_reads(line, written) for line in needed - first):
                break
            first = needed
        elif _cannot_be_passed(bound):
            break
        written.update(tensor.storage for tensor in bound.writes)
        makers.update(dict.fromkeys(bound.results, bound))
    return sorted(lines, key=lambda bound: bound not in first)


def _with_makers(last: BoundSymbol, makers: dict[Proxy, BoundSymbol]) -> set[BoundSymbol]:
    found, waiting = {last}, [last]
    while waiting:
        bound = waiting.pop()
        fresh = {makers[proxy] for proxy in (*bound.operands, *bound.variables) if proxy in makers} - found
        found |= fresh
        waiting += fresh
    return found


def _only_reads(bound: BoundSymbol, written: set[Storage]) -> bool:
    is_quiet = not bound.writes and not bound.effects & (Effect.RANDOM | Effect.OPAQUE)
    return is_quiet and written.isdisjoint(tensor.storage for tensor in _tensors(bound))


def _cannot_be_passed(bound: BoundSymbol) -> bool:
    reads_clock = Effect.NUMBERS in bound.effects and not bound.args
    writes_input = any(tensor.storage.is_input for tensor in bound.writes)
    return reads_clock or writes_input or may_restart_at(bound, catches_operator_errors=True)


def _host_work_last(lines: Sequence[BoundSymbol], left_out: Collection[BoundSymbol]) -> list[BoundSymbol]:
    """Such as counting an optimizer's steps. It waits while the lines after it work on the GPU alone."""
    ordered, waiting = list[BoundSymbol](), list[BoundSymbol]()
    for bound in lines:
        on_gpu = {tensor.device.type == safety.DEVICE_TYPE for tensor in _tensors(bound)}
        gives_tensors = all(type(result) is TensorProxy for result in bound.results)
        if on_gpu == {False} and gives_tensors and not bound.effects and bound.sym is not RETURN:
            waiting.append(bound)
            continue
        if on_gpu != {True} or bound in left_out or bound.sym is RETURN or may_restart_at(bound, True):
            ordered += waiting
            waiting = []
        ordered.append(bound)
    return ordered


def _tensors(bound: BoundSymbol) -> list[TensorProxy]:
    return [proxy for proxy in (*bound.operands, *bound.results) if isinstance(proxy, TensorProxy)]
