"""Measure how the first call's cost grows with the number of layers.

    python tools/scaling.py [--layers 20] [--only training]
    python tools/scaling.py --depths 2 8 30 [--only llama_decoding]

Ten times the layers may cost twelve times as much. Each figure comes from a fresh process that has already
compiled two layers, so it leaves out imports and the C compiler, whose cost does not grow. Time is the
process's CPU time, the least of `--repeats`. Memory is the peak of Python's allocations. With `--depths` it
judges nothing, and also counts the function calls, which do not depend on the machine or its load.
"""

import argparse
import concurrent.futures
import cProfile
import gc
import multiprocessing
import os
import pstats
import sys
import time
import tracemalloc

import torch
import torch.nn.functional as F
from torch import nn

import sferic

WIDTH = 16
MOST_GROWTH = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.up, self.down = (nn.Linear(WIDTH * a, WIDTH * b) for a, b in ((1, 3), (1, 4), (4, 1)))

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).chunk(3, -1)
        x = x + (q @ k.mT / 4).softmax(-1) @ v
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


def blocks(layers):
    return nn.Sequential(*(Block() for _ in range(layers)))


def inference(layers):
    return blocks(layers).requires_grad_(False), {}


def training(layers):
    return blocks(layers), {}


def memory_budget(layers):
    return blocks(layers), {"activation_memory_budget": 0.5}


def every_hidden_state(layers):
    model = blocks(layers)

    def forward(x):
        states = [x]
        for block in model:
            states.append(block(states[-1]))
        return states

    return forward, {}


def llama(layers):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=64, **sizes)
    )


def llama_decoding(layers, is_quantized=False):
    import transformers

    model, ids = llama(layers).eval().requires_grad_(False), torch.randint(64, (1, 8))
    if is_quantized:
        from torchao import quantization

        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    model(ids, None, None, cache := transformers.DynamicCache(config=model.config))
    token = ids[:, :1]
    return lambda x: model(token, None, None, cache).logits, {"frozen": is_quantized}


def llama_int8(layers):
    return llama_decoding(layers, is_quantized=True)


def llama_training(layers):
    model, ids = llama(layers), torch.randint(64, (1, 8))
    return lambda x: model(ids, labels=ids, use_cache=False).loss, {}


def pointwise_chain(layers):
    def forward(x):
        for _ in range(8 * layers):
            x = (x * 0.5 + 1).sin()
        return x

    return forward, {}


def view_chain(layers):
    def forward(x):
        total = x
        for _ in range(8 * layers):
            x = x.t().t()
            total = total @ x.t() @ x
        return total

    return forward, {}


def cache_writes(layers):
    caches, log = [torch.zeros(8, WIDTH) for _ in range(8 * layers)], []

    def forward(x):
        for cache in caches:
            cache[:4] = x
            x = (x + cache.mean(0)).relu_()
            log.append(x)
        return x

    return forward, {}


def branches(layers):
    def forward(x):
        for _ in range(8 * layers):
            x = x.sin() if x.isfinite().all() else x
        return x

    return forward, {}


def segments(layers):
    lengths, rows = torch.arange(8 * layers) % 5, torch.randn(16 * layers + 1, WIDTH)

    def forward(x):
        start, sums = 0, []
        for n in lengths.tolist():
            sums.append(rows[start : start + n].sum(0))
            start += n
        return x + torch.stack(sums).mean(0)

    return forward, {}


def sum_of_items(layers):
    counts = torch.arange(8 * layers)

    def forward(x):
        count, average = 0, 0.0
        for i in range(len(counts)):
            count += counts[i].item()
            average = 0.9 * average + 0.1 * x[i % 4, 0].item()
        return x * average / count

    return forward, {}


def optimizer(layers):
    parameters = list(blocks(layers).parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    sgd = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=True)
    sgd.step()
    return lambda x: sgd.step(), {}


WORKLOADS = {
    make.__name__: make
    for make in (
        *(inference, training, memory_budget, every_hidden_state, llama_decoding, llama_int8, llama_training),
        *(pointwise_chain, view_chain, cache_writes, branches, segments, sum_of_items, optimizer),
    )
}


def first_call(name, layers):
    """A function that makes it."""
    fn, options = WORKLOADS[name](layers)
    jitted, x = sferic.jit(fn, strict=True, **options), torch.randn(4, WIDTH)
    return lambda: jitted(x)


def seconds(call):
    started = time.process_time()
    call()
    return time.process_time() - started


def megabytes(call):
    tracemalloc.start()
    call()
    return tracemalloc.get_traced_memory()[1] / 2**20


def function_calls(call):
    with cProfile.Profile() as profile:
        call()
    return pstats.Stats(profile).total_calls


def _measure(meter, name, layers):
    call = first_call(name, layers)
    gc.collect()
    return meter(call)


def measure(meter, name, layers):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, meter, name, layers).result()


def at_depth(name, layers, repeats):
    least = min(measure(seconds, name, layers) for _ in range(repeats))
    return f"{layers} layers: {least:5.2f} s, {measure(function_calls, name, layers) / 1e6:5.2f} M calls"


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"  # every run is to make its traces
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=20, help="the smaller number")
    parser.add_argument("--depths", type=int, nargs="+", help="print the cost at each of these numbers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--no-memory", action="store_true", help="tracing allocations is slow")
    options, worst = parser.parse_args(), 0.0
    torch.set_num_threads(1)
    meters = [(seconds, options.repeats, "s"), *[(megabytes, 1, "MB")] * (not options.no_memory)]
    for name in options.only:
        first_call(name, 2)()
        if options.depths:
            print(
                f"{name:20}",
                "; ".join(at_depth(name, n, options.repeats) for n in options.depths),
                flush=True,
            )
            continue
        figures = []
        for meter, repeats, unit in meters:
            few, many = (
                min(measure(meter, name, layers) for _ in range(repeats))
                for layers in (options.layers, 10 * options.layers)
            )
            figures.append(f"{few:6.2f} to {many:6.2f} {unit} ({many / few:4.1f} times)")
            worst = max(worst, many / few)
        print(f"{name:20}", *figures, flush=True)
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
