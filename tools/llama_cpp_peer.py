"""Run one of transformers' Llamas in llama.cpp, from a GGUF file and with torch's number of threads."""

import ctypes
import importlib.util

import numpy as np
import torch

HOW_TO_GET = "`make engines` builds llama.cpp"
LONGEST = 1280  # in tokens, of a prompt with its answer

_PARTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def is_installed():
    return all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))


def _weights(model):
    """By their names in GGUF. The output layer shares the embedding."""
    yield "token_embd", model.model.embed_tokens.weight
    yield "output_norm", model.model.norm.weight
    for number, layer in enumerate(model.model.layers):
        for name, path in _PARTS.items():
            weight = layer.get_submodule(path).weight
            if name in ("attn_q", "attn_k"):  # llama.cpp rotates neighbours, and transformers two halves
                halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
                weight = halves.transpose(1, 2).reshape(weight.shape)
            yield f"blk.{number}.{name}", weight


def write(model, form, path):
    """`form` is the name of a type of GGUF, such as Q4_0, for all the matrices."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    for name, weight in _weights(model):
        kind = gguf.GGMLQuantizationType[form if weight.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight.detach().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    def __init__(self, path):
        import llama_cpp

        self._api = llama_cpp
        self._silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._silence, None)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = LONGEST
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def logits_after(self, tokens):
        """Adds a list of tokens to those that it has seen. The next call overwrites the result."""
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if error := self._api.llama_decode(self._context, self._api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {error}")
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (self._vocabulary,))

    def forget(self):
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def generate(self, prompt, count):
        self.forget()
        tokens = [int(self.logits_after(prompt).argmax())]
        while len(tokens) < count:
            tokens.append(int(self.logits_after(tokens[-1:]).argmax()))
        return tokens

    def close(self):
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)
