"""What the C and Triton executors share: choosing operations, and planning each region's kernels once."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.api import FusionExecutor, Region
from sferic.executors.kernels.elements import Dataflow, is_contraction
from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.launcher import KernelLauncher
from sferic.executors.kernels.refusals import refusal
from sferic.executors.kernels.scheduler import Limits, schedule
from sferic.executors.toolkit import forwarded, open_dequantized_products, prims_of, version_steps
from sferic.ir import prims
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import can_rely_on, is_static, is_zero
from sferic.ir.symbols import BoundSymbol, Level, Symbol, composite
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves, signature

aten = torch.ops.aten

_AS_STRIDED = (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter)
_MOST_NAMES = 4
_UNREMARKABLE = {"to_copy", "clone", "copy", "scalar_tensor", "lift_fresh_copy", "full", "iota"}
_UNREAD = Symbol("empty_strided", torch.empty_strided, path="torch.empty_strided")

Spelled = dict[BoundSymbol, list[BoundSymbol]]  # the prims of each operation


def may_reach_outside(bound: BoundSymbol) -> bool:
    """Whether it may read memory beyond its operand's. Torch checks that against the storage of each call."""
    free = (op for op in bound.operators() if getattr(op.sym.fn, "overloadpacket", None) in _AS_STRIDED)
    views: list[Any] = [prim for op in free for prim in prims_of(op) if prim.sym.fn is prims.view]
    return not all(
        can_rely_on(view.args[3], ">=", 0)
        and can_rely_on(view.args[3] + view.output.layout.span, "<=", view.args[0].layout.span)
        for view in views
    )


@dataclasses.dataclass(frozen=True)
class _PlannedKernel:
    """A kernel of a region, with tensors given by their number in the region, so that it can be reused."""

    launcher: KernelLauncher
    inputs: list[int]
    outputs: list[int]
    writes: list[int]


@dataclasses.dataclass(frozen=True, eq=False)
class _RegionPlan:
    """The kernels for any region that has this key."""

    key: Any
    kernels: list[_PlannedKernel]


class KernelExecutor(FusionExecutor):
    """A subclass says which prims it can print, and turns a Kernel into a launcher."""

    takes_symbolic_sizes = fuses_writes = _goes_by_outlines = True
    limits: Limits
    most_product_rows: int  # beyond this, a library's product is worth writing the weight out for

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # By the hashes of their keys, since a key with a symbolic size holds on to a whole compilation.
        self._plans: weakref.WeakValueDictionary[int, _RegionPlan] = weakref.WeakValueDictionary()

    def accepts(self, tensor: TensorProxy) -> bool:
        raise NotImplementedError

    def can_print(self, prim: BoundSymbol) -> bool:
        raise NotImplementedError

    def build(self, kernel: Kernel) -> KernelLauncher:
        raise NotImplementedError

    def prepare(self, trace: Trace) -> Trace:
        return open_dequantized_products(trace)

    def can_fuse(self, bound: BoundSymbol) -> bool:
        tensors = [*bound.operands, *bound.results]
        if not tensors or not all(isinstance(t, TensorProxy) and self.accepts(t) for t in tensors):
            return False
        if may_reach_outside(bound):
            return False
        if bound.sym.level is Level.CALL:
            return bound.is_view and all(part.is_view for part in bound.operators())
        parts = prims_of(bound)
        return bool(parts) and all(
            isinstance(part.output, TensorProxy)
            and self.accepts(part.output)
            and (part.is_view or is_zero(part.output.numel()) or self.can_print(part))
            and (part.sym.fn is not prims.product or self._can_multiply(*part.args))
            for part in parts
        )

    def leads_region(self, bound: BoundSymbol) -> bool:
        return any(is_contraction(part) and part.sym.fn is not prims.product for part in bound.subsymbols)

    def rounds_alike(self, bound: BoundSymbol) -> bool:
        return True

    def _can_multiply(self, x: TensorProxy, weight: TensorProxy) -> bool:
        return all(map(is_static, weight.shape)) and can_rely_on(x.shape[0], "<=", self.most_product_rows)

    def fuse(self, region: Region) -> Sequence[BoundSymbol] | None:
        spelled, steps = forwarded(region.bound_symbols), version_steps(region.bound_symbols)
        all_prims = [prim for own in spelled.values() for prim in own]
        tensors: list[Any] = [*region.inputs, *(prim.output for prim in all_prims)]
        number = {tensor: position for position, tensor in enumerate(tensors)}
        written = {prim.output.storage: number[prim.output] for prim in all_prims if prim.writes}

        def describe(leaf: Any) -> Any:
            return (Proxy, number[leaf]) if isinstance(leaf, Proxy) else leaf

        # The layers of a model repeat, so most regions have been planned before.
        key = (
            tuple((t.layout, t.storage.is_input) for t in tensors),
            tuple((prim.sym, signature(prim.args, describe)) for prim in all_prims),
            tuple(number[output] for output in region.outputs),
            tuple((written.get(t.storage), steps[t]) for t in tensors[: len(region.inputs)] if written),
        )
        plan = self._plans.get(hash(key))
        if plan is None or plan.key != key:
            plan = _RegionPlan(key, [])
            dataflow = Dataflow(all_prims, region.bound_symbols)
            for kernel in schedule(dataflow, leaves(region.outputs), self.limits):
                kernel.version_steps = [tensor for tensor in kernel.written for _ in range(steps[tensor])]
                launcher = self.build(kernel)
                own = behind(all_prims, kernel.inputs, [*kernel.outputs, *kernel.writes])
                launcher.made, launcher.plan = [prim.output for prim in own], plan
                ends = ([number[t] for t in each] for each in (kernel.inputs, kernel.outputs, kernel.writes))
                plan.kernels.append(_PlannedKernel(launcher, *ends))
            self._plans[hash(key)] = plan
        return [self._bind(planned, tensors, spelled, len(plan.kernels) == 1) for planned in plan.kernels]

    def _bind(
        self, planned: _PlannedKernel, tensors: list[Any], spelled: Spelled, is_only: bool
    ) -> BoundSymbol:
        inputs, outputs, writes = (
            [tensors[i] for i in each] for each in (planned.inputs, planned.outputs, planned.writes)
        )
        used = behind([prim for own in spelled.values() for prim in own], inputs, [*outputs, *writes])
        parts, names = _share_of(spelled, set(used), inputs, outputs)
        if any(bound.writes for bound in spelled):  # its operators would read what earlier ones have written
            parts = list(spelled) if is_only else used
        # Operands that the result does not depend on, such as the tensor in `zeros_like`, are not loaded.
        made = {result for part in parts for result in part.results}
        if any(p not in made and p not in inputs for part in parts for p in part.operands):
            parts = _without_unread(used, inputs)
        symbol = planned.launcher.symbol("_".join([self.name, *names]), self)
        last = list(spelled)[-1]
        output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        return composite(
            symbol,
            [*inputs, *planned.launcher.numbers],
            {},
            output,
            parts,
            mode=last.mode,
            location=(parts or [last])[-1].location,
        )

    def why_not(self, bound: BoundSymbol) -> str | None:
        refused = (op for op in bound.operators() if not op.is_view and not self.can_fuse(op))
        return next(filter(None, (refusal(self, op) for op in refused)), None)

    def listing(self, bound: BoundSymbol) -> list[tuple[str, BoundSymbol | None]]:
        launcher = bound.sym.fn
        if not isinstance(launcher, KernelLauncher) or not launcher.made:
            return super().listing(bound)
        # The code may have been made for another region, whose prims correspond to these one by one.
        part_of = {prim: part for part, own in forwarded(bound.subsymbols).items() for prim in own}
        own = behind(
            list(part_of), bound.operands, [*bound.results, *(p.output for p in part_of if p.writes)]
        )
        parts: dict[Any, BoundSymbol] = {tensor: part_of[prim] for tensor, prim in zip(launcher.made, own)}
        subjects = getattr(launcher.source, "subjects", {})
        return [(line, parts.get(subjects.get(i))) for i, line in enumerate(launcher.source.splitlines())]


