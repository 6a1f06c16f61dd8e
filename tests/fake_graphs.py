"""CUDA graphs for CPU tensors, with the properties that make real ones hard to use.

A capture computes nothing, writes nothing and draws nothing, and its results hold garbage. A replay runs no
Python of the program's: it repeats the operators on the addresses that they had, whatever lies there now.
Reading a value during a capture fails and spoils it, and random operators then fail until another one ends.
"""

import contextlib
import ctypes
import itertools

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from sferic.executors import launchers
from sferic.ir.private import cuda_private, torch_private
from sferic.runtime.graphs import capture, safety

aten = torch.ops.aten
WAITS_FOR_THE_DEVICE = {aten._local_scalar_dense.default, aten.nonzero.default, aten.histc.default}


class Stream:
    def __init__(self, device=None):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class FakeCuda:
    def __init__(self, patch):
        self.stream, self.capturing, self.is_spoilt, self.replays = Stream(), None, False, 0
        self.default_stream, self._for_captures = self.stream, Stream()
        for name, value in {
            "CUDAGraph": lambda: Graph(self),
            "Stream": Stream,
            "stream": self.on,
            "current_stream": lambda device=None: self.stream,
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "graph_pool_handle": itertools.count().__next__,
        }.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None, raising=False)
        patch.setattr(cuda_private, "forget_cublas_workspaces", lambda: None)
        patch.setattr(cuda_private, "abandon_pool", lambda device, pool: None)
        patch.setattr(capture, "_side_stream", lambda device: self._for_captures)
        patch.setattr(safety, "DEVICE_TYPE", "cpu")
        patch.setattr(launchers, "empty_on_cpu", _empty_for_all_to_see)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        try:
            with Interception(self) if stream is self._for_captures else contextlib.nullcontext():
                yield
        finally:
            self.stream = before

    def enqueue(self, work):
        """For launches that do not go through torch."""
        self.capturing.work.append(work) if self.capturing else work()


class Interception(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        graph = self._cuda.capturing
        if graph and torch_private.is_composite(op):  # in inference mode, `contiguous` looks like a view
            with self:
                return torch_private.call_composite(op, args, kwargs or {})
        return graph.record(op, args, kwargs or {}) if graph else op(*args, **kwargs or {})


class Graph:
    def __init__(self, cuda):
        self._cuda, self.work, self._memory, self._is_valid = cuda, [], [], True

    def capture_begin(self, pool, capture_error_mode):
        assert self._cuda.capturing is None and self._cuda.stream is not self._cuda.default_stream
        self._cuda.capturing = self

    def capture_end(self):
        self._cuda.capturing, self._cuda.is_spoilt = None, not self._is_valid
        if not self._is_valid:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        self._cuda.replays += 1
        for work in self.work:
            work()

    def _at_address(self, tensor):
        """The same memory, but not the same storage: a graph does not count as a user of a tensor."""
        self._memory.append(storage := tensor.untyped_storage())
        if not storage.nbytes():
            return tensor.clone()
        flat = torch.frombuffer(
            (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=tensor.dtype
        )
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def record(self, op, args, kwargs):
        if op in WAITS_FOR_THE_DEVICE:
            self._is_valid = False
            raise RuntimeError("operation not permitted when stream is capturing")
        if op.is_view or op is aten._unsafe_view.default or op is aten.squeeze_.dim:
            return op(*args, **kwargs)
        raw_args, raw_kwargs = pytree.tree_map_only(torch.Tensor, self._at_address, (args, kwargs))
        if op._schema.is_mutable:
            self.work.append(lambda: op(*raw_args, **raw_kwargs))
            return kwargs.get("out", args[0]) if op._schema.returns else None
        with torch.random.fork_rng(devices=[]):
            zeros = pytree.tree_map_only(torch.Tensor, _zeroed, (args, kwargs))
            output = op(*zeros[0], **zeros[1])
        results = [self._at_address(t) for t in pytree.tree_leaves(output) if t is not None]
        for result in results:
            result.fill_(torch.nan if result.is_floating_point() else 1)

        def work():
            for result, value in zip(
                results, (t for t in pytree.tree_leaves(op(*raw_args, **raw_kwargs)) if t is not None)
            ):
                result.copy_(value)

        self.work.append(work)
        return output


def _empty_for_all_to_see(shape, strides, dtype):
    """A graph must keep the memory that its kernels write, and the quick way passes by the dispatcher."""
    return torch.empty_strided(shape, strides, dtype=dtype)


def _zeroed(tensor):
    memory = tensor.new_zeros(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
