"""Sferic: a tracing JIT for PyTorch. Eager's behaviour, as one trace you can read."""

from sferic.api import interpret, jit
from sferic.diagnostics.inspection import (
    explain,
    last_backward_traces,
    last_epilogue_traces,
    last_prologue_traces,
    last_traces,
    stats,
)
from sferic.diagnostics.verification import VerificationError
from sferic.executors import FusionExecutor, OperatorExecutor, default_executors, register_executor
from sferic.exporting.api import export
from sferic.exporting.folder import ExportError
from sferic.exporting.loading import load
from sferic.ir import BoundSymbol, Symbol, Trace
from sferic.ir.autograd.quantization import ActivationQuantization
from sferic.ir.errors import BrokenSubclassError, InternalErrorWarning, UnsupportedError
from sferic.ir.passes.memory import peak_memory
from sferic.ir.recording.detached import detached_trace
from sferic.tracing.lookasides.user import register_lookaside
from sferic.tracing.variation import mark_dynamic
from sferic.turns import set_compiling
from sferic.unwrapping import unwrap_subclasses

__all__ = [
    "ActivationQuantization",
    "BoundSymbol",
    "BrokenSubclassError",
    "ExportError",
    "FusionExecutor",
    "InternalErrorWarning",
    "OperatorExecutor",
    "Symbol",
    "Trace",
    "UnsupportedError",
    "VerificationError",
    "default_executors",
    "detached_trace",
    "explain",
    "export",
    "interpret",
    "jit",
    "last_backward_traces",
    "last_epilogue_traces",
    "last_prologue_traces",
    "last_traces",
    "load",
    "mark_dynamic",
    "peak_memory",
    "register_executor",
    "register_lookaside",
    "set_compiling",
    "stats",
    "unwrap_subclasses",
]
