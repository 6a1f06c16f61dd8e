"""An `autograd.grad` inside the call, as a second run makes it: by torch's own engine.

Its recorded lines would not do there. They read what the forward operators have saved, without its history.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.mode import Mode
from sferic.ir.passes.scopes import made_inside
from sferic.ir.proxies import Proxy, TensorProxy, with_inner
from sferic.ir.recording.recorder import Recorder
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, composite
from sferic.ir.tree import leaves


def inner_gradients(outputs: Any, seeds: Any, inputs: Any, create_graph: bool) -> Any:
    return torch.autograd.grad(outputs, inputs, seeds, True, create_graph, allow_unused=True)


_GRADIENTS = Symbol("inner_gradients", inner_gradients)


def note_pass(recorder: Recorder, lines: list[BoundSymbol], arguments: Any, gradients: Any) -> bool:
    """Whether one line can stand for `lines`. `arguments` are those of `inner_gradients`."""
    arguments, gradients = recorder.tensors.proxies((arguments, gradients))
    whole = composite(_GRADIENTS, arguments, {}, None, lines)
    made = made_inside(whole)
    writes = [tensor for line in lines for op in line.operators() for tensor in op.writes]
    own = {
        p.storage for line in lines for op in line.operators() if not op.is_view for p in _tensors(op.results)
    }
    if whole.effects & ~(Effect.RAISES | Effect.RANDOM) or not own.issuperset(t.storage for t in writes):
        return False
    if not lines or not all(gradient is None or type(gradient) is TensorProxy for gradient in gradients):
        return False
    # A gradient may be a seed, or the same as another, and a line defines each of its results once.
    output = tuple(p if p in made and p not in gradients[:i] else Proxy() for i, p in enumerate(gradients))
    line = _GRADIENTS.bind(*arguments, output=output)
    recorder.inner_passes.append((list(lines), line.replace(mode=Mode.current(), location=lines[0].location)))
    return True


def _tensors(proxies: Sequence[Proxy]) -> list[TensorProxy]:
    return leaves(proxies, TensorProxy)


def with_whole_passes(recorder: Recorder, output: Any) -> list[BoundSymbol] | None:
    """The recorded lines, with one for each pass. None if a pass gives more than its gradients."""
    lines, hidden = recorder.bound_symbols, set[Proxy]()
    for parts, whole in recorder.inner_passes:
        if parts[0] not in lines:  # it is inside a custom function
            return None
        start = lines.index(parts[0])
        lines = [*lines[:start], whole, *lines[start + len(parts) :]]
        hidden |= made_inside(whole.replace(subsymbols=tuple(parts))).difference(whole.results)
    used = [p for line in lines for op in (line, *line.operators()) for p in op.operands]
    return lines if hidden.isdisjoint(with_inner([*used, *leaves(output, Proxy)])) else None
