"""Run CPython's own language tests under `sferic.interpret`, and report the share that pass.

The tests come from the standard library's `test` package. Each one runs natively first, and counts only
if it passes there. Each module gets a process of its own, since a failure can be a crash.
"""

import argparse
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

MODULES = """
    asyncgen augassign binop bool class compare contains contextlib coroutines dataclasses decorators
    descr dictcomps except_star exception_variations exceptions fstring funcattrs generators grammar index
    isinstance iter keywordonlyarg listcomps named_expressions opcodes patma positional_only_arg property
    raise richcmp scope setcomps subclassinit super type_params unary unpack with yield_from
"""
SECONDS_PER_TEST = 5


class TooSlow(KeyboardInterrupt):
    pass


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


def failure(case, name, wrap):
    """None if the test passes, else the last line of its error."""
    fresh, result = type(case)(name), unittest.TestResult()
    setattr(fresh, name, wrap(getattr(fresh, name)))
    signal.alarm(SECONDS_PER_TEST)
    try:
        unittest.TestSuite([fresh]).run(result)
    except TooSlow:
        return "timed out"
    finally:
        signal.alarm(0)
    problems = result.errors + result.failures + result.skipped
    return problems[0][1].strip().splitlines()[-1] if problems else None


def run_module(module, report, done):
    """Appends a line to the report before each test and after it, so that a crash can be pinned on one."""

    def too_slow(*_):
        raise TooSlow

    signal.signal(signal.SIGALRM, too_slow)
    warnings.simplefilter("ignore")
    for case in cases(unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(module))):
        name = case.id().rpartition(".")[2]
        is_method = isinstance(getattr(case, name, None), types.MethodType)  # not a doctest
        if is_method and case.id() not in done and failure(case, name, lambda method: method) is None:
            print(json.dumps([case.id(), "crashed"]), file=report, flush=True)
            print(json.dumps([case.id(), failure(case, name, sferic.interpret)]), file=report, flush=True)


def read(path):
    with open(path) as report:
        return dict(map(json.loads, report))


def run_quietly(module, folder):
    os.chdir(folder)
    with open("output", "w") as output, open("report", "a") as report:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        run_module(f"test.test_{module}", report, read("report"))


def results(module):
    """After a crash, another process carries on with the next test."""
    with tempfile.TemporaryDirectory() as folder:
        count = 0
        while True:
            child = multiprocessing.get_context("fork").Process(target=run_quietly, args=(module, folder))
            child.start()
            child.join()
            outcomes = read(os.path.join(folder, "report"))
            if not child.exitcode:
                return outcomes
            if len(outcomes) == count:
                with open(os.path.join(folder, "output")) as output:
                    sys.exit(f"test_{module} cannot be run:\n{output.read()}")
            count = len(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="such as `generators`; by default, all the language tests")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the tests that fail")
    options = parser.parse_args()
    if unknown := [module for module in options.modules or ["grammar"] if not exists(module)]:
        parser.error(f"this Python has no test.test_{unknown[0]}")
    gc.freeze()  # many tests collect garbage, and would walk all of torch each time
    passed = total = 0
    for module in options.modules or filter(exists, MODULES.split()):
        outcomes = results(module)
        failures = {test: error for test, error in outcomes.items() if error is not None}
        passed, total = passed + len(outcomes) - len(failures), total + len(outcomes)
        print(f"test_{module:22} {len(outcomes) - len(failures):4} of {len(outcomes)}", flush=True)
        for test, error in failures.items() if options.verbose else ():
            print(f"    {test.split('.', 2)[2]}: {error:.140}")
    print(f"Python {sys.version.split()[0]}: {passed} of {total} pass ({passed / max(total, 1):.1%})")


def exists(module):
    return importlib.util.find_spec(f"test.test_{module}") is not None


if __name__ == "__main__":
    main()
