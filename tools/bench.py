"""Time eager, torch.compile and Sferic side by side, on the device at hand.

Results are checked against eager before anything is timed. The contenders then take turns, in rotating
order, and each figure is the median of its turns. Both compilers start with empty caches.
"""

import argparse
import functools
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch.profiler import ProfilerActivity, profile
from workloads import WORKLOADS

import sferic

CONTENDERS = {
    "eager": lambda fn: fn,
    "torch.compile": torch.compile,
    "sferic": lambda fn: sferic.jit(fn, strict=True),
}
UNQUANTIZED = "unquantized eager"
SECONDS_PER_TURN = 0.02


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def seconds_per_call(call, device, calls=1):
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def peak_bytes(call, device):
    """The most tensor memory that one call holds at once, beyond what was there before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def prepare(workload, options):
    """For each contender, a function that does the work once and returns what is to be checked."""
    torch.manual_seed(0)
    torch.set_grad_enabled(workload.needs_grad)
    fn, args, *unquantized = workload.build(options.device, getattr(torch, options.dtype))
    run = functools.partial(forward_and_backward(fn, args) if workload.needs_grad else forward, args=args)
    runnables = {name: wrap(fn) for name, wrap in CONTENDERS.items()} | dict(zip([UNQUANTIZED], unquantized))
    return {name: functools.partial(run, runnable) for name, runnable in runnables.items()}


def forward(fn, args):
    return fn(*args)


def forward_and_backward(fn, args):
    learned = [t for t in (fn.parameters() if isinstance(fn, torch.nn.Module) else args) if t.requires_grad]
    with torch.no_grad():
        seed = torch.randn_like(fn(*args))

    def run(fn, args):
        result = fn(*args)
        return result.detach(), *torch.autograd.grad(result, learned, seed)

    return run


def check(name, result, expected, tolerance):
    for got, wanted in (
        zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]
    ):
        scale = max(1.0, wanted.abs().max().item())
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance * scale, msg=lambda m: f"{name}: {m}"
        )


def measure(workload, options):
    calls, first_call = prepare(workload, options), {}
    tolerance = workload.tolerance if options.dtype == "float32" else 5e-2
    for name, call in calls.items():
        first_call[name] = seconds_per_call(call, options.device)
        if name != UNQUANTIZED:
            check(name, call(), calls["eager"](), tolerance)
    batch = {
        name: max(1, int(SECONDS_PER_TURN / seconds_per_call(c, options.device, 2)))
        for name, c in calls.items()
    }
    samples, names = {name: [] for name in calls}, list(calls)
    for turn in range(options.turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(seconds_per_call(calls[name], options.device, batch[name]))
    return {
        name: {
            "seconds": statistics.median(samples[name]),
            "first_call": first_call[name],
            "peak": peak_bytes(calls[name], options.device),
        }
        for name in calls
    }


def empty_caches(folder):
    """Inductor keeps its precompiled headers in the temporary folder, so that moves too."""
    return dict.fromkeys(
        ("SFERIC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), folder
    )


def cold_start(workload, contender, options):
    """Seconds to the first result in a new process, where nothing has warmed either compiler up."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--device", options.device, "--dtype", options.dtype]
        command += ["--first-call", workload.name, contender]
        done = subprocess.run(
            command, env=os.environ | empty_caches(folder), stdout=subprocess.PIPE, check=True
        )
    return json.loads(done.stdout.splitlines()[-1])


def print_group(group, results):
    print(f"\n### {group}\n")
    print("| work | eager | torch.compile | Sferic | over eager | over torch.compile ", end="")
    print("| first call, s (torch.compile / Sferic) | peak MB (eager / torch.compile / Sferic) |")
    print("| --- " * 8 + "|")
    for name, row in results.items():
        row = {contender: row[contender] for contender in CONTENDERS}
        eager, peer, ours = row.values()
        cells = [
            name,
            *(f"{entry['seconds'] * 1e3:.3g} ms" for entry in row.values()),
            *(f"{entry['seconds'] / ours['seconds']:.2f}x" for entry in (eager, peer)),
            " / ".join(f"{entry['first_call']:.2f}" for entry in (peer, ours)),
            " / ".join(f"{entry['peak'] / 2**20:.1f}" for entry in row.values()),
        ]
        print(f"| {' | '.join(cells)} |")
    means = [
        statistics.geometric_mean(row[peer]["seconds"] / row["sferic"]["seconds"] for row in results.values())
        for peer in ("eager", "torch.compile")
    ]
    print(f"| geometric mean | | | | {means[0]:.2f}x | {means[1]:.2f}x | | |", flush=True)
    for name, row in results.items():
        if UNQUANTIZED in row:
            seconds = row[UNQUANTIZED]["seconds"]
            print(f"\n{name}: the unquantized model takes {seconds * 1e3:.3g} ms in eager, ", end="")
            print(f"{seconds / row['sferic']['seconds']:.2f}x Sferic's time", flush=True)


def main():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "-k", nargs="*", default=[""], help="only workloads whose name or group contains one of these"
    )
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"]
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument(
        "--no-cold-start", action="store_true", help="skip GPT-2's first call in new processes"
    )
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    by_name = {workload.name: workload for workload in WORKLOADS}
    if options.first_call:
        name, contender = options.first_call
        print(seconds_per_call(prepare(by_name[name], options)[contender], options.device))
        return
    chosen = [w for w in WORKLOADS if any(word in w.name or word in w.group for word in options.k)]
    if not chosen:
        parser.error(f"no workload matches; the names are {', '.join(by_name)}")

    hardware = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, {options.dtype}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(empty_caches(folder))
        for group, workloads in itertools.groupby(chosen, key=lambda workload: workload.group):
            print_group(group, {workload.name: measure(workload, options) for workload in workloads})
        if by_name["gpt2"] in chosen and not options.no_cold_start:
            peer, ours = (cold_start(by_name["gpt2"], name, options) for name in ("torch.compile", "sferic"))
            print(
                f"\nGPT-2's first call in a new process with empty caches: torch.compile {peer:.1f} s, ",
                end="",
            )
            print(f"Sferic {ours:.1f} s, {peer / ours:.1f}x")


if __name__ == "__main__":
    main()
