"""Time a kernel against torch where torch has a library for its work, and remember on disk which has won.

That is so for attention, and for products with a weight that lies in memory; `epilogues.py` has those of
several rows. Any other kernel moves fewer bytes than torch does, and needs no proof.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from sferic.executors.kernels import choices
from sferic.executors.toolkit import Trait, map_leaves, prims_of, traits
from sferic.executors.triton import blocks
from sferic.ir import prims
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import Symbolic, current_value, hint
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves

TORCH, KERNEL = b"torch", b"kernel"


class Contests:
    """The products that torch has won, and keeps from then on."""

    def __init__(self) -> None:
        self._lost: set[Any] = set()

    def has_lost(self, bound: BoundSymbol) -> bool:
        """For a product's prim, or a line of attention."""
        return bool(self._lost) and choices.may_measure() and not self._lost.isdisjoint(_products(bound))

    def may_win(self, bound: BoundSymbol) -> bool:
        """Whether a kernel for the line will be timed, or has won."""
        return choices.may_measure() and bool(_products(bound)) and not self.has_lost(bound)

    def hold(self, claimed: Iterable[tuple[BoundSymbol, int]]) -> bool:
        """Each `may_win`, and comes with its GPU's index. True if one has lost, so claims must change."""
        known = len(self._lost)
        for bound, gpu in claimed:
            if winner(bound, gpu) == TORCH:  # on tensors of their own, so a line may write
                self._lost |= _products(bound)
        return len(self._lost) > known


def _products(bound: BoundSymbol) -> set[Any]:
    """By their operands' sizes. Small ones take the time of a launch, whoever runs them."""
    spelled = [op for op in bound.operators() if Trait.PRODUCT in traits(op.sym.fn) and not op.subsymbols]
    streamed = [p for p in prims_of(bound) if p.sym.fn is prims.product and p.args[1].storage.is_input]
    fused = [op for op in bound.operators() if op.sym.name.startswith("_scaled_dot_product")]
    factors = [*(op.args[-2:] for op in (*spelled, *streamed)), *(op.args[:2] for op in fused)]
    return {
        (a.layout.evaluated(hint)._replace(offset=0), b.layout.evaluated(hint)._replace(offset=0))
        for a, b in factors
        if blocks.is_worth_timing(max(hint(a.numel()), hint(b.numel())))
    }


def record_of(bound: BoundSymbol, gpu: int) -> Path:
    from sferic.executors.triton import tuning  # which needs Triton

    return tuning.record_of(bound.sym.fn.functions[0], gpu, "against", torch.__version__)


def winner(
    bound: BoundSymbol,
    gpu: int,
    rival: Callable[[BoundSymbol], Sequence[BoundSymbol]] = lambda bound: bound.subsymbols,
    favourite: bytes = KERNEL,
) -> bytes:
    """`rival` gives torch's side. The `favourite` wins a tie, and where nothing can be timed."""
    from sferic.executors.triton import tuning

    if (recalled := choices.recall(record := record_of(bound, gpu))) in (TORCH, KERNEL):
        return recalled
    if not torch.cuda.is_current_stream_capturing():
        with (
            contextlib.suppress(torch.OutOfMemoryError),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
        ):
            values = {proxy: _example(proxy) for proxy in leaves(bound.args, TensorProxy)}
            sides = {KERNEL: [bound], TORCH: rival(bound)}
            names = sorted(sides, key=lambda name: name != favourite)
            launches = [functools.partial(_run, sides[name], values) for name in names]
            for launch in launches:  # which tunes the kernel, and starts the library
                launch()
            choices.remember(record, fastest := names[tuning.fastest(launches, gpu)])
            return fastest
    return favourite


def _example(tensor: TensorProxy) -> torch.Tensor:
    """Zero is a valid index, and a mask that is all true hides nothing."""
    layout = tensor.layout.evaluated(current_value)
    length = int(layout.offset + layout.span)
    return layout.over(
        torch.full((length,), layout.dtype is torch.bool, dtype=layout.dtype, device=layout.device)
    )


def _run(lines: Iterable[BoundSymbol], given: dict[Any, torch.Tensor]) -> None:
    values = dict(given)
    for line in lines:
        arguments = map_leaves(values.__getitem__, (line.args, line.kwargs), Proxy)
        args, kwargs = map_leaves(current_value, arguments, Symbolic)
        values.update(zip(leaves(line.output), leaves(line.sym.fn(*args, **kwargs))))
