"""Find the system's C compiler, and build and load kernels with it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from pathlib import Path

from sferic.executors.c import sanitizer
from sferic.executors.c.libraries import Library, is_intact, with_digest
from sferic.executors.kernels.cache import mark_as_used

_BUILD_FLAGS = ("-std=gnu11", "-O2", "-ftree-vectorize", "-fPIC", "-shared", "-pipe")
# No flag here changes a value: these only drop errno and floating-point traps, and define overflow.
_ARITHMETIC_FLAGS = ("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv")
_FLAGS = _BUILD_FLAGS + _ARITHMETIC_FLAGS
# Peeling unrolls a vectorized loop over lanes, which keeps a reduction's partial results in registers.
_GCC_FLAGS = ("-fvect-cost-model=dynamic", "-fno-tree-loop-distribute-patterns", "-fpeel-loops")
_SCRATCH_PREFIX = "building-"
_LONGEST_BUILD = 3600  # seconds

# A thread waits for a library that another is building. In a forked child that other does not exist.
_builds: weakref.WeakValueDictionary[Path, threading.Lock] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_builds.clear)


class CompilerError(Exception):
    pass


@functools.cache
def header(name: str) -> str:
    """With the headers that it includes written out, so that a source stands alone."""
    text = Path(__file__).with_name(name).read_text()
    return re.sub(r'#include "(.+)"\n', lambda included: header(included[1]), text)


@dataclasses.dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # with its flags
    identity: str  # its predefined macros, which name its version and the processor's features

    def load(self, source: str, folder: Path) -> Library:
        return self.load_whole(f"{header('prelude.h')}\n{source}", folder)

    def load_whole(self, text: str, folder: Path) -> Library:
        """`text` has a prelude of its own, as in an export."""
        key = hashlib.sha256(repr((text, self.command, self.identity)).encode()).hexdigest()[:32]
        path = folder / f"{key}.so"
        mark_as_used(path)
        try:
            with _builds.setdefault(path, threading.Lock()):
                if not is_intact(path):
                    self._build(text, path)
            return Library(path)
        except OSError as error:
            raise CompilerError(f"a kernel could not be built and loaded: {error}") from error

    def _build(self, text: str, path: Path) -> None:
        # Built aside and then renamed, so that no other process sees half a file.
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=path.parent) as scratch:
            built = Path(scratch) / path.name
            _run([*self.command, "-x", "c", "-", "-o", str(built), "-lm"], text)
            built.write_bytes(with_digest(built.read_bytes()))
            built.replace(path)
        _remove_abandoned_builds(path.parent)


@functools.cache  # once in a process
def _remove_abandoned_builds(folder: Path) -> None:
    for scratch in folder.glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):  # another process may have got there first
            if time.time() - scratch.stat().st_mtime > _LONGEST_BUILD:
                shutil.rmtree(scratch)


def _run(command: list[str], text: str = "") -> str:
    env = os.environ | {"LD_PRELOAD": ""} if sanitizer.is_on() else None  # the compiler is not under test
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, text=True, errors="replace", env=env, check=False
        )
    except OSError as error:
        raise CompilerError(f"the C compiler {command[0]} could not be started: {error}") from error
    if done.returncode:
        raise CompilerError(
            f"the C compiler {command[0]} failed: {done.stderr.strip()[-500:] or done.returncode}"
        )
    return done.stdout


def find_compiler() -> Compiler:
    compiler = _find_compiler(os.environ.get("CC", ""), os.environ.get("PATH"))
    if not sanitizer.is_on():
        return compiler
    if not sanitizer.has_runtime():
        raise CompilerError("SFERIC_SANITIZE is set, but LD_PRELOAD does not name libasan and libubsan")
    return dataclasses.replace(compiler, command=(*compiler.command, *sanitizer.FLAGS))


@functools.cache
def _find_compiler(chosen: str, search_path: str | None) -> Compiler:
    candidates = [shlex.split(chosen)] if chosen.strip() else [["cc"], ["gcc"], ["clang"]]
    for name, *options in candidates:
        if program := shutil.which(name, path=search_path):
            is_arm = platform.machine().lower() in ("arm64", "aarch64")
            return describe_compiler([program, *options], "-mcpu=native" if is_arm else "-march=native")
    tried = ", ".join(candidate[0] for candidate in candidates)
    raise CompilerError(f"no C compiler was found (tried {tried}); install gcc or clang, or set CC")


def describe_compiler(program: list[str], target_flag: str) -> Compiler:
    list_macros = ["-dM", "-E", "-x", "c", "-"]
    try:
        macros, flags = _run([*program, target_flag, *list_macros]), [target_flag]
    except CompilerError:  # it cannot tell what processor this is
        macros, flags = _run([*program, *list_macros]), []
    own_flags = () if "__clang__" in macros else _GCC_FLAGS
    return Compiler((*program, *_FLAGS, *own_flags, *flags), "\n".join(sorted(macros.splitlines())))
