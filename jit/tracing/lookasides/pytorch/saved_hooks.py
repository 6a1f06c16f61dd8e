"""`saved_tensors_hooks` inside the call. The forward trace has what `pack` does, and backward `unpack`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.autograd.min_cut import ask_to_save
from sferic.ir.errors import Abort
from sferic.ir.private import autograd_private
from sferic.ir.proxies import TensorProxy, with_inner
from sferic.ir.reasons import Reason
from sferic.ir.sizes import are_same
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves
from sferic.tracing.ambient import Tracker
from sferic.tracing.second_runs import SecondRuns

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_COPIES = ("_to_copy", "clone", "copy_", "empty", "empty_like", "empty_strided")
_KEEP_ORDER = ("_to_copy", "clone", "detach", "alias", "view")  # of the elements


class SavedHooks(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.depth = 0
        m.journal.on_undo(self._leave_all)

    def enter(self, pack: Any, unpack: Any) -> None:
        if self.m.levels or self.m.recorder.functorch.sees(()):
            raise Abort(Reason.USES_GRAPH, "saved_tensors_hooks")
        self.m.ambient.tracker(SecondRuns).risked_by_call("`saved_tensors_hooks`")
        autograd_private.push_saved_tensor_hooks(
            functools.partial(self._pack, pack), functools.partial(self._unpack, unpack)
        )
        autograd_private.mute_saved_tensor_hooks(False)
        self.depth += 1

    def leave(self) -> None:
        if not self.depth:
            raise Abort(Reason.MODE_LEFT_OPEN)
        autograd_private.pop_saved_tensor_hooks()
        self.depth -= 1
        autograd_private.mute_saved_tensor_hooks(not self.depth)  # the caller's must not see stand-ins

    def _leave_all(self) -> None:
        for _ in range(self.depth):
            autograd_private.pop_saved_tensor_hooks()

    def finish(self) -> None:
        if self.depth:
            raise Abort(Reason.MODE_LEFT_OPEN)

    def _pack(self, hook: Any, tensor: torch.Tensor) -> Any:
        packed, operators = self._run(hook, tensor)
        for op in operators:
            ask_to_save(op)
        return packed, self.m.recorder.proxy(tensor), operators

    def _unpack(self, hook: Any, saved: tuple[Any, Any, list[BoundSymbol]]) -> Any:
        recorder, (packed, original, packing) = self.m.recorder, saved
        result, unpacking = self._run(hook, packed)
        if isinstance(result, torch.Tensor):
            recorder.keeps_autograd &= _is_copy(recorder.proxy(result), original, [*packing, *unpacking])
        return recorder.tensors.stand_ins(result)

    def _run(self, hook: Any, value: Any) -> tuple[Any, list[BoundSymbol]]:
        """A second run has no hooks, so it stands in only for those that merely copy."""
        recorder = self.m.recorder
        value = recorder.tensors.visible(value) if isinstance(value, torch.Tensor) else value
        kept_autograd, recorder.keeps_autograd = recorder.keeps_autograd, False
        with recorder.seeing_calls(), recorder.collecting() as lines:
            result = self.m.invoke(hook, value)
        operators = [op for line in lines for op in line.operators()]
        recorder.keeps_autograd = kept_autograd and all(map(_keeps_values, operators))
        return result, operators


def _keeps_values(op: BoundSymbol) -> bool:
    dtypes = {tensor.dtype for tensor in leaves((op.operands, op.results), TensorProxy)}
    return op.is_view or (op.sym.name in _COPIES and len(dtypes) == 1)


def _is_copy(result: Any, original: Any, operators: list[BoundSymbol]) -> bool:
    """A hook needs no arithmetic to change values. It may transpose them, or give another tensor."""
    copies = set(with_inner([original]))
    for op in operators:
        if op.sym.name == "copy_" and op.args[1] in copies:
            copies.update((op.args[0], *op.results))
        elif op.sym.name in _KEEP_ORDER and op.args[0] in copies:
            copies.update(op.results)
    plain = [proxy for proxy in with_inner([result]) if type(proxy) is TensorProxy]
    return copies.issuperset(plain) and are_same(result.layout.shape, original.layout.shape)


@lookaside(saved_tensors_hooks.__enter__)
def _enter(m: Tracer, hooks: Any) -> None:
    m.ambient.tracker(SavedHooks).enter(m.attribute(hooks, "pack_hook"), m.attribute(hooks, "unpack_hook"))


lookaside(saved_tensors_hooks.__exit__)(lambda m, hooks, *error: m.ambient.tracker(SavedHooks).leave())
