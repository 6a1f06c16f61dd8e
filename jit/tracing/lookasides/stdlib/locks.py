"""Locks that a program holds around its reads and writes.

A trace reads in its prologue and writes in its epilogue, so it holds each such lock from the one to the
other. Tracing holds it too, until its own writes are undone.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort, UnsupportedError
from sferic.ir.reasons import Reason
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.stdlib.self_waits import watching
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


_PLAIN, _REENTRANT = type(threading.Lock()), type(threading.RLock())
_SECONDS_TO_WAIT = 5.0  # the holder may be waiting for its own turn to trace
_MOST_ACQUISITIONS = 10_000


def _is_busy(lock: Any) -> bool:
    if is_free := lock.acquire(False):
        lock.release()
    return not is_free


@contextlib.contextmanager
def holding(locks: Sequence[Any], runs_users_code: bool) -> Iterator[None]:
    """Never waits for one lock while holding another, since the program may take them in any order."""
    awaited, others = locks[0], locks[1:]
    while True:
        with contextlib.ExitStack() as stack:
            stack.enter_context(awaited)
            for lock in others:
                if not lock.acquire(False):
                    awaited, others = lock, [other for other in locks if other is not lock]
                    break
                stack.callback(lock.release)
            else:
                if runs_users_code and (plain := [lock for lock in locks if type(lock) is _PLAIN]):
                    stack.enter_context(_refusing_to_wait(plain))
                yield
                return


@contextlib.contextmanager
def _refusing_to_wait(locks: list[Any]) -> Iterator[None]:
    try:
        with watching(locks):
            yield
    except Abort as wait:
        raise UnsupportedError(wait.with_hint()) from None


class Locks(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.sources: dict[Any, Source] = {}  # of the locks from outside that the trace must hold
        self.depths: collections.Counter[Any] = collections.Counter()
        self._acquisitions = 0

    def hold(self, lock: Any) -> None:
        outside = self.m.provenance.find(lock)
        if outside is None or lock in self.sources:
            return
        self.m.provenance.distinguish(lock)
        if not lock.acquire(timeout=_SECONDS_TO_WAIT):
            self.m.provenance.check("{}({})", _is_busy, outside.source)
            raise Abort(Reason.LOCK_BUSY)
        self.m.journal.on_undo(lock.release)
        self.sources[lock] = outside.source
        if type(lock) is _PLAIN:  # tracing may run a custom operator, or a function under `lru_cache`
            self.m.journal.on_undo((watch := contextlib.ExitStack()).close)
            watch.enter_context(watching([other for other in self.sources if type(other) is _PLAIN]))

    def acquire(self, lock: Any) -> None:
        self._acquisitions += 1
        if (self.depths[lock] and type(lock) is _PLAIN) or self._acquisitions > _MOST_ACQUISITIONS:
            raise Abort(Reason.WAITS)
        self.hold(lock)
        self.depths[lock] += 1

    def finish(self) -> None:
        if self.depths.total():
            raise Abort(Reason.LOCK_KEPT)


lookaside(threading.Lock, _thread.RLock, arity=range(1), with_original=True)(lambda fn, m: fn())


@lookaside(_PLAIN.acquire, _PLAIN.__enter__, _REENTRANT.acquire, _REENTRANT.__enter__)
def _acquire(m: Tracer, lock: Any, blocking: Any = True, timeout: Any = -1) -> bool:
    if not blocking and type(lock) is _PLAIN and m.ambient.tracker(Locks).depths[lock]:
        return False  # how a Condition asks whether its lock is held
    if not blocking or timeout != -1:
        raise Abort(Reason.LOCK_TRIED)
    m.ambient.tracker(Locks).acquire(lock)
    return True


@lookaside(_PLAIN.release, _PLAIN.__exit__, _REENTRANT.release, _REENTRANT.__exit__)
def _release(m: Tracer, lock: Any, *error: Any) -> None:
    depths = m.ambient.tracker(Locks).depths
    if not depths[lock]:
        raise Abort(Reason.LOCK_RELEASED)
    depths[lock] -= 1


@lookaside(_PLAIN.locked, _REENTRANT._is_owned)  # type: ignore[attr-defined]
def _is_held(m: Tracer, lock: Any) -> bool:
    is_held = m.ambient.tracker(Locks).depths[lock] > 0
    if not is_held and m.provenance.find(lock) is not None:
        raise Abort(Reason.LOCK_ASKED)
    return is_held
