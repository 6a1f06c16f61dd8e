"""Lines and regions with one outline are claimed once, and that changes nothing in the result."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by, verify_traces

import sferic
from sferic.executors.kernels.executor import KernelExecutor
from sferic.ir.decompositions import registry


def tower(x, weights, caches):
    for weight, cache in zip(weights, caches):
        x = x + F.linear(F.layer_norm(x, x.shape[-1:]), weight).tanh()
        cache[1] += x.detach().mean(0)
    return x


def arguments(depth, rows, has_gradients=False):
    torch.manual_seed(rows)
    weights = [(torch.randn(16, 16) / 4).requires_grad_(has_gradients) for _ in range(depth)]
    return torch.randn(rows, 16), weights, [torch.zeros(2, 16) for _ in range(depth)]


@pytest.mark.parametrize(("dynamic", "has_gradients"), [(False, True), (True, False)])
def test_the_kernels_are_those_that_each_layer_would_get_by_itself(dynamic, has_gradients, monkeypatch):
    printed = []
    for is_on in (False, True):
        monkeypatch.setattr(KernelExecutor, "_goes_by_outlines", is_on)
        jitted = sferic.jit(tower, strict=True, executors=["c"], dynamic=dynamic)
        for rows in (5, 400 if dynamic else 5):
            outcomes = []
            for run in (jitted, tower):
                y = run(*(args := arguments(3, rows, has_gradients)))
                outcomes.append((y, args, torch.autograd.grad(y.mean(), args[1]) if has_gradients else ()))
            assert_same(*outcomes, atol=1e-4, rtol=1e-4)
        verify_traces(jitted)
        assert len(ran_by(jitted, "c")) >= 6
        finals = [sferic.last_traces(jitted)[-1], *sferic.last_backward_traces(jitted)[-1:]]
        printed.append([trace.format(depth=2) for trace in finals])
    assert printed[0] == printed[1]


def test_more_layers_need_no_more_rules_or_regions(monkeypatch):
    counts = []

    def counting(fn):
        return lambda *args: counts[-1].append(fn) or fn(*args)

    monkeypatch.setattr(KernelExecutor, "fuse", counting(KernelExecutor.fuse))
    monkeypatch.setattr(registry, "_apply_rule", counting(registry._apply_rule))
    for depth in (3, 9):
        counts.append([])
        x, weights, _ = arguments(depth, 5)
        sferic.jit(
            lambda x, weights: [x := F.linear(x.softmax(-1), w).sin() for w in weights], executors=["c"]
        )(x, weights)
    assert len(counts[0]) == len(counts[1]) > 0


def test_regions_that_look_alike_are_told_apart():
    def fn(x, y):
        wirings = [(x, y), (y, x), (x, x), (x[:1], y), (x[1:2], y), (x.double(), y), (x.T, y)]
        results = [torch.sort((a - b).exp() * a)[0] for a, b in wirings]
        results += [torch.sort((x - y).exp() * factor)[0] for factor in (1, 1.0, 0.0, -0.0, 2)]
        kept = (x + 1).sin()
        return results, torch.sort(kept * 2)[0], kept, torch.sort((y + 1).sin() * 2)[0]

    assert ran_by(check(fn, lambda: (torch.randn(4, 4), torch.randn(4, 4)), ["c"]), "c")
