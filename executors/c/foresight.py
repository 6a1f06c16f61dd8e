"""Start to build the templates that a trace will want, on an idle core, while the rest of it is traced."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sferic.executors.c import attention, choosing
from sferic.executors.c.attention_launcher import template_for
from sferic.executors.c.compiler import Compiler, CompilerError, find_compiler
from sferic.executors.c.templates import MOST_DOT_ROWS, Template
from sferic.executors.kernels.attention_problem import FORWARD, problem_of
from sferic.executors.kernels.cache import cache_folder
from sferic.ir import BoundSymbol
from sferic.ir.sizes import hint

aten = torch.ops.aten


def _for_product(op: BoundSymbol) -> str | None:
    x, weight = op.args[-2:]
    is_large = hint(x.numel()) * hint(weight.shape[-1]) >= choosing.LEAST_LARGE_WORK
    return _source(x.dtype, "MANY_ROWS") if is_large and hint(x.shape[-2]) > MOST_DOT_ROWS else None


def _for_convolution(op: BoundSymbol) -> str | None:
    x, weight = op.args[:2]
    is_large = hint(op.output.numel()) * math.prod(map(hint, weight.shape[1:])) >= choosing.LEAST_LARGE_WORK
    is_depthwise = hint(weight.shape[1]) == 1 < hint(x.shape[1])
    return _source(x.dtype, "TURNS", "STENCILS" if is_depthwise else "WINDOWS") if is_large else None


def _for_attention(op: BoundSymbol) -> str | None:
    """A closer look at symbolic sizes would add guards."""
    problem = problem_of(op) if all(t.layout.is_static for t in op.operands) else None  # type: ignore[attr-defined]
    return template_for(problem)[0] if problem and attention.is_worth_it(op, problem) else None


@functools.cache
def _source(dtype: torch.dtype, *features: str) -> str | None:
    return Template(dtype, features).source if dtype in (torch.float32, torch.bfloat16) else None


_GUESSES: dict[Any, Callable[[BoundSymbol], str | None]] = {
    aten.mm.default: _for_product,
    aten.addmm.default: _for_product,
    aten.convolution.default: _for_convolution,
    FORWARD: _for_attention,
}


def foresee(op: BoundSymbol) -> None:
    """A wrong guess costs one build, once on a machine."""
    guess = _GUESSES.get(op.sym.fn)
    if guess and op.args[0].device.type == "cpu" and (os.cpu_count() or 1) > 1 and (source := guess(op)):
        with contextlib.suppress(CompilerError, RuntimeError):  # `finish` meets them again, and reports them
            _start(source, find_compiler(), cache_folder("c"))


@functools.cache
def _idle_cores(process: int) -> threading.Semaphore:
    """One core is busy tracing. A forked child counts its own, since its parent's builds never end there."""
    return threading.Semaphore(max(1, (os.cpu_count() or 1) - 1))


@functools.cache
def _start(source: str, compiler: Compiler, folder: Path) -> None:
    def build() -> None:
        with _idle_cores(os.getpid()), contextlib.suppress(CompilerError):
            compiler.load(source, folder)

    threading.Thread(target=build, name="sferic-build").start()
