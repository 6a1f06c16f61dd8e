"""Run kernels in Triton's interpreter, mended where it differs from compiled code.

This is the only module that uses Triton's private names. The mends last for one launch, so the same
process can also compile kernels.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from sferic.executors.triton import library, standalone
from sferic.executors.triton.function import Blocks, Function, language_lock

_convert_float = interpreter._convert_float
_patch_lang_tensor = interpreter._patch_lang_tensor
_create_dot = interpreter.InterpreterBuilder.create_dot


class Libdevice:
    """The interpreter has no libdevice. Torch has each function that kernels use, by nearly the same name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        compute = getattr(torch, "round" if name == "nearbyint" else name)

        def function(*blocks: Any) -> Any:
            blocks = tl.broadcast(*blocks) if len(blocks) == 2 else blocks
            result = compute(*(torch.from_numpy(np.array(block.handle.data)) for block in blocks))
            return tl.tensor(interpreter.TensorHandle(result.numpy(), blocks[0].handle.dtype), blocks[0].type)

        return function


def _convert_rounding_to_even(values: Any, source: Any, target: Any, rounding: Any) -> Any:
    """The interpreter truncates on the way to bfloat16, and mishandles subnormals on the way back."""
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
    if (source, target) == (tl.bfloat16, tl.float32):
        return values.view(np.uint16).astype(np.uint32) << 16
    return _convert_float(values, source, target, rounding)


def _interpret_call(library_function: Any, *args: Any, **kwargs: Any) -> Any:
    """Functions such as tl.sum are Triton kernels themselves, made for compiling when Triton was imported."""
    patches = interpreter._patch_lang(library_function.fn)
    try:
        return _rewritten(library_function.fn)(*args, **kwargs)
    finally:
        patches.restore()


_rewritten_functions: dict[Any, Any] = {}


def _rewritten(fn: Any) -> Any:
    if fn not in _rewritten_functions:
        _rewritten_functions[fn] = interpreter.InterpretedFunction(fn).rewrite()
    return _rewritten_functions[fn]


def _with_loop_bounds(tensor: Any, scope: Any) -> None:
    """With a recent NumPy, Triton 3.6 cannot loop up to a bound that is not a constant."""
    _patch_lang_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda bound: int(bound.handle.data.item()))


def _dot_in_float32(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    """The interpreter would multiply the bits of bfloat16 as integers."""
    return _create_dot(builder, *(builder.cast_impl(factor, tl.float32) for factor in (a, b)), *rest)


def _along_axis(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """A reduction or a scan by a function of the library's would go element by element."""

    def along(block: Any, axis: int) -> Any:
        result = reduce(block.handle.data, axis)
        kind = tl.block_type(block.dtype, list(result.shape))
        return tl.tensor(interpreter.TensorHandle(result, block.dtype), kind)

    return along


def _scalar(value: Any, kind: str) -> Any:
    dtype = tl.str_to_ty(kind, None)
    held_as = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}.get(kind, np.uint64)
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=held_as), dtype), dtype)


class InterpretedFunction:
    """Called as a GpuFunction is. For a bad index, it calls `fail` with one of the kernel's `errors`."""

    def __init__(self, function: Function, errors: Sequence[Any], fail: Callable[[Any], None]) -> None:
        self._function, self._errors, self._fail = function, errors, fail
        self.use(function.interpreter_blocks)
        self._failures: list[int] = []
        stand_ins = {
            "libdevice": Libdevice(),
            "largest": _along_axis(np.max),
            "smallest": _along_axis(np.min),
            "log_cumsum_exp": _along_axis(np.logaddexp.accumulate),
            "check_index": self._check_index,
        }
        self._kernel = interpreter.InterpretedFunction(function.define(library.PORTABLE | stand_ins))

    def use(self, blocks: Blocks) -> None:
        self._blocks, self._grid = blocks, self._function.grid(blocks)

    def _check_index(self, is_fine: Any, error: int) -> None:
        if not is_fine.handle.data.all():
            self._failures.append(error)

    def __call__(self, is_wide: bool, *arguments: Any, left_out: int = 0) -> None:
        kinds = self._function.signature(is_wide).values()
        with (
            language_lock,
            mock.patch.object(triton.JITFunction, "__call__", _interpret_call),
            mock.patch.object(interpreter, "_convert_float", _convert_rounding_to_even),
            mock.patch.object(interpreter, "_patch_lang_tensor", _with_loop_bounds),
            mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot_in_float32),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
        ):
            self._failures.clear()
            constants = standalone.constants(self._blocks, is_wide).values()
            self._kernel[(self._grid(*arguments) - left_out,)](*map(_scalar, arguments, kinds), *constants)
            for error in self._failures[:1]:
                self._fail(self._errors[error])
