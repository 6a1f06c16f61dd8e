"""Fine-tune a pretrained language model twice from the same start, in eager and under Sferic."""

import argparse
import copy
import time

import torch
import transformers

import sferic

TEXT = (
    "A lightning stroke sends out a short burst of radio waves, which travels far between the ground and "
    "the upper air. A receiver hears it as a click, and draws it as a trace. From the times at which several "
    "receivers hear the same click, one can work out where the storm is, even across an ocean. "
)


def train(model, forward, tokens, steps):
    torch.manual_seed(0)  # the same batches, and the same dropout
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True), []
    for _ in range(steps):
        starts = torch.randint(len(tokens) - 16, (2,)).tolist()
        batch = torch.stack([tokens[start : start + 16] for start in starts])
        loss = forward(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args(arguments)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids[0]

    losses, twin = {}, copy.deepcopy(model)
    for name, trained, forward in (("eager", twin, twin), ("Sferic", model, sferic.jit(model, strict=True))):
        start = time.perf_counter()
        losses[name] = train(trained, forward, tokens, options.steps)
        print(f"{name}: {time.perf_counter() - start:.0f} s, compiling included")
    print("step    eager   Sferic")
    for step in sorted({*range(0, options.steps, 7), options.steps - 1}):
        print(f"{step + 1:4} {losses['eager'][step]:8.4f} {losses['Sferic'][step]:8.4f}")
    print(f"largest difference: {max(abs(a - b) for a, b in zip(*losses.values())):.1e}")
    return losses


if __name__ == "__main__":
    main()
