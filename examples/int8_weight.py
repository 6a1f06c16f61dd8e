"""A tensor subclass of a few lines, and the fused kernel that Sferic makes of it."""

import torch
import torch.nn.functional as F

import sferic


class Int8Weight(torch.Tensor):
    """Acts as a float matrix, and stores a byte for each element and a scale for each row."""

    def __new__(cls, values, scale):
        return torch.Tensor._make_wrapper_subclass(
            cls, values.shape, strides=values.stride(), dtype=scale.dtype, device=values.device
        )

    def __init__(self, values, scale):
        self.codes, self.scale = values, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Int8Weight(inner["codes"], inner["scale"])

    def __repr__(self):
        return f"Int8Weight({self.codes}, {self.scale})"

    def dequantize(self):
        return self.codes.to(self.dtype) * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        aten, self = torch.ops.aten, args[0]
        if func in (aten.detach.default, aten.t.default, aten.transpose.int):
            return cls(func(self.codes, *args[1:]), func(self.scale, *args[1:]))
        if func is aten.copy_.default and isinstance(self, cls):
            source = args[1] if isinstance(args[1], cls) else quantize(args[1])
            self.codes.copy_(source.codes)
            self.scale.copy_(source.scale)
            return self
        if func is aten._to_copy.default:
            return cls(self.codes.to(kwargs.get("device")), func(self.scale, **kwargs))
        return func(*(arg.dequantize() if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


def quantize(weight):
    scale = weight.abs().amax(dim=1, keepdim=True) / 127
    return Int8Weight((weight / scale).round().clamp(-127, 127).to(torch.int8), scale)


def main():
    x, weight = torch.randn(1, 1024), quantize(torch.randn(2048, 1024))
    layer = sferic.jit(lambda x, weight: F.silu(F.linear(x, weight)), strict=True)
    torch.testing.assert_close(layer(x, weight), F.silu(F.linear(x, weight)), rtol=1e-4, atol=1e-4)
    first, *_, last = sferic.last_traces(layer)
    print(first.format(depth=1), last, sep="\n\n")


if __name__ == "__main__":
    main()
