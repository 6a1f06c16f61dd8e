"""Functions that earlier releases of torch cannot run on symbolic sizes without fixing them."""

from __future__ import annotations

from typing import Any

import torch

from sferic.ir.private import torch_private
from sferic.ir.recording.stand_in import StandIn

_MATMULS = (torch.matmul, torch.Tensor.__matmul__) if torch.__version__ < "2.13" else ()


def call(fn: Any, args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, through the operators that a later release would use."""
    if _MATMULS and not kwargs and _is_symbolic_by_matrix(fn, *args):
        x, weight = args[0], args[1] if fn in _MATMULS else args[1].t()
        product = torch.mm(x.flatten(0, -2), weight)
        return torch_private.unsafe_view(product, (*x.shape[:-1], weight.shape[1]))
    if fn not in _MATMULS or kwargs or not _are_symbolic_batches(*args):
        return fn(*args, **kwargs)
    a, b = args
    product = torch.bmm(a.flatten(0, -3), b.flatten(0, -3))
    return torch_private.unsafe_view(product, (*a.shape[:-1], b.shape[-1]))


def _is_symbolic_by_matrix(fn: Any, x: Any = None, weight: Any = None, *bias: Any) -> bool:
    return (
        (fn in _MATMULS or (fn is torch.nn.functional.linear and all(b is None for b in bias)))
        and type(x) is type(weight) is StandIn
        and x.ndim > weight.ndim == 2
        and any(isinstance(size, torch.SymInt) for size in x.shape)
    )


def _are_symbolic_batches(a: Any, b: Any) -> bool:
    return (
        type(a) is type(b) is StandIn
        and a.ndim == b.ndim > 2
        and any(isinstance(size, torch.SymInt) for size in (*a.shape, *b.shape))
        and all(m == n for m, n in zip(a.shape[:-2], b.shape[:-2]))
    )
