"""NumPy arrays.

NumPy is only ever given a copy of an array from outside the call, whose contents are guarded. A tensor that
is made from such an array is an input instead, and needs no guard on its contents.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir import tree
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import concrete
from sferic.tracing import kinds
from sferic.tracing.ambient import Tracker
from sferic.tracing.kinds import is_array
from sferic.tracing.snapshots import tensor_behind
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


_MOST_BYTES = 2**20  # which the prologue compares on every call
_MAKERS = frozenset(
    [
        "arange",
        "array",
        "asanyarray",
        "asarray",
        "ascontiguousarray",
        "dtype",
        "empty",
        "finfo",
        "iinfo",
        "zeros",
        "promote_types",
    ]
)
# These write files, or depend on which memory an array has.
IMPURE = frozenset(
    [
        "save",
        "savetxt",
        "savez",
        "savez_compressed",
        "tofile",
        "dump",
        "setflags",
        "resize",
        "shares_memory",
        "may_share_memory",
    ]
)


def is_numpy_function(fn: Any) -> bool:
    """Whether it is one of NumPy's that depends on its arguments alone."""
    kind, name = type(fn), getattr(fn, "__name__", None)
    owner = getattr(fn, "__objclass__", None) or (fn if isinstance(fn, type) else kind)
    if name in IMPURE:
        return False
    if owner.__module__.startswith("numpy") and owner.__name__ in (
        "ndarray",
        "ufunc",
        "_ArrayFunctionDispatcher",
    ):
        return True
    is_numpys = str(getattr(fn, "__module__", None)).partition(".")[0] == "numpy"
    return (is_numpys and name in _MAKERS) or kinds.is_numpy_scalar_class(owner)


def fingerprint(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides, array.nbytes <= _MOST_BYTES and array.tobytes()


def overlap(array: Any, tensor: torch.Tensor) -> bool:
    memory, start = tensor.untyped_storage(), array.__array_interface__["data"][0]
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    first, last = (start + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
    return first < memory.data_ptr() + memory.nbytes() and memory.data_ptr() < last + array.itemsize


def _root(array: Any) -> Any:
    return _root(array.base) if is_array(array.base) else array


class Arrays(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._copies: dict[int, tuple[Any, Any]] = {}  # each with its original, by the id of that
        self._shared: list[tuple[Any, bytes, Any]] = []  # fresh arrays, their bytes, their tensors' storage
        self._claimed: dict[int, Any] = {}  # memory that has an owner outside the call, by id
        self.drawn: list[torch.Tensor] = []  # those behind random arrays, whose memory is their own

    def readable(self, value: Any) -> Any:
        """What NumPy may be given for any argument."""
        if not is_array(value):
            return concrete(value)
        if (outside := self.m.provenance.find(value)) is None:
            if any(_root(value) is _root(original) for _, original in self._copies.values()):
                raise Abort(Reason.ARRAY_VIEW)
            return value
        if id(value) not in self._copies:
            self.m.provenance.check(
                "{}({}) == {}", fingerprint, outside.source, fingerprint(value), label="{1} is the same"
            )
            if value.nbytes > _MOST_BYTES or value.dtype.hasobject:
                raise Abort(Reason.LARGE_ARRAY)
            self.m.provenance.distinguish(value)
            twin = value.copy(order="K")
            self._copies[id(value)] = twin, value
            self._claimed |= {id(twin): twin, id(_root(value)): value}
        return self._copies[id(value)][0]

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments have been exposed."""
        if any(callable(leaf) and not isinstance(leaf, type) for leaf in tree.leaves((args, kwargs))):
            raise Abort(Reason.NUMPY_CALLBACK, fn.__name__)
        args, kwargs = tree.map_leaves(self.readable, (args, kwargs))
        result = fn(*args, **kwargs)
        return next((original for twin, original in self._copies.values() if twin is result), result)

    def as_tensor(self, array: Any, must_share: bool) -> torch.Tensor:
        m = self.m
        if (outside := m.provenance.find(array)) is not None:
            with m.recorder.paused():
                return m.provenance.adopt(
                    torch.from_numpy(array), Source("{}({})", torch.from_numpy, outside.source)
                )
        tensor = torch.tensor(array, device="cpu")
        if must_share:
            self.claim(array)
            self._shared.append((array, array.tobytes(), m.recorder.proxy(tensor).storage))
        return tensor

    def claim(self, array: Any) -> None:
        """The array's memory is about to be copied, where eager would hand out the memory itself."""
        root = _root(array)
        if id(root) in self._claimed or root.base is not None or array.dtype.hasobject:
            raise Abort(Reason.SHARED_ARRAY)
        self._claimed[id(root)] = root

    def finish(self) -> None:
        m = self.m
        written = {proxy.storage for bound in m.recorder.bound_symbols for proxy in bound.writes}
        if any(twin.tobytes() != original.tobytes() for twin, original in self._copies.values()):
            raise Abort(Reason.ARRAY_CHANGED)
        if any(array.tobytes() != before or storage in written for array, before, storage in self._shared):
            raise Abort(Reason.SHARED_ARRAY_CHANGED)
        inputs = m.recorder.tensors.inputs.items()
        targets = [real for proxy, real in inputs if getattr(proxy, "storage", None) in written]
        with m.recorder.paused():
            for (_, array), tensor in itertools.product(self._copies.values(), targets):
                if m.provenance.poll(overlap, (array, tensor), {}):
                    raise Abort(Reason.ARRAYS_TENSOR_CHANGED)


@lookaside(when=lambda fn: getattr(fn, "__name__", "") == "__len__", stage=BEFORE_C)
def _length(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Needs no guard on the contents."""
    return shape[0] if args and is_array(args[0]) and (shape := m.read_field(args[0], "shape")) else DECLINED


def call_function(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.exposure.deeply((args, kwargs))
    return m.ambient.tracker(Arrays).call(fn, args, kwargs)


def _converted(m: Tracer, array: Any, must_share: bool = True) -> torch.Tensor | None:
    """None for anything but an array that a trace can take as a tensor."""
    if is_array(array):
        return m.ambient.tracker(Arrays).as_tensor(array, must_share)
    if (tensor := tensor_behind(array)) is None:
        return None
    is_allowed = not must_share or any(tensor is drawn for drawn in m.ambient.tracker(Arrays).drawn)
    return m.call_torch(torch.Tensor.detach, (tensor,), {}) if is_allowed else None


@lookaside(torch.from_numpy, torch.as_tensor, torch.asarray, with_original=True)
def _share(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if not args or (tensor := _converted(m, args[0])) is None:
        return m.call_torch(fn, args, kwargs)
    return tensor if fn is torch.from_numpy else m.call_torch(fn, (tensor, *args[1:]), kwargs)


@lookaside(torch.tensor)
def _copy(m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 1 and kwargs.keys() <= {"dtype", "device", "requires_grad"}
    if not is_usual or (tensor := _converted(m, args[0], must_share=False)) is None:
        return m.call_torch(torch.tensor, args, kwargs)
    device = kwargs.get("device") or torch.get_default_device()
    tensor = m.call_torch(
        torch.Tensor.to, (tensor, device, kwargs.get("dtype") or tensor.dtype), {"copy": True}
    )
    return tensor.requires_grad_(True) if kwargs.get("requires_grad") else tensor
