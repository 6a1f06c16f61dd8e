"""Batch norm in training, with running statistics, in generated kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch import nn

import sferic


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])


def both(layer, **options):
    twin = copy.deepcopy(layer)
    return sferic.jit(twin, executors=["c"], strict=True, **options), twin


def assert_same_step(jitted, twin, model, x, **tolerance):
    grad, outcomes = torch.randn_like(x), []
    for fn, module in ((jitted, twin), (model, model)):
        result = fn(x.requires_grad_())
        gradients = torch.autograd.grad(result, [x, *module.parameters()], grad)
        outcomes.append((result, gradients, list(module.buffers())))
    assert_same(*outcomes, **tolerance)
    verify_traces(jitted)
    for trace in (sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1]):
        assert not [name for name in ran_by(jitted, "torch", trace) if "norm" in name]


@LAYOUTS
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d(5), (7, 5)),
        (nn.BatchNorm1d(5, momentum=None), (3, 5, 9)),
        (nn.BatchNorm2d(40), (3, 40, 16, 10)),
        (nn.BatchNorm2d(6, affine=False, momentum=0.7), (1, 6, 5, 3)),
        (nn.BatchNorm3d(4, eps=0.1), (2, 4, 3, 4, 5)),
        (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (2, 4, 6, 5)),
    ],
)
def test_steps_match_eager(layer, shape, arrange):
    model = nn.Sequential(copy.deepcopy(layer), nn.Tanh())
    jitted, twin = both(model)
    for _ in range(3):
        assert_same_step(jitted, twin, model, arrange(torch.randn(shape) * 2 + 1), rtol=1e-5, atol=2e-5)


@LAYOUTS
def test_symbolic_sizes(arrange):
    model = nn.BatchNorm2d(8)
    jitted, twin = both(model, dynamic=True)
    for shape in [(3, 8, 6, 7), (2, 8, 9, 5), (9, 8, 40, 33)]:
        assert_same_step(jitted, twin, model, arrange(torch.randn(shape)), rtol=1e-4, atol=1e-4)
    assert sferic.stats(jitted).hits


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16])
def test_bfloat16(parameters):
    model = nn.BatchNorm2d(8).to(parameters)
    jitted, twin = both(model)
    x = channels_last(torch.randn(2, 8, 4, 4, dtype=torch.bfloat16))
    assert_same_step(jitted, twin, model, x, rtol=0.02, atol=0.05)


@LAYOUTS
@pytest.mark.parametrize(("center", "spread"), [(1000, 0.1), (0, 1e-6), (5, 0)])
def test_statistics_are_accurate_where_the_mean_dwarfs_the_spread(center, spread, arrange):
    def fn(x, mean, variance):
        F.batch_norm(x, mean, variance, training=True, momentum=1.0)
        return mean, variance

    x = arrange(torch.randn(4, 8, 48, 48) * spread + center)
    mean, variance = sferic.jit(fn, executors=["c"], strict=True)(x, torch.zeros(8), torch.zeros(8))
    exact_variance, exact_mean = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(mean, exact_mean.float(), rtol=1e-6, atol=1e-6 * spread)
    torch.testing.assert_close(variance, exact_variance.float(), rtol=1e-5, atol=0)


def test_the_updates_do_not_upset_a_backward_pass_that_is_still_to_come():
    model, x = nn.BatchNorm2d(4), torch.randn(2, 4, 3, 3)
    jitted, twin = both(model)
    (twin(x).sin() + jitted(x * 2).sin() + jitted(x + 1).sin()).sum().backward()
    (model(x).sin() + model(x * 2).sin() + model(x + 1).sin()).sum().backward()
    assert_same([twin.weight.grad, *twin.buffers()], [model.weight.grad, *model.buffers()])


def test_one_layer_applied_twice_without_gradients():
    layer = nn.BatchNorm2d(4)
    model, x = nn.Sequential(layer, nn.ReLU(), layer), channels_last(torch.randn(2, 4, 6, 6))
    jitted, twin = both(model)
    with torch.no_grad():
        for _ in range(2):
            assert_same((jitted(x), list(twin.buffers())), (model(x), list(model.buffers())))
    assert not [name for name in ran_by(jitted, "torch") if "norm" in name]


def test_threads_share_out_the_pixels_in_channels_last():
    """With a row for each channel, a narrow network would run on one core."""
    jitted, _ = both(nn.BatchNorm2d(16))
    x = channels_last(torch.randn(4, 16, 32, 32)).requires_grad_()
    jitted(x).backward(torch.randn_like(x))
    for trace in (sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1]):
        kernels = [bound.sym.fn.kernel for bound in trace.bound_symbols if hasattr(bound.sym.fn, "kernel")]
        large = [k for k in kernels if any(t.numel() == x.numel() for t in (*k.inputs, *k.outputs))]
        assert len(large) == 2
        assert all(nest.rows > 64 * 16 for kernel in large for nest in kernel.nests)
