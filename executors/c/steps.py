"""How one launch of a C kernel looks to the code that strings launches together."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class NativeStep(NamedTuple):
    """`native` is `int step(const i64 *words, int threads)`.

    A word is a tensor's proxy for its address, None for a null pointer, or a number, symbolic or not.
    """

    native: Any
    words: Sequence[Any]
    errors: Sequence[type[Exception]] = ()  # what a result of 1, 2 and so on stands for
    version_steps: Sequence[Any] = ()  # a written tensor for each step of its version counter


def as_word(value: float | None) -> int:
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value or 0)


def words_to_bytes(values: Iterable[float | None]) -> bytes:
    words = list(map(as_word, values))
    return struct.pack(f"{len(words)}q", *words)
