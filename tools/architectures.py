"""The benchmark's encoders and convolutional networks, built from transformers' classes."""

import torch


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def tokens(batch, length):
    return lambda: torch.randint(1000, 5000, (batch, length))


def images(batch, side=224):
    return lambda: torch.randn(batch, 3, side, side)


def as_if_trained(model, x):
    """A new model's biases are 0 and its scales are 1, which an engine could drop and a check would miss."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.dim() == 1:
            parameter.uniform_(0.5, 1.0)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0  # so that one call leaves the statistics of its input
    model.train()(x)
    for norm in norms:
        norm.running_var *= 1.4  # with exact variances, dozens of random layers blow up bfloat16's rounding


def from_transformers(name, make_input, adjust=lambda model, x: None, **config):
    """Weights and input are drawn in float32, so that one seed gives the same model in every dtype."""

    def build(device, dtype):
        import transformers

        cls = getattr(transformers, name)
        model, x = FirstOutput(cls(cls.config_class(**config))), make_input()
        with torch.no_grad():
            adjust(model, x)
        return model.to(device, dtype).eval(), (x.to(device, dtype if x.is_floating_point() else x.dtype),)

    return build


def _encoder(width, layers, heads):
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}

OTHER_ARCHITECTURES = {
    "vit_small": from_transformers("ViTModel", images(1), **_encoder(384, 12, 6)),
    "t5_small_encoder": from_transformers("T5EncoderModel", tokens(3, 77)),
    "resnet_18": from_transformers("ResNetModel", images(1), **RESNET_18),
}

_FOR_ENGINES = {
    "bert_short": ("BertModel", tokens(8, 48), _encoder(384, 6, 12) | {"vocab_size": 8000}),
    "bert_long": ("BertModel", tokens(2, 500), _encoder(256, 3, 4) | {"vocab_size": 8000}),
    "vit": ("ViTModel", images(1), _encoder(384, 8, 6)),
    "resnet": ("ResNetModel", images(1), RESNET_18),
    "mobilenet_v2": ("MobileNetV2Model", images(2), {}),
    "convnext": ("ConvNextModel", images(2), {"hidden_sizes": [48, 96, 192, 384], "depths": [2, 2, 6, 2]}),
}
ENGINE_MODELS = {
    name: from_transformers(cls, make_input, as_if_trained, **config)
    for name, (cls, make_input, config) in _FOR_ENGINES.items()
}


def resnet_training(device, dtype):
    build = from_transformers("ResNetModel", images(8, 96), as_if_trained, **RESNET_18)
    model, args = build(device, dtype)
    return model.train(), args
