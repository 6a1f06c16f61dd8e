"""Run a script or a module on torch's CUDA 13 build, with a GPU that computes nothing.

    python tools/null_gpu.py pytest tests/gpu/test_against_eager.py
    python tools/null_gpu.py tools/gpu_bench.py -k swiglu

Torch's CUDA operators, allocator, generators, autograd threads and graphs are the real ones, as are Triton's
compiler and launcher, so this finds what raises on a GPU. Values and times mean nothing: `assert_close` only
compares shapes, dtypes and devices here, and every value reads as zero. `counting` tells what a block
has asked of the GPU.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

SOURCES = [Path(__file__).with_name(name) for name in ("null_gpu.c", "null_gpu_cudnn.c")]
IS_ACTIVE = os.environ.get("LD_PRELOAD", "").endswith("null/libcuda.so.1")
REAL = {"cudaGetErrorName", "cudaGetErrorString", "cublasGetStatusString", "cudnnGetErrorString"}
DRIVER = (
    "cuInit cuCtxSetCurrent cuCtxGetLimit cuCtxSetLimit cuDevicePrimaryCtxRetain cuModuleUnload "
    "cuFuncSetAttribute cuFuncSetCacheConfig cuLaunchKernel cuLaunchKernelEx cuPointerGetAttributes"
)
LAUNCHES = re.compile(
    r".*LaunchKernel.*|cudaMemsetAsync|cublas.*([gG]emm|gemv).*|cublasLtMatmul"
    r"|cudnn(BackendExecute|(RNN|BatchNormalization)(Forward|Backward).*)"
)


@contextlib.contextmanager
def counting():
    """Launches outside graphs, captures, replays, and waits of the host. They are set when the block ends."""
    library, counts = ctypes.CDLL("libcuda.so.1"), types.SimpleNamespace()
    names = ("launches", "captures", "replays", "waits")
    counters = {name: ctypes.c_long.in_dll(library, f"null_gpu_{name}") for name in names}
    before = {name: counter.value for name, counter in counters.items()}
    yield counts
    vars(counts).update({name: counter.value - before[name] for name, counter in counters.items()})


def _symbols(*arguments):
    listing = subprocess.run(["nm", *arguments], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r" (_*cuda[A-Z]\w+|cublas\w+|cusolver\w+|cudnn[A-Z]\w+)", listing))


def _stub(name):
    return f"int {name}(void) {{ return {'null_gpu_launch()' if LAUNCHES.fullmatch(name) else 0}; }}\n"


def build(folder):
    torch, triton = (Path(importlib.util.find_spec(name).origin).parent for name in ("torch", "triton"))
    if not (torch.parent / "nvidia/cu13").exists():
        sys.exit("this needs torch's build for CUDA 13")
    headers = [f"-I{triton}/backends/nvidia/include", f"-I{torch.parent}/nvidia/cudnn/include"]
    subprocess.run(["cc", "-c", "-fPIC", *headers, *SOURCES], cwd=folder, check=True)
    own, rest, library = list(folder.glob("*.o")), folder / "rest.c", folder / "libcuda.so.1"
    users = [
        torch / "lib" / f"lib{name}.so"
        for name in ("torch_cuda", "torch_cuda_linalg", "c10_cuda", "torch_python")
    ]
    missing = {*_symbols("-Du", *users), *DRIVER.split()} - _symbols("--defined-only", *own) - REAL
    rest.write_text("int null_gpu_launch(void);\n" + "".join(map(_stub, missing)))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *own, rest, "-o", library], check=True
    )
    (folder / "libcuda.so").symlink_to(library)
    return library


def run_blind(target):
    import torch
    from torch.utils._pytree import tree_leaves

    def kinds(tree):
        return [(t.shape, t.dtype, t.device) for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]

    def assert_alike(actual, expected, **tolerances):
        assert kinds(actual) == kinds(expected)

    torch.testing.assert_close = assert_alike
    (runpy.run_path if target.endswith(".py") else runpy.run_module)(target, run_name="__main__")


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if IS_ACTIVE:
        del sys.argv[0]
        return run_blind(sys.argv[0])
    with tempfile.TemporaryDirectory(suffix="null") as folder:
        # Whatever tuning decides here must not reach the user's caches.
        places = dict.fromkeys(("TRITON_LIBCUDA_PATH", "SFERIC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), folder)
        environment = os.environ | places | {"LD_PRELOAD": str(build(Path(folder)))}
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=environment).returncode)


if __name__ == "__main__":
    main()
