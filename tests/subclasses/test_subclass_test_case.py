import copy
import unittest

import pytest
import torch
import torch.nn.functional as F
from int8_weight import Int8Weight, quantize
from subclass_zoo import PackedInt4, ScaleTensorSubclass
from torch.testing._internal.two_tensor import TwoTensor
from torchao import quantization

import sferic
from sferic.testing import SubclassTestCase


class OnlyQuickTests(SubclassTestCase):
    """The others build many kernels, which the two small classes have covered."""

    __test__ = False
    test_changing_sizes = test_gradient_of_the_input = test_state_dict_by_assignment = None


class TestInt8Weight(SubclassTestCase):
    TENSOR_SUBCLASS, FACTORY_FN, LINEAR_MIN_SQNR = Int8Weight, quantize, 38


class TestTwoTensor(SubclassTestCase):
    TENSOR_SUBCLASS, LINEAR_MIN_SQNR = TwoTensor, 50

    def FACTORY_FN(matrix):
        return TwoTensor(matrix, matrix.clone())


class TestTorchaoFloat8(OnlyQuickTests):
    TENSOR_SUBCLASS, FACTORY_FN, LINEAR_MIN_SQNR = (
        quantization.Float8Tensor,
        quantization.Float8Tensor.from_hp,
        28,
    )


class TestTorchaoInt8(OnlyQuickTests):
    TENSOR_SUBCLASS, FACTORY_FN, LINEAR_MIN_SQNR = (
        quantization.Int8Tensor,
        quantization.Int8Tensor.from_hp,
        38,
    )
    kwargs = {"granularity": quantization.PerRow()}  # noqa: RUF012


class TestTorchaoNF4(OnlyQuickTests):
    TENSOR_SUBCLASS, FACTORY_FN, LINEAR_MIN_SQNR = quantization.NF4Tensor, quantization.to_nf4, 18

    def test_transpose(self):
        with pytest.raises(AssertionError, match="the shape of the transpose"):
            super().test_transpose()  # NF4Tensor's `t` swaps the strides, and keeps the shape


class ForgetsScale(Int8Weight):
    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return ForgetsScale(inner["codes"], torch.ones_like(inner["scale"]))


class CountsFlattens(Int8Weight):
    def __tensor_flatten__(self):
        self.count = getattr(self, "count", 0) + 1
        return super().__tensor_flatten__()

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return CountsFlattens(inner["codes"], inner["scale"])


def mishandling(operator, handler):
    class Broken(Int8Weight):
        @staticmethod
        def __tensor_unflatten__(inner, context, outer_size, outer_stride):
            return Broken(inner["codes"], inner["scale"])

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            return (
                handler(cls, *args)
                if func is operator
                else super().__torch_dispatch__(func, types, args, kwargs)
            )

    return Broken


aten = torch.ops.aten


class CopiesOnlyCodes(mishandling(aten.copy_.default, lambda cls, t, new: (t.codes.copy_(new.codes), t)[1])):
    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return CopiesOnlyCodes(inner["codes"], inner["scale"])


class DoublesGradients(Int8Weight):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result * 2 - result.detach() if func is F.linear else result


class AssumesAWidth(Int8Weight):
    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return AssumesAWidth(inner["codes"], inner["scale"])

    def dequantize(self):
        return super().dequantize() * (self.codes.numel() / (64 * 256))


@pytest.mark.parametrize(
    ("cls", "sqnr", "failing"),
    [
        (ForgetsScale, 38, "test_flatten_round_trip"),
        (ForgetsScale, 38, "test_constructor_inside_a_jitted_function"),
        (CountsFlattens, 38, "test_flatten_is_repeatable_and_has_no_side_effects"),
        (
            mishandling(aten._to_copy.default, lambda cls, t: cls(t.codes, t.scale)),
            38,
            "test_moving_between_devices",
        ),
        (mishandling(aten.t.default, lambda cls, t: cls(t.codes, t.scale)), 38, "test_transpose"),
        (Int8Weight, 60, "test_linear"),
        (mishandling(aten.copy_.default, lambda cls, t, source: t), 38, "test_copy"),
        (CopiesOnlyCodes, 38, "test_copy"),
        (CopiesOnlyCodes, 38, "test_state_dict"),
        (DoublesGradients, 38, "test_gradient_of_the_input"),
        (DoublesGradients, 38, "test_gradient_of_the_subclass"),
        (AssumesAWidth, 38, "test_changing_sizes"),
    ],
)
def test_a_broken_subclass_fails(cls, sqnr, failing):
    class Case(SubclassTestCase):
        TENSOR_SUBCLASS, LINEAR_MIN_SQNR = cls, sqnr

        def FACTORY_FN(matrix):
            quantized = quantize(matrix)
            return cls(quantized.codes, quantized.scale)

    result = unittest.TestResult()
    Case(failing).run(result)
    assert (len(result.failures), result.errors) == (1, [])


def test_a_class_without_a_copy_of_its_own_is_skipped():
    cls = mishandling(aten.copy_.default, lambda cls, t, source: t.dequantize().copy_(source.dequantize()))

    class Case(SubclassTestCase):
        TENSOR_SUBCLASS = cls

        def FACTORY_FN(matrix):
            return cls(quantize(matrix).codes, quantize(matrix).scale)

    Case("test_copy").run(result := unittest.TestResult())
    assert "writes to a temporary" in result.skipped[0][1]


def test_unwrapping_nested_shared_and_buffer_subclasses():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.packed = torch.nn.Parameter(
                PackedInt4.quantize(torch.randn(8, 32), interleaved=True), requires_grad=False
            )
            self.tied = self.packed
            self.register_buffer(
                "nested", ScaleTensorSubclass(quantize(torch.randn(4, 8)), torch.tensor(2.0))
            )

        def forward(self, x):
            return (F.linear(x, self.packed) + F.linear(x, self.tied)) @ self.nested.plain.t()

    model, x = Model(), torch.randn(3, 32)
    expected, codes = model(x), model.nested.x.codes
    sferic.unwrap_subclasses(model)
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    assert codes.data_ptr() in [tensor.data_ptr() for tensor in model.state_dict().values()]
    for runnable in (model, copy.deepcopy(model), torch.export.export(model, (x,)).module()):
        torch.testing.assert_close(runnable(x), expected)
