"""What a line must be like for a replay of its launches to do what running it does."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import torch

from sferic.executors.torch_executor import torch_executor
from sferic.ir.aten.operators import has_data_dependent_shape, named_arguments
from sferic.ir.aten.traits import Trait, traits
from sferic.ir.control import reads_a_size
from sferic.ir.passes.old_values import saves_old_values
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import NumberProxy, Proxy, SubclassTensorProxy, TensorProxy
from sferic.ir.symbols import DELETE, BoundSymbol, Effect, Level, variables_of
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

DEVICE_TYPE = "cuda"

aten = torch.ops.aten


def _operators(lines: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
    return (op for bound in lines for op in bound.operators())


def gpus_of(trace: Trace) -> set[torch.device]:
    tensors = leaves([(op.operands, op.results) for op in _operators(trace.bound_symbols)], TensorProxy)
    return {tensor.device for tensor in tensors if tensor.device.type == DEVICE_TYPE}


def launch_count(lines: Iterable[BoundSymbol]) -> int:
    return sum(b.sym.executor is not None and not (b.is_view or reads_a_size(b)) for b in lines)


def why_no_graph(trace: Trace) -> str | None:
    """What rules out a graph for any part of the trace."""
    if len(gpus := gpus_of(trace)) != 1:
        return f"its tensors are on {' and '.join(sorted(map(str, gpus))) or 'no GPU'}, not on one GPU"
    for bound in trace.bound_symbols:
        if bound.differentiable:
            return _about(bound, "runs under torch's autograd")
        if bound.mode is not None and trace.mode is not None and bound.mode.inference != trace.mode.inference:
            return _about(bound, "runs in another inference mode than the caller")
    return None


def lines_to_leave_out(
    trace: Trace, restless: Collection[Proxy], stores: Collection[BoundSymbol]
) -> dict[BoundSymbol, str]:
    """Each with the reason. The `restless` numbers have a new value in every call."""
    *lines, ending = (bound for bound in trace.bound_symbols if bound.sym is not DELETE)
    used, written = {p for op in (*_operators(lines), ending) for p in op.operands}, trace.written_storages()
    constants = {
        op.output for op in _operators(lines) if _makes_scalar(op) and op.output.storage not in written
    }
    changing, found = set(restless), {}
    for bound in lines:
        hazards = [*_hazards(bound), *(h for op in bound.operators() for h in _on_host(op, used, constants))]
        if bound in stores:
            hazards.append("passes the numbers that change on to the kernels")
        if any(variable in changing or variable.is_from_data for variable in variables_of([bound])):
            hazards.append("takes a number that changes with each call")
        if hazards:
            found[bound] = _about(bound, hazards[0])
            changing.update(p for p in bound.results if type(p) is NumberProxy and not reads_a_size(bound))
    return found


def _about(bound: BoundSymbol, hazard: str) -> str:
    return f"{bound.location}: `{bound.sym.name}` {hazard}"


def _hazards(bound: BoundSymbol) -> Iterator[str]:
    """A replay runs no Python, and cannot wait for the GPU."""
    operators = list(bound.operators())
    for body in bound.nested_traces:
        yield from (hazard for line in body.bound_symbols for hazard in _hazards(line))
    if bound.effects & Effect.EXITS or any(_reads_values(op) for op in operators):
        yield "needs a tensor's values on the CPU"
    if bound.effects & Effect.OPAQUE or any(map(_is_custom, operators)) or _is_python(bound):
        yield "may run Python of its own, which a replay would skip"
    if any(not isinstance(p, (TensorProxy, NumberProxy)) for p in (*bound.operands, *bound.results)):
        yield "handles a tensor subclass, or another object of Python's"
    if bound.sym.executor is not None and not getattr(bound.sym.executor, "is_capturable", False):
        yield f"belongs to the {bound.sym.executor.name} executor, whose `is_capturable` is False"
    for op in operators:
        if leaves((op.args, op.kwargs), torch.Generator):
            yield "draws from a generator of its own"
        if op.sym.name == "lift_fresh_copy" and not _makes_scalar(op):
            yield "fills a tensor on the CPU"
        if torch.Tag.cudagraph_unsafe in getattr(op.sym.fn, "tags", ()):
            yield "is marked by torch as unsafe to capture"


def _reads_values(op: BoundSymbol) -> bool:
    if isinstance(op.sym.fn, OpOverload) and has_data_dependent_shape(op.sym.fn, op.args, op.kwargs):
        return True
    if op.sym.fn in (aten.index_put_.default, aten.index_put.default) and _masks(op):
        return not _fills_under_mask(op)
    gives_number = any(not isinstance(p, (TensorProxy, SubclassTensorProxy)) for p in op.results)
    takes_tensor = any(isinstance(p, TensorProxy) for p in op.operands)
    return gives_number and takes_tensor and not reads_a_size(op)


def _masks(put: BoundSymbol) -> list[TensorProxy]:
    return [index for index in leaves(put.args[1], TensorProxy) if index.dtype in (torch.bool, torch.uint8)]


def _fills_under_mask(op: BoundSymbol) -> bool:
    """Torch does `x[mask] = 0` without counting the mask's elements."""
    if op.sym.fn not in (aten.index_put_.default, aten.index_put.default):
        return False
    _, indices, value, *accumulates = op.args
    is_one_mask = len(_masks(op)) == len(leaves(indices, TensorProxy)) == 1
    return is_one_mask and value.ndim == 0 and value.device.type == "cpu" and not any(accumulates)


