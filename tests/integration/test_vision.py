"""diffusers, timm and torchvision, with a jitted model."""

import pytest
import torch
from libraries import same_as_eager

torchvision = pytest.importorskip("torchvision")


def trained(model, loss_of, steps=3):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(steps):
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def test_diffusers_pipeline_runs_and_saves(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}

    def job(unet):
        pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
        images = pipeline(num_inference_steps=4, output_type="np").images
        pipeline.save_pretrained(folder := tmp_path / str(id(unet)))
        return images, diffusers.DDIMPipeline.from_pretrained(folder).unet.state_dict()

    same_as_eager(job, diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=2, **blocks))


def test_diffusers_autoencoder_by_its_methods():
    diffusers = pytest.importorskip("diffusers")

    @torch.no_grad()
    def job(vae):
        return [vae.decode(vae.encode(torch.randn(1, 3, 8, 8)).latent_dist.sample()).sample for _ in range(2)]

    same_as_eager(job, diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2).eval())


def test_timm_trains_and_gives_features():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}

    def job(model):
        steps = trained(model, lambda model: model(torch.randn(2, 3, 16, 16)).square().mean())
        average = timm.utils.ModelEmaV3(model)
        average.update(model)
        with torch.no_grad():
            return steps, average.module.forward_features(torch.randn(2, 3, 16, 16))

    same_as_eager(job, timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.2, **sizes))


def small_detector(kind):
    detection = torchvision.models.detection
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator([[8, 16]], [[1.0]])
    if kind == "RetinaNet":
        return detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors, score_thresh=0.0)
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=anchors,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(128, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 2),
    )


@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet"])
def test_detection(kind):
    def loss_of(model):
        corner = torch.rand(2, 2) * 12
        target = {"boxes": torch.cat([corner, corner + 12], 1), "labels": torch.ones(2, dtype=torch.long)}
        return sum(model([torch.rand(3, 32, 32)], [target]).values())

    def job(model):
        steps = trained(model, loss_of)
        with torch.no_grad():
            return steps, [model.eval()([torch.rand(3, 32, 32)]) for _ in range(3)]

    same_as_eager(job, small_detector(kind))


@pytest.mark.parametrize("wrap", ["plain", "tv_tensors"])
def test_transforms(wrap):
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    def sample():
        image = torch.randint(0, 256, (3, 16, 16), dtype=torch.uint8)
        if wrap == "plain":
            return image
        boxes = tv_tensors.BoundingBoxes(torch.rand(2, 4).cumsum(1) * 4, format="XYXY", canvas_size=(16, 16))
        return {"image": tv_tensors.Image(image), "boxes": boxes}

    steps = [
        v2.RandomCrop(12),
        v2.RandomHorizontalFlip(),
        v2.Resize(8),
        v2.ToDtype(torch.float32, scale=True),
    ]
    transform = v2.Compose([*steps, v2.Normalize([0.5] * 3, [0.2] * 3)])
    same_as_eager(lambda transform: [transform(sample()) for _ in range(8)], transform)
