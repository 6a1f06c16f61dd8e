"""Time generation beside llama.cpp, for a Llama of SmolLM2-135M's shape with random weights.

Both sides generate greedily. The time of a token is what each further one adds to a short answer. The time of
a prompt is that of an answer of two tokens, less that of one token.
"""

import functools
import pathlib
import statistics
import tempfile
import time
import unittest.mock
from collections.abc import Callable
from typing import NamedTuple

import hardware
import llama_cpp_peer
import torch
from bench_report import print_table

import sferic
from sferic.storing import background

GROUP = "decoding"
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 16, 256, 64
MOST_TURNS = 9
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def _quantize(choose):
    def convert(model):
        from torchao import quantization

        quantization.quantize_(model, choose(quantization))

    return convert


class Format(NamedTuple):
    name: str
    theirs: str
    convert: Callable
    bits: float  # that Sferic reads for a weight, with its share of a scale
    # On the logits, as a share of their norm. One activation that rounds the other way moves them.
    tolerance: float
    their_tolerance: float  # against the weights in float32, since llama.cpp quantizes in its own way
    is_extra: bool = False  # not in the mean. llama.cpp always quantizes the activations too.
    jits_forward: bool = False  # and not all of `generate`
    context: int = SHORT_PROMPT  # the prompt after which decoding is timed


FORMATS = [
    Format("float32", "F32", lambda model: None, 32, 1e-4, 0.01),
    Format("bfloat16", "BF16", lambda model: model.bfloat16(), 16, 0.05, 0.05),
    Format("int8", "Q8_0", _quantize(lambda q: q.Int8DynamicActivationInt8WeightConfig()), 8, 0.1, 0.1),
    Format(
        "int4",
        "Q4_0",
        _quantize(lambda q: q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(32))),
        5,
        0.1,
        0.6,
    ),
    Format("int8, weights alone", "Q8_0", _quantize(lambda q: q.Int8WeightOnlyConfig()), 8, 1e-4, 0.1, True),
    Format(
        "int4, weights alone",
        "Q4_0",
        _quantize(lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32))),
        5,
        1e-4,
        0.6,
        True,
    ),
    Format("bfloat16, `forward` alone", "BF16", lambda model: model.bfloat16(), 16, 0.05, 0.05, True, True),
    Format(
        "bfloat16, after 1,024 tokens",
        "BF16",
        lambda model: model.bfloat16(),
        16,
        0.05,
        0.05,
        True,
        context=1024,
    ),
]


def llama():
    import transformers

    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).eval()


def _answer(generate, prompt, count):
    options = {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    answer = generate(torch.tensor([prompt]), max_new_tokens=count, **options)
    assert len(answer.logits) == count, "the text has ended early"
    return answer


def _check(name, logits, expected, tolerance):
    error = ((logits.float() - expected.float()).norm() / expected.float().norm()).item()
    assert error < tolerance, f"{name}: the logits are off by {error:.1e} of their norm"


def _check_ours(form, eager, answer):
    """Eager is given our tokens, since random weights leave near ties."""
    expected = eager(answer.sequences[:, :-1], logits_to_keep=len(answer.logits)).logits[0]
    _check(f"Sferic in {form.name}", torch.cat(answer.logits), expected, form.tolerance)


def _seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _rates(contenders, short, long, turns, take_over_cores):
    """For each, tokens per second in decoding and in the long prompt."""
    samples = {name: [] for name in contenders}
    for turn in range(turns):
        for name, answer in list(contenders.items())[:: -1 if turn % 2 else 1]:
            take_over_cores(functools.partial(answer, short, 2))
            calls = [(short, 2), (short, 2 + NEW_TOKENS), (long, 2)]
            first, whole, prompt = (_seconds(functools.partial(answer, *call)) for call in calls)
            token = (whole - first) / NEW_TOKENS
            samples[name].append((1 / token, len(long) / (prompt - token)))
    return [[*map(statistics.median, zip(*own))] for own in samples.values()]


def _seconds_of_guards(jitted, answer):
    """For one token, and so with the caches as a token leaves them."""
    find, samples = jitted._find, []

    def timed(*call):
        started = time.perf_counter()
        found = find(*call)
        samples.append(time.perf_counter() - started)
        return found

    with unittest.mock.patch.object(jitted, "_find", timed):
        answer()
    return statistics.median(samples)


def _measure(form, folder, turns, take_over_cores):
    model = llama()
    short, long = (torch.randint(SHAPE["vocab_size"], (n,)).tolist() for n in (form.context, LONG_PROMPT))
    llama_cpp_peer.write(model, form.theirs, path := folder / f"{form.theirs}.gguf")
    peer, weights = llama_cpp_peer.Model(path), model.num_parameters()
    expected = model(torch.tensor([short])).logits[0, -1]
    _check(form.theirs, torch.from_numpy(peer.logits_after(short)), expected, form.their_tolerance)
    form.convert(model)
    eager, jit = model.forward, functools.partial(sferic.jit, strict=True, frozen=True)
    if form.jits_forward:
        model.forward = jit(eager)
    jitted = model.forward if form.jits_forward else jit(model.generate)
    ours = functools.partial(_answer, model.generate if form.jits_forward else jitted)
    for call in [(short, 2 + NEW_TOKENS), (long, 2), (short, 2)]:
        _check_ours(form, eager, ours(*call))
    ours(short, 2 + NEW_TOKENS)
    background.finish()  # or storing the traces would be timed too
    (decoding, prompt), theirs = _rates(
        {"ours": ours, "theirs": peer.generate}, short, long, turns, take_over_cores
    )
    peer.close()
    share = hardware.seconds_to_stream(int(weights * form.bits / 8), 0) * decoding
    guards = _seconds_of_guards(jitted, functools.partial(ours, short, 2 + NEW_TOKENS)) * decoding
    return {
        "decoding": (decoding, theirs[0]),
        "prompt": (prompt, theirs[1]),
        "share": share,
        "guards": guards,
    }


def compare(turns, take_over_cores):
    """Prints the table, and returns each line's speed in decoding over llama.cpp's."""
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        turns = min(turns, MOST_TURNS)
        results = {form: _measure(form, pathlib.Path(folder), turns, take_over_cores) for form in FORMATS}

    def ratio(row, phase):
        return row[phase][0] / row[phase][1]

    def cells(row, phase):
        return [*(f"{rate:,.0f}" for rate in row[phase]), f"{ratio(row, phase):.2f}x"]

    def shares(row):
        return [f"{row['share']:.0%}", f"{row['guards']:.1%}"]

    def mean(phase):
        ratios = [ratio(row, phase) for form, row in results.items() if not form.is_extra]
        return f"{statistics.geometric_mean(ratios):.2f}x"

    lines = [
        [form.name, form.theirs, *cells(row, "decoding"), *shares(row), *cells(row, "prompt")]
        for form, row in results.items()
    ]
    means = ["geometric mean", "", "", "", mean("decoding"), "", "", "", "", mean("prompt")]
    lines.insert(sum(not form.is_extra for form in FORMATS), means)
    titles = [
        "weights",
        "llama.cpp's",
        "decoding: Sferic",
        "llama.cpp",
        "ratio",
        "share of the memory's speed",
        "guards",
    ]
    print_table(
        f"{GROUP} beside llama.cpp",
        [*titles, f"prompt of {LONG_PROMPT}: Sferic", "llama.cpp", "ratio"],
        lines,
    )
    return {form.name: ratio(row, "decoding") for form, row in results.items()}
