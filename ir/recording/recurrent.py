"""oneDNN's layer of an LSTM, where gradients are needed.

Its backward reads a workspace, which it fills only in grad mode. A forward trace runs without that mode.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten import layouts, probing
from sferic.ir.private import torch_private
from sferic.ir.sizes import fixed, ints
from sferic.ir.symbols import BoundSymbol, Effect, Symbol

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

LAYER = torch.ops.aten.mkldnn_rnn_layer.default
LAYER_BACKWARD = torch.ops.aten.mkldnn_rnn_layer_backward.default


def _layer_with_workspace(*args: Any) -> Any:
    if torch.is_grad_enabled():
        return LAYER(*args)
    with torch.enable_grad(), torch_private.no_autograd():
        return LAYER(*args)


_WITH_WORKSPACE = Symbol("lstm_layer", _layer_with_workspace)


def bind_layer(recorder: Recorder, args: Any) -> BoundSymbol:
    """Only oneDNN knows the workspace's size, so all sizes are fixed."""
    twins, _, _ = layouts.concrete_call(args, {}, fixed)
    with recorder.unrecorded():
        zeros = {
            p: torch.empty_strided(ints(p.shape), ints(p.strides), dtype=p.dtype, device=p.device).zero_()
            for p in probing.tensor_operands(twins, {})
        }
        observation = probing.infer_from_values(LAYER, twins, {}, zeros, _layer_with_workspace)
    output = observation.proxies(probing.tensor_operands(args, {}))
    return _WITH_WORKSPACE.bind(*args, output=output).replace(effects=Effect.RAISES)


def with_own_memory(gradients: tuple[Any, ...], clone: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The backward operator gives one tensor for both biases, which a write to either would show."""
    return (*gradients[:4], clone(gradients[3]), *gradients[5:])
