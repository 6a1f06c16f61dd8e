"""Pretrained models from the Hugging Face hub, for the demo, the benchmark and the tests."""

import huggingface_hub
import transformers

GPT2 = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _is_on_disk(name, file):
    return isinstance(huggingface_hub.try_to_load_from_cache(name, file), str)


def is_available(name):
    """Whether a model is on disk or the hub answers. Asks once, where loading would retry for a long time."""
    if _is_on_disk(name, "model.safetensors"):
        return True
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=10)
    except Exception:  # each layer of the HTTP client has its own errors
        return False
    return True


def pretrained(cls, name):
    """From the disk if it is there, so that a model that was downloaded once needs no network."""
    file = "tokenizer.json" if cls is transformers.AutoTokenizer else "model.safetensors"
    return cls.from_pretrained(name, local_files_only=_is_on_disk(name, file))
