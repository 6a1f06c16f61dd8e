"""What it takes to ask torch's meta and fake kernels for sizes, and to try a call while tracing."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_C: Any = torch._C


def python_meta_kernels() -> AbstractContextManager[Any]:
    """In this block operators prefer their meta kernels in Python, since many in C++ need plain sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def fake_kernel(op: Any, new_size: Callable[..., int]) -> Callable[..., Any] | None:
    """What `register_fake` was given for the operator, with `new_size` for each size from data."""
    from torch._library import fake_impl, simple_registry

    kernel = simple_registry.singleton.find(op.name()).fake_impl.kernel
    context = types.SimpleNamespace(new_dynamic_size=new_size, create_unbacked_symint=new_size)
    return kernel and fake_impl.set_ctx_getter(lambda: context)(kernel.func)


@contextmanager
def own_autograd() -> Iterator[None]:
    """Autograd records the block, even if the caller has no grad mode or runs below autograd."""
    with (
        torch.inference_mode(False),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False),
    ):
        yield


@contextmanager
def only_mode(mode: Any) -> Iterator[None]:
    """The dispatch mode sees the block's operators, even where modes are off, and no other mode does."""
    from torch.utils._python_dispatch import _disable_current_modes

    with (
        _disable_current_modes(),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Python, False),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.PythonTLSSnapshot, False),
        mode,
    ):
        yield
