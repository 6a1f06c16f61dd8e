"""Find the random number generators that an operator may draw from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import TensorProxy
from sferic.ir.runtime.numpy_draws import NumpyGenerator
from sferic.ir.runtime.snapshots import Snapshot
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.tree import leaves


def generators(arguments: Any, devices: Iterable[torch.device]) -> list[torch.Generator]:
    found = [torch.default_generator, *leaves(arguments, (torch.Generator, NumpyGenerator))]
    for device in {*devices, *leaves(arguments, torch.device)}:
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            found.append(torch.cuda.default_generators[index])
    return found


def generators_used(bound_symbols: Iterable[BoundSymbol]) -> list[torch.Generator]:
    found: dict[torch.Generator, None] = {}
    for bound in bound_symbols:
        if bound.effects & (Effect.RANDOM | Effect.OPAQUE):
            devices = [p.device for p in (*bound.operands, *bound.results) if isinstance(p, TensorProxy)]
            found.update(dict.fromkeys(generators((bound.args, bound.kwargs), devices)))
    return list(found)


@contextmanager
def preserved_random_state(op: OpOverload, args: Any, kwargs: Any, devices: Any) -> Iterator[None]:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    snapshot = Snapshot(generators((args, kwargs), devices) if is_random else ())
    try:
        yield
    finally:
        snapshot.restore()
