"""Make a call's results from a graph's memory, so that no later replay can overwrite them.

What the caller sees is copied out. What is saved for backward, or passed on to later lines, is lent as it is,
since copying every activation would cost more than the graph gains. The graph does not replay until it has
all of that back.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir.layout import Layout
from sferic.ir.private import cuda_private, torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import ints
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves

SAVED, PASSED_ON = "saved for backward", "passed on"  # the roles of results that no caller sees
_LEAST_COPIED_ALONE = 2**20  # bytes

_lenders: weakref.WeakValueDictionary[int, Results] = weakref.WeakValueDictionary()  # by storage


def is_lent(tensor: torch.Tensor) -> bool:
    """Such a tensor has the same address after each replay."""
    return torch_private.storage_identity(tensor) in _lenders


def shown_results(output: Any, roles: Sequence[str]) -> Any:
    hidden = {position for position, role in enumerate(roles) if role in (SAVED, PASSED_ON)}
    return [item for position, item in enumerate(output) if position not in hidden] if hidden else output


def copy_each(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    """Small tensors share a launch for each dtype. That would be slower for a large one, or for a few."""
    groups = collections.defaultdict(list)
    for target, source in zip(targets, sources):
        groups[target.dtype if target.nbytes < _LEAST_COPIED_ALONE else None].append((target, source))
    for dtype, pairs in groups.items():
        if dtype is not None and len(pairs) > 2:
            cuda_private.copy_each([target for target, _ in pairs], [source for _, source in pairs])
        else:
            for target, source in pairs:
                target.copy_(source)


class _Origin(NamedTuple):
    """A result is the source at a position, or a view of it whose offset counts from the source's."""

    source: int
    view: Layout | None
    requires_grad: bool

    def follow(self, sources: Sequence[torch.Tensor]) -> torch.Tensor:
        source = sources[self.source]
        if self.view is None:
            return source
        base = source if source.requires_grad == self.requires_grad else source.detach()
        offset = base.storage_offset() + int(self.view.offset)
        return base.as_strided(ints(self.view.shape), ints(self.view.strides), offset)


class _Placeholder:
    def __init__(self, position: int) -> None:
        self.position = position


class Results:
    """The sources of a call's results are its arguments, and then one tensor for each block of memory."""

    def __init__(self, trace: Trace, args: Sequence[Any], output: Any) -> None:
        """`args` and `output` are those of the capture."""
        pairs = [
            pair for pair in zip(leaves(trace.output), leaves(output)) if isinstance(pair[0], TensorProxy)
        ]
        shown = shown_results(output, trace.result_roles)
        seen = set(map(torch_private.storage_identity, leaves(shown, torch.Tensor)))
        self._blocks: list[torch.Tensor] = []
        self._copied: list[int] = []
        self._lent: list[torch.UntypedStorage] = []
        self._origins: list[_Origin] = []
        slots, block_of = {}, {}
        for proxy, tensor in {id(tensor): (proxy, tensor) for proxy, tensor in pairs}.values():
            memory = torch_private.storage_identity(tensor)
            source = _argument_behind(proxy, memory, trace, args)
            if source is None and memory not in block_of:
                block_of[memory] = len(args) + len(self._blocks)
                self._add_block(tensor, is_copied=memory in seen)
            source = block_of[memory] if source is None else source
            origin = [*args, *self._blocks][source]
            view = Layout.of(tensor)._replace(offset=tensor.storage_offset() - origin.storage_offset())
            slots[id(tensor)] = _Placeholder(len(self._origins))
            self._origins.append(_Origin(source, None if tensor is origin else view, tensor.requires_grad))
        self._template = map_leaves(lambda tensor: slots[id(tensor)], output, torch.Tensor)

    def _add_block(self, tensor: torch.Tensor, is_copied: bool) -> None:
        storage = tensor.untyped_storage()
        if is_copied:
            self._copied.append(len(self._blocks))
        else:
            self._lent.append(storage)
            _lenders[torch_private.storage_identity(tensor)] = self
        fills_storage = Layout.of(tensor).is_dense and tensor.nbytes == storage.nbytes()
        self._blocks.append(tensor if is_copied and fills_storage else tensor.new_empty(0).set_(storage))

    def are_on_loan(self) -> bool:
        return not all(map(cuda_private.has_one_tensor, self._lent))

    def make(self, args: Sequence[Any]) -> Any:
        """Call this without grad mode, after a replay."""
        blocks = list(self._blocks)
        for position in self._copied:
            blocks[position] = blocks[position].new_empty_strided(
                blocks[position].shape, blocks[position].stride()
            )
        copy_each((blocks[i] for i in self._copied), (self._blocks[i] for i in self._copied))
        sources = [*args, *blocks]
        tensors = [origin.follow(sources) for origin in self._origins]
        return map_leaves(lambda slot: tensors[slot.position], self._template, _Placeholder)


def _argument_behind(result: TensorProxy, memory: int, trace: Trace, args: Sequence[Any]) -> int | None:
    """The trace decides first, because two arguments may share memory in the captured call alone."""
    sharing = [
        position
        for position, arg in enumerate(args)
        if isinstance(arg, torch.Tensor) and torch_private.storage_identity(arg) == memory
    ]
    return max(
        sharing,
        key=lambda i: (trace.args[i] is result, getattr(trace.args[i], "storage", None) is result.storage),
        default=None,
    )
