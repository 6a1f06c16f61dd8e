"""A CUDA driver for machines without one, underneath Triton's real compiler, loader and C launcher.

A launch arrives as the driver would get it. Its function then runs in Triton's interpreter, on the
addresses that the launch carries, with the grid and the block sizes of the code that was loaded.
"""

import ctypes
import subprocess
import types
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import sferic
from sferic.executors.triton import TritonExecutor, compiling
from sferic.executors.triton.function import Blocks, Variant
from sferic.executors.triton.interpreting import InterpretedFunction

_LOAD = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_uint,
    ctypes.c_uint,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
)
_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp64": ctypes.c_double}
_LAUNCH_FAILED = 719


def build(folder):
    """The library, loaded under the driver's name. Triton links its launchers against it."""
    path, source = folder / "libcuda.so.1", Path(__file__).with_name("fake_libcuda.c")
    includes = [f"-I{directory}" for directory in nvidia.include_dirs]
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *includes, source, "-o", path], check=True
    )
    return ctypes.CDLL(str(path))


class OnFakeGpu(TritonExecutor):
    """Sends the kernels of CPU tensors down the path of a GPU's."""

    def __init__(self, index=0):
        super().__init__(on_cpu=True)
        self._index = index

    def gpu_of(self, kernel):
        return self._index


class Launch(NamedTuple):
    request: compiling.Request
    device: int
    stream: int


def _bad_index(error):
    raise IndexError("an assertion failed on the device")


class FakeDriver:
    def __init__(self, library, patch):
        self.launches, self.compiled = [], []
        self.device, self.streams, self.is_capturing = 0, {0: 0, 1: 0}, False
        self.most_shared_bytes = ctypes.c_int.in_dll(library, "most_shared_bytes")
        self.most_shared_bytes.value = 227 * 1024
        self._loaded, self._callbacks = [], (_LOAD(self._load), _LAUNCH(self._launch))
        for name, callback in zip(("on_load", "on_launch"), self._callbacks):
            ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value

        patch.setattr(nvidia, "library_dirs", lambda: [str(Path(library._name).parent)])
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)
        patch.setattr(torch.cuda, "get_device_name", lambda index: "a fake H100")
        patch.setattr(compiling, "_compile", self._noting(compiling._compile))
        triton.compiler.compiler.max_shared_mem.cache_clear()
        driver = nvidia.CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: self.device, self.streams.__getitem__
        driver.set_current_device = lambda index: setattr(self, "device", index)
        driver.get_device_capability = lambda index: (9, 0)
        patch.setattr(triton.runtime.driver, "_active", driver)

    def enqueue(self, work):
        work()

    def close(self):
        """Code that is collected later must not ask for a driver."""
        for _, compiled in self.compiled:
            compiled.module = None

    def _noting(self, compile_one):
        def compile_and_note(request):
            self.compiled.append((request, compiled := compile_one(request)))
            return compiled

        return compile_and_note

    def _load(self, image):
        address = lambda compiled: ctypes.cast(compiled.kernel, ctypes.c_void_p).value  # noqa: E731
        request = next(request for request, compiled in self.compiled if address(compiled) == image)
        self._loaded.append(types.SimpleNamespace(request=request, device=self.device))
        return len(self._loaded)

    def _launch(self, code, programs, threads, stream, parameters):
        loaded = self._loaded[code - 1]
        function, blocks, variant, _ = loaded.request
        arguments = [
            _C_TYPES.get(kind, ctypes.c_uint64).from_address(parameters[position]).value
            for position, kind in enumerate(function.signature(variant.is_wide).values())
        ]
        # A real GPU would fail these launches, or worse.
        is_misaligned = any(
            is_aligned and number % 16 for is_aligned, number in zip(variant.aligned, arguments)
        )
        left_out = function.grid(blocks)(*arguments) - programs
        is_misshapen = left_out not in (0, function.untimed_programs) or threads != 32 * blocks.warps
        if is_misaligned or is_misshapen or loaded.device != self.device:
            return _LAUNCH_FAILED
        self.launches.append(Launch(loaded.request, self.device, stream or 0))
        interpreted = InterpretedFunction(function, range(9), _bad_index)
        interpreted.use(blocks)
        try:
            self.enqueue(lambda: interpreted(variant.is_wide, *arguments, left_out=left_out))
        except Exception as error:  # which cannot pass through C
            print(error)
            return _LAUNCH_FAILED
        return 0


def load_on_fake_gpu(folder, driver, monkeypatch):
    """An export whose kernels the driver has seen compiled."""
    functions, compile_source = [request.function for request, _ in driver.compiled], triton.compile

    def compile_and_note(source, options):
        """The driver must be told which function a launch is of."""
        function = next(f for f in functions if f.source.strip() == source.fn.src.strip())
        rows, columns, stages, index = source.constants.values()
        aligned = tuple((i,) in source.attrs for i in range(len(function.likely_variant.aligned)))
        blocks, variant = (
            Blocks(rows, columns, options["num_warps"], stages),
            Variant(index.is_int64(), aligned),
        )
        driver.compiled.append(
            (compiling.Request(function, blocks, variant, None), compile_source(source, options=options))
        )
        return driver.compiled[-1][1]

    monkeypatch.setattr(triton, "compile", compile_and_note)
    monkeypatch.setattr("os.cpu_count", lambda: 1)  # the fake has one current device for all threads
    return sferic.load(folder)
