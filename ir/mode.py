"""The thread-local switches of torch that an operator runs under."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from sferic.ir.private import torch_private

AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


class Mode(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    checkpoint: int = 0  # the number of the activation checkpoint that the operator is in, if any
    is_saved: bool = False  # the program wants its results saved for the backward pass, not computed again

    @classmethod
    def current(cls) -> Mode:
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), current_autocast())

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Its grad mode and its autocast."""
        with torch.set_grad_enabled(self.grad), uncached_autocast(self.autocast):
            yield

    def contexts_from(self, outer: Mode) -> list[str]:
        """The source of the context managers that lead from `outer` to this mode."""
        contexts, grad = [], outer.grad
        if self.inference != outer.inference:
            contexts.append(f"torch.inference_mode({'' if self.inference else False})")
            grad = not self.inference
        if self.grad != grad:
            contexts.append("torch.enable_grad()" if self.grad else "torch.no_grad()")
        before, after = dict(outer.autocast), dict(self.autocast)
        for device in AUTOCAST_DEVICES:
            if before.get(device) != after.get(device):
                setting = f"dtype={after[device]}" if device in after else "enabled=False"
                contexts.append(f'torch.autocast("{device}", {setting})')
        return contexts


@contextmanager
def uncached_autocast(autocast: tuple[tuple[str, torch.dtype], ...]) -> Iterator[None]:
    """Exactly this autocast. Its casts stay out of the cache, where other code would find them."""
    with torch_private.no_autocast(), ExitStack() as switches:
        for device, dtype in autocast:
            switches.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


def under_autocast(
    fn: Callable[..., Any], autocast: tuple[tuple[str, torch.dtype], ...]
) -> Callable[..., Any]:
    return uncached_autocast(autocast)(fn) if autocast else fn


def current_autocast() -> tuple[tuple[str, torch.dtype], ...]:
    if not torch_private.is_any_autocast_enabled():
        return ()
    return tuple((d, torch.get_autocast_dtype(d)) for d in AUTOCAST_DEVICES if torch.is_autocast_enabled(d))
