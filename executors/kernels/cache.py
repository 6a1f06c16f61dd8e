"""The folder of compiled kernels and stored traces. Anything in it may be deleted at any time."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

_DEFAULT_MEGABYTES = 1024
_MINUTE = 60

# What Sferic writes in each back end's folder. Whatever else the user keeps there is left alone.
_OWN_NAMES = {
    "c": re.compile(r"[0-9a-f]{32}\.(so|choice)|tmp\w{8}"),
    "triton": re.compile(r"[0-9a-f]{32}\.choice|tmp\w{8}"),
    "traces": re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.trace|tmp\w{8}"),
    "verify": re.compile(r"tmp\w{8}"),
}


class _CachedFile(NamedTuple):
    last_use: float
    size: int
    path: Path


def cache_folder(backend: str) -> Path:
    """A folder that only this user can write to, since what is in it gets executed."""
    preferred = _preferred_root() / backend
    folder = _usable(preferred)
    if folder == preferred:
        _trim_once_a_minute(folder.parent)
    return folder


def mark_as_used(path: Path) -> None:
    """Call it before reading the file, which no process then removes for a minute."""
    with contextlib.suppress(OSError):
        os.utime(path)


def write_whole(path: Path, content: bytes) -> None:
    """Written aside and then renamed, so that no other process sees half a file."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(content)
    os.replace(draft.name, path)


def _trim_once_a_minute(root: Path) -> None:
    """Processes share the stamp. They need no lock, since two that trim at once choose the same entries."""
    stamp = root / ".trimmed"
    with contextlib.suppress(OSError):
        if not stamp.exists() or abs(time.time() - stamp.stat().st_mtime) > _MINUTE:
            stamp.touch()
            _trim(root, _most_bytes())


def _most_bytes() -> float:
    text = os.environ.get("SFERIC_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if text.isdecimal():
        return int(text) * 2**20
    message = (
        f"SFERIC_CACHE_MB must be a whole number, got {text!r}. Sferic leaves its cache as large as it is."
    )
    warnings.warn(message, stacklevel=2)
    return float("inf")


def _trim(root: Path, most_bytes: float) -> None:
    entries = sorted(entry for backend in _OWN_NAMES for entry in _entries(root / backend))
    excess = sum(entry.size for entry in entries) - most_bytes
    for _, size, path in entries:
        if excess <= 0:
            return
        with contextlib.suppress(OSError):  # another process may have got there first
            if abs(time.time() - path.stat().st_mtime) <= _MINUTE:
                continue
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        excess -= size


def _entries(folder: Path) -> list[_CachedFile]:
    entries = []
    for path in (path for path in folder.glob("*") if _OWN_NAMES[folder.name].fullmatch(path.name)):
        with contextlib.suppress(OSError):
            status = path.stat()
            size = sum(part.stat().st_size for part in path.iterdir()) if path.is_dir() else status.st_size
            entries.append(_CachedFile(status.st_mtime, size, path))
    return entries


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
