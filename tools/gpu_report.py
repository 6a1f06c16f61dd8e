"""Say what the Triton kernels of the GPU benchmark would do, without a GPU.

Each workload is traced at its full size on tensors without data, and its kernels are compiled and inspected.
Each kernel that would have a contest with torch is taken to win it.
"""

import argparse
import collections
import dataclasses
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import torch
import triton
from gpu_workloads import FULL, WORKLOADS

import sferic
from sferic.executors.triton import TritonExecutor
from sferic.executors.triton.compiling import compile_for
from sferic.executors.triton.expressions import TYPES
from sferic.ir.symbols import DELETE

MOST_SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # of one program
_LEAST_STREAMED_BYTES = 2**20  # less takes no longer than the launch, however it is accessed


class Planner(TritonExecutor):
    """Plans kernels for tensors without data, and launches none."""

    def __init__(self):
        super().__init__(on_cpu=False)

    def accepts(self, tensor):
        return tensor.device.type == "meta" and tensor.dtype in TYPES

    def gpu_of(self, kernel):
        return 0

    def load(self, functions, gpu):
        return [lambda *arguments: None] * len(functions)


def planned(fn, args):
    """The traces that would run: forward, and backward if there is one."""
    jitted = sferic.jit(fn, executors=[Planner()], strict=True)
    jitted(*args)
    return [*sferic.last_traces(jitted)[-1:], *sferic.last_backward_traces(jitted)[-1:]]


def traces_of(workload, sizes=FULL, dtype=torch.bfloat16):
    with torch.set_grad_enabled(workload.needs_grad):
        return planned(*workload.build(sizes, "meta", dtype))


def _is_ours(bound):
    return bound.sym.executor is not None and bound.sym.executor.name == "triton"


def functions_of(traces):
    """One for each launch."""
    return [f for trace in traces for b in trace.bound_symbols if _is_ours(b) for f in b.sym.fn.functions]


def distinct(functions):
    return list({(f.source, *f.signature(False).values(), f.candidates): f for f in functions}.values())


def library_calls(traces):
    return sum(
        bool(b.sym.executor) and not (b.is_view or _is_ours(b)) for t in traces for b in t.bound_symbols
    )


def launches_of_a_layer(workload):
    """Torch's included."""
    two, three = (traces_of(workload, dataclasses.replace(FULL, layers=count)) for count in (2, 3))
    return len(functions_of(three)) + library_calls(three) - len(functions_of(two)) - library_calls(two)


# ----- Bytes


def _bytes_by_tensor(function):
    moved = collections.Counter()
    for tensor, elements in function.traffic:
        moved[tensor] += elements * tensor.dtype.itemsize
    return moved


def bytes_moved(traces):
    """By every load and store of the kernels. A second pass over a row counts, though a cache may hold it."""
    return sum(sum(_bytes_by_tensor(function).values()) for function in functions_of(traces))


def least_bytes(traces):
    """If the kernels moved once what they get from or give to anything else, and nothing besides."""
    least = 0
    for trace in traces:
        others = [b for b in trace.bound_symbols if not _is_ours(b) and not b.is_view and b.sym is not DELETE]
        outside = [*trace.args, *(proxy for bound in others for proxy in (*bound.operands, *bound.results))]
        shared = dict.fromkeys((getattr(proxy, "storage", None) for proxy in outside), 0)
        for bound in filter(_is_ours, trace.bound_symbols):
            kernel = bound.sym.fn.kernel  # which may have been planned for another layer's tensors
            tensors = [p for p in (*bound.operands, *bound.results) if hasattr(p, "storage")]
            here = dict(zip([*kernel.inputs, *kernel.outputs], tensors, strict=True))
            for function in bound.sym.fn.functions:
                for tensor, moved in _bytes_by_tensor(function).items():
                    if tensor in here and (storage := here[tensor].storage) in shared:
                        once = min(moved, tensor.layout.span * tensor.dtype.itemsize)
                        shared[storage] = max(shared[storage], once)
        least += sum(shared.values())
    return least


# ----- Compiled code


