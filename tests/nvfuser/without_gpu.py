"""Run fusions with the real nvFuser and no GPU.

Each is compiled for an H100, up to the first call of the driver. Its values come from nvFuser's evaluator,
which interprets the definition with torch's operators, and takes only CUDA and meta tensors.
"""

import functools
import re
from unittest import mock

import nvfuser_direct
import torch
from nvfuser_direct import DataType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sferic.executors.nvfuser.executor import NvFuserExecutor, define
from sferic.executors.nvfuser.script import DISABLED_OPTIONS

aten = torch.ops.aten


def compile_for_h100(definition, inputs):
    examples = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x
        for x in inputs
    ]
    try:
        define(definition).execute(examples, device=0, _disable_options=DISABLED_OPTIONS)
    except RuntimeError as error:
        places = set(re.findall(r"FAILED at \S*/(\w+)\.cpp", str(error))) - {"fusion_kernel_runtime"}
        if places != {"driver_api"}:
            raise


class Disguised(torch.Tensor):
    """Data on the CPU that claims to be on the meta device."""

    def __new__(cls, data):
        self = cls._make_wrapper_subclass(cls, data.shape, data.stride(), dtype=data.dtype, device="meta")
        self.data_on_cpu = data
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        raise NotImplementedError("only inside Evaluation")


# The evaluator lacks these operations, or differs from the generated CUDA. Torch's function stands in for
# each: a power with a code for its exponent marks the operand, and the operator that follows is replaced.
UNARY = ("exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "floor", "trunc", "round", "logical_not")
BINARY = (
    "atan2",
    "fmod",
    "maximum",
    "minimum",
    "logical_and",
    "logical_or",
    "bitwise_left_shift",
    "bitwise_right_shift",
)
STAND_INS = {name: getattr(torch, name) for name in (*UNARY, *BINARY)} | {
    "mod": torch.fmod,
    "div": functools.partial(torch.div, rounding_mode="trunc"),
    "prod": lambda x, dims, *keepdim: functools.reduce(torch.prod, sorted(dims, reverse=True), x),
}
CODES = {name: 12345 + i for i, name in enumerate(STAND_INS)}
REAL_OPS = nvfuser_direct.ops


class OpsWithStandIns:
    def __getattr__(self, name):
        return functools.partial(self._stand_in, name) if name in STAND_INS else getattr(REAL_OPS, name)

    def _stand_in(self, name, *args, **kwargs):
        dtype = getattr(REAL_OPS, name)(*args, **kwargs).dtype()
        if name == "div" and dtype in (DataType.Float, DataType.Double):
            return REAL_OPS.div(*args)
        x, *others = args if args[0].is_tensor() else args[::-1]  # only symmetric ones start with a number
        follower = REAL_OPS.sum if name == "prod" else REAL_OPS.add if others else REAL_OPS.neg
        return REAL_OPS.cast(follower(REAL_OPS.pow(x, CODES[name]), *others, **kwargs), dtype)


class Evaluation(TorchDispatchMode):
    """Computes on disguised tensors, and keeps what the validator would compare with the kernel's results."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        stand_in = getattr(args[0], "stand_in", None)
        args, kwargs = tree_map_only(Disguised, lambda x: x.data_on_cpu, (args, kwargs or {}))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if op in (aten.allclose.default, aten.equal.default):
            self.results.append(args[0])
            return True
        if stand_in is not None:
            operands = [
                torch.tensor(x, dtype=args[0].dtype) if isinstance(x, int | float) else x for x in args
            ]
            return Disguised(stand_in(*operands).to(args[0].dtype))
        if op is aten.pow.Tensor_Scalar and args[1] in CODES.values():
            marked = Disguised(args[0])
            marked.stand_in = next(STAND_INS[name] for name, code in CODES.items() if code == args[1])
            return marked
        return tree_map_only(torch.Tensor, Disguised, op(*args, **kwargs))


def evaluate(definition, inputs):
    """The evaluator writes to no input, so an output that lies in one is computed apart, and copied."""
    names = re.findall(r"(\w+) = fd.define_(?:tensor\(|scalar\(dtype)", definition)
    in_place = re.compile(r"(fd.add_output\(\w+), (\w+)\)")
    targets = [inputs[names.index(name)] for _, name in in_place.findall(definition)]
    results = _evaluate(in_place.sub(r"\1)", definition), inputs)
    count = len(results) - len(targets)
    for target, value in zip(targets, [value.clone() for value in results[count:]]):
        target.data.copy_(value)
    return results[:count]


def _evaluate(definition, inputs):
    with mock.patch.object(nvfuser_direct, "ops", OpsWithStandIns()):
        fd = define(definition)
    unused = [Disguised(torch.zeros([1] * output.ndim)) for output in fd.fusion.outputs()]
    with Evaluation() as evaluation:
        inputs = tree_map_only(torch.Tensor, Disguised, inputs)
        nvfuser_direct.validate_with_auto_inferred_outputs(fd.fusion, unused, inputs)
    return evaluation.results


class WithoutGpu(NvFuserExecutor):
    """The executor, for CPU tensors. It compiles each definition at its first run, unless told not to."""

    device_type = "cpu"

    def __init__(self, compiles=True):
        super().__init__()
        self.compiles, self.compiled = compiles, []

    def load(self, definition, device):
        def run(inputs):
            if self.compiles and definition not in self.compiled:
                compile_for_h100(definition, inputs)
                self.compiled.append(definition)
            return evaluate(definition, inputs)

        return run
