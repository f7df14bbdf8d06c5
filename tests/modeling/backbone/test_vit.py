import pytest
import torch
from detectron2.modeling import build_model
from torch.utils.flop_counter import FlopCounterMode

from mp_polarmask import UserError, get_config


def build_vit_backbone(name, *overrides):
    settings = ["MODEL.VIT.NAME", name, "MODEL.BACKBONE.PRETRAINED", "", "MODEL.DEVICE", "cpu"]
    return build_model(get_config("finetune_dino", [*settings, *overrides])).backbone.bottom_up


@pytest.mark.parametrize("name", ["test_vit", "test_vit2"])  # with a class token; with registers
def test_token_map_matches_timm_forward_features(name):
    backbone = build_vit_backbone(name, "MODEL.VIT.TOKEN_STRIDE", 16).eval()
    images = torch.randn(2, 3, 160, 160)
    mean, std = (torch.tensor(backbone.vit.pretrained_cfg[key]) for key in ("mean", "std"))
    model_cfg = get_config("finetune_dino").MODEL
    pixel_mean = torch.tensor(model_cfg.PIXEL_MEAN)
    pixel_std = torch.tensor(model_cfg.PIXEL_STD)
    rgb = (images.movedim(1, 3) * pixel_std + pixel_mean) / 255
    tokens = backbone.vit.forward_features(((rgb - mean) / std).movedim(3, 1))
    expected = tokens[:, backbone.vit.num_prefix_tokens :].mT.unflatten(2, (10, 10))
    assert torch.allclose(backbone._compute_token_maps(images)[-1], expected, atol=1e-4)


def test_vit_backbone_takes_any_size_with_flops_linear_in_pixel_count():
    backbone = build_vit_backbone("test_vit")
    flops_per_pixel = []
    for height, width in [(32, 96), (1024, 1024), (2048, 2048), (544, 1120)]:
        with FlopCounterMode(display=False) as counter:
            stages = backbone.to("meta")(torch.zeros(1, 3, height, width, device="meta"))
        flops_per_pixel.append(counter.get_total_flops() / (height * width))
        for name, shape in backbone.output_shape().items():
            size = height // shape.stride, width // shape.stride
            assert stages[name].shape == (1, shape.channels, *size)
    assert flops_per_pixel[2] < 1.1 * flops_per_pixel[1]


def test_token_map_of_each_window_equals_that_of_its_crop():
    backbone = build_vit_backbone("test_vit", "MODEL.VIT.TOKEN_STRIDE", 16)
    images = torch.randn(2, 3, 544, 640)
    expected = backbone._compute_token_maps(images[1:, :, 272:, :320])[-1]
    actual = backbone._compute_token_maps(images)[-1][1:, :, 17:, :20]
    assert torch.allclose(actual, expected, atol=1e-4)


def test_vit_backbone_rejects_convolutional_model():
    with pytest.raises(UserError, match="not a plain ViT"):
        build_vit_backbone("resnet18")
