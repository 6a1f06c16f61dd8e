"""The inputs of random programs."""

import dataclasses
import math

import torch

SPECIAL_VALUES = [math.nan, math.inf, -math.inf, -0.0, 0.0]
LAYOUTS = ["plain"] * 4 + ["sliced", "expanded", "transposed", "channels last"]
SHARED_LAYOUTS = {
    "the first again": lambda first: first,
    "an alias of the first": lambda first: first.detach(),
    "a row of the first": lambda first: first.detach()[-1:] if first.ndim else first.detach(),
}


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: torch.dtype
    layout: str
    has_special_values: bool
    requires_grad: bool = False

    def make(self, sizes, device):
        tensor = self._laid_out(tuple(sizes.get(n, n) for n in self.shape))
        whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
        tensor = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach().requires_grad_(self.requires_grad)

    def _laid_out(self, shape):
        if self.layout == "sliced":
            return self._values([2 * n + 1 for n in shape])[tuple(slice(1, None, 2) for _ in shape)]
        if self.layout == "expanded":
            return self._values([min(n, 1) if d % 2 else n for d, n in enumerate(shape)]).expand(shape)
        if self.layout == "transposed":
            return self._values(shape[::-1]).permute(tuple(reversed(range(len(shape)))))
        if self.layout == "channels last" and len(shape) == 4:
            return self._values(shape).contiguous(memory_format=torch.channels_last)
        return self._values(shape)

    def _values(self, shape):
        if not self.dtype.is_floating_point:
            low, high = (0, 2) if self.dtype is torch.bool else (-9 * self.dtype.is_signed, 10)
            return torch.randint(low, high, shape).to(self.dtype)
        values = torch.randn(shape) * 2
        if self.has_special_values:
            special = torch.tensor(SPECIAL_VALUES)[torch.randint(len(SPECIAL_VALUES), shape)]
            values = torch.where(torch.rand(shape) < 0.1, special, values)
        return values.to(self.dtype)


def make_inputs(inputs, seed, sizes=None, device="cpu"):
    """`sizes` maps lengths in the inputs' shapes to others."""
    torch.manual_seed(seed)
    made = []
    for spec in inputs:
        share = SHARED_LAYOUTS.get(spec.layout)
        made.append(share(made[0]) if share else spec.make(sizes or {}, device))
    return made
