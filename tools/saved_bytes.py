"""Measure what a forward pass keeps for the backward pass."""

import torch


def saved_activation_bytes(forward, inputs):
    """The bytes of the storages that autograd saves, without those of `inputs`; and the result."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = forward()
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return sum(nbytes for address, nbytes in storages.items() if address not in given), result
