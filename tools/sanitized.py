"""Run Python with Sferic's C kernels under AddressSanitizer and UBSan. A report ends the process.

python tools/sanitized.py tools/fuzz.py --crossed
python tools/sanitized.py -m pytest tests/executors
"""

import os
import shutil
import subprocess
import sys

# AddressSanitizer wraps C++'s `throw`, and looks for the real one before torch has been loaded.
RUNTIMES = ("libasan.so", "libubsan.so", "libstdc++.so.6")
OPTIONS = {
    "detect_leaks": 0,  # Python frees little at exit
    "malloc_context_size": 0,  # a stack for each of torch's allocations would double the time
    "redzone": 64,  # a whole vector
    "quarantine_size_mb": 32,
    "allocator_may_return_null": 1,  # so that torch raises, as it does otherwise
    "alloc_dealloc_mismatch": 0,  # these two would judge other libraries
    "new_delete_type_mismatch": 0,
}


def environment():
    """None if gcc or its sanitizers are not installed."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        return None
    asked = (subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True) for name in RUNTIMES)
    paths = [path.strip() for path in asked]
    if not all(map(os.path.isabs, paths)):
        return None
    return os.environ | {
        "SFERIC_SANITIZE": "1",
        "CC": "gcc",
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": ":".join(f"{name}={value}" for name, value in OPTIONS.items()),
        "OMP_WAIT_POLICY": "passive",  # workers have more threads than there are cores
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


if __name__ == "__main__":
    if (variables := environment()) is None:
        sys.exit("The memory checks need Linux, and gcc with libasan and libubsan.")
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
