"""Tell by sizes and times whether a file or a package has changed, since reading it would take too long."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator

Stamp = tuple[str, int, int] | None


def file_stamp(path: object) -> Stamp:
    """None for what is no file, such as a notebook's cell."""
    if not isinstance(path, str) or not os.path.isfile(path):
        return None
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


def package_stamp(folders: Iterable[str]) -> str:
    return digest(sorted(stamp for folder in folders for stamp in _stamps_in(folder)))


def _stamps_in(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".c", ".h", ".so")) and entry.is_file():
            yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _stamps_in(entry.path)


def digest(facts: object) -> str:
    return hashlib.sha256(facts if isinstance(facts, bytes) else ascii(facts).encode()).hexdigest()[:32]
