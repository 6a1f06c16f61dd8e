"""Free every value as soon as the trace is done with it."""

from __future__ import annotations

from sferic.ir.proxies import NumberProxy, TensorProxy
from sferic.ir.symbols import DELETE
from sferic.ir.trace import Trace


def delete_after_last_use(trace: Trace) -> Trace:
    *body, final = trace.bound_symbols
    # The caller holds the inputs, so deleting them would free nothing. Saved activations are handed over.
    held = (p for p in trace.args if not isinstance(p, TensorProxy) or p.storage.is_input)
    needed = {*held, *final.operands}
    reversed_body = [final]
    for bound in reversed(body):
        dying = [p for p in dict.fromkeys((*bound.operands, *bound.results)) if p not in needed]
        dying = [p for p in dying if type(p) is not NumberProxy]
        needed.update(dying)
        reversed_body += [DELETE.bind(*dying), bound] if dying else [bound]
    return trace.derive(reversed(reversed_body), "Made by deleting each value after its last use")
