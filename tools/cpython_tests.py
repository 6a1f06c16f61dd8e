"""Run CPython's own language tests under `sferic.interpret`, and report the share that pass.

The tests come from the standard library's `test` package. Each one runs natively first, and counts only
if it passes there. Each module gets a process of its own, since a failure can be a crash.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import gc
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import types
import unittest
import warnings

import sferic
from sferic.interpreter import bytecode, mirrors

MODULES = """
    asyncgen augassign binop bool class compare contains contextlib coroutines dataclasses decorators
    descr dictcomps except_star exception_variations exceptions fstring funcattrs generators grammar index
    isinstance iter keywordonlyarg listcomps named_expressions opcodes patma positional_only_arg property
    raise richcmp scope setcomps subclassinit super type_params unary unpack with yield_from
"""
SECONDS_PER_TEST = 5  # of processor time
SECONDS_OF_WAITING = 120
MIRRORS = {mirrors._calling.__code__.co_code, mirrors._suspended.__code__.co_code}


class TooSlow(KeyboardInterrupt):
    pass


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


@contextlib.contextmanager
def watching(escapes):
    """Adds to `escapes` each Python function that the interpreter reaches, and does not interpret."""

    def on_call(frame, *_):
        is_program = not module_of(frame).startswith(("sferic", "namedtuple_", "dis", __name__))
        is_from_interpreter = module_of(frame.f_back).startswith("sferic.interpreter")
        if is_program and is_from_interpreter and not is_stub(frame.f_code):
            escapes.add(frame.f_code.co_name)

    def on_start(code, offset):
        frame = sys._getframe(1)
        return sys.monitoring.DISABLE if module_of(frame).startswith("sferic") else on_call(frame)

    if hasattr(sys, "monitoring"):  # several times as fast
        sys.monitoring.use_tool_id(4, "escapes")
        sys.monitoring.register_callback(4, sys.monitoring.events.PY_START, on_start)
        sys.monitoring.set_events(4, sys.monitoring.events.PY_START)
    else:
        sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)
        if hasattr(sys, "monitoring"):
            sys.monitoring.set_events(4, 0)
            sys.monitoring.free_tool_id(4)


def is_stub(code):
    return code.co_code in MIRRORS or code.co_filename == bytecode.__file__


def module_of(frame):
    return "" if frame is None else str(dict.get(frame.f_globals, "__name__"))


def interpreted(method, escapes):
    return watching(escapes)(sferic.interpret(method))


def failure(case, name, wrap):
    """None if the test passes, else the last line of its error."""
    fresh, result = type(case)(name), unittest.TestResult()
    setattr(fresh, name, wrap(getattr(fresh, name)))
    signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_TEST)
    faulthandler.dump_traceback_later(SECONDS_OF_WAITING, exit=True, file=sys.__stderr__)
    try:
        unittest.TestSuite([fresh]).run(result)
    except TooSlow:
        return "timed out"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
    problems = result.errors + result.failures + result.skipped
    return problems[0][1].strip().splitlines()[-1] if problems else None


def run_module(module, report, done, watch):
    """Appends a line to the report before each test and after it, so that a crash can be pinned on one."""

    def too_slow(*_):
        raise TooSlow

    def note(case, error, escapes=()):
        print(json.dumps([case.id(), [error, sorted(escapes)]]), file=report, flush=True)

    signal.signal(signal.SIGPROF, too_slow)
    warnings.simplefilter("ignore")
    for case in cases(unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(module))):
        name = case.id().rpartition(".")[2]
        is_method = isinstance(getattr(case, name, None), types.MethodType)  # not a doctest
        if is_method and case.id() not in done and failure(case, name, lambda method: method) is None:
            note(case, "crashed")
            escapes = set()
            wrap = functools.partial(interpreted, escapes=escapes) if watch else sferic.interpret
            note(case, failure(case, name, wrap), escapes)


def read(path):
    with open(path) as report:
        return dict(map(json.loads, report))


def run_quietly(module, folder, watch):
    gc.freeze()  # many tests collect garbage, and would walk all of torch each time
    os.chdir(folder)
    with open("output", "w") as output, open("report", "a") as report:
        for stream in (sys.__stdout__, sys.__stderr__):
            os.dup2(output.fileno(), stream.fileno())
        run_module(f"test.test_{module}", report, read("report"), watch)


def results(module, watch=False):
    """Each test's error and escapes. After a crash, another process carries on with the next test."""
    with tempfile.TemporaryDirectory() as folder:
        count = 0
        while True:
            child = multiprocessing.get_context("fork").Process(
                target=run_quietly, args=(module, folder, watch)
            )
            child.start()
            child.join()
            outcomes = read(os.path.join(folder, "report"))
            if not child.exitcode:
                return outcomes
            if len(outcomes) == count:
                with open(os.path.join(folder, "output")) as output:
                    print(f"test_{module} cannot be run: {output.read().strip().splitlines()[-1:]}")
                return outcomes
            count = len(outcomes)


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"  # every run is to make its traces
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="such as `generators`; by default, all the language tests")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the tests that fail")
    parser.add_argument("--escapes", action="store_true", help="count the functions that ran natively")
    parser.add_argument("--tests", metavar="FOLDER", help="another Python's `test` package, if this has none")
    options = parser.parse_args()
    if options.tests:
        importlib.import_module("test").__path__.insert(0, os.path.abspath(options.tests))
    if unknown := [module for module in options.modules or ["grammar"] if not exists(module)]:
        parser.error(f"this Python has no test.test_{unknown[0]}; see --tests")
    everything = []
    for module in options.modules or filter(exists, MODULES.split()):
        outcomes = results(module, options.escapes)
        everything += outcomes.values()
        failures = {test: error for test, (error, _) in outcomes.items() if error is not None}
        print(f"test_{module:22} {len(outcomes) - len(failures):4} of {len(outcomes)}", flush=True)
        for test, error in failures.items() if options.verbose else ():
            print(f"    {test.split('.', 2)[2]}: {error:.140}")
    passed, total = [escapes for error, escapes in everything if error is None], len(everything) or 1
    print(f"Python {sys.version.split()[0]}: {len(passed)} of {total} pass ({len(passed) / total:.1%})")
    if options.escapes:
        counts = collections.Counter(name for escapes in passed for name in escapes)
        print(f"In {passed.count([])} of them, CPython ran no Python function. In the others, it called:")
        print(", ".join(f"{name} {count}" for name, count in counts.most_common()))


def exists(module):
    return importlib.util.find_spec(f"test.test_{module}") is not None


if __name__ == "__main__":
    main()
