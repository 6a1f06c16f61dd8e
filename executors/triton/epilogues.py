"""Which products of matrices in memory get a kernel, with the work after them as its epilogue.

A library's product is the faster one, so a kernel can gain only by the pass over memory that it saves. It is
kept only if a contest shows that it does, against torch's product and a kernel for the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sferic.executors.api import Region
from sferic.executors.kernels import choices
from sferic.executors.kernels.attention_spelled import Spelled
from sferic.executors.kernels.executor import behind
from sferic.executors.toolkit import Views, open_products, prims_of
from sferic.executors.triton import blocks, contests
from sferic.ir import prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import hint, is_one, is_zero
from sferic.ir.symbols import BoundSymbol, Level
from sferic.ir.trace import Trace

if TYPE_CHECKING:
    from sferic.executors.triton.executor import TritonExecutor

_HALF_TYPES = (torch.bfloat16, torch.float16)


def open_for_epilogues(trace: Trace, executor: TritonExecutor) -> Trace:
    """The same trace, in which the products that may gain by an epilogue can be fused."""

    def choose(candidates: list[Any]) -> list[Any]:
        suitable = [each for each in candidates if _suits(each) and executor.accepts(each.operator.output)]
        followed = _read_by_pointwise_work(trace, executor) if suitable else ()
        return [each for each in suitable if each.operator.output in followed]

    return open_products(trace, choose, packs_weights=False)


def _suits(candidate: Any) -> bool:
    op = candidate.operator
    return not candidate.convolution and not op.subsymbols and can_multiply(*op.args[-2:])


def can_multiply(*factors: TensorProxy) -> bool:
    """Two matrices, which the prim has as batches of one. A small product takes the time of a launch."""
    return (
        choices.may_measure()
        and blocks.is_worth_timing(max(hint(factor.numel()) for factor in factors))
        and all(factor.dtype in _HALF_TYPES and all(map(is_one, factor.shape[:-2])) for factor in factors)
        and not any(is_one(size) for factor in factors for size in factor.shape[-2:])
        and not any(is_zero(stride) for factor in factors for stride in factor.strides[-2:])
    )


def _read_by_pointwise_work(trace: Trace, executor: TritonExecutor) -> set[Any]:
    lines = (bound for bound in trace.bound_symbols if not isinstance(bound.sym.fn, Spelled))
    operators = [op for bound in lines for op in bound.operators()]
    base = Views(op for op in operators if op.is_view).base
    made = {op.output for op in operators if op.sym.name in ("mm", "addmm")}
    readers = (op for op in operators if not op.is_view and not made.isdisjoint(map(base, op.operands)))
    kinds = (prims.Reduction, prims.Contraction)
    return made & {
        base(operand)
        for op in readers
        if executor.can_fuse(op) and not any(isinstance(part.sym.fn, kinds) for part in prims_of(op))
        for operand in op.operands
    }


def _is_tiled_product(bound: BoundSymbol) -> bool:
    product = bound.sym.fn.kernel.product
    return product is not None and product.prim is prims.matmul


def _products(bound: BoundSymbol) -> list[BoundSymbol]:
    return [line for line in bound.subsymbols if any(part.sym.fn is prims.matmul for part in prims_of(line))]


def _epilogue(bound: BoundSymbol) -> list[BoundSymbol]:
    return behind(bound.subsymbols, [*bound.operands, *(op.output for op in _products(bound))], bound.results)


def _has_epilogue(bound: BoundSymbol) -> bool:
    """A bias alone is none, since the library adds that too."""
    is_whole = all(line.sym.level is Level.ATEN for line in _products(bound))
    return is_whole and not all(line.is_view for line in _epilogue(bound))


def _apart(bound: BoundSymbol, executor: TritonExecutor) -> list[BoundSymbol]:
    """What would run in the kernel's place."""
    epilogue = _epilogue(bound)
    made = [result for line in epilogue for result in line.results]
    inputs = dict.fromkeys(operand for line in epilogue for operand in line.operands if operand not in made)
    outputs = tuple(result for result in bound.results if result in made)
    products = behind(bound.subsymbols, bound.operands, [op.output for op in _products(bound)])
    return [*products, *(executor.fuse(Region(tuple(epilogue), tuple(inputs), outputs)) or ())]


class Verdicts:
    """Each kernel has its own, since one product may win with one epilogue and lose with another."""

    def __init__(self, executor: TritonExecutor) -> None:
        self._executor, self._lost = executor, set[Path]()

    def rule_out(self, bound: BoundSymbol) -> bool:
        """Whether a kernel is a product that torch should keep."""
        if not _is_tiled_product(bound):
            return False
        if not _has_epilogue(bound):
            return True
        if (gpu := self._timed_on(bound)) is None:
            return False
        record = contests.record_of(bound, gpu)
        return record in self._lost or choices.recall(record) == contests.TORCH

    def hold_contests(
        self, claimed: Sequence[BoundSymbol], load: Callable[[list[BoundSymbol]], None]
    ) -> bool:
        """True if one has lost. A tie goes to torch, and so does a contest that cannot be held."""

        def rival(bound: BoundSymbol) -> list[BoundSymbol]:
            lines = _apart(bound, self._executor)
            load([line for line in lines if line.sym.executor is self._executor])
            return lines

        known = len(self._lost)
        for bound in {bound.sym.fn: bound for bound in claimed if _is_tiled_product(bound)}.values():
            gpu = self._timed_on(bound)
            if gpu is not None and contests.winner(bound, gpu, rival, contests.TORCH) == contests.TORCH:
                self._lost.add(contests.record_of(bound, gpu))
        return len(self._lost) > known

    def _timed_on(self, bound: BoundSymbol) -> int | None:
        kernel = bound.sym.fn.kernel
        return None if kernel.device.type == "meta" else self._executor.gpu_of(kernel)
