"""Tell which inputs of a traced call are parameters and buffers that the call leaves as they are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, TensorProxy, with_inner
from sferic.ir.recorded import FrozenState
from sferic.ir.symbols import BoundSymbol
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_STATISTICS = ("running_mean", "running_var")


def frozen_state(tracer: Tracer) -> FrozenState:
    """To be called when the program has returned, and its Python effects are still in place."""
    inputs = tracer.recorder.tensors.inputs
    tables = [_tables(module) for module in tracer.provenance.adopted(torch.nn.Module)]
    # A buffer that the call has replaced is no longer among these.
    members = {id(tensor) for pair in tables for table in pair for tensor in table.values()}
    counters = {id(buffers.get(name)): buffers for _, buffers in tables for name in _STATISTICS}
    state = FrozenState()
    with tracer.recorder.paused():
        written = _written_memory(tracer.recorder.bound_symbols, inputs)
        chosen = {
            proxy: real
            for proxy, real in inputs.items()
            if (id(real) in members or isinstance(real, torch.nn.Parameter))
            and not _is_argument(tracer.source_of(real))
        }
        for holder, real in chosen.items():
            for proxy in with_inner([holder]):
                is_plain = type(proxy) is TensorProxy and proxy.layout.is_static
                if is_plain and torch_private.storage_identity(inputs[proxy]) not in written:
                    state.witnesses.setdefault(proxy, []).extend(_around(proxy, holder))
                    if real.requires_grad:
                        state.tracked[holder] = ".".join(tracer.source_of(real).path)
    state.values = {proxy: inputs[proxy] for proxy in state.witnesses}
    for proxy, witnesses in state.witnesses.items():
        witnesses += _batch_counter(tracer, counters.get(id(inputs[proxy])))
    return state


def _tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    attributes = object.__getattribute__(module, "__dict__")
    return attributes.get("_parameters", {}), attributes.get("_buffers", {})


def _is_argument(source: Source) -> bool:
    """Whether it is found from the call's arguments, and not by way of a module."""
    return source.parameter in ("args", "kwargs") and not _passes_a_module(source)


def _passes_a_module(source: Source) -> bool:
    return any(
        _passes_a_module(operand) if type(operand) is Source else operand in torch_private.MEMBER_TABLES
        for operand in source.operands
        if type(operand) in (Source, str)
    )


def _written_memory(lines: list[BoundSymbol], inputs: dict[Proxy, torch.Tensor]) -> set[int]:
    """By the real storages, since an input may be a view of another."""
    written = {tensor.storage for line in lines for op in (line, *line.operators()) for tensor in op.writes}
    reals = (
        real for proxy, real in inputs.items() if type(proxy) is TensorProxy and proxy.storage in written
    )
    return set(map(torch_private.storage_identity, reals))


def _around(inner: Proxy, holder: Proxy) -> list[Proxy]:
    """The subclasses that hold a tensor. A write to one of them is counted there, and not inside."""
    return [proxy for proxy in with_inner([holder]) if proxy is not inner and inner in with_inner([proxy])]


def _batch_counter(tracer: Tracer, buffers: dict[str, Any] | None) -> list[Proxy]:
    """Torch does not count a batch norm's writes to its statistics, but the module counts its batches."""
    if buffers is None or tracer.provenance.find(buffers) is None:
        return []
    counter = tracer.provenance.read_key(buffers, "num_batches_tracked")
    is_outside = isinstance(counter, torch.Tensor) and tracer.provenance.find(counter) is not None
    return [tracer.recorder.tensors.proxy(counter)] if is_outside else []
