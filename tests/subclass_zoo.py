"""Small tensor subclasses for tests, and a comparison that sees inside them."""

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten


def wrap(cls, like, **changes):
    options = {"strides": like.stride(), "dtype": like.dtype, "device": like.device} | changes
    return torch.Tensor._make_wrapper_subclass(cls, options.pop("size", like.shape), **options)


class ScaleTensorSubclass(torch.Tensor):
    """Stands for `x * scale`."""

    def __new__(cls, x, scale):
        return wrap(cls, x)

    def __init__(self, x, scale):
        self.x, self.scale = x, scale

    def __tensor_flatten__(self):
        return ["x", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, outer_size, outer_stride):
        return cls(inner["x"], inner["scale"])

    @property
    def plain(self):
        return self.x * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or func is aten.clone.default:
            return return_and_correct_aliasing(
                func, args, kwargs, cls(func(args[0].x, *args[1:], **kwargs), args[0].scale)
            )
        if func is aten.add_.Tensor:
            other = args[1].plain if isinstance(args[1], cls) else args[1]
            args[0].x.add_(other / args[0].scale)
            return args[0]
        args, kwargs = pytree.tree_map_only(cls, lambda t: t.plain, (args, kwargs))
        return func(*args, **kwargs)


class PackedInt4(torch.Tensor):
    """Two codes in each byte, from neighbours or from a row's two halves, and a scale for each group."""

    def __new__(cls, packed, scales, interleaved):
        shape = packed.shape[0], 2 * packed.shape[1]
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=scales.dtype, device=packed.device)

    def __init__(self, packed, scales, interleaved):
        self.packed, self.scales, self.interleaved = packed, scales, interleaved

    @classmethod
    def quantize(cls, weight, interleaved, group=32):
        groups = weight.unflatten(1, (-1, group))
        scales = groups.abs().amax(-1, keepdim=True) / 7
        codes = ((groups / scales).round() + 8).to(torch.uint8).flatten(1)
        low, high = (codes[:, ::2], codes[:, 1::2]) if interleaved else codes.chunk(2, dim=1)
        return cls(low | high << 4, scales, interleaved)

    def __tensor_flatten__(self):
        return ["packed", "scales"], self.interleaved

    @classmethod
    def __tensor_unflatten__(cls, inner, context, outer_size, outer_stride):
        return cls(inner["packed"], inner["scales"], context)

    def dequantize(self):
        halves = self.packed & 15, self.packed >> 4
        codes = torch.stack(halves, dim=-1) if self.interleaved else torch.cat(halves, dim=-1)
        groups = codes.reshape(*self.scales.shape[:2], -1).to(self.dtype) - 8
        return (groups * self.scales).reshape(self.shape)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].dequantize(), *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is aten.detach.default:
            return cls(args[0].packed, args[0].scales, args[0].interleaved)
        raise NotImplementedError(func)


def opened(tree):
    """The tree with each subclass replaced by its class, layout, context and inner tensors."""

    def open_one(tensor):
        if not hasattr(tensor, "__tensor_flatten__"):
            return tensor.float() if tensor.dtype.itemsize == 1 and tensor.is_floating_point() else tensor
        names, context = tensor.__tensor_flatten__()
        facts = (
            type(tensor).__qualname__,
            tuple(tensor.shape),
            tensor.dtype,
            tensor.requires_grad,
            repr(context),
        )
        return {"facts": facts, **{name: open_one(getattr(tensor, name)) for name in names}}

    return pytree.tree_map_only(torch.Tensor, open_one, tree)
