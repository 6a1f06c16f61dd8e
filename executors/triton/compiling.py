"""Compile a function for a GPU, which need not be present."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sferic.executors.kernels.parallel import in_parallel
from sferic.executors.triton import library
from sferic.executors.triton.function import CONSTANTS, Blocks, Function, Variant, language_lock

OPTIONS = {
    "enable_fp_fusion": False,  # fused multiply-adds would round differently from eager
    "enable_reflect_ftz": False,  # eager keeps subnormals
    "debug": True,  # keeps the assertions on indices
    "sanitize_overflow": False,  # which `debug` would also turn on
}


class Request(NamedTuple):
    function: Function
    blocks: Blocks
    variant: Variant
    target: GPUTarget


def constants(blocks: Blocks, variant: Variant) -> tuple[Any, ...]:
    """The values of CONSTANTS."""
    return blocks.rows, blocks.columns, blocks.stages, tl.int64 if variant.is_wide else tl.int32


def _compile(request: Request) -> Any:
    function, blocks, variant, target = request
    source = ASTSource(
        triton.jit(function.define(library.for_target(target))),
        function.signature(variant.is_wide) | dict.fromkeys(CONSTANTS, "constexpr"),
        constexprs=dict(zip(CONSTANTS, constants(blocks, variant))),
        attrs={(i,): [["tt.divisibility", 16]] for i, is_aligned in enumerate(variant.aligned) if is_aligned},
    )
    options = {"num_warps": blocks.warps, "num_stages": blocks.stages, **OPTIONS}
    return triton.compile(source, target=target, options=options)


def compile_all(requests: Sequence[Request]) -> list[Any]:
    """On all cores: the compiler's passes and the assembler run outside Python."""
    with language_lock:
        attempts = zip(requests, in_parallel(_compile, requests, most_threads=8))
        # The parser of some releases of Python fails now and then if two threads use it at once.
        return [_compile(request) if done.exception() else done.result() for request, done in attempts]


def compile_for(function: Function, capability: int, blocks: Blocks | None = None) -> Any:
    """Compile as a launch on aligned tensors of the traced sizes would."""
    target = GPUTarget("cuda", capability, 32)
    return compile_all(
        [Request(function, blocks or function.candidates[0], function.likely_variant, target)]
    )[0]
