"""A jitted function: its cache of compiled versions, and what happens when none of them fits."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, cast

import torch

from sferic.diagnostics import internal_errors, progress
from sferic.entry import Entry, Guarded, Miss
from sferic.executors.registry import default_executors, resolve_executors
from sferic.fallbacks import Fallbacks, QuietFallbacks
from sferic.interpreter import bytecode
from sferic.interpreter.lookasides.table import tracing_lookaside
from sferic.interpreter.suspension import Site, Suspended, passes_result_on
from sferic.ir.autograd.agreement import Agreement
from sferic.ir.errors import Abort
from sferic.ir.location import Location
from sferic.ir.private import functorch_private, torch_private
from sferic.ir.private.binding import MISSING_REQUIRED
from sferic.ir.private.dynamo_private import hidden_from_dynamo
from sferic.ir.reasons import Reason
from sferic.ir.runtime import operator_log, spare_room
from sferic.ir.runtime.exits import Exit
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.lifted_entry import LiftedEntry
from sferic.misses import Misses
from sferic.options import MOST_TRACES, Options
from sferic.pieces import Pieces
from sferic.pipeline import compile_traces
from sferic.runtime import observing
from sferic.runtime.branches import Path
from sferic.runtime.derivatives import Jit
from sferic.runtime.prepared import Copies
from sferic.runtime.unit import Compiled, RunEagerly
from sferic.storing.store import Store
from sferic.tracing.cuts import DUE_TO_A_CUT, Cuts
from sferic.tracing.function_modes import without_callers_modes
from sferic.tracing.lookasides.stdlib.locks import holding
from sferic.tracing.prologue import Guards
from sferic.tracing.session import Raised, Traced, Untraceable, trace_call
from sferic.tracing.tracer import Transparent
from sferic.tracing.variation import FixedVariables, PastCalls
from sferic.turns import is_compiling_allowed, tracing_lock, turn_to_compile


@dataclasses.dataclass
class Stats:
    """`compiles` counts traces made, and `hits` calls that needed none. `fallbacks` has each reason once.

    `loads` says how many of those traces an earlier process has made, and this one has read from disk.
    `internal_errors` has each of Sferic's own bugs that the function has met.
    """

    compiles: int = 0
    hits: int = 0
    fallbacks: list[str] = dataclasses.field(default_factory=list)
    internal_errors: list[str] = dataclasses.field(default_factory=list)
    loads: int = 0


@dataclasses.dataclass(frozen=True)
class Compilation:
    entry: Entry
    reason: str
    location: Location | None  # of the assumption that the call broke
    seconds: dict[str, float]  # by stage
    fixed_because: tuple[str, ...] = ()  # why numbers that vary are not symbolic
    site: Site | None = None  # from which it resumes a call


@dataclasses.dataclass(frozen=True)
class _Crashed:
    """A pass has raised, and would again for calls that pass `guards`."""

    guards: Guards
    error: Exception


class JittedFunction(Transparent):
    __wrapped__: Any

    def __init__(self, fn: Any, options: Options, fallbacks: Callable[..., Fallbacks] = Fallbacks) -> None:
        if isinstance(fn, (types.FunctionType, types.MethodType, types.BuiltinFunctionType)):
            functools.update_wrapper(self, fn, updated=())
        self.__wrapped__ = fn
        self.options = options
        self.name: str = getattr(self, "__qualname__", type(fn).__name__)
        self.stats = Stats()
        self.fallbacks = fallbacks(
            self.name, options.strict, self.stats.fallbacks, self.stats.internal_errors
        )
        self.compilations: list[Compilation] = []
        self.last: Entry | None = None
        self._past = PastCalls(options.dynamic, options.allows_symbolic())
        group = options.agree_on_recomputation
        self.agreement = None if group is False else Agreement(None if group is True else group)
        # A transform is given the whole call, and ranks that agree on a plan need the same trace.
        may_cut = not options.transforms and self.agreement is None
        allows_breaks = may_cut and self.fallbacks.allows_breaks
        allows_rolling = may_cut and all(executor.takes_symbolic_sizes for executor in options.executors)
        self.pieces = Pieces(
            Cuts(is_enabled=may_cut, allows_breaks=allows_breaks, allows_rolling=allows_rolling)
        )
        self._misses = Misses(options.misses_allowed())
        self._copies, self._jit = Copies(), _derivatives_jit(options)
        self.store = Store(options, self._past, self.pieces.cuts, [self._copies, self._jit])
        # Tuples are replaced whole, so that calls need no lock. The entry that ran last comes first.
        self._entries: tuple[Entry, ...] = ()
        self._eager_entries: tuple[Guarded, ...] = ()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(getattr(self, "__module__", ""))
        if (
            name
            and functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
            is self
        ):
            return name  # a decorated function, which pickle finds by name
        return _load_function, (self.__wrapped__, saved_options(self.options))

    def __repr__(self) -> str:
        return f"sferic.jit({self.__wrapped__!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.__wrapped__, args, kwargs)

    @hidden_from_dynamo
    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], begun: Any = None) -> Any:
        """Guards check `fn` like any argument, so a module and its `forward` can share a cache.

        `begun` is the log of a call that has been suspended. This then runs only one piece of it.
        """
        path: Path | None = None
        log: operator_log.Log = {} if begun is None else begun
        is_hit = True
        while True:
            entry, loaded = self._find(fn, args, kwargs, path)
            if begun is not None and spare_room.settle_before(loaded, entry.lookalikes if entry else None):
                continue  # the guards have seen other strides
            if entry is None:
                is_hit, path = False, path or Path()
                entry, loaded = self._compile(fn, args, kwargs, path, log)
                if self.agreement is not None and torch.is_grad_enabled():
                    self.agreement.abstain()  # other ranks may be waiting for a plan
                if entry is None:
                    observing.observer.ran_eagerly(self)
                    try:
                        return loaded()
                    except Exception as error:
                        path.annotate(error)
                        raise
            if entry is not self.last:
                self.last = entry
                self._entries = (entry, *(other for other in self._entries if other is not entry))
            try:
                if (find_locks := entry.guards.find_locks) is None:
                    result = entry.run(loaded, log)
                else:
                    with holding(find_locks(fn, args, kwargs), entry.runs_users_code):
                        if (loaded := entry.load(fn, args, kwargs)) is None:  # only now is it safe to read
                            continue
                        result = entry.run(loaded, log)
            except Exit as exit_:
                path = path or Path()
                if path.leave(entry.branches, exit_):
                    continue
                reason = f"{path.reason}, though it did while tracing"
                break
            except RunEagerly as error:
                reason = error.args[0]
                break
            if type(result) is Suspended:
                if log:
                    operator_log.forget(log, entry.unit.traces[-1].bound_symbols)
                if begun is None:
                    return self.pieces.finish(self, result, log, is_hit)
            self.stats.hits += is_hit and begun is None
            return result
        spare_room.settle()
        eagerly = functools.partial(operator_log.run_eagerly, log, fn, *args, **kwargs)
        return self.fallbacks.run_after_operator_error(reason, eagerly)

    def expect_sizes(self, place: str, rank: int, dims: list[int]) -> None:
        """Have these sizes of an argument, such as `args[0]`, be symbolic in the first trace."""
        self._past.expect_sizes(place, rank, dims)

    def forget_traces(self) -> None:
        self._entries, self.last = (), None

    def _find(self, fn: Any, args: Any, kwargs: Any, path: Path | None) -> tuple[Entry | None, Any]:
        for entry in self._entries:
            if path is None or not path.rules_out(entry.branches):
                try:
                    loaded = entry.prologue(fn, args, kwargs)
                except Exception as error:
                    pass_on_if_from_signal(error)
                    continue  # something that it looks for is gone
                if type(loaded) is tuple:
                    return entry, loaded
        return None, None

    def _compile(
        self, fn: Any, args: Any, kwargs: Any, path: Path, log: operator_log.Log
    ) -> tuple[Entry | None, Any]:
        """A new entry and what its prologue loads, or no entry and a function that makes the call eagerly."""
        eagerly = functools.partial(operator_log.run_eagerly, log, fn, *args, **kwargs)
        if operator_log.is_in_eager_attempt():
            return None, eagerly
        if any(entry.load(fn, args, kwargs) is not None for entry in self._eager_entries):
            return None, eagerly
        if not is_compiling_allowed():
            self.fallbacks.note(Abort(Reason.COMPILING_STOPPED), None)
            return None, eagerly
        site = fn if type(fn) is Site else None
        if (refusal := self._refusal(site)) is not None:
            self.fallbacks.note(refusal, None)
            return None, eagerly
        if (streak := self._misses.not_worth_tracing(site, (fn, args, kwargs), path)) is not None:
            if not streak.is_untraceable:  # which the user has been told
                cause = Abort(Reason.KEEPS_MISSING, self._misses.limit, streak.last)
                self.fallbacks.note(cause, streak.last.location)
            return None, eagerly
        with turn_to_compile(self):
            with tracing_lock:  # another thread may have got there first, or have been tracing
                entry, loaded = self._find(fn, args, kwargs, path)
            if entry is not None:
                return entry, loaded
            miss = self._why_compile(fn, args, kwargs, path)
            self.pieces.consider_forking(path, self._entries)
            with progress.compiling(self.name) as stopwatch:
                if stored := self.store.load((fn, args, kwargs), path):
                    self._add(
                        Compilation(stored[0], miss.reason, miss.location, stopwatch.seconds, site=site)
                    )
                    self.stats.loads += 1
                    return stored
                result, fixed = self._trace_and_compile(fn, args, kwargs, path, log)
            if isinstance(result, Raised):
                return None, functools.partial(self.fallbacks.run_after_tracing_error, result.error, eagerly)
            failure = (str(result.cause), result.location) if isinstance(result, Untraceable) else None
            self._misses.note(site, miss, self.pieces.call_number(site), failure)
            if not isinstance(result, Entry):
                self._give_up(result, site)
                return None, eagerly
            for why in self.pieces.cuts.breaks.values():
                self.fallbacks.note_break(why)
            entry = result
            self._entries = self.pieces.without_superseded(self._entries)
            is_shared = entry.guards.find_locks is not None and threading.active_count() > 1
            if isinstance(loaded := entry.examine(fn, args, kwargs), Miss):
                with tracing_lock:  # it may have seen another trace's writes
                    loaded = entry.examine(fn, args, kwargs)
            if not is_shared and isinstance(loaded, Miss):
                self.fallbacks.note(Abort(Reason.CHANGES_BY_ITSELF, loaded), None)
                self._eager_entries += (entry,)  # counts toward the limit
                return None, eagerly
            self._add(
                Compilation(entry, miss.reason, miss.location, stopwatch.seconds, tuple(fixed.reasons), site)
            )
            if type(entry) is not LiftedEntry:
                self.store.save_later(entry)
            return (None, eagerly) if isinstance(loaded, Miss) else (entry, loaded)  # by another thread

    def _give_up(self, result: Untraceable | _Crashed, site: Site | None) -> None:
        cuts = self.pieces.cuts
        if isinstance(result, _Crashed):
            self.fallbacks.note_bug("compiling", result.error)
        elif site and not cuts.breaks and result.cause.reason in DUE_TO_A_CUT:
            cuts.is_enabled = False
            self.forget_traces()
            return self.fallbacks.note_quietly(Abort(Reason.LOOP_CUT, result.cause), result.location)
        else:
            self.fallbacks.note(result.cause, result.location)
        self._eager_entries += (Guarded(result.guards),)

    def _add(self, compilation: Compilation) -> None:
        self.compilations.append(compilation)
        observing.observer.compiled(self, compilation.entry)
        self.stats.compiles += 1
        self._entries = (compilation.entry, *self._entries)

    def _trace_and_compile(
        self, fn: Any, args: Any, kwargs: Any, path: Path, log: operator_log.Log
    ) -> tuple[Entry | Untraceable | Raised | _Crashed, FixedVariables]:
        fixed, replaced = FixedVariables(), self.options.replaced_functions()
        trace = functools.partial(
            trace_call,
            frozen=self.options.frozen,
            new_recorder=self.options.recorder(),
            executors=self.options.executors,
            cuts=self.pieces.cuts,
            nests_traces=not self.options.transforms,  # which see only the lines of the trace itself
            keeps_second_run=not self.options.strict,
            levels=(levels := torch_private.liftable_levels()),
        )
        bugs: dict[str, BaseException] = {}  # by stage. They count once fixed sizes have shown a way round.
        while True:
            with tracing_lock, functorch_private.without_levels() if levels else contextlib.nullcontext():
                result = trace(
                    fn, args, kwargs, path.outcomes, replaced, log, self._past, fixed, path.numbers
                )
            if not isinstance(result, Traced):
                return result, fixed
            if levels:
                return LiftedEntry(result, _lifted_jit(self.options, self.fallbacks)), fixed
            if result.symbolic_failure is not None:
                bugs["tracing with symbolic numbers"] = result.symbolic_failure
            try:
                with without_callers_modes():
                    compiled = compile_traces(result.recorded, self.options, self.agreement)
                    _name_successors(compiled, self.options)
                    entry = Entry(result, compiled, self._copies, self._jit)
                break
            except Exception as error:
                pass_on_if_from_signal(error)
                is_bug = internal_errors.is_bug(error, self.options)
                if result.recorded.solver is None or fixed.covers_all:
                    if is_bug:
                        return _Crashed(result.guards, error), fixed
                    raise
                fixed.covers_all = True
                fixed.reasons.append(f"compiling with symbolic numbers failed: {error!r}")
                if is_bug:
                    bugs["compiling with symbolic numbers"] = error
        for stage, bug in bugs.items():
            self.fallbacks.report_bug(
                internal_errors.describe(stage, bug), "is compiled for fixed sizes instead"
            )
        return entry, fixed

    def _refusal(self, site: Site | None) -> Abort | None:
        if not bytecode.IS_SUPPORTED:
            known = ", ".join(f"{major}.{minor}" for major, minor in bytecode.SUPPORTED_VERSIONS)
            return Abort(Reason.PYTHON_VERSION, known, sys.version.split()[0])
        if MISSING_REQUIRED:
            return Abort(Reason.TORCH_VERSION, MISSING_REQUIRED[0], torch.__version__)
        most = max(MOST_TRACES, self._misses.limit)
        if sum(each.site is site for each in self.compilations) + len(self._eager_entries) < most:
            return None
        cause = self.compilations[-1].reason if self.compilations else "it could not be traced"
        return Abort(Reason.TOO_MANY_TRACES, most, cause)

    def _why_compile(self, fn: Any, args: Any, kwargs: Any, path: Path) -> Miss:
        """The guard that fails in the version that comes closest."""

        def guards_passed(version: Guarded) -> int:
            try:
                result = version.walk(fn, args, kwargs)
            except Exception as error:
                pass_on_if_from_signal(error)
                return 0
            return result if type(result) is int else -1

        if type(fn) is Site and not any(each.site is fn for each in self.compilations):
            return Miss(f"the call goes on at {fn.location}", fn.location)
        if path.reason:
            return Miss(path.reason, path.location)
        if not (versions := self._entries or self._eager_entries):
            return Miss("it was the first call")
        closest = max(versions, key=guards_passed).failed_guard(fn, args, kwargs)
        return closest or Miss("another thread changed the cache")


def _derivatives_jit(options: Options) -> Jit:
    """The trace that is differentiated has been through the transforms already."""
    own = dataclasses.replace(
        options, strict=False, transforms=(), agree_on_recomputation=False, cuda_graphs=False, frozen=False
    )
    return functools.partial(JittedFunction, options=own, fallbacks=QuietFallbacks)


def _name_successors(compiled: Compiled, options: Options) -> None:
    """What an executor refuses at later sizes is jitted anew, since this trace can take no more guards."""
    jits: dict[Any, Jit] = {
        executor: _derivatives_jit(dataclasses.replace(options, executors=options.executors[position:]))
        for position, executor in enumerate(options.executors[:-1], 1)
    }
    for bound in compiled.final_lines():
        if (executor := cast(Any, bound.sym.executor)) in jits:
            executor._hand_on(bound, jits[executor])


def _lifted_jit(options: Options, fallbacks: Fallbacks) -> Jit:
    """It reports what it cannot compile as the function itself would."""
    own = dataclasses.replace(options, transforms=(), agree_on_recomputation=False, frozen=False)
    return functools.partial(JittedFunction, options=own, fallbacks=lambda *_: fallbacks)


# Traced code that reaches a jitted module's `forward` carries on into the original.
tracing_lookaside(JittedFunction.call)(
    passes_result_on(lambda m, jitted, fn, args, kwargs: m.call(fn, args, kwargs))
)


def saved_options(options: Options) -> Options:
    """For pickle and deepcopy. Built-in executors go by their place among the defaults, or by their name."""
    defaults = default_executors()
    built_in = tuple(map(type, defaults))
    executors: Any = [
        defaults.index(e) if e in defaults else e.name if type(e) in built_in else e
        for e in options.executors
    ]
    return dataclasses.replace(options, executors=executors)


def loaded_options(saved: Options) -> Options:
    keys: Any = saved.executors
    executors = resolve_executors([default_executors()[key] if type(key) is int else key for key in keys])
    return dataclasses.replace(saved, executors=executors)


def _load_function(fn: Any, saved: Options) -> JittedFunction:
    return JittedFunction(fn, loaded_options(saved))
