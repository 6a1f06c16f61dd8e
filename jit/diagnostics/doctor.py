"""Find out which executors work on this machine, by running a small function through each."""

from __future__ import annotations

import platform
import sys
import warnings
from collections.abc import Iterator

import torch

from sferic.api import jit
from sferic.diagnostics.inspection import last_traces
from sferic.executors.api import ExecutorUnavailableError
from sferic.executors.claiming import claim
from sferic.executors.kernels.cache import cache_folder
from sferic.executors.registry import default_executors, find_executor, known_names, resolve_executors
from sferic.interpreter import bytecode


def diagnose() -> Iterator[tuple[str, str]]:
    """Each subject, with what was found."""
    known = ", ".join(f"{major}.{minor}" for major, minor in bytecode.SUPPORTED_VERSIONS)
    verdict = (
        "" if bytecode.IS_SUPPORTED else f": everything runs eagerly, since Sferic knows CPython {known}"
    )
    yield "Python", f"{platform.python_version()} on {sys.platform} {platform.machine()}{verdict}"
    yield "PyTorch", f"{torch.__version__}, {torch.get_num_threads()} threads"
    yield "GPU", _gpus()
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        folder = cache_folder("c").parent
    yield "Cache", str(complaints[0].message if complaints else folder)
    if bytecode.IS_SUPPORTED:
        yield from ((name, _try(name)) for name in known_names())


def _gpus() -> str:
    if torch.cuda.is_available():
        return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    is_built = torch.version.cuda or torch.version.hip
    return (
        "none: torch finds no device or no driver"
        if is_built
        else "none: this build of torch is for CPUs only"
    )


def _probe(x: torch.Tensor) -> torch.Tensor:
    return (x.exp() + x).sum(-1)


def _try(name: str) -> str:
    present = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    try:
        devices = [d for d in present if name in _runners([name], d)]
    except ExecutorUnavailableError as error:
        return f"does not work: {error.reason}"
    except Exception as error:
        return f"does not work: {type(error).__name__}: {error}"
    if not devices:
        return "loads, but takes no part of a small sum here, so it was not tried"
    usage = "" if find_executor(name) in default_executors() else ", if it is asked for by name"
    return f"works for {' and '.join(devices)} tensors{usage}"


def _runners(executors: list[str], device: str) -> set[str]:
    """This claims the trace itself, since `jit` would let torch take over from an executor that fails."""
    x = torch.linspace(-1, 1, 64, device=device).view(4, 16)
    jitted = jit(_probe, executors=[], strict=True)
    expected = jitted(x)
    claimed = claim(last_traces(jitted)[0], resolve_executors(executors))
    torch.testing.assert_close(claimed.python_callable()(x), expected)
    return {bound.sym.executor.name for bound in claimed.bound_symbols if bound.sym.executor}
