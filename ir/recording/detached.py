"""Run torch code on proxies, outside any jitted call."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sferic.ir.errors import Abort, UnsupportedError
from sferic.ir.mode import Mode
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.trace import RETURN, Trace
from sferic.ir.tree import map_leaves


class _NoProgram:
    """The recorder's host when there is no interpreter."""

    def __init__(self) -> None:
        self.recorder = Recorder(self, has_values=False)
        self.output: Any = None

    def location(self) -> None:
        return None

    def declare_input(self, tensor: torch.Tensor, proxy: TensorProxy) -> None:
        pass

    def depend_on(self, tensor: torch.Tensor, attribute: str) -> None:
        pass

    def operator_may_raise(self) -> None:
        pass


_active: contextvars.ContextVar[_NoProgram | None] = contextvars.ContextVar("detached", default=None)


@contextmanager
def detached_trace() -> Iterator[Trace]:
    """Inside this block, a trace's `python_callable()` may be called on proxies, such as its own `args`.

    What it does is recorded in the trace that this yields, which is complete when the block ends.
    """
    host = _NoProgram()
    trace = Trace("detached", (), host.recorder.bound_symbols, "Recorded on proxies", Mode.current())
    token = _active.set(host)
    try:
        yield trace
    finally:
        _active.reset(token)
    defined = {proxy for bound in trace.bound_symbols for proxy in bound.results}
    used = dict.fromkeys(proxy for bound in trace.bound_symbols for proxy in bound.operands)
    trace.args = tuple(proxy for proxy in used if proxy not in defined)
    trace.names.taken.update(proxy.name for proxy in trace.args)
    trace.bound_symbols.append(RETURN.bind(host.output))
    trace.name_proxies()


def call_on_proxies(fn: Callable[..., Any], args: Any) -> Any:
    host = _active.get()
    if host is None:
        raise TypeError("a trace runs on proxies only inside `with sferic.detached_trace():`")
    stand_ins = map_leaves(stand_in_for, args, Proxy)
    try:
        with host.recorder.recording():
            host.output = map_leaves(host.recorder.proxy, fn(*stand_ins), torch.Tensor)
    except Abort as abort:
        raise UnsupportedError(str(abort)) from None
    return host.output
