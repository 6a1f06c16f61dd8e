import pytest
import torch
from helpers import ran_by, verify_traces
from torchao import quantization
from torchao.prototype._nf4tensor_api import NF4WeightOnlyConfig
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization.quantize_.common import KernelPreference

import sferic

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8_dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
    "int4_groups": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "int8_dynamic_int4": quantization.Int8DynamicActivationIntxWeightConfig,
    "float8": quantization.Float8WeightOnlyConfig,
    "nf4": NF4WeightOnlyConfig,
    "mxfp8": lambda: MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED),
    "mxfp4": lambda: MXDynamicActivationMXWeightConfig(
        activation_dtype=torch.float4_e2m1fn_x2,
        weight_dtype=torch.float4_e2m1fn_x2,
        kernel_preference=KernelPreference.EMULATED,
    ),
}


def quantized_model(name, dtype):
    layers = torch.nn.Linear(256, 128), torch.nn.GELU(), torch.nn.Linear(128, 128, bias=False)
    model = torch.nn.Sequential(*layers).to(dtype).eval()
    quantization.quantize_(model, CONFIGS[name]())
    assert hasattr(model[0].weight, "__tensor_flatten__")
    return model


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name", CONFIGS)
def test_matches_eager(name, tokens, context):
    dtype = torch.bfloat16 if name.startswith("mx") else torch.float32
    model = quantized_model(name, dtype)
    jitted = sferic.jit(model, strict=True)
    for _ in range(3):
        x = torch.randn(1, tokens, 256, dtype=dtype)
        with context():
            got, expected = jitted(x), model(x)
        assert got.requires_grad == expected.requires_grad
        # Where activations are quantized, a last bit can move one of them to the next code.
        is_coarse = "dynamic" in name or dtype is torch.bfloat16
        assert (got - expected).norm() <= (1e-2 if is_coarse else 1e-5) * expected.norm()
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == 1
    assert ran_by(jitted, "c")


@pytest.mark.parametrize("name", ["int8", "int4_groups", "float8"])
def test_unwrapped_model_exports(name):
    model, x = quantized_model(name, torch.float32), torch.randn(3, 256)
    expected, weight = model(x), model[0].weight
    assert sferic.unwrap_subclasses(model) is model
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    assert weight.qdata.data_ptr() in [parameter.data_ptr() for parameter in model.parameters()]
    assert type(model[0].weight) is type(weight)
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)
    torch.testing.assert_close(sferic.jit(model, strict=True)(x), expected)
