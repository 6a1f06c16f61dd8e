"""Take back what a run has done to its inputs and to random number generators."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from sferic.ir.symbols import BoundSymbol, Effect


class Snapshot:
    """The states of some generators and the contents of some tensors, as they are now."""

    __slots__ = ("contents", "states")

    def __init__(self, generators: Iterable[torch.Generator], tensors: Iterable[torch.Tensor] = ()) -> None:
        self.states: list[tuple[torch.Generator, torch.Tensor]] = []
        self.contents: list[tuple[torch.Tensor, torch.Tensor]] = []
        for generator in generators:
            # While a CUDA graph is captured, a GPU's generator refuses to be read, and nothing is drawn.
            if generator.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
                self.states.append((generator, generator.get_state()))
        for tensor in tensors:
            self.contents.append((tensor, tensor.detach().clone()))

    def restore(self) -> None:
        """Autograd sees nothing of this."""
        for tensor, before in self.contents:
            tensor.data.copy_(before)
        for generator, state in self.states:
            generator.set_state(state)


def may_restart_at(bound: BoundSymbol, catches_operator_errors: bool) -> bool:
    """Whether a call may be taken back at this line, to begin again in another trace or eagerly."""
    raising = Effect.RAISES | Effect.OPAQUE if catches_operator_errors else Effect.NONE
    return bool(bound.effects & (Effect.EXITS | raising))
