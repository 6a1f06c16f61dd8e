"""Call autograd's nodes while another backward pass is running, as when that pass reaches a new trace.

Under `autograd.grad`, a node gives only the gradients that the running pass has planned for, and so none at
all for stand-ins. A plain backward pass inside it has no such plan.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch.autograd import Function

from sferic.ir.private import autograd_private, torch_private

T = TypeVar("T")


def in_own_pass(work: Callable[[], T]) -> T:
    if torch_private.backward_pass_id() == -1:
        return work()
    outcome, is_enabled = Future[T](), torch.is_grad_enabled()

    def run() -> None:
        with torch_private.no_torch_function():
            torch_private.set_grad_enabled(is_enabled)
        try:
            outcome.set_result(work())
        except BaseException as error:  # which the engine would take for a failure of the outer pass
            outcome.set_exception(error)

    with torch_private.no_torch_function(), torch_private.no_torch_dispatch(), torch.enable_grad():
        seed = torch.empty(0, device="cpu", requires_grad=True)
        root = _Running.apply(seed, run)
    autograd_private.run_backward(root, seed)
    return outcome.result()


class _Running(Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, run: Callable[[], None]) -> torch.Tensor:
        ctx.run = run
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        ctx.run()
        return None, None
