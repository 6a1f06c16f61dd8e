"""Count the compilations of models whose inputs keep changing size, and then time them against eager.

    python tools/changing_sizes.py [--only mixtral faster_rcnn] [--executors torch] [--repeats 0] [--why]

A language model generates from ten prompts of different lengths, and may compile six times. Faster R-CNN,
which needs torchvision, sees twenty images of different sizes, and may compile for none after the tenth.
All weights are random, and every result is compared with eager's. The speed is eager's time over Sferic's,
on the second half of the inputs.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import sferic

_DECODER = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
}
_PROMPT_LENGTHS = (7, 12, 5, 31, 18, 9, 64, 23, 3, 150)
_MOST_COMPILATIONS, _LAST_IMAGE_TO_COMPILE = 6, 10


class Workload(NamedTuple):
    eager: Callable
    jitted: Callable
    counted: Callable  # the jitted function or module whose compilations count
    inputs: list
    meets_goal: Callable[[list[int]], bool]  # given the number of compilations after each input


def language_model(name, **config):
    def build(jit, whole_generate):
        import transformers

        cls = getattr(transformers, f"{name}ForCausalLM")
        eager, other = (cls(cls.config_class(**config)).eval() for _ in range(2))
        other.load_state_dict(eager.state_dict())
        method = "generate" if whole_generate else "forward"
        setattr(other, method, counted := jit(getattr(other, method)))

        def generating(model):
            return lambda prompt: model.generate(prompt, max_new_tokens=6, do_sample=False)

        prompts = [torch.randint(3, 256, (1, length)) for length in _PROMPT_LENGTHS]
        return Workload(
            generating(eager), generating(other), counted, prompts, lambda n: n[-1] <= _MOST_COMPILATIONS
        )

    return build


def faster_rcnn(jit, whole_generate):
    from torchvision.models.detection import FasterRCNN, backbone_utils

    backbone = backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = FasterRCNN(
        backbone, num_classes=5, min_size=128, max_size=224, rpn_post_nms_top_n_test=100
    ).eval()
    images = [[torch.rand(3, *torch.randint(80, 260, (2,)).tolist())] for _ in range(20)]
    jitted = jit(model)
    return Workload(model, jitted, jitted, images, lambda n: n[_LAST_IMAGE_TO_COMPILE - 1] == n[-1])


WORKLOADS = {
    "mixtral": language_model("Mixtral", num_local_experts=8, **_DECODER),
    "qwen3_moe": language_model(
        "Qwen3Moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, **_DECODER
    ),
    "mamba": language_model(
        "Mamba", vocab_size=256, hidden_size=64, state_size=8, num_hidden_layers=2, eos_token_id=None
    ),
    "faster_rcnn": faster_rcnn,
}


def speed(workload, repeats):
    def seconds(fn):
        start = time.perf_counter()
        for each in workload.inputs[len(workload.inputs) // 2 :]:
            fn(each)
        return time.perf_counter() - start

    return statistics.median(seconds(workload.eager) / seconds(workload.jitted) for _ in range(repeats))


def measure(name, options):
    """Prints a line, and returns whether the model met its goal."""
    torch.manual_seed(0)
    workload = WORKLOADS[name](lambda fn: sferic.jit(fn, options.executors, strict=True), options.generate)
    counts, differences = [], 0
    for each in workload.inputs:
        got, expected = workload.jitted(each), workload.eager(each)
        try:
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
        except AssertionError:
            differences += 1
        counts.append(sferic.stats(workload.counted).compiles)
    is_met = workload.meets_goal(counts) and not differences
    timing = f", {speed(workload, options.repeats):.2f} times eager's speed" if options.repeats else ""
    print(f"{name}: {'met' if is_met else 'MISSED'}, compilations {counts}, {differences} differ{timing}")
    if options.why:
        print(str(sferic.explain(workload.counted)).partition("\n\n")[0], flush=True)
    return is_met


def main():
    os.environ["SFERIC_STORE_TRACES"] = "0"  # every run is to make its traces
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--executors", nargs="+")
    parser.add_argument("--generate", action="store_true", help="jit all of `generate`, and not `forward`")
    parser.add_argument("--repeats", type=int, default=5, help="of the timing")
    parser.add_argument("--why", action="store_true", help="print the reason for each compilation")
    options = parser.parse_args()
    with torch.no_grad():
        missed = [name for name in options.only if not measure(name, options)]
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