def behind(
    parts: Sequence[BoundSymbol], inputs: Sequence[Proxy], outputs: Sequence[Proxy]
) -> list[BoundSymbol]:
    """The parts that lead from the inputs to the outputs."""
    needed, kept = set(outputs), []
    for part in reversed(parts):
        if any(result in needed and result not in inputs for result in part.results):
            needed.update(part.operands)
            kept.append(part)
    return kept[::-1]


def _without_unread(parts: list[BoundSymbol], inputs: Sequence[Proxy]) -> list[BoundSymbol]:
    """A slice of a concatenation may skip a whole operand. Any tensor of its layout does in its place."""
    known = {*inputs, *(result for part in parts for result in part.results)}
    unread: list[Any] = [p for part in parts for p in part.operands if p not in known]
    spare = {p: TensorProxy(p.layout, p.storage) for p in unread}
    making = [
        _UNREAD.bind(p.shape, p.strides, dtype=p.dtype, device=p.device, output=p) for p in spare.values()
    ]
    return making + [
        part
        if spare.keys().isdisjoint(part.operands)
        else part.replace(args=map_leaves(lambda p: spare.get(p, p), part.args, Proxy))
        for part in parts
    ]


def _share_of(
    spelled: Spelled, used: set[BoundSymbol], inputs: list[Any], outputs: list[Any]
) -> tuple[list[BoundSymbol], list[str]]:
    """A kernel's subsymbols, whole operators where it computes them whole, and the words of its name."""
    parts, names = [], []
    for bound, its_prims in spelled.items():
        own = [prim for prim in its_prims if prim in used]
        inside = {prim.output for prim in own}.difference(bound.results)
        is_whole = inside.isdisjoint(outputs) and {prim.output for prim in its_prims}.isdisjoint(inputs)
        if own:
            parts += [bound] if is_whole else own
            names += [] if bound.is_view else [bound.sym.name.strip("_").removeprefix("native_")]
    notable = [name for name in dict.fromkeys(names) if name not in _UNREMARKABLE] or names[-1:]
    return parts, notable if len(notable) <= _MOST_NAMES else [
        *notable[: _MOST_NAMES - 1],
        "etc",
        notable[-1],
    ]
