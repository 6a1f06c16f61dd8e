"""One jitted function's way to its entries on disk."""

from __future__ import annotations

import functools
import json
import os
import pickle
from pathlib import Path
from typing import Any

from sferic.entry import Entry
from sferic.executors.kernels.cache import mark_as_used
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.stopwatch import stage
from sferic.options import Options
from sferic.runtime import branches, observing
from sferic.storing import background, files, keys, pickling
from sferic.storing.identities import NotStorable
from sferic.storing.survey import Findings, Survey
from sferic.tracing.cuts import Cuts
from sferic.tracing.variation import PastCalls
from sferic.turns import tracing_lock


def is_on() -> bool:
    is_watched = type(observing.observer) is not observing.Observer  # for a report, which times each stage
    return os.environ.get("SFERIC_STORE_TRACES") != "0" and not is_watched


class Store:
    """`shared` is what all entries of the function hold, and a loaded one must hold too."""

    def __init__(self, options: Options, past: PastCalls, cuts: Cuts, shared: list[Any]) -> None:
        self._options, self._past, self._cuts, self._shared = options, past, cuts, shared
        self.loaded: set[Entry] = set()
        self._in_memory: set[Path] = set()
        self._key: str | None = None  # of the call that is being compiled, if its trace may be stored
        self._closest: tuple[int, Path] | None = None  # of the entries that did not fit the last call
        self._remarks: dict[Entry, list[str]] = {}

    def remarks_on(self, entry: Entry) -> list[str]:
        background.finish()
        return self._remarks.get(entry, [])

    @stage("looking on disk")
    def load(self, call: tuple[Any, Any, Any], way: branches.Path) -> tuple[Entry, Any] | None:
        """An entry whose guards hold for the call, and what its prologue loads."""
        self._closest = self._key = None
        if not is_on() or keys.refusal_of_options(self._options):
            return None
        self._key = keys.key_for(call[0], self._options)
        for path in files.candidates(self._key):
            try:
                if path not in self._in_memory and (found := self._load(path, call, way)):
                    return found
            except Exception as error:  # it is damaged, or has just been removed
                pass_on_if_from_signal(error)
                files.discard(path)
        return None

    def _load(self, path: Path, call: Any, way: branches.Path) -> tuple[Entry, Any] | None:
        table = pickle.loads(files.read(path, "table"))
        with tracing_lock:  # a trace changes outside objects for a moment
            findings = table.walk(*call, self._cuts)
        if not isinstance(findings, Findings):
            self._closest = max(self._closest or (-1, path), (findings, path))
            return None
        entry, values, varying = pickling.loads(files.read(path, "entry"), findings.values, self._shared)
        if way.rules_out(entry.branches):
            return None
        mark_as_used(path)
        self.loaded.add(entry)
        self._in_memory.add(path)
        self._past.values |= values
        self._past.varying |= varying
        return entry, findings.loaded

    def save_later(self, entry: Entry) -> None:
        """For the call for which `load` has just found nothing."""
        if not is_on():
            return
        remarks = self._remarks[entry] = self._why_none_fitted()
        if refusal := keys.refusal_of_options(self._options):
            remarks.append(f"Not stored on disk: {refusal}")
        elif self._key is not None:
            content = entry, dict(self._past.values), set(self._past.varying)
            background.later(functools.partial(self._save, self._key, content, remarks))

    def _why_none_fitted(self) -> list[str]:
        if self._closest is None:
            return []
        row, path = self._closest
        try:
            return [f"The closest trace on disk needs that {json.loads(files.read(path, 'needs'))[row]}"]
        except Exception as error:
            pass_on_if_from_signal(error)
            return []

    def _save(self, key: str, content: tuple[Entry, Any, Any], remarks: list[str]) -> None:
        try:
            self._in_memory.add(self._write(key, content))
        except Exception as error:  # a full disk, say, or an object that pickle does not know
            pass_on_if_from_signal(error)
            reason = str(error) if isinstance(error, NotStorable) else f"{type(error).__name__}: {error}"
            remarks.append(f"Not stored on disk: {reason}")

    def _write(self, key: str, content: tuple[Entry, Any, Any]) -> Path:
        entry = content[0]
        if refusal := keys.refusal_of_entry(entry):
            raise NotStorable(refusal)
        survey = Survey(entry.guards)
        printed = f"{entry.unit.traces[0]}{entry.epilogue_trace}" if survey.addresses else ""
        if any(str(address) in printed for address in survey.addresses):
            raise NotStorable("it leaves the address of an object behind")
        pickled = pickling.dumps(content, survey, self._shared)
        if any(map(self._cuts.is_break, survey.sites)):
            raise NotStorable("it ends before a line that runs as it is, and no guard watches the reason")
        table = survey.finish()
        wording = {need: str(need) for need in set(survey.needs)}
        needs = json.dumps([wording[need] for need in survey.needs]).encode()
        members = {"table": pickle.dumps(table), "entry": pickled, "needs": needs}
        identity = members["table"], entry.branches.outcome_keys, sorted(entry.branches.keys)
        return files.write(key, identity, members)
