"""Time Sferic beside eager, torch.compile and inference engines, on the device at hand.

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
from unittest import mock

import decoding
import engines
import hardware
import llama_cpp_peer
import optimizer_steps
import torch
from bench_report import (
    EAGER,
    OURS,
    PEER,
    SYMBOLIC,
    UNQUANTIZED,
    draw,
    over_best_peer,
    print_group,
    print_table,
)
from torch.profiler import ProfilerActivity, profile
from workloads import BY_NAME, matching

import sferic
from sferic.storing import background

CONTENDERS = {EAGER: lambda fn: fn, PEER: torch.compile, OURS: lambda fn: sferic.jit(fn, strict=True)}
BESIDE_ENGINES = {EAGER: lambda fn: fn, OURS: lambda fn: sferic.jit(fn, strict=True, frozen=True)}
STARTS = {"GPT-2's first call": ("gpt2", PEER), "the first answer": ("generate", EAGER)}
SECONDS_PER_TURN = 0.02
SECONDS_TO_STOP_SPINNING = 0.05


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


def take_over_cores(call):
    """Each engine has its own threads, which spin for a while after a call, and then have to be woken."""
    time.sleep(SECONDS_TO_STOP_SPINNING)
    call()


def peak_bytes(call, device):
    """The most tensor memory that one call holds at once, beyond what was there before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        # If Sferic saw the profiler, it would launch its kernels one by one, and not as in the timed calls.
        mock.patch.object(torch.autograd.profiler, "_is_profiler_enabled", False),
    ):
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def prepare(workload, options):
    """For each contender, a function that does the work once and returns what is to be checked.

    Also the bytes that the work has to read, if they are known.
    """
    torch.set_grad_enabled(workload.needs_grad)
    fn, args, *unquantized = workload.seeded(options.device, workload.dtype or options.dtype)
    if workload.optimizer:
        return optimizer_steps.steps(workload.optimizer, fn, CONTENDERS), None
    run = workload.drive or (forward_and_backward(fn, args) if workload.needs_grad else forward)
    contenders = BESIDE_ENGINES if workload.against_engines else CONTENDERS
    runnables = {name: wrap(fn) for name, wrap in contenders.items()} | dict(zip([UNQUANTIZED], unquantized))
    if workload.has_symbolic_twin:
        runnables[SYMBOLIC] = sferic.jit(fn, strict=True, dynamic=True)
    calls = {name: functools.partial(run, runnable, args=args) for name, runnable in runnables.items()}
    if workload.against_engines:
        calls |= engines.calls(*workload.seeded("cpu", "float32"), workload.dtype)
    return calls, bytes_read(fn, args) + getattr(run, "seed", torch.empty(0)).nbytes


def bytes_read(fn, args):
    """Of the arguments and the weights, without tables that are only looked into."""
    modules = fn.modules() if isinstance(fn, torch.nn.Module) else ()
    weights = {
        p for m in modules if not isinstance(m, torch.nn.Embedding) for p in m.parameters(recurse=False)
    }
    return sum(getattr(t, "qdata", t).nbytes for t in (*args, *weights) if isinstance(t, torch.Tensor))


def forward(fn, args):
    return fn(*args)


def forward_and_backward(fn, args):
    learned = [t for t in (fn.parameters() if isinstance(fn, torch.nn.Module) else args) if t.requires_grad]
    with torch.no_grad():
        seed = torch.randn_like(fn(*args))

    def run(fn, args):
        result = fn(*args)
        return result.detach(), *torch.autograd.grad(result, learned, seed)

    run.seed = seed
    return run


def check(name, result, expected, tolerance):
    for got, wanted in (
        zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]
    ):
        scale = max(1.0, wanted.abs().max().item())
        got = got if name in (PEER, OURS, SYMBOLIC) else got.to(wanted.dtype)  # engines answer in float32
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance * scale, msg=lambda m: f"{name}: {m}"
        )


def check_with_kinks(name, result, expected, tolerance):
    """A ReLU that flips moves a gradient by about 1% of its norm, also between two dtypes in eager."""
    check(name, result[0], expected[0], tolerance)
    for got, wanted in zip(result[1:], expected[1:], strict=True):
        error = (got - wanted).norm() / wanted.norm()
        assert error < 0.05, f"{name}: a gradient is off by {error:.0%} of its norm"