class Facts(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    narrowest_access: int  # in bytes, among those to the tensors that make up the kernel's traffic
    uses_tensor_cores: bool


_ACCESS = re.compile(r"\b(?:ld|st)\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[bufs](\d+)\s")
_PLACE = re.compile(r"\s*\.loc\s[^/]*// <sferic triton \w+>:(\d+)")
_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global.*\], (\w+)")


def _access_widths(ptx, source):
    """For each load and store of the source, the bytes that each of its instructions moves."""
    numbered = enumerate(source.splitlines(), 1)
    widths = {number: [] for number, line in numbered if "tl.load(" in line or "tl.store(" in line}
    found, is_inline = [], False  # inside inline assembly, line numbers count its own lines too
    for instruction in ptx.splitlines():
        is_inline = "begin inline asm" in instruction or (is_inline and "end inline asm" not in instruction)
        if not is_inline and (place := _PLACE.match(instruction)):
            found = widths.get(int(place[1]), [])
        elif access := _ACCESS.search(instruction):
            found.append(int(access[1] or 1) * int(access[2]) // 8)
        elif copy := _COPY.search(instruction):
            found.append(int(copy[1], 0))
    return widths.values()


def inspect(function, capability, blocks=None):
    compiled = compile_for(function, capability, blocks)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx, moved = compiled.asm["ptx"], [count * tensor.dtype.itemsize for tensor, count in function.traffic]
    accesses = zip(moved, _access_widths(ptx, function.source), strict=True)
    least = max(_LEAST_STREAMED_BYTES, max(moved) / 8)
    streamed = [min(widths) for count, widths in accesses if count >= least]
    has_mma = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx) is not None
    return Facts(registers, stack, compiled.metadata.shared, min(streamed, default=16), has_mma)


def faults(function, capability, facts):
    multiplies_halves = "tl.dot" in function.source and "ieee" not in function.source
    checks = {
        f"accesses of {facts.narrowest_access} bytes": facts.narrowest_access < 16,
        f"{facts.spilled_bytes} bytes of spills": facts.spilled_bytes > 0,
        f"{facts.shared_bytes} bytes of shared memory": facts.shared_bytes > MOST_SHARED_BYTES[capability],
        "no tensor cores": multiplies_halves and not facts.uses_tensor_cores,
    }
    return [f"{function.schedule} on sm_{capability}: {fault}" for fault, is_so in checks.items() if is_so]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", nargs="*", default=[""], help="only workloads whose name has one of these")
    parser.add_argument("--sm", nargs="*", type=int, default=[80, 90, 100], choices=MOST_SHARED_BYTES)
    parser.add_argument("--every-candidate", action="store_true", help="all block sizes that tuning tries")
    parser.add_argument("--verbose", action="store_true", help="also a line for each compiled kernel")
    options = parser.parse_args()
    print(
        "| work | launches | library calls | both, for a layer | MB moved | least MB | ratio "
        "| most registers | most shared KB |"
    )
    print("| --- " * 9 + "|")
    found = []
    for workload in (w for w in WORKLOADS if any(word in w.name for word in options.k)):
        traces, facts = traces_of(workload), []
        for function in distinct(functions_of(traces)):
            for blocks in function.candidates[: None if options.every_candidate else 1]:
                for capability in options.sm:
                    facts.append(inspect(function, capability, blocks))
                    found += [
                        f"{workload.name}, {blocks}, {f}" for f in faults(function, capability, facts[-1])
                    ]
                    if options.verbose:
                        print(
                            f"  {function.schedule}, sm_{capability}, {blocks}: {facts[-1]}", file=sys.stderr
                        )
        moved, least = bytes_moved(traces), least_bytes(traces)
        cells = [
            workload.name,
            len(functions_of(traces)),
            library_calls(traces),
            launches_of_a_layer(workload) if workload.name.startswith("llama_decoding") else "",
            *(f"{count / 1e6:.1f}" for count in (moved, least)),
            f"{moved / least:.2f}",
            max((each.registers for each in facts), default=""),
            max((-(-each.shared_bytes // 1024) for each in facts), default=""),
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
