"""Calls made from the samples of PyTorch's operator database: as they are, in place, or with `out=`."""

import contextlib
import copy
import functools
import random
from typing import NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

OPERATORS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in database.op_db}
GRADIENTS = ("gradients", "infinite-gradients")  # in the second, the first element of each seed is infinite

# The database wraps random operators in a function that seeds the generator. Here the caller does that.
UNSEEDED = database, "wrapper_set_seed", lambda fn, *args, **kwargs: fn(*args, **kwargs)


class Arguments(NamedTuple):
    args: tuple
    kwargs: dict

    def tensors(self):
        return [leaf for leaf in pytree.tree_leaves(tuple(self)) if isinstance(leaf, torch.Tensor)]

    def mapped(self, fn):
        made = {id(tensor): fn(tensor) for tensor in self.tensors()}
        return Arguments(*pytree.tree_map_only(torch.Tensor, lambda t: made[id(t)], tuple(self)))

    def copied(self):
        """With the same strides and shared memory, since a call may write to its arguments."""
        shared = {}

        def duplicate(tensor):
            is_simple = tensor.layout is torch.strided and not tensor.is_conj()
            data = copy.deepcopy(tensor.detach(), shared) if is_simple else tensor.detach().clone()
            return data.requires_grad_(tensor.requires_grad)

        return self.mapped(duplicate)

    def resized(self, resize):
        """Each dimension longer than 1 gets another length, and repeats its elements in their order."""

        def stretch(tensor):
            data = tensor.detach()
            for dim, length in enumerate(tensor.shape if tensor.layout is torch.strided else ()):
                if length > 1:
                    picks = torch.arange(resize(length), device=data.device)
                    data = data.index_select(dim, picks * length // max(1, resize(length)))
            return data.requires_grad_(tensor.requires_grad)

        return self.mapped(stretch)

    def __str__(self):
        def describe(t):
            return f"{t.dtype}{list(t.shape)}{t.stride() if t.layout is torch.strided else t.layout}"

        return str(pytree.tree_map_only(torch.Tensor, describe, tuple(self)))


def function(op, dtype, variant, device="cpu"):
    """What to call, or None if the operator has no such variant in the dtype."""
    dtypes = op.supported_backward_dtypes(device) if variant in GRADIENTS else op.supported_dtypes(device)
    has_variant = op.supports_autograd if variant in GRADIENTS else variant != "out" or op.supports_out
    if dtype not in dtypes or not has_variant:
        return None
    return op.inplace_variant if variant == "in-place" else op.op


def samples(op, dtype, variant, count, device="cpu"):
    torch.manual_seed(0)
    drawn = list(op.sample_inputs(device, dtype, variant in GRADIENTS))
    if variant == "in-place":
        drawn = [sample for sample in drawn if not sample.broadcasts_input]
    chosen = random.Random(0).sample(drawn, min(count, len(drawn)))
    return [Arguments((sample.input, *sample.args), sample.kwargs) for sample in chosen]


def other_sizes(arguments):
    """Only growing keeps integer operands in range, and some kernels trust them to be."""
    longer = [arguments.resized(lambda n: n + 2), arguments.resized(lambda n: 2 * n + 1)]
    if not all(tensor.is_floating_point() for tensor in arguments.tensors()):
        return longer
    return [*longer, arguments.resized(lambda n: 1), arguments.resized(lambda n: 0)]


def five_sizes(fn, arguments):
    """Calls that eager accepts, in which all lengths grow, or else all of one value. There may be none."""
    if arguments.kwargs.get("unsafe"):  # then the kernel trusts lengths that no longer fit
        return []
    tensors = [tensor for tensor in arguments.tensors() if tensor.layout is torch.strided]
    lengths = list(dict.fromkeys(n for tensor in tensors for n in tensor.shape if n > 1))
    for growing in [lengths, *([n] for n in lengths)] if lengths else ():
        calls = [arguments.resized(functools.partial(_grown, growing, extra)) for extra in (0, 1, 3, 6, 11)]
        with contextlib.suppress(Exception):
            for call in map(Arguments.copied, calls):
                fn(*call.args, **call.kwargs)
            return calls
    return []


def _grown(growing, extra, length):
    return length + extra * (length in growing)


def with_out(fn, arguments):
    """The arguments with an `out=` that has the right shape, and holds other values than the result."""
    scratch = arguments.copied()
    result = fn(*scratch.args, **scratch.kwargs)
    out = torch.ones_like(result) if isinstance(result, torch.Tensor) else tuple(map(torch.ones_like, result))
    return Arguments(arguments.args, {**arguments.kwargs, "out": out})
