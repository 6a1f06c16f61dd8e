import subprocess
import sys

import export_gpt2
import hub
import pytest
import torch
import transformers

import sferic

NAME, PROMPT = "distilbert/distilgpt2", "Thunder follows lightning because"


def test_a_quantized_gpt2_generates_eagers_text_without_transformers(tmp_path):
    if not hub.is_available(NAME):
        pytest.skip(f"{NAME} is NOT TESTED: it is not on disk, and the hub cannot be reached")
    model, tokenizer = export_gpt2.save(tmp_path, NAME), transformers.AutoTokenizer.from_pretrained(NAME)
    assert model.transformer.h[0].mlp.c_fc.weight.qdata.dtype is torch.int8
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        for _ in range(6):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)

    command = [sys.executable, export_gpt2.__file__, "run", tmp_path, "--prompt", PROMPT, "--tokens", "6"]
    assert subprocess.check_output(command, text=True) == f"{tokenizer.decode(tokens[0])}\nImported: torch\n"

    loaded = sferic.load(tmp_path)
    assert loaded.uses_kernels
    for length in (1, 70):
        tokens = torch.randint(50000, (1, length))
        with torch.no_grad():
            got, expected = loaded(tokens, logits_to_keep=1).logits, model(tokens).logits[:, -1:]
        assert (got - expected).norm() <= 1e-5 * expected.norm()
