"""Run torch code on proxies, outside any jitted call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sferic.ir import subclasses
from sferic.ir.errors import Abort, Crash, UnsupportedError
from sferic.ir.mode import Mode
from sferic.ir.passes.scopes import close_calls
from sferic.ir.proxies import Proxy, SubclassTensorProxy
from sferic.ir.recording.host import Host
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.recording.tensors import is_wrapper, lift
from sferic.ir.symbols import RETURN
from sferic.ir.trace import Trace, proxy_caller
from sferic.ir.tree import leaves, map_leaves


class _Detached(Host):
    def __init__(self) -> None:
        self.recorder = Recorder(self, has_values=False)
        self.arguments: dict[Proxy, None] = {}
        self.output: Any = None

    def is_fresh(self, wrapper: Any) -> bool:
        return any(
            type(inner) is StandIn or is_wrapper(inner)
            for inner in leaves(subclasses.members(wrapper), torch.Tensor)
        )

    def stand_in(self, proxy: Proxy) -> Any:
        tensor = lift(proxy)
        return (
            self.recorder.tensors.add_wrapper(tensor, proxy)
            if isinstance(proxy, SubclassTensorProxy)
            else tensor
        )

    def call(self, fn: Callable[..., Any], args: Any) -> Any:
        made = {proxy for bound in self.recorder.bound_symbols for proxy in bound.results}
        self.arguments.update((proxy, None) for proxy in leaves(args, Proxy) if proxy not in made)
        stand_ins = map_leaves(self.stand_in, args, Proxy)
        try:
            with self.recorder.recording():
                self.output = self.recorder.tensors.proxies(fn(*stand_ins))
        except Abort as abort:
            raise UnsupportedError(abort.with_hint()) from None
        except Crash as crash:
            raise crash.error from None
        return self.output


@contextmanager
def detached_trace() -> Iterator[Trace]:
    """Inside this block, a trace's `python_callable()` may be called on proxies, such as its own `args`.

    What it does is recorded in the trace that this yields, which is complete when the block ends.
    """
    host = _Detached()
    recorded = host.recorder.bound_symbols
    trace = Trace("detached", (), recorded, "Recorded on proxies", Mode.current())
    token = proxy_caller.set(host.call)
    try:
        yield trace
    finally:
        proxy_caller.reset(token)
    trace.args = (*host.arguments, *host.recorder.tensors.inputs)
    trace.names.taken.update(proxy.name for proxy in trace.args)
    trace.bound_symbols = close_calls([*recorded, RETURN.bind(host.output)], trace.args, host.recorder.split)
    trace.name_proxies()


def call_on_proxies(fn: Callable[..., Any], args: Any) -> Any:
    """Inside `detached_trace()`."""
    return proxy_caller.get()(fn, args)
