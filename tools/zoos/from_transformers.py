"""Every base model that transformers maps a configuration to."""

import contextlib
import inspect

import torch
import transformers
import transformers.models.llama.modeling_llama  # once, with all that it imports, before any fork
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

# By the end of an attribute's name. The first that fits counts.
SHALLOW = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers", "coder_layers", "depth"), 2),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "d_inner", "ffn_hidden_size", "dff"), 64),
    **dict.fromkeys(("num_experts", "local_experts", "routed_experts"), 4),
    **{"experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    **dict.fromkeys(("layers_per_stack", "coder_hidden_layers", "queries_layers", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("chunk_size", "d_state", "num_queries"), 16),
}
NARROW = {
    **dict.fromkeys(("key_value_heads", "kv_heads", "attention_heads", "num_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "projection_dim"), 32
    ),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "lora_rank", "state_size", "rotary_dim"), 16),
    "emb_dim": 32,
}
MAMBA = {"mamba_n_heads": 4, "mamba_num_heads": 4, "n_groups": 1}  # for an inner width of 64
# For those that a configuration leaves unset.
MISSING = {"head_dim": 16, "vocab_size": 1024, "pad_token_id": 0, "num_shared_experts": 1}
MISSING |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "num_experts": 4}
# These leave the width of a head as it is, which rotary embeddings are often cut to.
FEW_HEADS = {
    **dict.fromkeys(("key_value_heads", "kv_heads", "attention_heads", "num_heads"), 2),
    **dict.fromkeys(("hidden_size", "d_model"), 256),
}
MOST_PARAMETERS, MOST_TOKENS = 60_000_000, 128
FEW_TOKENS = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 1024) | {"pad_token_id": 0}

transformers.logging.set_verbosity_error()


def names():
    return list(MODEL_MAPPING_NAMES)


def _shrink(config, limits, missing):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        limit = next((limit for ending, limit in limits.items() if name.endswith(ending)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, limits, missing)
        elif type(value) is int and limit is not None:
            setattr(config, name, min(value, limit))
        elif value is None and name in missing:
            setattr(config, name, missing[name])
        elif name == "image_size" and limit is not None and isinstance(value, (list, tuple)):
            config.image_size = [min(side, limit) for side in value]
        elif name == "depths" and isinstance(value, (list, tuple)):
            config.depths = [min(depth, 2) for depth in value]
        elif isinstance(value, list) and len(value) == layers and name.endswith(("_types", "_type")):
            setattr(config, name, [value[0], next((kind for kind in value if kind != value[0]), value[0])])
    return config


def builders(name):
    def build(limits, missing):
        config = transformers.AutoConfig.for_model(name)
        return transformers.AutoModel.from_config(_shrink(config, limits | SHALLOW | FEW_TOKENS, missing))

    yield lambda: build(MAMBA | NARROW | {"image_size": 256}, {})
    yield lambda: build(MAMBA | NARROW, {})
    yield lambda: build(MAMBA | NARROW, MISSING)
    yield lambda: build(FEW_HEADS, {})
    yield lambda: build(FEW_HEADS | {"hidden_size": 128}, MISSING | {"head_dim": 128})
    yield lambda: build({}, {})


def _setting(config, names, default):
    owners = [getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config")]
    found = (getattr(owner, name, None) for owner in (*owners, config) for name in names)
    return next((value for value in found if value), default)


def _tokens(config, batch, step):
    return torch.randint(3, min(MOST_TOKENS, _setting(config, ["vocab_size"], 99)), (batch, 8 + 3 * step))


def _pixels(config, batch, step):
    side = _setting(config, ["image_size"], 64)
    sides = side if isinstance(side, (list, tuple)) else (side, side)
    return torch.randn(batch, _setting(config, ["num_channels"], 3), *sides)


def _video(config, batch, step):
    frames = _setting(config, ["num_frames", "frames_per_clip"], 2)
    return torch.stack([_pixels(config, batch, step) for _ in range(frames)], 1)


def _spectra(config, batch, step):
    bins = _setting(config, ["num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"], 80)
    return torch.randn(batch, bins, 2 * _setting(config, ["max_source_positions"], 50))


def _frames(config, batch, step):
    return _spectra(config, batch, step).mT[:, : 60 + 8 * step].contiguous()


def _sound(config, batch, step):
    return torch.randn(batch, 4000 + 800 * step)


def _padding(config, batch, step):
    mask = torch.ones_like(_tokens(config, batch, step))
    mask[0, -2:] = 0
    return mask


def _patches(config, batch, step):
    frames, side = _setting(config, ["temporal_patch_size"], 1), _setting(config, ["patch_size"], 14)
    return torch.randn(batch * 16, 3 * frames * side * side)


def _grid(config, batch, step):
    return torch.tensor([[1, 4, 4]] * batch)


def _filter_banks(config, batch, step):
    return torch.randn(batch, config.max_length, config.num_mel_bins)


def _series(config, batch, step):
    return torch.randn(batch, config.context_length, _setting(config, ["num_input_channels"], 1))


# Each is a way to call a model. It gets the first that its `forward` names, and that eager accepts.
CALLS = [
    {"input_ids": _tokens, "pixel_values": _pixels},
    {"input_ids": _tokens, "attention_mask": _padding},
    {"input_ids": _tokens},
    *({name: _patches, "grid_thw": _grid} for name in ("hidden_states", "pixel_values")),
    *({"pixel_values": make} for make in (_pixels, _video)),
    {"pixel_values_videos": _video},
    *({"input_features": make} for make in (_spectra, _frames)),
    {"input_values": _sound},
    {"input_values": lambda *given: _sound(*given)[:, None]},
    {"input_values": _filter_banks},
    {"past_values": _series},
]


def inputs(model):
    """A function from a batch size and a step to the keywords of a call."""
    parameters = inspect.signature(model.forward).parameters
    extra = {"decoder_input_ids": _tokens} if "decoder_input_ids" in parameters else {}
    for call in (call | extra for call in CALLS if call.keys() <= parameters.keys()):

        def make(batch, step, call=call):
            return (), {name: maker(model.config, batch, step) for name, maker in call.items()}

        with contextlib.suppress(Exception), torch.no_grad():
            model(**make(2, 0)[1])
            return make
    raise LookupError("it takes none of the usual inputs")
