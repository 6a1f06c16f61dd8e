"""Compile a function for a GPU, which need not be present."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from sferic.executors.kernels.parallel import results_in_parallel
from sferic.executors.triton import library, standalone
from sferic.executors.triton.function import Blocks, Function, Variant, language_lock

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


def _compile(request: Request) -> Any:
    function, blocks, variant, target = request
    jitted = triton.jit(function.define(library.for_target(target)))
    signature = function.signature(variant.is_wide)
    return standalone.compile_variant(jitted, signature, blocks, variant, OPTIONS, target=target)


def compile_all(requests: Sequence[Request]) -> list[Any]:
    """On all cores: the compiler's passes and the assembler run outside Python."""
    with language_lock:
        return results_in_parallel(_compile, requests, most_threads=8)


def compile_for(function: Function, capability: int, blocks: Blocks | None = None) -> Any:
    """Compile as a launch on aligned tensors of the traced sizes would."""
    target = GPUTarget("cuda", capability, 32)
    return compile_all(
        [Request(function, blocks or function.candidates[0], function.likely_variant, target)]
    )[0]
