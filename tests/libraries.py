"""What the integration tests share: tiny models, and a comparison of a whole job with its eager twin."""

import copy

import pytest
import torch
from helpers import ran_by

import sferic

WORDS = ["[PAD]", "[UNK]", "the", "a", "cat", "dog", "sat", "ran", "under", "mat", "tree", "and", "slept"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=None, **SIZES)
    return transformers.LlamaForCausalLM(config)


def tiny_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")


def same_as_eager(job, model, executor="torch", tolerance=1e-4, **options):
    """Run `job` on a jitted copy of the model and on a plain one. Returns the jitted one."""
    jitted = sferic.jit(copy.deepcopy(model), executors=[executor], strict=True, **options)
    results = []
    for each in (jitted, model):
        torch.manual_seed(1)
        results.append(job(each))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    assert_compiled(jitted, executor)
    return jitted


def assert_compiled(jitted, executor="torch"):
    counts = sferic.stats(jitted)
    assert counts.hits and not counts.fallbacks and ran_by(jitted, executor), sferic.explain(jitted)
