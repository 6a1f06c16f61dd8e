"""Run kernels in Triton's interpreter, mended where it differs from compiled code.

This is the only module that uses Triton's private names. The mends last for one launch, so the same
process can also compile kernels.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

_convert_float = interpreter._convert_float


class Libdevice:
    """The interpreter has no libdevice. Torch has each function that kernels use, by nearly the same name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        compute = getattr(torch, "round" if name == "rint" else name)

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


def interpreted(fn: Callable[..., None], programs: int) -> Callable[..., None]:
    kernel = interpreter.InterpretedFunction(fn)

    def launch(*arguments: Any) -> None:
        with (
            mock.patch.object(triton.JITFunction, "__call__", _interpret_call),
            mock.patch.object(interpreter, "_convert_float", _convert_rounding_to_even),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
        ):
            kernel[(programs,)](*(a.detach() if isinstance(a, torch.Tensor) else a for a in arguments))

    return launch
