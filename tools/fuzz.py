"""Compare random tensor programs with eager: values, dtypes, strides, aliasing, writes and gradients.

    python tools/fuzz.py --executor c --seeds 0:1000 [--dynamic] [--device cuda]
    python tools/fuzz.py --crossed --seeds 0:1000 [--workers 2]

The second draws programs that cross features; docs/conformance.md says how those are judged. In the first,
results of operators that are correctly rounded must match bit for bit. The others carry a bound on their
error, and feed only operators that pass an error on by a known factor. A gradient may differ by four times
what eager's moves when each node of its graph rounds otherwise. Where eager raises, so must the program.
"""

import argparse
import collections
import dataclasses
import faulthandler
import sys
import traceback

import torch
import torch.nn.functional as F
from batching import collect_garbage_rarely, run_batched
from fuzzing.comparing import assert_no_internal_error, compare_call
from fuzzing.forms import BRANCHES, WRITES
from fuzzing.programs import draw

import sferic
from sferic.ir import verify
from sferic.ir.symbols import Effect


@dataclasses.dataclass
class Program:
    inputs: list
    steps: list
    outputs: list
    calls: tuple = ({}, {})  # each maps lengths in the inputs' shapes to others
    is_dynamic: bool = False
    device: str = "cpu"

    @classmethod
    def random(cls, seed, is_dynamic=False, device="cpu"):
        return cls(*draw(seed, is_dynamic), is_dynamic, device)

    def source(self):
        lines = [f"def program({', '.join(f'x{i}' for i in range(len(self.inputs)))}):"]
        lines += [f"{step.name} = {step.text}" for step in self.steps]
        return "\n    ".join([*lines, f"return [{', '.join(self.outputs)}]"])

    def __str__(self):
        notes = [f"# x{i}: {spec}" for i, spec in enumerate(self.inputs)]
        return "\n".join([*notes, *[f"# sizes: {self.calls}"] * self.is_dynamic, self.source()])

    def check(self, executor):
        """Raises unless a first call and later ones all match eager. Returns the jitted function."""
        trial = Trial(self, executor)
        trial.run()
        return trial.jitted

    def failure(self, executor):
        return Trial(self, executor)()

    def shrunk(self, executor):
        """A program with as few steps as will still fail."""
        program = self
        for step in reversed(self.steps):
            steps = [other for other in program.steps if other is not step]
            if not any(step.name in other.operands for other in steps):
                outputs = [name for name in program.outputs if name != step.name]
                for extra in ([], [name for name in step.operands if name not in outputs]):
                    smaller = dataclasses.replace(self, steps=steps, outputs=outputs + extra)
                    if smaller.failure(executor):
                        program = smaller
                        break
        return program


class Trial:
    """The calls of one program. After an interruption, it carries on with the call that it was making."""

    def __init__(self, program, executor, seed=None):
        namespace = {"torch": torch, "F": F}
        exec(program.source(), namespace)
        self.program, self.seed = program, seed
        self.jitted = sferic.jit(namespace["program"], [executor], strict=True, dynamic=program.is_dynamic)
        self.covered = set()
        self._call_count = 0

    def run(self):
        for sizes in self.program.calls[self._call_count :]:
            self.covered |= compare_call(self.program, self.jitted, self._call_count, sizes)
            self._call_count += 1
        assert_no_internal_error(self.jitted)
        used, compiles = {step.form for step in self.program.steps}, sferic.stats(self.jitted).compiles
        if compiles:
            executed = sferic.last_traces(self.jitted)[-1]
            reads_values = any(b.effects & (Effect.EXITS | Effect.NUMBERS) for b in executed.bound_symbols)
            assert compiles == 1 or reads_values or self.program.is_dynamic, "it recompiled"
            for trace in (executed, *sferic.last_backward_traces(self.jitted)[-1:]):
                verify(trace)
        facts = {
            "writes": not used.isdisjoint(WRITES),
            "branches": not used.isdisjoint(BRANCHES),
            "more than one trace": compiles > 1,
            "a trace that served other sizes": self.program.is_dynamic
            and compiles < len(self.program.calls) - 1,
        }
        reasons = (reason for each in self.jitted.compilations for reason in each.fixed_because)
        self.covered |= {f"sizes fixed because {reason:.150}" for reason in reasons}
        self.covered |= {fact for fact, holds in facts.items() if holds}

    def __call__(self):
        """What went wrong, if anything did."""
        faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)  # a hang is a failure too
        try:
            self.run()
        except AssertionError as error:
            return f"call {self._call_count}: {str(error) or traceback.format_exc(-2)}"
        except Exception:
            return f"call {self._call_count}: {traceback.format_exc(-3)}"
        finally:
            faulthandler.cancel_dump_traceback_later()
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--executor", default="c")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", default="0:200", help="a range, as start:stop")
    parser.add_argument(
        "--dynamic", action="store_true", help="call each at five sizes, with 0 and 1 among them"
    )
    parser.add_argument("--no-shrink", action="store_true", help="print a program that fails as it was drawn")
    parser.add_argument("--crossed", action="store_true", help="cross features, with the default executors")
    parser.add_argument("--workers", type=int, default=1, help="processes, for --crossed")
    options = parser.parse_args()
    seeds, failures, covered = range(*map(int, options.seeds.split(":"))), 0, collections.Counter()
    if options.crossed:
        from fuzzing.crossed.sweep import sweep  # which needs torchao

        return int(sweep(seeds, options.workers, not options.no_shrink) > 0)
    collect_garbage_rarely()
    programs = (Program.random(seed, options.dynamic, options.device) for seed in seeds)
    trials = (Trial(program, options.executor, seed) for program, seed in zip(programs, seeds))
    for done, (trial, failure) in enumerate(run_batched(trials), 1):
        covered.update(trial.covered)
        if failure:
            failures += 1
            program = trial.program if options.no_shrink else trial.program.shrunk(options.executor)
            failure = failure if program is trial.program else program.failure(options.executor)
            print(f"# seed {trial.seed}\n{program}\n{failure}\n", flush=True)
        if done % 250 == 0:
            print(f"{done} done, {failures} differ", file=sys.stderr, flush=True)
    print(f"{len(seeds)} programs through {options.executor}: {failures} differ from eager")
    print(*(f"  {count} with {what}" for what, count in covered.most_common()), sep="\n")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
