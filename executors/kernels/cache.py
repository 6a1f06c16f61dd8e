"""The folder of compiled kernels. Anything in it may be deleted at any time."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path


def cache_folder(backend: str) -> Path:
    """A folder that only this user can write to, since what is in it gets executed."""
    return _usable(_preferred_root() / backend)


def _preferred_root() -> Path:
    if chosen := os.environ.get("SFERIC_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)) / "sferic"


def _usable(folder: Path) -> Path:
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            return _temporary(folder, "other users can write to it")
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"x")
    except OSError as error:
        return _temporary(folder, error.strerror)
    return folder


@functools.cache
def _temporary(instead_of: Path, reason: str) -> Path:
    warnings.warn(
        f"Sferic cannot cache kernels in {instead_of} ({reason}), so every process compiles them anew. "
        "Set SFERIC_CACHE_DIR to a folder of your own.",
        stacklevel=2,
    )
    folder, owner = tempfile.mkdtemp(prefix="sferic-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return Path(folder)
