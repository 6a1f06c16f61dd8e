"""What is particular to a natively run subclass stays in its adapter."""

import pathlib
import re

import pytest
import torch

from sferic.ir.adapters.interface import Adapter
from sferic.ir.adapters.registry import ADAPTERS, adapter_of

ROOT = pathlib.Path(__file__).parents[2]
LISTS = {"ir/adapters/registry.py", "jit/tracing/__init__.py"}  # of adapters, and of lookasides


def files_that_match(pattern):
    sources = [path for folder in ("ir", "jit", "executors") for path in (ROOT / folder).rglob("*.py")]
    return {str(p.relative_to(ROOT)) for p in sources if re.search(pattern, p.read_text(), re.IGNORECASE)}


def test_only_their_own_files_name_jagged_tensors():
    own = {
        "ir/adapters/jagged.py",
        "ir/private/jagged_private.py",
        "jit/tracing/lookasides/pytorch/jagged.py",
    }
    assert files_that_match("jagged") - LISTS == own


def test_only_their_own_files_ask_for_dtensors():
    own = {
        "ir/adapters/dtensor.py",
        "ir/private/distributed_private.py",
        "jit/tracing/lookasides/pytorch/distributed.py",
    }
    assert files_that_match(r"is_dtensor|adapters\.dtensor") - LISTS == own


def test_each_native_class_has_an_adapter_of_its_own():
    dtensor = pytest.importorskip("torch.distributed.tensor").DTensor
    nested = type(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged))
    assert (adapter_of(dtensor), adapter_of(nested)) == ADAPTERS
    for name in ("DTensor", "NestedTensor"):  # a user's class may have the same name
        assert type(adapter_of(type(name, (torch.Tensor,), {}))) is Adapter
