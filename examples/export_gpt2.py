"""Quantize GPT-2 with torchao and export it. Then generate text where neither library is imported.

Saving also prints how long the export takes to generate, as a ratio to the jitted model.

python examples/export_gpt2.py save gpt2-int8
python examples/export_gpt2.py run gpt2-int8 --prompt "Lightning is"
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch

import sferic


def save(folder, model_name):
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = transformers.AutoModelForCausalLM.from_pretrained(model_name).eval()
    for block in model.transformer.h:
        for owner in (block.attn, block.mlp):
            for name, layer in owner.named_children():
                if isinstance(layer, transformers.Conv1D):  # torchao quantizes only nn.Linear
                    setattr(owner, name, as_linear(layer))
    quantize_(model, Int8WeightOnlyConfig())

    tokens = torch.arange(8)[None]
    sferic.mark_dynamic(tokens, 1)
    with torch.no_grad():
        cache = model(tokens[:, :4]).cache
    # A call without a cache makes one. Export finds out by itself that a cache grows.
    later = {"input_ids": tokens, "cache": cache}
    sferic.export(model, (tokens,), folder, kwargs={"logits_to_keep": 1}, more_examples=[later])
    transformers.AutoTokenizer.from_pretrained(model_name).backend_tokenizer.save(
        str(folder / "tokenizer.json")
    )
    return model


def as_linear(layer):
    linear = torch.nn.Linear(*layer.weight.shape, device="meta")
    linear.weight, linear.bias = torch.nn.Parameter(layer.weight.t().contiguous()), layer.bias
    return linear


@torch.no_grad()
def generate(model, prompt, count):
    """The first call reads the prompt, and each later one reads only the last token."""
    output = model(torch.tensor([prompt]), logits_to_keep=1)
    tokens = [*prompt, int(output.logits[0, -1].argmax())]
    for _ in range(count - 1):
        output = model(torch.tensor([tokens[-1:]]), cache=output.cache, logits_to_keep=1)
        tokens.append(int(output.logits[0, -1].argmax()))
    return tokens


def compare(model, folder, count):
    def seconds(fn):
        start = time.perf_counter()
        generate(fn, list(range(32)), count)
        return time.perf_counter() - start

    exported, jitted = sferic.load(folder), sferic.jit(model, frozen=True, strict=True)
    ratios = [seconds(exported) / seconds(jitted) for _ in range(7)][2:]  # the first rounds compile
    print(f"The export takes {statistics.median(ratios):.2f} times as long as the jitted model.")


def run(folder, prompt, count):
    import tokenizers

    model, tokenizer = sferic.load(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    print(tokenizer.decode(generate(model, tokenizer.encode(prompt).ids, count)))
    print(
        "Imported:", ", ".join(name for name in ("torch", "torchao", "transformers") if name in sys.modules)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["save", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompt", default="Lightning is")
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()
    if options.command == "save":
        compare(save(options.folder, options.model), options.folder, options.tokens)
    else:
        run(options.folder, options.prompt, options.tokens)
