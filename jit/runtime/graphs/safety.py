"""What a trace must be like for a replay of its launches to do what running it does."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from sferic.ir.aten.operators import has_data_dependent_shape
from sferic.ir.control import reads_a_size
from sferic.ir.proxies import Proxy, SubclassTensorProxy, TensorProxy
from sferic.ir.symbols import DELETE, BoundSymbol, Effect, Level
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

DEVICE_TYPE = "cuda"


def tensors_used(trace: Trace) -> list[TensorProxy]:
    """Results that nothing reads are left out, such as the seed that attention makes on the CPU."""
    operations = [op for bound in trace.bound_symbols if bound.sym is not DELETE for op in bound.operators()]
    return [proxy for op in operations for proxy in op.operands if isinstance(proxy, TensorProxy)]


def launches_nothing(trace: Trace) -> bool:
    working = (bound for bound in trace.bound_symbols if bound.sym.executor is not None)
    return all(bound.is_view or reads_a_size(bound) for bound in working)


def why_unsafe(trace: Trace) -> str | None:
    if any(isinstance(arg, SubclassTensorProxy) for arg in trace.args):
        return "it takes a tensor subclass whole"
    devices = {tensor.device for tensor in tensors_used(trace)}
    if len(devices) != 1 or any(device.type != DEVICE_TYPE for device in devices):
        return f"its tensors are on {' and '.join(sorted(map(str, devices))) or 'no device'}, not on one GPU"
    for bound in trace.bound_symbols:
        for hazard in _hazards(bound, trace):
            return f"{bound.location}: `{bound.sym.name}` {hazard}"
    return next(_awkward_results(trace), None)


def _hazards(bound: BoundSymbol, trace: Trace) -> Iterator[str]:
    """A replay runs no Python, and cannot wait for the GPU."""
    operators = list(bound.operators())
    if bound.effects & Effect.EXITS or any(_reads_values(op) for op in operators):
        yield "needs a tensor's values on the CPU"
    if bound.differentiable:
        yield "runs under torch's autograd"
    if bound.mode is not None and trace.mode is not None and bound.mode.inference != trace.mode.inference:
        yield "runs in another inference mode than the caller"
    if bound.effects & Effect.OPAQUE or any(_is_custom(op) for op in operators):
        yield "may run Python of its own, which a replay would skip"
    if bound.sym.executor is not None and not getattr(bound.sym.executor, "is_capturable", False):
        yield f"belongs to the {bound.sym.executor.name} executor, whose `is_capturable` is False"
    for op in operators:
        if leaves((op.args, op.kwargs), torch.Generator):
            yield "draws from a generator of its own"
        if op.sym.name == "lift_fresh_copy":
            yield "fills a tensor on the CPU"
        if torch.Tag.cudagraph_unsafe in getattr(op.sym.fn, "tags", ()):
            yield "is marked by torch as unsafe to capture"


def _reads_values(op: BoundSymbol) -> bool:
    if op.sym.level is Level.ATEN and has_data_dependent_shape(op.sym.fn, op.args, op.kwargs):
        return True
    gives_number = any(not isinstance(p, (TensorProxy, SubclassTensorProxy)) for p in op.results)
    takes_tensor = any(isinstance(p, TensorProxy) for p in op.operands)
    return gives_number and takes_tensor and not reads_a_size(op)


def _is_custom(op: BoundSymbol) -> bool:
    return op.sym.level is Level.ATEN and getattr(op.sym.fn, "namespace", "aten") != "aten"


def _awkward_results(trace: Trace) -> Iterator[str]:
    """Each call's results are made anew, as plain views of a copy or of an argument."""
    results = leaves(trace.output, Proxy)
    if any(isinstance(result, SubclassTensorProxy) for result in results):
        yield "it returns a tensor subclass"
    kinds = {p.storage: p.dtype for p in trace.args if isinstance(p, TensorProxy)}
    for result in results:
        if isinstance(result, TensorProxy) and result not in trace.args:
            is_reinterpreted = kinds.setdefault(result.storage, result.dtype) is not result.dtype
            if is_reinterpreted or result.layout.conj or result.layout.neg:
                yield "it returns a view that reads memory as another dtype, conjugated or negated"


def tied_to_their_memory(trace: Trace) -> set[int]:
    """The positions of the arguments for which a copy would not do."""
    tied = trace.written_storages()
    for op in (op for bound in trace.bound_symbols for op in bound.operators()):
        if op.sym.name.startswith("as_strided"):  # which can reach beyond a tensor's elements
            tied.update(p.storage for p in op.operands if isinstance(p, TensorProxy))
    return {
        position
        for position, arg in enumerate(trace.args)
        if isinstance(arg, TensorProxy) and (arg.storage in tied or arg.layout.conj or arg.layout.neg)
    }
