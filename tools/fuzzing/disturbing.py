"""Measure how far a right result may be from eager's, by running eager with other roundings.

Products, branches and maxima pass an error on by no factor that could be known beforehand, as those in
reference.py do. A stable algorithm gives the exact result for operands that are a few roundings off, so
disturbing every operand by that much moves eager's result as far as another stable algorithm could.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fuzzing.reference import plain_parts, rounding

# The gradient of a maximum looks for the elements that equal it.
_LEFT_ALONE = ("max", "min", "amax", "amin", "empty", "lift_fresh", "_efficientzerotensor")


class Disturbed(TorchDispatchMode):
    """Moves each new floating-point result, of the forward and of the backward pass."""

    def __init__(self, trial):
        super().__init__()
        self._trial = trial

    def disturb(self, tensor):
        for part in plain_parts(tensor):
            if part.is_cpu and part.is_floating_point() and part.itemsize > 1 and 0 not in part.stride():
                # Seeded by the values, so that a checkpoint computes the same again.
                seed = hash((self._trial, part.nansum().nan_to_num().item()))
                noise = torch.rand(part.shape, generator=torch.Generator().manual_seed(seed)) - 0.5
                part.data.add_(part.detach().nan_to_num(0, 0, 0) * noise * rounding(part.dtype))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func.overloadpacket.__name__ not in _LEFT_ALONE:
            for result in (leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)):
                if not any(_may_share_memory(result, tensor) for tensor in given):
                    self.disturb(result)
        return results


def _may_share_memory(result, operand):
    return result._is_zerotensor() or any(
        torch._C._is_alias_of(a, b) for a in plain_parts(result) for b in plain_parts(operand)
    )