def measure(workload, options):
    torch.compiler.reset()  # it runs a function eagerly after eight compilations, and lines share functions
    (calls, read), first_call = prepare(workload, options), {}
    tolerance = workload.tolerance if (workload.dtype or options.dtype) == "float32" else 5e-2
    for name, call in calls.items():
        first_call[name] = seconds_per_call(call, options.device)
    expected = calls[EAGER]()  # once, so that optimizers are compared after equally many steps
    for name in calls.keys() - {EAGER, UNQUANTIZED}:
        (check_with_kinks if workload.has_kinks else check)(name, calls[name](), expected, tolerance)
    del expected
    background.finish()  # or storing the traces would be timed too
    # The quickest of a few, since the next calls still prepare things, such as the guards in C.
    warm = {name: min(seconds_per_call(c, options.device) for _ in range(3)) for name, c in calls.items()}
    batch = {name: max(1, int(SECONDS_PER_TURN / seconds)) for name, seconds in warm.items()}
    samples, names = {name: [] for name in calls}, list(calls)
    for turn in range(min(options.turns, workload.most_turns)):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if workload.against_engines:
                take_over_cores(calls[name])
            samples[name].append(seconds_per_call(calls[name], options.device, batch[name]))
    row = {name: {"seconds": statistics.median(samples[name])} for name in calls}
    if not workload.against_engines:  # which compile as they load, and keep their memory from the profiler
        for name, call in calls.items():
            row[name] |= {"first_call": first_call[name], "peak": peak_bytes(call, options.device)}
    row[OURS]["tokens"] = workload.tokens
    if options.device == "cpu" and read is not None and not workload.tokens and workload.dtype != "bfloat16":
        row[OURS]["limit"] = hardware.least_seconds(calls[EAGER], read)
    return row


def empty_caches(folder):
    """Inductor keeps its precompiled headers in the temporary folder, so that moves too."""
    return dict.fromkeys(
        ("SFERIC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), folder
    )


def first_calls(workload, contender, options):
    """Seconds to the first result in a new process: with empty caches, then with what that left in them."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--device", options.device, "--dtype", options.dtype]
        command += ["--first-call", workload.name, contender]
        environment = os.environ | empty_caches(folder)
        runs = [
            subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True) for _ in range(4)
        ]
    cold, *warm = (json.loads(done.stdout.splitlines()[-1]) for done in runs)
    return {"empty caches": cold, "full caches": statistics.median(warm)}


def print_first_calls(title, workload, peer_name, options):
    peer, ours = (first_calls(workload, name, options) for name in (peer_name, OURS))
    ratios = {caches: peer[caches] / ours[caches] for caches in ours}
    lines = [[c, f"{peer[c]:.2f} s", f"{ours[c]:.2f} s", f"{ratios[c]:.2f}x"] for c in ours]
    print_table(f"{title} in a new process", ["with", peer_name, "Sferic", f"over {peer_name}"], lines)
    return ratios


def settle_threads():
    """A new pool's threads can share one core for some seconds, in which each call takes a time slice."""
    x, deadline = torch.ones(2**21), time.perf_counter() + 5
    while time.perf_counter() < deadline:
        x.exp()


def runnable_here(chosen, device):
    if any(w.against_engines for w in chosen) and not (device == "cpu" and engines.are_installed()):
        print(f"Skipping the engines: {engines.HOW_TO_GET}, and they run with `--device cpu`.")
        return [w for w in chosen if not w.against_engines]
    return chosen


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
    parser.add_argument("--no-cold-start", action="store_true", help="skip the first calls in new processes")
    parser.add_argument("--chart", help="an SVG file to draw the ratios in")
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        name, contender = options.first_call
        print(seconds_per_call(prepare(BY_NAME[name], options)[0][contender], options.device))
        return
    chosen = matching(options.k)
    has_decoding = any(word in decoding.GROUP for word in options.k)
    if not chosen and not has_decoding:
        parser.error(f"no workload matches; the names are {', '.join(BY_NAME)} and decoding")
    if has_decoding and not (has_decoding := options.device == "cpu" and llama_cpp_peer.is_installed()):
        print(f"Skipping llama.cpp: {llama_cpp_peer.HOW_TO_GET}, and it runs with `--device cpu`.")
    if not (chosen := runnable_here(chosen, options.device)) and not has_decoding:
        return

    machine = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, {options.dtype}")
    settle_threads()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(empty_caches(folder))
        ratios = {}
        for group, workloads in itertools.groupby(chosen, key=lambda workload: workload.group):
            results = {workload.name: measure(workload, options) for workload in workloads}
            print_group(group, results)
            ratios[group] = {name: over_best_peer(row) for name, row in results.items()}
        for title, (name, peer) in STARTS.items():
            if BY_NAME[name] in chosen and not options.no_cold_start:
                ratios[title] = print_first_calls(title, BY_NAME[name], peer, options)
        if has_decoding:
            ratios[decoding.GROUP] = decoding.compare(options.turns, take_over_cores)
    if options.chart:
        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
