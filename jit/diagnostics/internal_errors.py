"""Tell Sferic's own bugs apart from errors of the user's code, and ask for them to be reported."""

from __future__ import annotations

import traceback

import torch

from sferic.executors.api import OperatorExecutor
from sferic.ir.errors import UnsupportedError
from sferic.options import Options

PLEA = "This is a bug in Sferic. Please report it."

_NOT_BUGS = (UnsupportedError, MemoryError, torch.OutOfMemoryError, Warning)


def is_bug(error: BaseException, options: Options) -> bool:
    """For an error of the passes. With code of the user's among them, or other ranks, it may be theirs."""
    is_all_ours = all(
        type(e).__module__.startswith("sferic.") and type(e) is not OperatorExecutor
        for e in options.executors
    )
    is_alone = is_all_ours and not options.transforms and options.agree_on_recomputation is False
    return is_alone and not isinstance(error, _NOT_BUGS)


def describe(stage: str, error: BaseException) -> str:
    """Such as "an internal error while tracing: KeyError('x') in proxy, tensors.py:80"."""
    places = traceback.extract_tb(error.__traceback__)[-1:]
    where = "".join(f" in {place.name}, {place.filename}:{place.lineno}" for place in places)
    return f"an internal error while {stage}: {error!r}{where}"


def note(known: list[str], description: str) -> bool:
    """Every bug passes through here, where the tests listen. False if it was known."""
    if is_new := description not in known:
        known.append(description)
    return is_new
