"""Lay a sketch over a trace, to guess what its parameters stand for. A wrong guess costs only time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sferic.ir.patterns.driver import Block
from sferic.ir.patterns.sketches import Parameter, Step
from sferic.ir.patterns.spellings import EITHER_ORDER, MAY_LEAVE_NO_LINE, family
from sferic.ir.proxies import Proxy
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves

Guess = dict[Parameter | Step, Any]
Pairs = Sequence[tuple[Any, Any]]  # parts of a sketch, each with the value in the trace that it lies over


def last_families(step: Any) -> set[str]:
    """Of the lines at which a sketch can end."""
    if not isinstance(step, Step):
        return set()
    return {step.family} | (last_families(step.args[0]) if _may_leave_no_line(step) else set())


def guesses(wanted: Any, value: Any, block: Block, known: Guess) -> Iterator[Guess]:
    """The ways to extend what is `known` so that `wanted` lies over `value`."""
    is_proxy = isinstance(value, Proxy)
    if isinstance(wanted, Parameter):
        if wanted not in known:
            yield known | {wanted: value}
        elif known[wanted] is value or not is_proxy:
            yield known
    elif isinstance(wanted, Step):
        if is_proxy and wanted not in known:
            yield from _guesses_for_step(wanted, value, block, known | {wanted: value})
        elif is_proxy or not wanted.is_tensor:
            yield known
    elif isinstance(wanted, (tuple, list, slice)):
        items = leaves(wanted), leaves(value)
        yield from _guesses_for_all([*zip(*items)] if len(items[0]) == len(items[1]) else [], block, known)
    elif is_proxy == isinstance(wanted, torch.Tensor):
        yield known


def _may_leave_no_line(step: Step) -> bool:
    return step.family in MAY_LEAVE_NO_LINE and bool(step.args)


def _guesses_for_step(step: Step, value: Proxy, block: Block, known: Guess) -> Iterator[Guess]:
    line = block.producers.get(value)
    if line is not None and family(line.sym.name) == step.family:
        for pairs in _pairings(step, line):
            yield from _guesses_for_all(pairs, block, known)
    if _may_leave_no_line(step):
        yield from guesses(step.args[0], value, block, known)


def _guesses_for_all(pairs: Pairs, block: Block, known: Guess) -> Iterator[Guess]:
    if not pairs:
        yield known
        return
    for guess in guesses(*pairs[0], block, known):
        yield from _guesses_for_all(pairs[1:], block, guess)


def _pairings(step: Step, line: BoundSymbol) -> Iterator[Pairs]:
    """Arguments pair up by position and by keyword. Those that are left try each other, or else None."""
    count = min(len(step.args), len(line.args))
    by_keyword = [(wanted, line.kwargs[name]) for name, wanted in step.kwargs.items() if name in line.kwargs]
    left = [wanted for wanted in _unpaired(step, line, count) if leaves(wanted, (Parameter, Step))]
    spare = _unpaired(line, step, count)
    spare += [None] * (len(left) - len(spare))
    orders = [line.args[:count]]
    if count == 2 and step.family in EITHER_ORDER:
        orders.append((line.args[1], line.args[0]))
    for order, chosen in itertools.product(orders, itertools.permutations(spare, len(left))):
        yield [*zip(step.args, order), *by_keyword, *zip(left, chosen)]


def _unpaired(call: Step | BoundSymbol, other: Step | BoundSymbol, count: int) -> list[Any]:
    return [*call.args[count:], *(value for name, value in call.kwargs.items() if name not in other.kwargs)]
