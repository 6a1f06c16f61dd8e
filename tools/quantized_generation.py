"""Generate with a pretrained model whose weights torchao has quantized, and compare each step with eager.

    python tools/quantized_generation.py [--weights int8 int4] [--model NAME] [--tokens 8]

Ten prompts of 3 to 500 tokens are answered one by one, and then in batches that are padded on the left.
"""

import argparse
import sys
import time
from typing import NamedTuple

import hub
import torch
import transformers
from torchao import quantization

import sferic

WEIGHTS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
}
LENGTHS = (3, 5, 9, 17, 33, 48, 49, 120, 257, 500)
BATCHES = ((3, 5), (9, 17, 33), (48, 49, 120), (257, 500))
TOLERANCE = 1e-3  # on logits that reach about 30
STORY = (
    "A stroke of lightning gives off radio waves, which travel far between the ground and the sky. "
    "Listeners hear them as clicks, and stations that time the clicks can tell where the storm is. "
)


class Answer(NamedTuple):
    tokens: torch.Tensor  # the new ones, a row for each prompt
    logits: torch.Tensor  # by step, prompt and token
    seconds: float


class Pair:
    """One quantized model, whose `generate` can run with the eager `forward` or with the jitted one."""

    def __init__(self, model, weights):
        quantization.quantize_(model.eval(), WEIGHTS[weights]())
        self.model, self.eager, self.jitted = model, model.forward, sferic.jit(model.forward, strict=True)

    def answer(self, forward, prompts, count):
        """`prompts` are lists of tokens."""
        ids = [torch.tensor(prompt, device=self.model.device) for prompt in prompts]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
            for rows in (ids, [torch.ones_like(row) for row in ids])
        )
        options = {"do_sample": False, "pad_token_id": 0, "output_logits": True, "max_new_tokens": count}
        self.model.forward, started = forward, time.perf_counter()
        output = self.model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
        seconds = time.perf_counter() - started
        return Answer(output.sequences[:, ids.shape[1] :], torch.stack(output.logits), seconds)

    def compare(self, prompts, count):
        """Both answers, ours first. Raises if they differ."""
        ours, eagers = (self.answer(forward, prompts, count) for forward in (self.jitted, self.eager))
        torch.testing.assert_close(ours.logits, eagers.logits, rtol=0, atol=TOLERANCE)
        torch.testing.assert_close(ours.tokens, eagers.tokens)
        return ours, eagers

    def library_products(self):
        """How many matrix products the last call left to torch, where the weight is dequantized whole."""
        lines = sferic.last_traces(self.jitted)[-1].bound_symbols
        return sum(line.sym.name in ("linear", "matmul", "mm", "addmm") for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", nargs="+", default=list(WEIGHTS), choices=WEIGHTS)
    parser.add_argument("--model", default=hub.CHAT_MODEL)
    parser.add_argument("--tokens", type=int, default=8, help="how many to add to each prompt")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    story = hub.pretrained(transformers.AutoTokenizer, options.model).encode(STORY * 20)
    for weights in options.weights:
        pair = Pair(hub.pretrained(transformers.AutoModelForCausalLM, options.model).float(), weights)
        for lengths in (*zip(LENGTHS), *BATCHES):
            ours, eagers = pair.compare([story[n % 7 :][:n] for n in lengths], options.tokens)
            difference = (ours.logits - eagers.logits).abs().max()
            print(f"{weights}, prompts of {lengths} tokens: logits within {difference:.1e}", flush=True)
            if left := pair.library_products():
                sys.exit(f"The last step left {left} products to torch.")
        stats = sferic.stats(pair.jitted)
        print(f"{weights}: {stats.compiles} compilations, {stats.hits} cached calls, all steps fused.")


if __name__ == "__main__":
    main()
