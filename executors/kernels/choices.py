"""Keep on disk what a measurement has decided."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import torch

from sferic.executors.kernels.cache import cache_folder, mark_as_used, write_whole


def may_measure() -> bool:
    """A choice changes the order of sums, so no timing makes it when runs have to repeat."""
    return os.environ.get("SFERIC_AUTOTUNE") != "0" and not torch.are_deterministic_algorithms_enabled()


def record_for(back_end: str, *facts: object) -> Path:
    return cache_folder(back_end) / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.choice"


def recall(record: Path) -> bytes | None:
    mark_as_used(record)
    with contextlib.suppress(OSError):
        return record.read_bytes()
    return None


def remember(record: Path, choice: bytes) -> None:
    with contextlib.suppress(OSError):
        write_whole(record, choice)
