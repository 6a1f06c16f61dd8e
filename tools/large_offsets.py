"""Check kernels on tensors that reach past 2**31 elements.

python tools/large_offsets.py [--device cuda]

The sparse cases touch a few pages of a huge allocation. `--dense` adds cases that need about 7 GB.
"""

import argparse

import torch
import torch.nn.functional as F

import sferic

LENGTH = 2**31 + 2**20


def sparse_cases(device):
    rows = torch.empty(LENGTH, dtype=torch.int8, device=device).view(-1, 1024)
    spread = rows[:: len(rows) // 4 - 1]
    spread.copy_(torch.randint(-99, 99, spread.shape))
    picks = torch.tensor([0, 4 * (len(rows) // 4 - 1)], device=device)
    yield "strided rows", lambda x: x + 1, (spread,)
    yield "sums of strided rows", lambda x: x.sum(1), (spread,)
    yield "sums across strided rows", lambda x: x.sum(0), (spread,)
    yield "a lookup", lambda x, i: F.embedding(i, x) * 2, (rows, picks)
    yield "a view of the end", lambda x, i: x[4 * (len(x) // 4 - 1)].flip(0) + 1, (rows, picks)


def dense_cases(device):
    flat = torch.zeros(LENGTH, dtype=torch.int8, device=device)
    flat[-1000:] = torch.randint(99, (1000,))
    yield "every element", lambda x: x + 1, (flat,)
    yield "a maximum", lambda x: x.max(), (flat,)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dense", action="store_true")
    options = parser.parse_args()
    executors = ["c", "triton"] if options.device == "cpu" else ["triton"]
    cases = [(executor, *case) for case in sparse_cases(options.device) for executor in executors]
    # Triton's interpreter would take minutes over these.
    cases += [(executors[0], *case) for case in dense_cases(options.device)] if options.dense else []
    for executor, name, fn, args in cases:
        jitted = sferic.jit(fn, executors=[executor], strict=True)
        assert torch.equal(jitted(*args), fn(*args)), f"{name} differs through {executor}"
        assert f"The {executor} executor ran" in sferic.explain(jitted)
        print(f"{name}, through {executor}: as in eager", flush=True)


if __name__ == "__main__":
    main()
