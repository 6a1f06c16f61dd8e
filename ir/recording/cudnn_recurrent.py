"""A recurrent layer on a GPU, which is one operator of cuDNN's for all layers and directions.

Torch's own way to that operator looks at the addresses of the weights, to see whether they lie in one buffer.
Stand-ins have none, so a trace fills such a buffer on each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.private import cuda_private
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def is_for_cudnn(name: str, args: Sequence[Any]) -> bool:
    is_on_gpu = all(type(t) is StandIn and t.is_cuda for t in leaves(args, torch.Tensor))
    is_whole_call = name in _MODES and len(args) == 9
    return (
        is_on_gpu
        and is_whole_call
        and torch.backends.cudnn.is_acceptable(args[0])
        and bool(args[0].numel() > 0)
    )


def layers(
    recorder: Recorder,
    name: str,
    x: torch.Tensor,
    state: Any,
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    # Dropout has its state in a global of C++, and autocast's kernel looks at addresses too.
    if (dropout and is_training) or torch.is_autocast_enabled("cuda"):
        recorder.abort(Reason.CUDNN_RECURRENT, name)
    hidden, cell = state if name == "lstm" else (state, None)
    width = int((hidden if cell is None else cell).shape[2])
    projected = 0 if hidden.shape[2] == width else int(hidden.shape[2])
    per_layer = (4 if has_biases else 2) + bool(projected)
    net = _MODES[name], width, projected, depth, is_batch_first
    shapes, dtype, device = [tuple(map(int, weight.shape)) for weight in weights], x.dtype, x.device
    with recorder.unrecorded(), torch.no_grad():
        examples = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        size = cuda_private.flatten_rnn_weights(
            examples, per_layer, shapes[0][1], *net, is_bidirectional
        ).numel()
        offsets = [int(example.storage_offset()) for example in examples]
    buffer = _gathered(weights, offsets, size)
    settings = dropout, is_training, is_bidirectional, (), None
    results = cuda_private.cudnn_rnn(x, weights, per_layer, buffer, hidden, cell, *net, *settings)
    return tuple(results[: 2 if cell is None else 3])


def _gathered(weights: Sequence[torch.Tensor], offsets: Sequence[int], size: int) -> torch.Tensor:
    """The gaps are for biases that the layer lacks."""
    pieces, end = [], 0
    for offset, weight in sorted(zip(offsets, weights), key=lambda pair: pair[0]):
        pieces += [weight.new_zeros(offset - end), weight.detach().flatten()]
        end = offset + weight.numel()
    return torch.cat([piece for piece in (*pieces, weights[0].new_zeros(size - end)) if piece.numel()])
