"""Lookasides for torch's logging, profiler labels, tensor types, operators' names and default device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.private import torch_private
from sferic.ir.recording.numbers import TraceAgain
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


lookaside(torch_private.log_api_usage)(lambda m, *args: None)

# Operations are fused and moved across the ends of a labelled range, so a trace has no place for it.
lookaside(torch.profiler.record_function.__enter__)(lambda m, label: label)
lookaside(torch.profiler.record_function.__exit__)(lambda m, label, *error: None)


@lookaside(type(torch.FloatTensor).__instancecheck__)
def _is_of_tensor_type(m: Tracer, cls: Any, value: Any) -> bool:
    name = f"{cls.__module__}.{cls.__name__}"
    return kinds.is_tensor(value) and m.call_torch(torch.Tensor.type, (value,), {}) == name


@lookaside(type(torch.ops.aten).__getattr__, with_original=True)
def _find_operator(fn: Any, m: Tracer, namespace: Any, name: str) -> Any:
    """Torch keeps an operator in its namespace from its first use on, and guards have to find it there."""
    if m.provenance.poll(hasattr, (namespace, name), {}):
        raise TraceAgain
    return fn(namespace, name)  # which raises


@lookaside(torch.get_default_device, with_original=True)
def _default_device(fn: Any, m: Tracer) -> Any:
    return fn()  # every trace is guarded by the caller's default device


@lookaside(torch.device.__enter__, torch.device.__exit__, with_original=True)
def _switch_device(fn: Any, m: Tracer, device: torch.device, *error: Any) -> Any:
    """Tracing may stop inside the block, where nothing else would take the device off torch's stack."""
    no_error = (None,) * len(error)
    result = fn(device, *no_error)
    m.journal.record(fn, device, *no_error)
    m.journal.on_undo(*((device.__enter__,) if error else (device.__exit__, None, None, None)))
    return result
