"""A compiled version for calls inside vmap, grad or jvp. It is traced as if there were none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sferic.entry import Entry
from sferic.ir.errors import UnsupportedError
from sferic.ir.mode import under_autocast
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.sizes import Symbolic
from sferic.ir.symbols import RETURN
from sferic.ir.tree import leaves, map_leaves
from sferic.runtime.derivatives import Jit
from sferic.runtime.lifting import Flat, Lifted
from sferic.runtime.prepared import Copies
from sferic.runtime.unit import Compiled, RunEagerly
from sferic.tracing.function_modes import without_callers_modes
from sferic.tracing.session import Traced

_VALUES = (Proxy, Symbolic)


class LiftedEntry(Entry):
    """`unit` is the one that has run last, for whoever wants to see its traces."""

    def __init__(self, traced: Traced, jit: Jit) -> None:
        traces = [traced.recorded.computation, *traced.recorded.transformed]
        super().__init__(traced, Compiled(traces, None, False), Copies(), jit)
        trace, loaded = traces[-1], traced.recorded.loaded
        self._jit, self._jitted = jit, dict[Flat, Any]()
        self._output, self._loaded_count = trace.output, len(loaded)
        self._places = {id(proxy): loaded.index(proxy) for proxy in trace.args}
        self._made = {id(v): v for v in leaves(trace.output, _VALUES) if id(v) not in self._places}
        self._writes = any(storage.is_input for storage in trace.written_storages())
        self._finish = traced.epilogue and traced.epilogue.compile().function
        flat = trace.derive([*trace.bound_symbols[:-1], RETURN.bind((*self._made.values(),))], trace.origin)
        self._lifted = Lifted(_in_its_mode(flat.compile().function, trace.mode), self._run_jitted)
        self.run = without_callers_modes()(self._run) if self.guards.has_callers_modes else self._run

    def _run(self, loaded: tuple[Any, ...], log: Any) -> Any:
        values = {key: loaded[place] for key, place in self._places.items()}
        try:
            values |= zip(self._made, self._lifted([*values.values()]))
        except Exception as error:
            pass_on_if_from_signal(error)
            if self._writes or isinstance(error, UnsupportedError):
                raise
            raise RunEagerly(f"an operator raised {type(error).__name__} under torch.func") from error
        output = map_leaves(lambda value: values[id(value)], self._output, _VALUES)
        return self._finish(*output, *loaded[self._loaded_count :]) if self._finish else output

    def _run_jitted(self, fn: Flat, operands: Sequence[Any]) -> Sequence[Any]:
        if fn not in self._jitted:
            self._jitted[fn] = self._jit(fn)
        jitted = self._jitted[fn]
        results = jitted(*operands)
        if jitted.last is not None:
            self.unit = jitted.last.unit
        return results


def _in_its_mode(fn: Callable[..., Any], mode: Any) -> Flat:
    """The backward pass runs it again, and may do so under another autocast."""

    def run(*operands: Any) -> Any:
        with torch_private.no_autocast():
            return under_autocast(fn, mode.autocast)(*operands)

    return run
