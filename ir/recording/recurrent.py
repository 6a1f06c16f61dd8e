"""Recurrent layers on the CPU, where torch loops over the steps in C++. A symbolic length keeps them whole.

Most LSTMs are instead one operator of oneDNN's for each layer and direction. That operator's backward
reads a workspace, which it fills only in grad mode. A trace runs without it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten import layouts, operators, probing
from sferic.ir.control import SIZE, bind_reader
from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import SIZE_LIMITS, current_value, fixed, ints, is_static
from sferic.ir.symbols import Effect, Symbol
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

aten = torch.ops.aten

LAYER, LAYER_BACKWARD = aten.mkldnn_rnn_layer.default, aten.mkldnn_rnn_layer_backward.default
_LSTM_MODE = 2


def formula(recorder: Recorder, name: str, fn: Any, args: Sequence[Any]) -> Any:
    """What stands in for a call of torch's function where that would fix a symbolic length."""
    tensors = leaves(args, torch.Tensor)
    if len(args) != 9 or not all(type(t) is StandIn and t.is_cpu for t in tensors):
        return None
    shape = args[0].sferic_proxy.shape
    if name == "lstm" and not all(map(is_static, shape)) and _goes_to_onednn(args[0], args[1], tensors):
        return lstm
    return None if is_static(shape[bool(args[-1])]) else functools.partial(_whole, recorder, fn)


def _whole(recorder: Recorder, fn: Any, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """The steps come first inside the call, so that the gradient lies in memory as eager's does."""
    *settings, is_batch_first = rest
    x = x.transpose(0, 1).contiguous() if is_batch_first else x
    output, *finals = recorder.whole_calls.call(fn, x, *settings, False)
    return (output.transpose(0, 1) if is_batch_first else output, *finals)


def _goes_to_onednn(x: Any, state: Any, tensors: Sequence[Any]) -> bool:
    is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_float32 = all(t.dtype is torch.float32 for t in tensors) and not torch.is_autocast_enabled("cpu")
    is_projected = state[0].shape != state[1].shape
    return bool(is_usable and is_float32 and not is_projected and x.numel() > 0)


def lstm(
    x: torch.Tensor,
    state: Sequence[torch.Tensor],
    parameters: Sequence[torch.Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    directions, count = 1 + is_bidirectional, 4 if has_biases else 2
    hidden, cell = (part.contiguous() for part in state)
    settings = (
        _LSTM_MODE,
        int(hidden.shape[2]),
        depth,
        has_biases,
        is_bidirectional,
        is_batch_first,
        is_training,
    )
    x, finals = (x.transpose(0, 1) if is_batch_first else x).contiguous(), []
    for layer in range(depth):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            weights = list(parameters[i * count : (i + 1) * count])
            weights += [] if has_biases else [weight.new_zeros(weight.shape) for weight in weights]
            output, *final, _ = LAYER(x, *weights, hidden[i], cell[i], bool(i % directions), [], *settings)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        x = torch.dropout(x, dropout, is_training) if layer + 1 < depth else x
    return (x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*finals)))


def _layer_with_workspace(*args: Any) -> Any:
    if torch.is_grad_enabled():
        return LAYER(*args)
    with torch.enable_grad(), torch_private.no_autograd():
        return LAYER(*args)


_WITH_WORKSPACE = Symbol("lstm_layer", _layer_with_workspace)


def record_layer(recorder: Recorder, args: Any) -> tuple[TensorProxy, ...]:
    """Only oneDNN knows the workspace's size. Where the others are symbolic, it is a variable of its own."""
    twins, _, _ = layouts.concrete_call(
        args, {}, current_value if recorder.host.reads_symbolically else fixed
    )
    with recorder.unrecorded():
        results = layouts.infer(LAYER, args, {}).proxies(probing.tensor_operands(args, {}))[:3]
        zeros = {
            p: torch.empty_strided(ints(p.shape), ints(p.strides), dtype=p.dtype, device=p.device).zero_()
            for p in probing.tensor_operands(twins, {})
        }
        seen = probing.infer_from_values(LAYER, twins, {}, zeros, _layer_with_workspace).output[3].layout
    variable = None if is_static(results[0].numel()) else recorder.numbers.new_measure("n")
    size = seen.numel if variable is None else recorder.numbers.from_data(variable, seen.numel, SIZE_LIMITS)
    workspace = TensorProxy(seen._replace(shape=(size,)))
    bound = _WITH_WORKSPACE.bind(*args, output=(*results, workspace))
    recorder.emit(bound.replace(effects=Effect.RAISES, differentiable=recorder.call_mode is None))
    if variable is not None:
        recorder.add(bind_reader(SIZE, workspace, 0, variable))
    return bound.output


def record_layer_backward(recorder: Recorder, args: Any) -> tuple[TensorProxy, ...]:
    """It is not tried on an example, since it trusts the workspace to fit the other sizes."""
    x, input_weight, hidden_weight, _, _, hidden, cell, *_ = args
    gates = input_weight.shape[:1]
    shapes = (x.shape, input_weight.shape, hidden_weight.shape, gates, gates, hidden.shape, cell.shape)
    *gradients, own = (TensorProxy(Layout.contiguous(s, torch.float32, x.device)) for s in (*shapes, gates))
    recorder.emit(operators.bind_operator(LAYER_BACKWARD, args, {}, tuple(gradients)))
    # The operator gives one tensor for both biases, which a write to either gradient would show.
    recorder.emit(operators.bind_operator(aten.clone.default, (gradients[3],), {}, own))
    return (*gradients[:4], own, *gradients[5:])
