"""Plot a small Llama's saved activations against the time of its training step, over memory budgets."""

import argparse
import functools
import statistics

import matplotlib.pyplot as plt
import torch
from bench import forward_and_backward, seconds_per_call
from saved_bytes import saved_activation_bytes
from workloads import llama_training

import sferic

BUDGETS = (0, 0.1, 0.2, 0.4, 0.6, 0.8, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="docs/memory_budget.svg")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    model, args = llama_training("cpu", torch.float32)
    step, given = forward_and_backward(model, args), [*args, *model.parameters(), *model.buffers()]
    contenders = {"eager": model, "torch.compile": torch.compile(model)}
    contenders |= {str(b): sferic.jit(model, strict=True, activation_memory_budget=b) for b in BUDGETS}
    saved, samples = {}, {name: [] for name in contenders}
    for name, fn in contenders.items():
        torch.testing.assert_close(step(fn, args), step(model, args), rtol=1e-3, atol=1e-4)
        saved[name] = saved_activation_bytes(functools.partial(fn, *args), given)[0] / 2**20
    for _ in range(options.turns):
        for name, fn in contenders.items():
            samples[name].append(seconds_per_call(functools.partial(step, fn, args), "cpu"))
    time = {name: statistics.median(samples[name]) / statistics.median(samples["eager"]) for name in samples}

    print("| budget | saved, MB | share of eager's | time over eager's |\n| --- | --- | --- | --- |")
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    axes.plot(
        [saved[str(b)] for b in BUDGETS], [time[str(b)] for b in BUDGETS], "o-", label="Sferic, by budget"
    )
    for name in contenders:
        print(f"| {name} | {saved[name]:.1f} | {saved[name] / saved['eager']:.0%} | {time[name]:.2f} |")
        axes.annotate(name, (saved[name], time[name]), xytext=(0, 7), textcoords="offset points", ha="center")
        if not name[0].isdigit():
            axes.plot(saved[name], time[name], "s", color="gray")
    axes.set(xlabel="activations saved for backward, MB", ylabel="time of a step over eager's")
    axes.margins(0.1, 0.15)
    axes.legend()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
