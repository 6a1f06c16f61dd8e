"""How one launch of a C kernel looks to the code that strings launches together."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sferic.executors.c.libraries import Address


class NativeStep(NamedTuple):
    """`native` is `int step(const i64 *words, int threads)`.

    A word is a tensor's proxy for its address, None for a null pointer, or a number, symbolic or not.
    """

    native: Any
    words: Sequence[Any]
    errors: Sequence[type[Exception]] = ()  # what a result of 1, 2 and so on stands for
    version_steps: Sequence[Any] = ()  # a written tensor for each step of its version counter


def as_word(value: float | None) -> int:
    if isinstance(value, float):
        return struct.unpack("q", struct.pack("d", value))[0]
    return value if isinstance(value, Address) else int(value or 0)


class Words(bytes):
    """A table for native code. It is pickled as its words, since an `Address` among them will differ."""

    words: list[int]

    def __new__(cls, values: Iterable[float | None]) -> Words:
        words = list(map(as_word, values))
        self = super().__new__(cls, struct.pack(f"{len(words)}q", *words))
        self.words = words
        return self

    def __reduce__(self) -> Any:
        return Words, (self.words,)
