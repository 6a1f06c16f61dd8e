"""Time eager, torch.compile and each of Sferic's executors on a GPU, beside the bandwidth of a copy.

Results are checked against eager before anything is timed. The contenders then take turns, and each figure
is the median of its turns: the time of a call, and the GPU's time if the calls are queued in advance, so
that it never waits for Python. With `--device cpu` it only rehearses: tiny sizes, Triton's interpreter, and a
torch.compile that traces but generates no code.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import statistics
import sys
import tempfile
import time
import traceback

import torch
from bench import empty_caches, forward, forward_and_backward, seconds_per_call
from gpu_workloads import FULL, KERNELS, SMALL, WITH_BACKWARD, WORKLOADS, assert_near
from torch.utils import _pytree as pytree

import sferic

PEERS = {"torch.compile": "default", "reduce-overhead": "reduce-overhead"}
REHEARSED = {"backend": "eager"}
WARM_UP_CALLS = 4  # enough for either compiler to tune its kernels and capture its graphs
SECONDS_PER_TURN = 0.02
TOLERANCE = 5e-2
MOST_CYCLES_PER_SECOND = 2e9


def contenders(device):
    ours = {"triton": {"executors": ["triton"]}}
    if device == "cuda":
        ours["triton, graphs"] = {"executors": ["triton"], "cuda_graphs": True}
        if importlib.util.find_spec("nvfuser_direct"):
            ours["nvfuser"] = {"executors": ["nvfuser"]}
    jits = {name: functools.partial(sferic.jit, strict=True, **options) for name, options in ours.items()}
    peers = {
        name: functools.partial(
            torch.compile, dynamic=False, **({"mode": mode} if device == "cuda" else REHEARSED)
        )
        for name, mode in PEERS.items()
    }
    return {"eager": lambda fn: fn, **peers, **jits}


def copy_bandwidth(device):
    """Bytes read and written in a second."""
    source = torch.zeros(2**30 if device == "cuda" else 2**24, dtype=torch.uint8, device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / statistics.median(seconds_per_call(copy, device, 10) for _ in range(5))


def seconds_on_device(call, device, seconds_per_whole_call):
    if device != "cuda":
        return seconds_per_whole_call
    calls = max(1, min(10, int(1e-3 / seconds_per_whole_call)))  # more launches would fill the queue
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int((2 * (calls + 1) * seconds_per_whole_call + 1e-3) * MOST_CYCLES_PER_SECOND))
    call()  # so that the first timed call, like the others, finds a cache full of writes
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def least_bytes(workload, args, results):
    """Each argument and result once. Backward also reads a seed, and what it differentiates."""
    sizes = [tensor.nbytes for tensor in pytree.tree_leaves((args, results))]
    if workload.needs_grad:
        is_linear = workload.name.startswith("rotary")
        sizes += [results[0].nbytes, *(arg.nbytes for arg in args if arg.requires_grad and not is_linear)]
    return sum(sizes)


def _as_new_step(call):
    """Tells torch.compile that it may overwrite the results of earlier calls."""
    torch.compiler.cudagraph_mark_step_begin()
    return call()


def measure(workload, options):
    """By contender, the seconds of a call and of the GPU alone. Also the least bytes to move."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_grad_enabled(workload.needs_grad)
    fn, args = workload.build(FULL if options.device == "cuda" else SMALL, options.device, torch.bfloat16)
    run = forward_and_backward(fn, args) if workload.needs_grad else forward
    expected, calls, batches = run(fn, args), {}, {}
    for name, wrap in contenders(options.device).items():
        call = functools.partial(run, wrap(fn), args)
        call = functools.partial(_as_new_step, call) if name == "reduce-overhead" else call
        try:
            for _ in range(WARM_UP_CALLS if options.device == "cuda" else 1):
                assert_near(call(), expected, TOLERANCE)
            batches[name] = max(1, int(SECONDS_PER_TURN / seconds_per_call(call, options.device)))
            calls[name] = call
        except Exception:
            print(f"{workload.name}, {name}: {traceback.format_exc(limit=-4)}", file=sys.stderr)
    samples, names = {name: [] for name in calls}, list(calls)
    for turn in range(options.turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            whole = seconds_per_call(calls[name], options.device, batches[name])
            samples[name].append((whole, seconds_on_device(calls[name], options.device, whole)))
    seconds = {name: [*map(statistics.median, zip(*turns))] for name, turns in samples.items()}
    is_streaming = workload.group in (KERNELS, WITH_BACKWARD)
    return seconds, least_bytes(workload, args, expected) if is_streaming else None


def _best(seconds, names):
    return [*map(min, zip(*(seconds[name] for name in names if name in seconds)))]


def _pair(figures, form):
    return "{} ({})".format(*map(form.format, figures)) if figures else "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", nargs="*", default=[""], help="only workloads whose name has one of these")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--minutes", type=float, default=6.5, help="after which no further workload starts")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; `--device cpu` rehearses without one")
    chosen = [workload for workload in WORKLOADS if any(word in workload.name for word in options.k)]
    if not chosen:
        parser.error(f"no workload matches; the names are {', '.join(w.name for w in WORKLOADS)}")

    deadline, bandwidth = time.monotonic() + 60 * options.minutes, copy_bandwidth(options.device)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "A rehearsal on the CPU"
    print(f"{hardware}, torch {torch.__version__}, bfloat16. A copy moves {bandwidth / 1e9:.0f} GB/s.")
    names, problems = list(contenders(options.device)), []
    ours = [name for name in names[1:] if name not in PEERS]
    # The models go first, because they matter most and take longest to compile.
    chosen.sort(key=lambda workload: workload.group != "models")
    for group, workloads in itertools.groupby(chosen, key=lambda workload: workload.group):
        columns = ["µs per call (on the GPU)", *names, "best over best peer", "share of a copy"]
        print(f"\n### {group}\n\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
        ratios = []
        for workload in workloads:
            if time.monotonic() > deadline:
                problems.append(f"{workload.name}: out of time; run it with `-k {workload.name}`")
                continue
            seconds, least = measure(workload, options)
            problems += [f"{workload.name}: {name} failed" for name in ours if name not in seconds]
            best = _best(seconds, ours)
            ratio = [theirs / own for theirs, own in zip(_best(seconds, PEERS), best)]
            if ratio:
                ratios.append(ratio)
            cells = [
                *(_pair([each * 1e6 for each in seconds.get(name, ())], "{:.0f}") for name in names),
                _pair(ratio, "{:.2f}x"),
                f"{least / best[1] / bandwidth:.0%}" if best and least else "",
            ]
            print(f"| {workload.name} | {' | '.join(cells)} |", flush=True)
        means = [*map(statistics.geometric_mean, zip(*ratios))]
        print(f"| geometric mean {'| ' * len(names)}| {_pair(means, '{:.2f}x')} | |")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(empty_caches(folder))
        main()
