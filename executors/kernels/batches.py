"""Bring together the calls of one kernel on different tensors, so that a back end can launch them as one.

An optimizer has a kernel for each shape of parameter, and calls them in the model's order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from sferic.executors.kernels.launcher import KernelLauncher
from sferic.ir import BoundSymbol
from sferic.ir.sizes import is_one


def in_batches(lines: Sequence[BoundSymbol]) -> Iterator[list[BoundSymbol]]:
    """All the lines, in an order that does the same. Those of one list may run at once."""
    for (is_movable, _), group in itertools.groupby(lines, lambda line: (_is_movable(line), line.mode)):
        stretch = list(group)
        yield from _sorted_into_batches(stretch) if is_movable else ([line] for line in stretch)


def _is_movable(line: BoundSymbol) -> bool:
    """It cannot raise, and its results take no room to speak of, however long they wait."""
    launcher = line.sym.fn
    is_kernel = isinstance(launcher, KernelLauncher) and not launcher.errors
    return is_kernel and all(is_one(result.numel()) for result in line.results)  # type: ignore[attr-defined]


def _sorted_into_batches(kernels: list[Any]) -> list[list[BoundSymbol]]:
    """Each kernel goes into the first wave after all that it has to follow."""
    changed: dict[Any, int] = {}  # by storage, the last wave so far
    touched: dict[Any, int] = {}
    batches: dict[tuple[int, str, KernelLauncher], list[BoundSymbol]] = {}
    for kernel in kernels:
        reads = [tensor.storage for tensor in kernel.operands]
        writes = [tensor.storage for tensor in (*kernel.writes, *kernel.results)]
        wave = 1 + max([0, *(changed.get(s, 0) for s in reads), *(touched.get(s, 0) for s in writes)])
        changed |= dict.fromkeys(writes, wave)
        touched |= {storage: max(wave, touched.get(storage, 0)) for storage in reads + writes}
        batches.setdefault((wave, kernel.sym.executor.name, kernel.sym.fn), []).append(kernel)
    return [batches[key] for key in sorted(batches, key=lambda key: key[:2])]
