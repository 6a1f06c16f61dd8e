"""Print the peak of GPU memory in a training step of the benchmark's Llama, as torch's allocator counts it.

That allocator is the real one on the null GPU too: python tools/null_gpu.py tools/gpu_memory.py
"""

import gc
from unittest import mock

import torch
from gpu_workloads import FULL, llama_training

import sferic
from sferic.ir.chunking import logits


def peak_bytes(step):
    """Beyond what is held between steps, such as the weights."""
    for _ in range(2):
        step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def main():
    model, args = llama_training(FULL, "cuda", torch.bfloat16)

    def peak_of(fn):
        return peak_bytes(lambda: torch.autograd.grad(fn(*args), list(model.parameters())))

    peaks = {"eager": peak_of(model), "`torch.compile`": (peer := peak_of(torch.compile(model)))}
    with mock.patch.dict("os.environ", SFERIC_STORE_TRACES="0"):  # a stored trace would not know the limit
        with mock.patch.object(logits, "LEAST_BYTES", 2**60):
            peaks["Sferic, with whole logits"] = peak_of(sferic.jit(model, strict=True))
        peaks["Sferic"] = peak_of(sferic.jit(model, strict=True))
    weights = sum(weight.nbytes for weight in model.parameters())
    print(f"torch {torch.__version__}. The weights take {weights / 1e6:.0f} MB.")
    print("| Training step | Peak MB | Ratio to `torch.compile` |\n| --- | --- | --- |")
    for name, peak in peaks.items():
        print(f"| {name} | {peak / 1e6:,.0f} | {peak / peer:.2f} |")


if __name__ == "__main__":
    main()
