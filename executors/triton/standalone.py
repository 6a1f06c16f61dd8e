"""Compile a Triton function, and launch one of an export. This is copied there, so it imports no Sferic.

An export may outlive this release of Triton, so `Launch` keeps to the usual way of calling a compiled kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

Blocks = tuple[int, int, int, int]  # rows, columns, warps and stages
Variant = tuple[bool, tuple[bool, ...]]  # whether offsets need 64 bits, and which arguments 16 divides


@contextmanager
def on(device: int) -> Iterator[Any]:
    driver = triton.runtime.driver.active
    before = driver.get_current_device()
    driver.set_current_device(device)
    try:
        yield driver
    finally:
        driver.set_current_device(before)


def constants(blocks: Blocks, is_wide: bool) -> dict[str, Any]:
    """A function's last parameters."""
    rows, columns, _, stages = blocks
    return {"XBLOCK": rows, "RBLOCK": columns, "STAGES": stages, "INDEX": tl.int64 if is_wide else tl.int32}


def compile_variant(
    function: Any,
    signature: dict[str, str],
    blocks: Blocks,
    variant: Variant,
    options: dict[str, Any],
    **target: Any,
) -> Any:
    """Without a `target`, for the current device."""
    (_, _, warps, stages), (is_wide, aligned) = blocks, variant
    values = constants(blocks, is_wide)
    source = ASTSource(
        function,
        signature | dict.fromkeys(values, "constexpr"),
        constexprs=values,
        attrs={(i,): [["tt.divisibility", 16]] for i, is_aligned in enumerate(aligned) if is_aligned},
    )
    return triton.compile(source, options={"num_warps": warps, "num_stages": stages, **options}, **target)


class Launch:
    """Called with whether offsets need 64 bits, and then the function's addresses and numbers.

    `signatures` has one for 32 bits and one for 64. `candidates` are block sizes, of which the first that
    fits the GPU is used. The `likely` variant is compiled at once, so that a failure shows while loading.
    """

    def __init__(
        self,
        function: Any,
        programs: Callable[..., int],
        *,
        signatures: tuple[dict[str, str], dict[str, str]],
        candidates: list[Blocks],
        likely: Variant,
        options: dict[str, Any],
        device: int,
    ) -> None:
        self._function, self._programs, self._signatures = function, programs, signatures
        self._candidates, self._options, self._device = candidates, options, device
        self._integers = len(likely[1])
        with on(device):
            self._compiled = {likely: self._compile(*likely)}

    def _compile(self, is_wide: bool, aligned: tuple[bool, ...]) -> tuple[Any, dict[str, Any]]:
        signature = self._signatures[is_wide]
        for blocks in self._candidates:
            compiled = compile_variant(self._function, signature, blocks, (is_wide, aligned), self._options)
            try:
                compiled[1, 1, 1]  # loads it
            except OutOfResources:
                continue
            return compiled, constants(blocks, is_wide)
        raise RuntimeError(f"{self._function.__name__} needs more shared memory than this GPU has")

    def __call__(self, is_wide: bool, *arguments: Any) -> None:
        variant = is_wide, tuple(number % 16 == 0 for number in arguments[: self._integers])
        with on(self._device):
            if variant not in self._compiled:
                self._compiled[variant] = self._compile(*variant)
            compiled, values = self._compiled[variant]
            programs = self._programs(*arguments, values["XBLOCK"], values["RBLOCK"])
            compiled[programs, 1, 1](*arguments, *values.values())
