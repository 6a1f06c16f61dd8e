"""Tell from the executed traces which parts of Sferic a call really used."""

import re

import sferic
from sferic.executors.kernels.launcher import KernelLauncher
from sferic.executors.toolkit import prims_of
from sferic.ir import prims
from sferic.ir.runtime.opaque_calls import OpaqueCall, TapedCall
from sferic.ir.sizes import is_static
from sferic.runtime.linking import linked


def _kernels(trace):
    return [bound for bound in trace.bound_symbols if isinstance(bound.sym.fn, KernelLauncher)]


def _has_prim(*wanted):
    def holds(trace):
        parts = (part for kernel in _kernels(trace) for part in kernel.subsymbols if part.operators())
        return any(prim.sym.fn in wanted for part in parts for prim in prims_of(part))

    return holds


def _has_chunks(trace):
    return any(bound.sym.name == "end_of_chunk" for bound in trace.bound_symbols)


SIGNS = {
    "C kernels": _kernels,
    "C kernels with symbolic sizes": lambda trace: any(
        not is_static(t.numel()) for kernel in _kernels(trace) for t in (*kernel.operands, *kernel.results)
    ),
    "kernels that write to an input": lambda trace: any(
        tensor.storage.is_input for kernel in _kernels(trace) for tensor in kernel.writes
    ),
    "fused scatters": _has_prim(prims.scatter),
    "fused scans": _has_prim(prims.cumsum, prims.cumprod, prims.logcumsumexp),
    "fused dequantizing products": _has_prim(prims.product),
    "product templates": _has_prim(prims.matmul),
    "products in integers": _has_prim(prims.quantized_product),
    "convolution templates": _has_prim(prims.convolution, prims.stencil, prims.correlation),
    "prepared copies": lambda trace: trace.preparation is not None,
    "repacked codes": lambda trace: "pack_codes(" in str(trace.preparation),
    "attention templates": lambda trace: any(
        "c_attention" in bound.sym.name for bound in trace.bound_symbols
    ),
    "a loop in the trace": lambda trace: any(bound.sym.name == "loop" for bound in trace.bound_symbols),
    "calls left whole": lambda trace: any(b.sym.name.startswith("whole_") for b in trace.bound_symbols),
    "calls that only torch sees into": lambda trace: any(
        isinstance(bound.sym.fn, (OpaqueCall, TapedCall)) for bound in trace.bound_symbols
    ),
    "draws of NumPy's": lambda trace: any(b.sym.name == "kind_of_draw" for b in trace.bound_symbols),
    "a branch in the trace": lambda trace: any(bound.sym.name == "cond" for bound in trace.bound_symbols),
    "nested traces": lambda trace: any(bound.nested_traces for bound in trace.bound_symbols),
    "linked runs": lambda trace: any(b.sym.name == "c_run" for b in (linked(trace) or trace).bound_symbols),
}


class Evidence:
    def __init__(self):
        self.found, self._first_lengths = set(), {}

    def gather(self, compiled, length, ran_backward):
        """After each call."""
        if hasattr(compiled, "uses_kernels"):
            self._note("an export with kernels", compiled.uses_kernels)
        elif compiled.pieces.cuts.breaks and compiled.last is not None:
            self.found.add("compiled pieces around an untraced line")
        elif sferic.stats(compiled).fallbacks:
            self.found.add("an eager call after a handled error, or with an untraced line")
        elif compiled.last is not None:
            self._note("a trace from disk", sferic.stats(compiled).loads)
            self._note("repeated layers", compiled.last.repeated)
            self._note("a call in pieces", len(sferic.last_prologue_traces(compiled)) > 1)
            epilogue = str(compiled.last.epilogue_trace)
            self._note("host work in an epilogue", re.search(r"as_array|tolist|join", epilogue))
            self._note("a list that became an input", "tensor_of(" in compiled.last.guards.prologue.format())
            self._note("growth in place", any(c.entry.lookalikes is not None for c in compiled.compilations))
            self._note("logits in chunks", any(map(_has_chunks, sferic.last_traces(compiled))))
            traces = (
                sferic.last_traces(compiled)[-1:] + sferic.last_backward_traces(compiled)[-1:] * ran_backward
            )
            for trace in traces:
                if trace not in self._first_lengths:
                    self.found |= {name for name in SIGNS.keys() - self.found if SIGNS[name](trace)}
                growth = length / self._first_lengths.setdefault(trace, length)
                self._note("a trace used again at 80 times the length or more", growth >= 80)

    def _note(self, name, holds):
        if holds:
            self.found.add(name)
