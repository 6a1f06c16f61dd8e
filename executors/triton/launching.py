"""Turn a function's source into something to call: compiled for a GPU, or interpreted on the CPU."""

from __future__ import annotations

import hashlib
import linecache
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from sferic.executors.kernels.form import Kernel
from sferic.executors.triton.emitter import LONGEST_BLOCK, Function, next_power_of_two
from sferic.executors.triton.expressions import TYPES

# The interpreter patches triton.language for the whole process while it runs.
_lock = threading.RLock()

# Fused multiply-adds would round differently from eager, and eager does not flush subnormals to zero.
_OPTIONS = {"enable_fp_fusion": False} | ({} if torch.version.hip else {"enable_reflect_ftz": False})


class Blocks(NamedTuple):
    rows: int
    loop: int
    warps: int


def gpu_blocks(function: Function) -> Blocks:
    """About eight elements for each thread, and at least a memory transaction of neighbouring rows."""
    is_long = function.longest_loop > LONGEST_BLOCK
    across = 32 if function.is_column_major and is_long else 1
    loop = 2048 // across if is_long else next_power_of_two(function.longest_loop)
    rows = min(max(across, 1024 // loop), next_power_of_two(function.rows))
    return Blocks(rows, loop, warps=min(16, max(1, rows * loop // 256)))


def interpreter_blocks(function: Function) -> Blocks:
    """The interpreter's time goes by the number of programs, so they are as large as is comfortable."""
    loop = min(next_power_of_two(function.longest_loop), 2**16)
    return Blocks(min(2**18 // loop, next_power_of_two(function.rows)), loop, warps=1)


def _define(function: Function, math_library: Any) -> Callable[..., None]:
    filename = f"<sferic triton {hashlib.sha256(function.source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(function.source), None, function.source.splitlines(True), filename)
    namespace = {"tl": tl, "libdevice": math_library, "__name__": __name__}
    exec(compile(function.source, filename, "exec", dont_inherit=True), namespace)
    return namespace["kernel"]


def start_driver() -> None:
    triton.runtime.driver.active.get_current_target()


def on_gpu(function: Function) -> Callable[..., None]:
    blocks = gpu_blocks(function)
    launch = triton.jit(_define(function, libdevice))[(math.ceil(function.rows / blocks.rows),)]

    def run(*tensors: Any) -> None:
        with _lock:
            launch(*tensors, blocks.rows, blocks.loop, num_warps=blocks.warps, **_OPTIONS)

    return run


def on_cpu(function: Function) -> Callable[..., None]:
    from sferic.executors.triton import interpreting  # needs numpy, which compiled kernels do not

    blocks = interpreter_blocks(function)
    launch = interpreting.interpreted(
        _define(function, interpreting.Libdevice()), math.ceil(function.rows / blocks.rows)
    )

    def run(*tensors: Any) -> None:
        with _lock:
            launch(*tensors, blocks.rows, blocks.loop)

    return run


def compile_for(kernel: Kernel, function: Function, capability: int) -> Any:
    """Compile for a GPU that need not be present, as `on_gpu` would for aligned tensors."""
    blocks = gpu_blocks(function)
    pointers = {name: f"*{TYPES[tensor.dtype][1]}" for tensor, name in kernel.names.items()}
    pointers |= {"error": "*i32"} if kernel.errors else {}
    source = ASTSource(
        triton.jit(_define(function, libdevice)),
        pointers | {"XBLOCK": "constexpr", "RBLOCK": "constexpr"},
        constexprs={"XBLOCK": blocks.rows, "RBLOCK": blocks.loop},
        attrs={(position,): [["tt.divisibility", 16]] for position in range(len(pointers))},
    )
    with _lock:
        target = GPUTarget("cuda", capability, 32)
        return triton.compile(source, target=target, options={"num_warps": blocks.warps, **_OPTIONS})
