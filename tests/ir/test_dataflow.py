"""`Trace.graph()` has an edge wherever one line must run before another."""

import random

import networkx
import pytest
import torch
from helpers import assert_same

import sferic


def test_edges_carry_the_values():
    def f(x):
        a, b = x.sin(), x.cos()
        return a * b + a

    (jitted := sferic.jit(f, strict=True))(torch.ones(3))
    trace = sferic.last_traces(jitted)[0]
    graph = trace.graph()
    assert type(graph) is networkx.DiGraph and list(graph) == trace.bound_symbols
    edges = {
        (u.sym.name, v.sym.name, *(p.name for p in values)) for u, v, values in graph.edges(data="values")
    }
    inner = {("sin", "mul", "a"), ("cos", "mul", "b"), ("sin", "add", "a"), ("mul", "add", "t0")}
    assert edges == {*inner, ("add", "return", "t1")}


def busy(x, y):
    before = x.sin() + torch.rand(x.shape[0])
    y[1:].mul_(2)
    made = y * x.shape[0]
    view = made[:2]
    total = made.sum()
    view.zero_()
    return before, x.cos() + torch.rand(x.shape[0]), made, total, made.sum().item() * x


@pytest.mark.parametrize("stage", [0, -1])
def test_any_topological_order_computes_the_same(stage):
    (jitted := sferic.jit(busy, strict=True, dynamic=True))(first := torch.ones(5), first[:])
    trace, choices = sferic.last_traces(jitted)[stage], random.Random(0)
    orders = set()
    for _ in range(30):
        ranks = {bound: (bound.sym.name == "return", choices.random()) for bound in trace.bound_symbols}
        orders.add(order := tuple(networkx.lexicographical_topological_sort(trace.graph(), ranks.get)))
        results = []
        for fn in (trace.derive(order, "Shuffled").python_callable(), busy):
            torch.manual_seed(0)
            x = torch.arange(5.0)
            results.append(fn(x, x))  # the inputs overlap
        assert_same(*results)
    assert len(orders) > 10
