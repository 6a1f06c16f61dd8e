"""Small programs for the benchmark: one convolution or product, and then the cheap operators after it."""

import torch
import torch.nn.functional as F
from torch import nn


class Program(nn.Module):
    """`epilogue` gets the result of the `first` layer, and then each of `others`: layers and parameters."""

    def __init__(self, first, epilogue, *others):
        super().__init__()
        self.first, self.epilogue, self.others = first, epilogue, nn.ParameterList(others)

    def forward(self, x):
        return self.epilogue(self.first(x), *self.others)


EPILOGUES = {}


def after(shape, make_layers):
    """Adds a program with an input of this shape. `make_layers` gives its first layer, and then the rest."""

    def add(epilogue):
        def build(device, dtype):
            first, *others = make_layers()
            program = Program(first, epilogue, *others).to(device, dtype).eval()
            return program, (torch.randn(shape).to(device, dtype),)

        EPILOGUES[epilogue.__name__] = build
        return epilogue

    return add


def _with_statistics(norm):
    """A new normalization neither shifts nor scales."""
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return norm


@after((32, 3, 64, 64), lambda: [nn.Conv2d(3, 16, 3), torch.randn(16, 1, 1)])
def conv2d_relu_bias(y, bias):
    return y.relu() + bias


@after((8, 8, 64, 64), lambda: [nn.Conv2d(8, 32, 3), _with_statistics(nn.GroupNorm(8, 32))])
def conv2d_group_norm_max_pool(y, norm):
    return F.max_pool2d(norm(y), 2).clamp(0, 1)


@after((8, 64, 28, 28), lambda: [nn.Conv2d(64, 64, 3, padding=1), _with_statistics(nn.BatchNorm2d(64))])
def conv2d_batch_norm_mish_mean(y, norm):
    return F.mish(norm(y)).mean((2, 3))


@after((8, 3, 16, 32, 32), lambda: [nn.Conv3d(3, 16, 3)])
def conv3d_softmax_max_pool(y):
    return F.max_pool3d(y.softmax(1), 2)


@after((4, 8, 12, 24, 24), lambda: [nn.Conv3d(8, 32, 3, padding=1)])
def conv3d_hardswish_logsumexp(y):
    return F.hardswish(y).logsumexp(1, keepdim=True)


@after((8, 16, 2048), lambda: [nn.Conv1d(16, 64, 5, padding=2)])
def conv1d_gelu_avg_pool(y):
    return F.avg_pool1d(F.gelu(y), 4) * 2


@after((8, 16, 32, 32), lambda: [nn.ConvTranspose2d(16, 32, 4, 2, 1), torch.randn(32, 1, 1)])
def transposed_conv2d_bias_tanh(y, bias):
    return (y - bias).tanh()


@after((4, 3, 8, 16, 16), lambda: [nn.ConvTranspose3d(3, 16, 3, 2, 1, output_padding=1)])
def transposed_conv3d_swish_amax(y):
    return (y * y.sigmoid()).amax(1)


@after((16, 32, 512), lambda: [nn.ConvTranspose1d(32, 32, 4, 2, 1)])
def transposed_conv1d_instance_norm(y):
    return F.leaky_relu(F.instance_norm(y), 0.2)


@after((256, 1024), lambda: [nn.Linear(1024, 1024)])
def linear_scale_leaky_relu(y):
    return F.leaky_relu(y * 2, 0.1)


@after((512, 512), lambda: [nn.Linear(512, 1024), _with_statistics(nn.GroupNorm(16, 1024))])
def linear_group_norm_hardtanh(y, norm):
    return F.hardtanh(norm(y), -2, 2)


@after((256, 768), lambda: [nn.Linear(768, 1536), _with_statistics(nn.BatchNorm1d(1536))])
def linear_batch_norm_swish(y, norm):
    return F.silu(norm(y))


@after((512, 512), lambda: [nn.Linear(512, 1000)])
def linear_gelu_log_softmax(y):
    return F.gelu(y).log_softmax(1)


@after((128, 2048), lambda: [nn.Linear(2048, 1024)])
def linear_sigmoid_sum(y):
    return y.sigmoid().sum(1, keepdim=True)


@after((1024, 256), lambda: [nn.Linear(256, 1024)])
def linear_max_pool_mean(y):
    return F.max_pool1d(y.unsqueeze(1), 4).squeeze(1).mean(1) * 0.5


@after((8, 100, 512), lambda: [nn.Linear(512, 512), _with_statistics(nn.LayerNorm(512))])
def linear_residual_layer_norm(y, norm):
    return norm(y + F.mish(y))


@after((1024, 64), lambda: [nn.Linear(64, 1024, bias=False), torch.randn(1024)])
def linear_clamp_logsumexp(y, shift):
    return (y + shift).clamp(-2, 2).logsumexp(1)


@after((16, 4096), lambda: [nn.Linear(4096, 2048)])
def linear_glu_center(y):
    gated = F.glu(y)
    return gated - gated.mean(1, keepdim=True)
