"""Tests for authors of tensor subclasses."""

from __future__ import annotations

import contextlib
import copy
import io
import unittest
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from sferic.api import jit
from sferic.diagnostics.inspection import stats
from sferic.ir import subclasses


class SubclassTestCase(unittest.TestCase):
    """Subclass this, and set the class attributes below. Tests run on each of DEVICES and DTYPES.

    TENSOR_SUBCLASS: the class under test.
    FACTORY_FN: makes an instance from a float matrix and `kwargs`.
    LINEAR_MIN_SQNR: the least signal-to-noise ratio, in dB, of `F.linear` against the float matrix.
    GRADIENT_MIN_SQNR: the same for its gradients. With None, it is 6 dB less than LINEAR_MIN_SQNR.
    """

    TENSOR_SUBCLASS: ClassVar[Any] = None
    FACTORY_FN: ClassVar[Callable[..., torch.Tensor]]
    kwargs: ClassVar[dict[str, Any]] = {}
    LINEAR_MIN_SQNR: ClassVar[float] = 40.0
    GRADIENT_MIN_SQNR: ClassVar[float | None] = None
    DEVICES: ClassVar[tuple[str, ...]] = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    DTYPES: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.bfloat16, torch.float16)
    SHAPE: ClassVar[tuple[int, int]] = (64, 256)

    __test__ = False  # test runners collect its subclasses, and not this class, wherever it is imported

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__test__ = cls.__dict__.get("__test__", True)

    def setUp(self) -> None:
        if type(self) is SubclassTestCase:
            self.skipTest("only subclasses of SubclassTestCase have something to test")
        if self.TENSOR_SUBCLASS is None or not hasattr(self, "FACTORY_FN"):
            self.fail(f"{type(self).__name__} must set TENSOR_SUBCLASS and FACTORY_FN")
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int, device: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(device, dtype)

    def _convert(self, matrix: torch.Tensor) -> Any:
        return type(self).FACTORY_FN(matrix, **self.kwargs)

    def _samples(self) -> Iterator[tuple[torch.Tensor, Any]]:
        for device in self.DEVICES:
            for dtype in self.DTYPES:
                matrix = self._random(*self.SHAPE, device=device, dtype=dtype)
                yield matrix, self._convert(matrix.clone())

    def _assert_same(self, got: Any, expected: Any, path: str = "the tensor", exact: bool = True) -> None:
        self.assertIs(type(got), type(expected), f"the class of {path}")
        self.assertEqual(
            (got.shape, got.dtype, got.device), (expected.shape, expected.dtype, expected.device), path
        )
        if subclasses.is_plain_class(type(expected)):
            if expected.dtype.itemsize == 1 and expected.is_floating_point():
                got, expected = got.float(), expected.float()
            tolerance: dict[str, Any] = {"rtol": 0, "atol": 0} if exact else {}
            torch.testing.assert_close(
                got, expected, equal_nan=True, msg=lambda text: f"{path}: {text}", **tolerance
            )
            return
        (inner, context), (expected_inner, expected_context) = (
            subclasses.flatten(got),
            subclasses.flatten(expected),
        )
        self.assertEqual(list(inner), list(expected_inner), f"the inner tensors of {path}")
        self.assertEqual(context, expected_context, f"the context of {path}")
        for name in inner:
            self._assert_same(inner[name], expected_inner[name], f"{name} of {path}", exact)

    def _rebuild(self, tensor: Any) -> Any:
        inner, context = subclasses.flatten(tensor)
        return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())

    def test_flatten_round_trip(self) -> None:
        for _, tensor in self._samples():
            subclasses.check_round_trip(tensor)
            self._assert_same(self._rebuild(tensor), tensor)

    def test_flatten_is_repeatable_and_has_no_side_effects(self) -> None:
        for _, tensor in self._samples():
            before = {name: _snapshot(value) for name, value in subclasses.members(tensor).items()}
            names, context = copy.deepcopy(tensor.__tensor_flatten__())
            first, second = self._rebuild(tensor), self._rebuild(tensor)
            self.assertEqual(
                tuple(tensor.__tensor_flatten__()), (names, context), "what a later flatten gives"
            )
            self._assert_same(second, first, "the second copy")
            self.assertEqual(
                list(subclasses.members(tensor)), list(before), "the attributes after flattening"
            )
            for name, value in subclasses.members(tensor).items():
                self.assertTrue(_snapshot(value) == before[name], f"flattening changed the attribute {name}")

    def test_construction_on_each_device_and_dtype(self) -> None:
        for matrix, tensor in self._samples():
            self.assertIsInstance(tensor, self.TENSOR_SUBCLASS)
            self.assertEqual(
                (tensor.shape, tensor.dtype, tensor.device), (matrix.shape, matrix.dtype, matrix.device)
            )

    def test_moving_between_devices(self) -> None:
        # The meta device stands in for a second one, so that this test can fail on a machine without a GPU.
        for _, tensor in self._samples():
            for device in ("meta", *self.DEVICES):
                moved = tensor.to(device)
                self.assertIsInstance(moved, self.TENSOR_SUBCLASS)
                self.assertEqual((moved.shape, moved.dtype), (tensor.shape, tensor.dtype))
                for name, part in {"the tensor": moved, **subclasses.flatten(moved)[0]}.items():
                    self.assertEqual(part.device.type, device, f"the device of {name}")
                if device != "meta":
                    self._assert_same(moved.to(tensor.device), tensor)

    def test_transpose(self) -> None:
        for matrix, tensor in self._samples():
            try:
                transposed = tensor.t()
            except NotImplementedError as error:
                self.skipTest(f"the class says that it has no transpose: {error}")
            self.assertEqual(transposed.shape, matrix.t().shape, "the shape of the transpose")
            x = self._random(4, self.SHAPE[1], device=matrix.device, dtype=matrix.dtype)
            self._assert_same(
                F.linear(x, tensor.t().t()), F.linear(x, tensor), "linear after two transposes", False
            )

    def _assert_sqnr(
        self, got: Any, exact: torch.Tensor, what: str = "linear", least: float | None = None
    ) -> None:
        parts = [got] if subclasses.is_plain_class(type(got)) else subclasses.flatten(got)[0].values()
        for part in (part for part in parts if part.shape == exact.shape):
            sqnr = 20 * torch.log10(exact.norm() / (part.float() - exact).norm()).item()
            least = self.LINEAR_MIN_SQNR if least is None else least
            self.assertGreaterEqual(sqnr, least, f"the SQNR of {what} in {got.dtype}, in dB")
            return
        self.fail(f"{what} is a {type(got).__name__} that holds no tensor of the right shape")

    @contextlib.contextmanager
    def _if_supported(self, feature: str) -> Iterator[None]:
        """Around eager code. A class that raises there misleads nobody."""
        try:
            yield
        except Exception as error:
            self.skipTest(f"the class does not support {feature}: {type(error).__name__}: {error}")

    def test_linear(self) -> None:
        jitted = jit(F.linear, strict=True)
        for matrix, tensor in self._samples():
            x = self._random(4, self.SHAPE[1], device=matrix.device, dtype=matrix.dtype)
            for linear in (F.linear, jitted):
                self._assert_sqnr(linear(x, tensor), F.linear(x.float(), matrix.float()))

    def test_changing_sizes(self) -> None:
        jitted, (rows, columns) = jit(F.linear, strict=True), self.SHAPE
        for device in self.DEVICES:
            for batch, taller, wider in ((4, 1, 1), (5, 1, 1), (6, 2, 2), (7, 3, 3), (200, 4, 2)):
                matrix = self._random(rows * taller, columns * wider, device=device, dtype=self.DTYPES[0])
                x = self._random(batch, columns * wider, device=device, dtype=matrix.dtype)
                with self._if_supported(f"the shape {tuple(matrix.shape)}"):
                    F.linear(x, tensor := self._convert(matrix.clone()))
                what = f"linear on {tuple(x.shape)} and {tuple(matrix.shape)}"
                self._assert_sqnr(jitted(x, tensor), F.linear(x.float(), matrix.float()), what)

    def _check_gradient(self, position: int, name: str) -> None:
        """That of one argument of `F.linear`."""

        def gradient(linear: Any, *args: Any) -> Any:
            leaf = args[position].detach().requires_grad_()
            result = linear(*(leaf if i == position else arg for i, arg in enumerate(args)))
            return torch.autograd.grad((result * weights.to(result.dtype)).sum(), leaf)[0]

        jitted = jit(F.linear, strict=True)
        least = self.LINEAR_MIN_SQNR - 6 if self.GRADIENT_MIN_SQNR is None else self.GRADIENT_MIN_SQNR
        for matrix, tensor in self._samples():
            x, weights = (
                self._random(4, n, device=matrix.device, dtype=matrix.dtype) for n in self.SHAPE[::-1]
            )
            exact = gradient(F.linear, x.float(), matrix.float())
            with self._if_supported(name):
                eager = gradient(F.linear, x, tensor)
            self._assert_sqnr(eager, exact, name, least)
            for _ in range(2):
                got = gradient(jitted, x, tensor)
                self.assertIs(type(got), type(eager), f"the class of {name} under jit")
                self._assert_sqnr(got, exact, f"{name} under jit", least)

    def test_gradient_of_the_input(self) -> None:
        self._check_gradient(0, "the input's gradient")

    def test_gradient_of_the_subclass(self) -> None:
        self._check_gradient(1, "its own gradient")

    def _another(self, matrix: torch.Tensor) -> Any:
        """With other values and another scale."""
        return self._convert(3 * self._random(*matrix.shape, device=matrix.device, dtype=matrix.dtype))

    def _require_copy(self, matrix: torch.Tensor) -> None:
        """A handler that falls back on dequantized operands gives a temporary, and not the target."""
        target, source = self._another(matrix), self._another(matrix)
        with self._if_supported("copy_"), torch.no_grad():
            before = _snapshot(target)
            target.copy_(source)
            if _snapshot(target) == before:
                op, types = torch.ops.aten.copy_.default, (type(target),)
                if target.__torch_dispatch__(op, types, (target, source), {}) is not target:
                    raise NotImplementedError("it writes to a temporary, and leaves the tensor as it was")

    def test_copy(self) -> None:
        def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
            return target.copy_(source)

        jitted = jit(copy_into, strict=True)
        for matrix, tensor in self._samples():
            self._require_copy(matrix)
            for fn in (copy_into, jitted, jitted):
                source = self._another(matrix)
                self.assertIs(fn(tensor, source), tensor)
                self._assert_same(tensor, source, "the target of copy_")

    def _check_loading(self, assign: bool) -> None:
        def layer_with(tensor: torch.Tensor) -> torch.nn.Module:
            layer = torch.nn.Linear(*self.SHAPE[::-1], bias=False, device="meta")
            layer.weight = torch.nn.Parameter(tensor, requires_grad=False)
            return layer

        for matrix, tensor in self._samples():
            if not assign:
                self._require_copy(matrix)
            with self._if_supported("torch.save of a state_dict"):
                layer = layer_with(self._another(matrix))
                torch.save(layer_with(tensor).state_dict(), file := io.BytesIO())
            jitted = jit(layer, strict=True)
            jitted(x := self._random(4, self.SHAPE[1], device=matrix.device, dtype=matrix.dtype))
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            layer.load_state_dict(saved, assign=assign)
            self._assert_same(layer.weight, tensor, "the loaded weight")
            self._assert_sqnr(jitted(x), F.linear(x.float(), matrix.float()), "linear after loading")

    def test_state_dict(self) -> None:
        self._check_loading(assign=False)

    def test_state_dict_by_assignment(self) -> None:
        self._check_loading(assign=True)

    def test_subclass_in_and_out_of_a_jitted_function(self) -> None:
        def detach(tensor: torch.Tensor) -> Any:
            return tensor, tensor.detach()

        jitted = jit(detach, strict=True)
        for _ in range(2):
            for _, tensor in self._samples():
                same, detached = jitted(tensor)
                self.assertIs(same, tensor)
                self._assert_same(detached, tensor.detach())
        self.assertEqual(stats(jitted).hits, stats(jitted).compiles)

    def test_constructor_inside_a_jitted_function(self) -> None:
        cls = self.TENSOR_SUBCLASS
        jitted = jit(lambda inner, *rest: cls.__tensor_unflatten__(inner, *rest), strict=True)
        for _ in range(2):
            for _, tensor in self._samples():
                self._assert_same(jitted(*subclasses.flatten(tensor), tensor.shape, tensor.stride()), tensor)


def _snapshot(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if not subclasses.is_plain_class(type(value)):
        return id(value), {name: _snapshot(part) for name, part in subclasses.members(value).items()}
    return (
        id(value),
        value.shape,
        value.new_empty(value.numel()).copy_(value.detach().flatten()).view(torch.uint8).tolist(),
    )
