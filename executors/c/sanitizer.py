"""With SFERIC_SANITIZE=1, kernels are built with AddressSanitizer and UBSan, for testing Sferic itself.

The sanitizers' runtimes must be the first libraries of the process, which tools/sanitized.py sees to. Each
tensor is then an allocation with poisoned memory on both sides. Those in a run's buffer get fences instead.
"""

from __future__ import annotations

import ctypes
import os

# Building takes far longer than a test's kernel runs, so nothing is optimized. The checks that are left out
# double the time of a build, and AddressSanitizer reports the accesses that they would.
FLAGS = (
    "-O0",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-sanitize=pointer-overflow,null,object-size",
    "-fno-sanitize-address-use-after-scope",
    "--param=asan-instrumentation-with-call-threshold=0",  # a call builds sooner than a check in place
    "-nostdlib",  # the process has every library already
    "-fno-use-linker-plugin",
)


def is_on() -> bool:
    return os.environ.get("SFERIC_SANITIZE") == "1"


def has_runtime() -> bool:
    process = ctypes.CDLL(None)
    return hasattr(process, "__asan_init") and hasattr(process, "__ubsan_handle_builtin_unreachable")
