"""All that a trace assumes without a guard: it is in the key, or else the trace is not stored."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import sys
from typing import Any

import torch

from sferic.entry import Entry
from sferic.executors.api import OperatorExecutor
from sferic.interpreter.native import describe
from sferic.interpreter.suspension import Site
from sferic.ir.adapters.registry import adapter_of
from sferic.ir.passes.nesting import all_lines
from sferic.ir.private.torch_private import FUNCTION_MODULES
from sferic.ir.proxies import SubclassTensorProxy, TensorProxy
from sferic.options import Options
from sferic.runtime.stages import is_worth_staging
from sferic.storing.identities import fingerprint, is_own
from sferic.storing.stamps import digest, file_stamp, package_stamp
from sferic.tracing.lookasides.user import REPLACEMENTS

# Taken on import, since the files may be replaced while this process goes on with the code that it has.
_SFERIC = package_stamp(sys.modules[f"sferic{part}"].__path__[0] for part in ("", ".ir", ".executors"))
_TORCH = [file_stamp(sys.modules[name].__file__) for name in ("torch", "torch._C", *sorted(FUNCTION_MODULES))]


def key_for(fn: Any, options: Options) -> str:
    """Entries with one key are told apart by their guards."""
    settings = dataclasses.replace(options, executors=()), [executor.name for executor in options.executors]
    lookasides = [(describe(old), describe(new), _code_of(new)) for old, new in REPLACEMENTS.values()]
    return digest((_name(fn), settings, lookasides, _software(), _processor(options), _switches()))


def _name(fn: Any) -> Any:
    """Only to keep the candidates few."""
    if type(fn) is Site:
        return [(place.code.co_qualname, place.position) for place in fn.places]
    owner, function = getattr(fn, "__self__", fn), getattr(fn, "__func__", fn)
    return describe(function), describe(type(owner))


def _code_of(fn: Any) -> Any:
    return fingerprint(getattr(fn, "__code__", None))


@functools.cache
def _software() -> Any:
    sympy = importlib.util.find_spec("sympy")
    torchs = torch.__version__, torch.version.git_version, _TORCH
    return _SFERIC, sys.version, sys.flags.optimize, torchs, file_stamp(sympy and sympy.origin)


def _processor(options: Options) -> Any:
    """An executor's kernels suit one processor, and torch chooses strides by the other two."""
    stamps = [executor.stamp() for executor in options.executors if hasattr(executor, "stamp")]
    return stamps, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()


def _switches() -> Any:
    backends = torch.backends
    attention = backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()
    deterministic = torch.are_deterministic_algorithms_enabled()
    return backends.mkldnn.enabled, attention, deterministic, is_worth_staging()


def refusal_of_options(options: Options) -> str | None:
    foreign = [executor.name for executor in options.executors if not is_own(type(executor).__module__)]
    foreign += [e.name for e in options.executors if type(e) is OperatorExecutor]
    unguarded = "and no guard would notice a change to what that does"
    refusals = {
        f"it went through a transform, {unguarded}": options.transforms,
        f"it was offered to the executor {next(iter(foreign), '')}, {unguarded}": foreign,
        "verify=True checks the kernels of one process": options.verify,
        "CUDA graphs belong to one process": options.cuda_graphs,
        "the ranks have to agree on it anew": options.agree_on_recomputation is not False,
    }
    return next((reason for reason, holds in refusals.items() if holds), None)


def refusal_of_entry(entry: Entry) -> str | None:
    first, final = entry.unit.traces[0], entry.unit.traces[-1]
    segments = entry.unit.training.plan.segments if entry.unit.training else []
    values = [*first.args, *(result for bound in first.bound_symbols for result in bound.results)]
    claimers = {bound.sym.executor.name for bound in all_lines(final) if bound.sym.executor}
    refusals = {
        "it was made under a torch function mode": entry.guards.has_callers_modes,
        "only traces for the CPU are stored": not claimers <= {"c", "torch"}
        or any(p.device.type not in ("cpu", "meta") for p in values if isinstance(p, TensorProxy)),
        "it has a tensor subclass whose code runs without guards": any(
            adapter_of(p.cls).runs_natively for p in values if isinstance(p, SubclassTensorProxy)
        ),
        "it calls a custom backward that could not be traced": any(s.is_opaque for s in segments),
    }
    return next((reason for reason, holds in refusals.items() if holds), None)
