"""The smallest model of each of torchvision's families, and each detector and segmenter."""

import functools
import inspect

import torch
import torchvision

MOST_PARAMETERS = 140_000_000  # its builders cannot be told to leave out layers
SIDES = {"Inception3": 299, "VisionTransformer": 224, "MaxVit": 224, "RAFT": 128, "MViT": 224, "S3D": 224}


def names():
    families = {}
    for name in sorted(torchvision.models.list_models(), key=_size):
        families.setdefault(torchvision.models.get_model_builder(name).__module__, name)
    return [name for family, name in families.items() if "quantization" not in family]


def _size(name):
    return next(iter(torchvision.models.get_model_weights(name))).meta["num_params"]


def builders(name):
    builder = torchvision.models.get_model_builder(name)
    options = (
        {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    )
    if "rcnn" in name:
        options |= {
            "rpn_post_nms_top_n_test": 10,
            "rpn_post_nms_top_n_train": 20,
            "box_batch_size_per_image": 8,
        }
    if "rcnn" in name or name.startswith(("retinanet", "fcos")):
        options |= {"min_size": 64, "max_size": 96, "num_classes": 3}
    yield functools.partial(builder, **options)


def _target(side):
    boxes = torch.tensor([[4.0, 4, 30, 40], [10, 20, 50, 50]]) + torch.rand(2, 4)
    keypoints = torch.cat([torch.rand(2, 17, 2) * 10 + 20, torch.ones(2, 17, 1)], -1)
    masks = (torch.rand(2, 64, side) > 0.5).byte()
    return {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks, "keypoints": keypoints}


def inputs(model):
    kind, fixed = type(model).__module__, SIDES.get(type(model).__name__)

    def make(batch, step):
        shape = (fixed, fixed) if fixed else (64, 64 + 32 * step)
        if "detection" in kind:
            targets = [_target(shape[1]) for _ in range(batch)] if model.training else None
            return (list(torch.rand(batch, 3, *shape)), targets), {}
        if "optical_flow" in kind:
            return tuple(torch.rand(2, batch, 3, *shape)), {"num_flow_updates": 2}
        frames = [16 if fixed else 4] if "video" in kind else []
        return (torch.randn(batch, 3, *frames, *shape),), {}

    return make
