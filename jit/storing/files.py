"""The files of stored entries. Each is a zip archive, whose checksums tell of any damage."""

from __future__ import annotations

import contextlib
import io
import zipfile
from pathlib import Path

from sferic.executors.kernels.cache import cache_folder, write_whole
from sferic.storing.stamps import digest

_MOST_FOR_ONE_KEY = 64


def candidates(key: str) -> list[Path]:
    """The one that was written or used last comes first."""
    times = {}
    for path in cache_folder("traces").glob(f"{key}-*.trace"):
        with contextlib.suppress(OSError):  # another process may have removed it
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def write(key: str, identity: object, members: dict[str, bytes]) -> Path:
    """It takes the place of an entry that has the same `identity`, as when processes start together."""
    path = cache_folder("traces") / f"{key}-{digest(identity)}.trace"
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    write_whole(path, content.getvalue())
    for outdated in candidates(key)[_MOST_FOR_ONE_KEY:]:
        discard(outdated)
    return path


def read(path: Path, member: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        return archive.read(member)


def discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
