"""Every base model that transformers maps a configuration to."""

import contextlib
import inspect

import torch
import transformers
import transformers.modeling_utils  # once, before the processes are forked
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

# By the end of an attribute's name. The first that fits counts.
SHALLOW = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers", "coder_layers", "depth"), 2),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "d_inner", "ffn_hidden_size", "dff"), 64),
    **dict.fromkeys(("num_experts", "local_experts", "routed_experts"), 4),
    **{"experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
NARROW = {
    **dict.fromkeys(("key_value_heads", "kv_heads", "attention_heads", "num_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "projection_dim"), 32
    ),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "lora_rank", "state_size"), 16),
}
# These leave the width of a head as it is, which rotary embeddings are often cut to.
FEW_HEADS = {
    **dict.fromkeys(("key_value_heads", "kv_heads", "attention_heads", "num_heads"), 2),
    **dict.fromkeys(("hidden_size", "d_model"), 256),
}
MOST_TOKENS = 128
FEW_TOKENS = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 1024) | {"pad_token_id": 0}

transformers.logging.set_verbosity_error()


def names():
    return list(MODEL_MAPPING_NAMES)


def _shrink(config, limits):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        limit = next((limit for ending, limit in limits.items() if name.endswith(ending)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, limits)
        elif type(value) is int and limit is not None:
            setattr(config, name, min(value, limit))
        elif name == "depths" and isinstance(value, (list, tuple)):
            config.depths = [min(depth, 2) for depth in value]
        elif isinstance(value, list) and len(value) == layers and name.endswith(("_types", "_type")):
            setattr(config, name, [value[0], next((kind for kind in value if kind != value[0]), value[0])])
    return config


def builders(name):
    for limits in (NARROW, NARROW | FEW_TOKENS, FEW_HEADS | FEW_TOKENS, FEW_TOKENS):
        yield lambda limits=limits: transformers.AutoModel.from_config(
            _shrink(transformers.AutoConfig.for_model(name), SHALLOW | limits)
        )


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


# Each is a way to call a model. It gets the first that its `forward` names, and that eager accepts.
CALLS = [
    {"input_ids": _tokens, "pixel_values": _pixels},
    {"input_ids": _tokens},
    *({"pixel_values": make} for make in (_pixels, _video)),
    {"pixel_values_videos": _video},
    *({"input_features": make} for make in (_spectra, _frames)),
    {"input_values": _sound},
    {"input_values": lambda *given: _sound(*given)[:, None]},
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
