"""Launch a function on a GPU, straight through the launcher of its compiled kernel.

Triton's usual entry binds, specializes and hashes the arguments on every call. Here the arguments are
addresses and numbers, and a launch only looks at which of them 16 divides.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from sferic.executors.triton import compiling, standalone, tuning
from sferic.executors.triton.compiling import Request
from sferic.executors.triton.function import Blocks, Function, Variant

Launch = Callable[..., None]


@functools.cache
def _alignments(count: int) -> Callable[..., tuple[bool, ...]]:
    """Whether 16 divides each of the first arguments, without a loop."""
    names = [f"n{i}" for i in range(count)]
    return eval(f"lambda {', '.join(names)}, *rest: ({''.join(f'not {name} & 15, ' for name in names)})")


class GpuFunction:
    """Called with whether offsets need 64 bits, and then the function's arguments."""

    def __init__(self, function: Function, device: int) -> None:
        driver = triton.runtime.driver.active
        self.function, self._device = function, device
        self._current_device, self._current_stream = driver.get_current_device, driver.get_current_stream
        self._alignments = _alignments(len(function.likely_variant.aligned))
        with standalone.on(device):
            self._target = driver.get_current_target()
        is_tuned = tuning.is_wanted(function)
        self.blocks = tuning.recall(function, device) if is_tuned else function.candidates[0]
        self._loaded: dict[tuple[Blocks, Variant], Launch | OutOfResources] = {}
        self._settled: dict[tuple[bool, tuple[bool, ...], bool], Launch] = {}

    def __call__(self, is_wide: bool, *arguments: Any) -> None:
        if self._current_device() != self._device:
            with standalone.on(self._device):
                return self(is_wide, *arguments)
        key = is_wide, self._alignments(*arguments), torch.are_deterministic_algorithms_enabled()
        launch = self._settled.get(key) or self._choose(*key, arguments)
        launch(*arguments)

    def use(self, blocks: Blocks) -> None:
        self.blocks, self._settled = blocks, {}

    def _choose(
        self, is_wide: bool, aligned: tuple[bool, ...], must_repeat: bool, arguments: Sequence[Any]
    ) -> Launch:
        """What is tuned only writes new tensors, so it may run again and again on a call's arguments."""
        variant = Variant(is_wide, aligned)
        if self.blocks is None and not must_repeat:
            if torch.cuda.is_current_stream_capturing():
                return self._first_that_fits(variant, None)  # nothing can be timed now
            self._tune(variant, arguments)
        launch = self._first_that_fits(variant, None if must_repeat else self.blocks)
        return self._settled.setdefault((is_wide, aligned, must_repeat), launch)

    def _tune(self, variant: Variant, arguments: Sequence[Any]) -> None:
        _load([(self, blocks, variant) for blocks in self.function.candidates])
        loaded = {blocks: self._loaded[blocks, variant] for blocks in self.function.candidates}
        usable = {blocks: launch for blocks, launch in loaded.items() if callable(launch)}
        self.blocks = self.function.candidates[0]
        with contextlib.suppress(torch.OutOfMemoryError):
            if len(usable) > 1:
                left_out = self.function.untimed_programs
                launches = [
                    functools.partial(each, *arguments, left_out=left_out) for each in usable.values()
                ]
                self.blocks = list(usable)[tuning.fastest(launches, self._device)]
                tuning.remember(self.function, self._device, self.blocks)

    def _first_that_fits(self, variant: Variant, preferred: Blocks | None) -> Launch:
        for blocks in (*filter(None, [preferred]), *self.function.blocks_to_try):
            _load([(self, blocks, variant)])
            if callable(found := self._loaded[blocks, variant]):
                return found
        raise RuntimeError(f"no block sizes of `{self.function.schedule}` fit this GPU: {found}")

    def _launcher(self, compiled: Any, blocks: Blocks, variant: Variant) -> Launch:
        with standalone.on(self._device):
            run = compiled.run  # loads the code onto the current device
        grid = self.function.grid(blocks)
        constants = tuple(standalone.constants(blocks, variant.is_wide).values())
        stream, device, no_hooks = self._current_stream, self._device, (None,) * 3

        def launch(*arguments: Any, left_out: int = 0) -> None:
            # Holding `compiled` keeps the code loaded.
            code, metadata, programs = (
                compiled.function,
                compiled.packed_metadata,
                grid(*arguments) - left_out,
            )
            run(programs, 1, 1, stream(device), code, metadata, *no_hooks, *arguments, *constants)

        return launch


def _load(wanted: Sequence[tuple[GpuFunction, Blocks, Variant]]) -> None:
    missing = [each for each in wanted if each[1:] not in each[0]._loaded]
    requests = [
        Request(on_gpu.function, blocks, variant, on_gpu._target) for on_gpu, blocks, variant in missing
    ]
    for (on_gpu, blocks, variant), compiled in zip(missing, compiling.compile_all(requests)):
        try:
            on_gpu._loaded[blocks, variant] = on_gpu._launcher(compiled, blocks, variant)
        except OutOfResources as error:
            on_gpu._loaded[blocks, variant] = error


def prepare(functions: Sequence[GpuFunction]) -> None:
    """Compile at once all that first calls are likely to need, and raise if something cannot run."""
    _load(
        [
            (on_gpu, blocks, on_gpu.function.likely_variant)
            for on_gpu in functions
            for blocks in (on_gpu.function.candidates if on_gpu.blocks is None else [on_gpu.blocks])
        ]
    )
    for on_gpu in functions:
        on_gpu._first_that_fits(on_gpu.function.likely_variant, on_gpu.blocks)
