"""Build the C kernels of many small checks together, since starting the compiler costs more than a kernel.

Sources and flags are those that users get.
"""

import atexit
import contextlib
import ctypes
import gc
import hashlib
import itertools
import os
import tempfile
import types
from pathlib import Path
from unittest import mock

from sferic.executors.c.compiler import Compiler, CompilerError

_OWN_NAMES = ("kernel", "compute", "compute_part", "step")
_load = Compiler.load


class Postponed(BaseException):
    pass


class _Function:
    """Stands for a function of a library, which is built when it is called or its address is taken."""

    argtypes = native = None

    def __init__(self, on_demand):
        self._on_demand = on_demand

    def _built(self):
        if self.native is None:
            self._on_demand()
        if isinstance(self.native, CompilerError):
            raise self.native
        return self.native

    def __call__(self, *args):
        native = self._built()
        native.argtypes = self.argtypes
        return native(*args)

    @property
    def _as_parameter_(self):
        return ctypes.cast(self._built(), ctypes.c_void_p)


class Batch:
    """While it is `collecting`, kernels wait until one of them is needed."""

    def __init__(self):
        self._libraries, self._waiting = {}, {}

    @contextlib.contextmanager
    def collecting(self):
        with (
            mock.patch.object(Compiler, "load", lambda *args: self._load(*args)),
            mock.patch.dict(os.environ, SFERIC_STORE_TRACES="0"),  # these kernels have no files of their own
        ):
            yield

    def _load(self, compiler, source, folder):
        if not source.startswith("NOT_INLINE"):  # it brings a header, which only one source may do
            return _load(compiler, source, folder)
        key = hashlib.sha256(source.encode()).hexdigest()[:16]
        if key not in self._libraries:
            self._libraries[key], self._waiting[key], self._compiler = self._new_library(), source, compiler
        return self._libraries[key]

    def _new_library(self):
        return types.SimpleNamespace(kernel=_Function(self.build), step=_Function(self.build))

    def build(self):
        sources, self._waiting = self._waiting, {}
        if sources:
            self._build(sources)

    def _build(self, sources):
        try:
            with tempfile.TemporaryDirectory() as folder:
                text = "".join(itertools.starmap(_renamed, sources.items()))
                built = _load(self._compiler, text, Path(folder))
        except CompilerError as error:
            if len(sources) > 1:
                for key, source in sources.items():
                    self._build({key: source})
                return
            built = error
        for key in sources:
            for name, function in vars(self._libraries[key]).items():
                if function is not None:
                    function.native = built if isinstance(built, CompilerError) else built[f"{name}_{key}"]


def suspended():
    """Meanwhile each kernel gets a file of its own, as a stored trace needs."""
    return mock.patch.object(Compiler, "load", _load)


class _PostponingBatch(Batch):
    def _new_library(self):
        return types.SimpleNamespace(kernel=_Function(self._postpone), step=None)  # so it is never linked

    def _postpone(self):
        raise Postponed


def _renamed(key, source):
    opening = "".join(f"#define {name} {name}_{key}\n" for name in _OWN_NAMES)
    return f"{opening}{source}\n" + "".join(f"#undef {name}\n" for name in _OWN_NAMES)


def run_batched(checks, size=50):
    """Call each check, and yield it with its result. No kernel is batched while the caller has control.

    A check runs until it launches a kernel that is not built, and is started again once the batch is built.
    So it must keep its jitted function between attempts.
    """
    checks, batch, postponed = iter(checks), _PostponingBatch(), []
    while attempts := [*postponed, *itertools.islice(checks, size)]:
        finished, postponed = [], []
        with batch.collecting():
            for check in attempts:
                postponed.append(check)
                with contextlib.suppress(Postponed):
                    finished.append((check, check()))
                    postponed.pop()
        batch.build()
        yield from finished


def collect_garbage_rarely():
    """For a long sweep, which would otherwise spend much of its time walking over torch's own objects."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report a leak
    gc.set_threshold(50_000)
