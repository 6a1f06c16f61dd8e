"""`jit` and `interpret`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from sferic.executors.api import Executor
from sferic.function import JittedFunction
from sferic.interpreter import bytecode
from sferic.interpreter.machine import Machine, room_to_recurse
from sferic.ir.autograd.quantization import ActivationQuantization
from sferic.ir.errors import Abort, UnsupportedError
from sferic.module import JittedModule
from sferic.options import Options, Transform, checked_options

_NOT_GIVEN: Any = object()


def jit(
    fn_or_module: Any = _NOT_GIVEN,
    executors: Iterable[Executor | str] | None = None,
    strict: bool = False,
    dynamic: bool | None = None,
    transforms: Iterable[Transform] = (),
    *,
    functionalize: bool = True,
    activation_memory_budget: float = 1.0,
    quantize_activations: bool | ActivationQuantization = False,
    verify: bool = False,
    agree_on_recomputation: bool | torch.distributed.ProcessGroup = False,
    cuda_graphs: bool = False,
    frozen: bool = False,
    recompile_limit: int | None = None,
) -> Any:
    """Compile a function, a method or an nn.Module. Works as `@jit` and as `@jit(strict=True)` too.

    executors: executors or their names, in order of priority. Torch always comes last.
    strict: raise UnsupportedError for what cannot be traced, instead of running it eagerly.
    dynamic: by default a size or a number is symbolic once it has changed. With True those of the arguments
        are from the start, and with False only those given to `mark_dynamic`.
    transforms: functions from a trace to a trace, applied before gradients are taken.
    functionalize: turn in-place arithmetic on intermediate tensors into plain arithmetic, which can fuse.
    activation_memory_budget: from 0, which saves only inputs for backward, to 1, which is fastest.
    quantize_activations: save large activations for backward in fewer bits.
    verify: compare each kernel with torch on every call, and raise VerificationError if they disagree.
    agree_on_recomputation: have all ranks, or those of a group, save the same activations for backward.
    cuda_graphs: capture each trace's launches on a GPU, and replay them in later calls.
    frozen: for inference. What depends on parameters and buffers alone is computed once, and kept.
    recompile_limit: after this many calls that needed a new trace for one reason, further ones run eagerly.
        By default that is 8, or 64 with `strict=True` or `dynamic=False`.
    """
    options = checked_options(
        executors,
        strict,
        dynamic,
        transforms,
        functionalize,
        activation_memory_budget,
        quantize_activations,
        verify,
        agree_on_recomputation,
        cuda_graphs,
        frozen,
        recompile_limit,
    )
    return (
        functools.partial(_wrap, options=options)
        if fn_or_module is _NOT_GIVEN
        else _wrap(fn_or_module, options)
    )


def _wrap(target: Any, options: Options) -> Any:
    if isinstance(target, (JittedFunction, JittedModule)):
        target = target.__wrapped__
    if isinstance(target, torch.nn.Module):
        return JittedModule(target, options)
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_wrap(target.__func__, options))
    if not callable(target):
        raise TypeError(f"sferic.jit takes a function, a method or an nn.Module, got {type(target).__name__}")
    return JittedFunction(target, options)


def interpret(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs `fn` in Sferic's bytecode interpreter, and traces nothing."""
    if not callable(fn):
        raise TypeError(f"sferic.interpret takes a callable, got {type(fn).__name__}")
    if not bytecode.IS_SUPPORTED:
        raise UnsupportedError("Sferic's interpreter does not know this version of Python")

    @functools.wraps(fn, updated=())
    def interpreted(*args: Any, **kwargs: Any) -> Any:
        with room_to_recurse() as depth_limit:
            try:
                return Machine(depth_limit).call(fn, args, kwargs)
            except Abort as abort:
                raise UnsupportedError(abort.with_hint()) from None

    return interpreted
