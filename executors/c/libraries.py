"""Load built kernels, and note where each address comes from, so that another process can find its own."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import torch

from sferic.executors.kernels.cache import cache_folder, mark_as_used

_DIGEST_SIZE = hashlib.sha256().digest_size
_SOFT_PAUSE = 1


class Library(ctypes.CDLL):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.file_name = path.name
        self.pointers: dict[str, Any] = {}
        (ctypes.c_void_p * 3).in_dll(self, "openmp")[:] = [*_openmp_functions()]
        functions_class: Any = self._FuncPtr  # each library has its own
        functions_class.__reduce__ = lambda f: (_typed, (f.library, f.__name__, f.argtypes, f.restype))

    def __reduce__(self) -> Any:
        return Library.cached, (self.file_name,), self.pointers

    def __setstate__(self, pointers: dict[str, Any]) -> None:
        for variable, function in pointers.items():
            self.point(variable, function)

    @staticmethod
    def cached(file_name: str) -> Library:
        mark_as_used(path := cache_folder("c") / file_name)
        if not is_intact(path):
            raise OSError(f"{path} is missing or damaged")
        return Library(path)

    def __getitem__(self, name: str) -> Any:
        function: Any = super().__getitem__(name)
        function.library = self
        return function

    def point(self, variable: str, function: Any) -> None:
        """Set one of its variables to another library's function."""
        ctypes.c_void_p.in_dll(self, variable).value = Address(function)
        self.pointers[variable] = function


def _typed(library: Library, name: str, argtypes: Any, restype: Any) -> Any:
    function = library[name]
    function.argtypes, function.restype = argtypes, restype
    return function


class Address(int):
    """Of a library's function. A plain int would mean nothing to a process that loads a stored trace."""

    function: Any

    def __new__(cls, function: Any) -> Address:
        self = super().__new__(cls, ctypes.cast(function, ctypes.c_void_p).value or 0)
        self.function = function
        return self

    def __reduce__(self) -> Any:
        return Address, (self.function,)


def with_digest(content: bytes) -> bytes:
    """Loading a truncated library would crash the process, so each ends in a digest of itself."""
    return content + hashlib.sha256(content).digest()


def is_intact(path: Path) -> bool:
    content = path.read_bytes() if path.exists() else b""
    return with_digest(content[:-_DIGEST_SIZE]) == content


@functools.cache
def _openmp_functions() -> list[int | None]:
    """From whichever runtime torch calls: GNU's, LLVM's and Intel's all have these three.

    As for torch, one that the whole process sees, such as a preloaded one, comes before its own.
    """
    for path in [None, *sorted(map(str, (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")))]:
        try:
            library = ctypes.CDLL(path)
            functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads
        except (OSError, AttributeError):
            continue
        # GNU's runtime would wait forever in a child for the parent's threads, so it lets them go first.
        if hasattr(library, "omp_pause_resource_all") and not hasattr(library, "__kmpc_fork_call"):
            os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _SOFT_PAUSE))
        return [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    return [None] * 3
