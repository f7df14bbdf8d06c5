from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from detectron2.modeling import build_model

from mp_polarmask import get_config
from mp_polarmask.modeling.conv_bn_fusion import fuse_batch_norms


def build_backbone(timm_name):
    """An empty `timm_name` selects Detectron2's ResNet-18."""
    config_name = "finetune_mobile" if timm_name else "finetune_R_18"
    overrides = ["MODEL.TIMM.NAME", timm_name, "MODEL.BACKBONE.PRETRAINED", ""]
    cfg = get_config(config_name, [*overrides, "MODEL.DEVICE", "cpu"])
    return build_model(cfg).backbone.eval()


@pytest.mark.parametrize(
    "timm_name",
    ["", "mobilenetv3_small_050", "resnetv2_18", "test_resnet", "mobilevit_xxs", "convnext_atto"],
)
def test_fuse_batch_norms_preserves_features(timm_name):
    torch.manual_seed(0)
    backbone = build_backbone(timm_name).requires_grad_(False)
    for key, tensor in backbone.state_dict().items():
        if "running" in key:
            tensor.uniform_(0.5, 1.5)
    images = torch.randn(1, 3, 64, 64)
    expected = backbone(images)["p3"]
    unfused_tensor_count = len(backbone.state_dict())
    fuse_batch_norms(backbone)
    assert torch.allclose(backbone(images)["p3"], expected, atol=1e-3 * expected.abs().max())
    if timm_name != "convnext_atto":  # It has no batch norms.
        assert len(backbone.state_dict()) < unfused_tensor_count


def test_fuse_batch_norms_does_not_affect_other_threads():
    backbone = build_backbone("resnet18")
    body = backbone.bottom_up.body
    other_module = torch.nn.ReLU()
    other_outputs = []

    class ConcurrentBody(type(body)):
        def forward(self, images):
            with ThreadPoolExecutor() as pool:
                other_outputs.append(pool.submit(other_module, torch.tensor(2.0)).result())
            return super().forward(images)

    body.__class__ = ConcurrentBody
    fuse_batch_norms(backbone)
    assert other_outputs == [2]
    assert isinstance(body.bn1, torch.nn.Identity)
