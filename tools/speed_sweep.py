"""Look for programs that take more than 1.25 times eager's time, plus 30 µs.

    python tools/speed_sweep.py [cliffs] [operators] [fuzzed] [--cpu-time] [--match TEXT] [--all]

The programs are kinds on which fusion easily loses, the samples of PyTorch's operator database, and the
fuzzer's. The last two are stretched to a small and a large size. Each slow one is listed with what it ran.
"""

import argparse
import itertools
import os
import sys
import time
import zlib

import torch
from batching import collect_garbage_rarely, run_batched
from speeds.timing import Trial

SIZES = (2**13, 2**19)  # elements
OTHER_DTYPES = (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8)


def cliffs(options):
    from speeds.cliffs import cliff_cases

    return cliff_cases()


def operators(options):
    from speeds.drawn import OPERATORS, operator_cases

    def settings(name):
        if options.dtype:
            return [(getattr(torch, dtype), size) for dtype in options.dtype for size in options.sizes]
        other = OTHER_DTYPES[zlib.crc32(name.encode()) % len(OTHER_DTYPES)]
        return [*((torch.float32, size) for size in options.sizes), (other, options.sizes[-1])]

    return operator_cases([name for name in OPERATORS if _matches(name, options)], settings)


def fuzzed(options):
    from speeds.drawn import fuzzed_cases

    return fuzzed_cases(range(*map(int, options.seeds.split(":"))), options.sizes)


PARTS = {part.__name__: part for part in (cliffs, operators, fuzzed)}


def _matches(name, options):
    return any(text in name for text in options.match)


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"  # every run is to make its traces
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parser.add_argument("--cpu-time", action="store_true", help="use one thread, as on a busy machine")
    parser.add_argument("--match", nargs="+", default=[""], help="only programs with such a text in the name")
    parser.add_argument("--dtype", nargs="+", help="of operators; by default float32 and one other")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in elements")
    parser.add_argument("--seeds", default="0:200", help="of the fuzzer's programs, as start:stop")
    parser.add_argument("--all", action="store_true", help="list the fast programs too")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    if options.cpu_time:
        torch.set_num_threads(1)
    clock = time.thread_time if options.cpu_time else time.perf_counter
    cases = itertools.chain(*(PARTS[part](options) for part in options.parts or PARTS))
    collect_garbage_rarely()
    timed = slow = 0
    trials = (Trial(case, clock) for case in cases if _matches(case.name, options))
    for trial, timing in run_batched(trials, size=16):
        if timing is not None:
            timed, slow = timed + 1, slow + timing.is_slow
            if timing.is_slow or options.all:
                print(
                    f"{'SLOW' * timing.is_slow:4} {timing.ours / timing.eager:5.2f}x"
                    f" of {timing.eager * 1e6:6.0f} µs  {trial.case.name}: {' '.join(timing.work):.100}",
                    flush=True,
                )
    print(f"{slow} of {timed} programs are slower than eager")
    return int(slow > 0)


if __name__ == "__main__":
    sys.exit(main())
