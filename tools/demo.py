"""Run models from transformers, unmodified, both eagerly and through Sferic.

GPT-2 continues a prompt. Then a chat model with int8 weights answers two questions through `generate`.
"""

import argparse
import statistics
import sys
import time

import hub
import quantized_generation
import torch
import transformers

import sferic

TRACE_LINES = 14
QUESTIONS = (
    "What is thunder?",
    "Why does a radio crackle when a storm is near? Answer in one sentence.",
)


class Letters:
    """The built-in model's tokenizer: one token for each printable ASCII character."""

    def encode(self, text):
        return [(ord(letter) - ord(" ")) % 95 for letter in text]

    def decode(self, tokens, **options):
        return "".join(chr(token + ord(" ")) for token in tokens)

    def apply_chat_template(self, messages, **options):
        return messages[0]["content"]


def load(name, config):
    """The pretrained model and its tokenizer. Without the hub, a small model of the kind in `config`."""
    if hub.is_available(name):
        print(f"Model: {name}, pretrained")
        model = hub.pretrained(transformers.AutoModelForCausalLM, name)
        return model.float(), hub.pretrained(transformers.AutoTokenizer, name)
    print(f"Cannot reach the hub for {name}. Using a small built-in model instead.")
    print("Its weights are random, so what it writes is nonsense.")
    torch.manual_seed(0)
    sizes = {"vocab_size": 95, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    small = config(**sizes, initializer_range=0.1, bos_token_id=0, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(small), Letters()


def greedy_tokens(model, prompt, count, device):
    """Yields each new token and the seconds it took.

    The text grows inside a window of fixed length, so that one trace serves every step. Attention is
    causal, and the padding to the right changes nothing.
    """
    window = torch.tensor([prompt + [0] * (count - 1)], device=device)
    for last in range(len(prompt) - 1, window.shape[1]):
        started = time.perf_counter()
        position = torch.tensor([last], device=device)
        token = int(model(window, use_cache=False, logits_to_keep=position).logits.argmax())
        window[0, last + 1 : last + 2] = token
        yield token, time.perf_counter() - started


def excerpt(trace):
    """Lines from the middle of the trace's body."""
    lines = str(trace).splitlines()
    middle = next(i for i, line in enumerate(lines) if line.endswith("):"))
    middle = (middle + len(lines)) // 2
    return ["    ...", *lines[middle : middle + TRACE_LINES], "    ..."]


def continue_prompt(text, count, device):
    model, tokenizer = load(hub.GPT2, transformers.GPT2Config)
    prompt = tokenizer.encode(text)
    if len(prompt) + count > model.config.n_positions:
        sys.exit(f"The prompt and its continuation must fit in {model.config.n_positions} tokens.")
    jitted = sferic.jit(model.to(device).eval(), strict=True)
    with torch.no_grad():  # the two take turns, token by token
        eager, ours = zip(*zip(*(greedy_tokens(m, prompt, count, device) for m in (model, jitted))))
    (expected, eager_seconds), (tokens, seconds) = zip(*eager), zip(*ours)

    print(f"\n{text}{tokenizer.decode(list(tokens))}\n")
    print("Part of the trace that ran:", *excerpt(sferic.last_traces(jitted)[-1]), sep="\n")
    print(f"\n{sferic.explain(jitted)}\n")
    eager_time, our_time = (statistics.median(times[1:]) for times in (eager_seconds, seconds))
    print(f"First call: {seconds[0]:.1f} s. Then, for each token on the {device}:")
    print(f"  eager  {eager_time * 1e3:7.1f} ms")
    print(f"  Sferic {our_time * 1e3:7.1f} ms ({eager_time / our_time:.2f}x eager's speed)")
    if tokens != expected:
        sys.exit(f"The tokens differ from eager's, which are: {tokenizer.decode(list(expected))!r}")
    print(f"All {len(tokens)} tokens equal eager's.")


def answer_questions(count, device):
    model, tokenizer = load(hub.CHAT_MODEL, transformers.LlamaConfig)
    pair = quantized_generation.Pair(model.to(device), "int8")
    print("torchao has quantized its weights to int8. The first answer waits for the compiler.")
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.encode(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )
        ours, eagers = pair.compare([prompt], count)
        again, difference = pair.answer(pair.jitted, [prompt], count), ours.logits - eagers.logits
        print(f"\n> {question}\n{tokenizer.decode(ours.tokens[0].tolist(), skip_special_tokens=True)}")
        print(f"  Eager's tokens, and its logits within {difference.abs().max():.0e}.")
        print(f"  Eager {eagers.seconds:.1f} s. Sferic {ours.seconds:.1f} s, and then {again.seconds:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The radio crackled, and far away the storm")
    parser.add_argument("--tokens", type=int, default=20, help="how many tokens to add (default: 20)")
    options = parser.parse_args()
    if not options.prompt or options.tokens < 2:
        parser.error("the prompt must not be empty, and --tokens must be at least 2")
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    continue_prompt(options.prompt, options.tokens, device)
    print()
    answer_questions(2 * options.tokens, device)


if __name__ == "__main__":
    main()