def _is_custom(op: BoundSymbol) -> bool:
    return op.sym.level is Level.ATEN and getattr(op.sym.fn, "namespace", "aten") != "aten"


def _is_python(bound: BoundSymbol) -> bool:
    """A helper of Sferic's own, such as the one that notes a generator's state."""
    symbol = bound.sym
    is_torchs = symbol.level is not Level.CALL or symbol.path or symbol.syntax or bound.subsymbols
    return symbol.executor is torch_executor and not is_torchs and not saves_old_values(bound)


def _makes_scalar(op: BoundSymbol) -> bool:
    return op.sym.name == "lift_fresh_copy" and op.output.ndim == 0 and op.output.device.type == "cpu"


def _on_host(op: BoundSymbol, used: set[Proxy], constants: set[Proxy]) -> Iterator[str]:
    """A launch takes a constant on the CPU as a number. Attention reads its seed there only for dropout."""
    is_attention = op.sym.level is Level.ATEN and op.sym.name.startswith("_scaled_dot_product")
    if is_attention and named_arguments(op.sym.fn, op.args, op.kwargs).get("dropout_p") == 0:
        return
    takes_numbers = (Trait.POINTWISE in traits(op.sym.fn) and op.sym.name != "copy_") or _fills_under_mask(op)
    harmless = constants if takes_numbers or _makes_scalar(op) else ()
    for tensor in leaves((op.operands, [p for p in op.results if p in used]), TensorProxy):
        if tensor.device.type != DEVICE_TYPE and tensor not in harmless:
            yield f"has a tensor on {tensor.device}"


def why_results_are_awkward(trace: Trace) -> str | None:
    """Each call's results are made anew, as plain views of a copy or of an argument."""
    kinds = {p.storage: p.dtype for p in trace.args if isinstance(p, TensorProxy)}
    for result in leaves(trace.output, TensorProxy):
        if result not in trace.args:
            is_reinterpreted = kinds.setdefault(result.storage, result.dtype) is not result.dtype
            if is_reinterpreted or result.layout.conj or result.layout.neg:
                return "it returns a view that reads memory as another dtype, conjugated or negated"
    return None


def tied_to_their_memory(trace: Trace) -> set[int]:
    """The positions of the arguments for which a copy would not do."""
    tied = trace.written_storages()
    for op in _operators(trace.bound_symbols):
        if op.sym.name.startswith("as_strided"):  # which can reach beyond a tensor's elements
            tied.update(p.storage for p in op.operands if isinstance(p, TensorProxy))
    return {
        position
        for position, arg in enumerate(trace.args)
        if isinstance(arg, TensorProxy) and (arg.storage in tied or arg.layout.conj or arg.layout.neg)
    }
