"""A private name that stands as a string would go stale in silence when torch renames it."""

import pytest
import torch

from sferic.ir.private import distributed_private, jagged_private, torch_private
from sferic.ir.recording import updates

FUNCTIONS = torch_private.QUERIES | torch_private.MEMORY_ACCESSORS | torch_private.GRAPH_ACCESSORS
FUNCTIONS |= set(updates.FORMULAS)


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_torch_has_the_function(name):
    assert any(hasattr(owner, name) for owner in (torch, torch.Tensor, torch._C, torch._C._nn))


@pytest.mark.parametrize("name", [jagged_private.PAD_ROWS, jagged_private.JOIN_ROWS])
def test_torch_has_the_operator(name):
    assert hasattr(torch.ops.aten, name)


@pytest.mark.skipif(not distributed_private.IS_AVAILABLE, reason="torch was built without torch.distributed")
def test_torch_has_the_collectives():
    assert hasattr(torch.ops.c10d, distributed_private.ALL_GATHER_INTO_TENSOR)
    assert hasattr(torch.ops.c10d, distributed_private.REDUCE_SCATTER_TENSOR)
    for namespace in distributed_private.FUNCTIONAL_NAMESPACES:
        assert hasattr(getattr(torch.ops, namespace), "all_to_all_single")
