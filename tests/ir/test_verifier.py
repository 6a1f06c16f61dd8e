"""The verifier rejects each way of breaking a trace."""

import pytest
import torch

import sferic
from sferic.ir import InvalidTraceError, TensorProxy, prims, verify
from sferic.ir.symbols import DELETE


def with_output(bound, **changes):
    return bound.replace(output=TensorProxy(bound.output.layout._replace(**changes), bound.output.storage))


BREAKS = {
    "one return": lambda sin, cos, end: [sin, cos],
    "at its end": lambda sin, cos, end: [sin, cos, end, end],
    "not defined": lambda sin, cos, end: [cos, sin, end],
    "again": lambda sin, cos, end: [sin, sin, cos, end],
    "after its deletion": lambda sin, cos, end: [sin, DELETE.bind(sin.output), cos, end],
    "not given": lambda sin, cos, end: [sin, cos.replace(writes=sin.args), end],
    "past its storage": lambda sin, cos, end: [sin, cos, prims.view.bind(sin.output, (3,), (1,), 1), end],
    "subsymbols do not make": lambda sin, cos, end: [with_output(sin), sin, cos, end],
    "should give": lambda sin, cos, end: [sin, cos, with_output(prims.neg.bind(sin.output), shape=(2,)), end],
    "boolean condition": lambda sin, cos, end: [
        *(sin, cos, prims.where.symbol.bind(*sin.args * 3, output=TensorProxy(sin.output.layout)), end)
    ],
}


@pytest.mark.parametrize("complaint", BREAKS)
def test_a_broken_trace_is_rejected_with_the_name_of_its_pass(complaint):
    jitted = sferic.jit(lambda x: x.sin().cos(), ["torch"], strict=True)
    jitted(torch.ones(3))
    trace = sferic.last_traces(jitted)[0]
    verify(trace)
    with pytest.raises(InvalidTraceError, match=f"Made by mistake.*{complaint}"):
        verify(trace.derive(BREAKS[complaint](*trace.bound_symbols), "Made by mistake"))
