"""How much of GPT-2's compiled speed is left when a hook writes to a file, in one layer or in each.

The three versions take turns. A figure is the median, over the turns, of the whole trace's time over theirs.
"""

import argparse
import copy
import os
import statistics
import warnings

import torch
import transformers
from bench import seconds_per_call, settle_threads

import sferic

LAYERS = {"whole": [], "one line": [5], "a line in each layer": range(12)}


def step_with_hooks(model, layers, tokens, sink):
    def log(module, args, output):
        sink.write(output.detach().numpy()[0, 0].tobytes())

    model = copy.deepcopy(model)
    for layer in layers:
        model.transformer.h[layer].mlp.register_forward_hook(log)
    jitted, parameters = sferic.jit(model), list(model.parameters())

    def step(run=jitted):
        loss = run(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, parameters) if loss.requires_grad else loss

    torch.testing.assert_close(step(), step(model), rtol=1e-3, atol=1e-4)
    assert bool(jitted.sferic_function.pieces.cuts.breaks) == bool(layers)
    step(), step()
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=15)
    turns = parser.parse_args().turns
    warnings.filterwarnings("ignore", "Sferic runs")
    config = transformers.GPT2Config(resid_pdrop=0, attn_pdrop=0, embd_pdrop=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(50000, (1, 128))
    settle_threads()
    for mode, needs_gradients in {"inference": False, "training": True}.items():
        with torch.set_grad_enabled(needs_gradients), open(os.devnull, "wb") as sink:
            steps = [step_with_hooks(model, layers, tokens, sink) for layers in LAYERS.values()]
            times = [[seconds_per_call(step, "cpu") for step in steps] for _ in range(turns)]
        for column, name in list(enumerate(LAYERS))[1:]:
            print(f"{mode}, {name}: {statistics.median(turn[0] / turn[column] for turn in times):.0%}")


if __name__ == "__main__":
    main()
