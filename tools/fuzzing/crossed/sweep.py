"""Check many crossed programs in worker processes, so that a crash is a finding and not the end."""

import collections
import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
import traceback

import torch
from batching import Batch, collect_garbage_rarely

from fuzzing.crossed.evidence import SIGNS
from fuzzing.crossed.programs import CrossedProgram

_FORK = multiprocessing.get_context("fork")  # a new worker imports nothing
_PROGRAMS_PER_WORKER = 1000  # kernels are never unloaded, and a process may map only so many files
_PATIENCE = 300  # seconds, after which a program counts as hung


def _verdict(program):
    """What went wrong, if anything did, and what ran."""
    try:
        return None, program.check()
    except Exception as error:
        lines = traceback.format_exception_only(error)
        if not (isinstance(error, AssertionError) and str(error)):
            lines += traceback.format_tb((error.__cause__ or error).__traceback__, limit=-4)
        return "".join(lines).strip(), set()


class _Worker:
    def __init__(self):
        self.connection, theirs = _FORK.Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = _FORK.Process(target=self._serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self.served, self.has_crashed = 0, False

    def _serve(self, connection):
        self.connection.close()
        torch.set_num_threads(1)
        os.dup2(self._log.fileno(), 2)
        faulthandler.register(signal.SIGALRM, file=2, chain=True)  # shows where it hangs, and ends it
        with Batch().collecting():
            while True:
                program = connection.recv()
                signal.alarm(_PATIENCE)
                verdict = _verdict(program)
                signal.alarm(0)
                connection.send(verdict)

    def send(self, program):
        self._log.seek(0)
        self._log.truncate()
        self.connection.send(program)
        self.served += 1

    def receive(self):
        try:
            return self.connection.recv()
        except EOFError:
            self._process.join()
            self._log.seek(0)
            code, self.has_crashed = self._process.exitcode, True
            cause = signal.Signals(-code).name if code < 0 else f"status {code}"
            return f"The process ended with {cause}.\n{self._log.read(2500)}".strip(), set()

    def close(self):
        self._process.kill()
        self._process.join()
        self.connection.close()
        self._log.close()


def verdicts(programs, worker_count=1):
    """For pairs of a label and a program, yields each pair with its failure and what ran, as they finish."""
    programs, busy = iter(programs), {}

    def give_work(worker=None):
        job = next(programs, None)
        if worker and (job is None or worker.has_crashed or worker.served == _PROGRAMS_PER_WORKER):
            worker = worker.close()
        if job is not None:
            worker = worker or _Worker()
            worker.send(job[1])
            busy[worker.connection] = worker, job

    try:
        for _ in range(worker_count):
            give_work()
        while busy:
            for connection in multiprocessing.connection.wait(busy):
                worker, job = busy.pop(connection)
                verdict = worker.receive()
                give_work(worker)
                yield *job, *verdict
    finally:
        for worker, _ in busy.values():
            worker.close()


def shrunk(program, failure):
    """A program from which nothing more can go without changing the kind of failure, and its failure."""
    with contextlib.closing(verdicts(enumerate(program.smaller()))) as tried:
        alike = (
            (smaller, other) for _, smaller, other, _ in tried if other and _kind(other) == _kind(failure)
        )
        found = next(alike, None)
    return shrunk(*found) if found else (program, failure)


def _kind(failure):
    """The class of the exception, or how the process ended."""
    return re.match(r"[^:\n]*", failure)[0]


def sweep(seeds, worker_count, shrinks):
    """Prints each failure and a summary, and returns the number of failures."""
    torch.set_num_threads(1)
    collect_garbage_rarely()
    failures, used, ran = 0, collections.Counter(), collections.Counter(dict.fromkeys(SIGNS, 0))
    start = time.monotonic()
    programs = ((seed, CrossedProgram.random(seed)) for seed in seeds)
    for done, (seed, program, failure, covered) in enumerate(verdicts(programs, worker_count), 1):
        used.update(program.features())
        ran.update(covered)
        if failure:
            failures += 1
            program, failure = shrunk(program, failure) if shrinks else (program, failure)
            print(f"# seed {seed}\n{program}\n{failure}\n", flush=True)
        if done % 50 == 0:
            progress = f"{done} of {len(seeds)} done in {time.monotonic() - start:.0f} s, {failures} differ"
            print(progress, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
    seconds = sum(os.times()[:4])
    print(f"{len(seeds)} crossed programs in {seconds:.0f} CPU seconds: {failures} differ from eager")
    for title, counts in ("Drawn with:", used), ("Of those that agree, ran with:", ran):
        print(title, *(f"  {count:5} {what}" for what, count in counts.most_common()), sep="\n")
    return failures
