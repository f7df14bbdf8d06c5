import pytest
import torch
from detectron2.modeling import build_model
from helpers import DEVICES, MODEL, build_targets, make_box_polygon, needs_gpu

from mp_polarmask import UserError, get_config
from mp_polarmask.config import list_builtin_configs
from mp_polarmask.modeling import TimmBackbone
from mp_polarmask.modeling.backbone.pretrained import download_state_dict
from mp_polarmask.modeling.ground_truth import GroundTruth
from mp_polarmask.modeling.label_assignment import assign_dynamic
from mp_polarmask.ops import HAS_CUDA_KERNELS

SEGMENTATIONS = [
    [make_box_polygon(4, 6, 50, 40)],
    [make_box_polygon(30, 30, 31, 31)],
    [make_box_polygon(0, 0, 10, 60), make_box_polygon(50, 0, 60, 60)],
]
BASE_OVERRIDES = [
    "MODEL.BACKBONE.PRETRAINED",
    "",
    "MODEL.TIMM.NAME",
    "test_resnet",
    f"{MODEL}.CANDIDATE_THRESH",
    0,
    f"{MODEL}.SCORE_THRESH_TEST",
    0,
    "TEST.DETECTIONS_PER_IMAGE",
    7,
]


def build_input(*segmentations, size=(64, 90), crowds=()):
    image = torch.randint(256, (3, *size), dtype=torch.uint8)
    return {"image": image, **build_targets(*segmentations, crowds=crowds, size=size)}


def assert_trains_and_predicts(cfg):
    torch.manual_seed(0)
    model = build_model(cfg)
    with torch.no_grad():  # Untrained residual stacks would overflow.
        model.pixel_std.fill_(1e4)
    for batch in ([build_input(*SEGMENTATIONS), build_input(size=(70, 40))], [build_input()]):
        model.zero_grad()
        loss = sum(model(batch).values())
        loss.backward()
        assert loss.isfinite()
        # DDP needs a gradient for every parameter, also on a batch without instances.
        assert all(
            parameter.grad is not None and parameter.grad.isfinite().all()
            for parameter in model.parameters()
            if parameter.requires_grad
        )
    with torch.no_grad():
        if model.mask_head and model.mask_head.uses_hulls:  # Untrained, it predicts no foreground.
            model.mask_head.embedding_convs[-1].bias[-1] += 2
        instances = model.eval()([build_input() | {"height": 100, "width": 150}])[0]["instances"]
    assert 0 < len(instances) <= 7
    assert instances.pred_masks.shape == (len(instances), 100, 150)
    assert instances.pred_masks.flatten(1).any(1).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", sorted(set(list_builtin_configs()) - {"finetune"}))
def test_every_config_trains_and_predicts(name, device):
    # Small widths keep the test fast, and the configs differ in other keys.
    width_overrides = ["MODEL.FPN.OUT_CHANNELS", 32, f"{MODEL}.HEAD.WIDTH", 64]
    if not name.startswith("finetune"):
        width_overrides += [
            "MODEL.RESNETS.WIDTH_PER_GROUP",
            8,
            "MODEL.RESNETS.RES2_OUT_CHANNELS",
            32,
        ]
    assert_trains_and_predicts(
        get_config(name, [*BASE_OVERRIDES, *width_overrides, "MODEL.DEVICE", device])
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"NUM_RAYS": 4},
        {"NUM_RAYS": 72},
        {"AUX_CENTERS": False},
        {"ASSIGNER": "static"},
        {"QUALITY": "structure", "REFINER.RESCORE": False, "LOSS.MASK_WEIGHT": 0},
        {"REFINER.STEPS": []},
        {"ASSEMBLY": "star"},
        {
            "ASSEMBLY": "sequence",
            "QUALITY": "polar",
            "REFINER.RESCORE": False,
            "LOSS.MASK_WEIGHT": 0,
        },
        {"CARVING.ENABLED": True, "CARVING.KERNEL": "bilateral", "CARVING.LOSS": "margin"},
        {"CARVING.ENABLED": True, "CARVING.KERNEL": "steered_bilateral", "REFINER.STEPS": []},
    ],
    ids=str,
)
def test_model_trains_and_predicts_with_component_settings(shapes_directory, settings):
    overrides = [
        argument for key, value in settings.items() for argument in (f"{MODEL}.{key}", value)
    ]
    assert_trains_and_predicts(
        get_config(shapes_directory / "tiny.yaml", BASE_OVERRIDES + overrides)
    )


def test_model_trains_with_detectron2_fpn_backbone():
    overrides = ["MODEL.BACKBONE.NAME", "build_resnet_fpn_backbone"]
    overrides += [f"{MODEL}.FINE_MAP.IN_FEATURE", "p2"]
    overrides += ["MODEL.FPN.IN_FEATURES", ["res2", "res3", "res4", "res5"]]
    assert_trains_and_predicts(get_config("finetune_R_18", BASE_OVERRIDES + overrides))


@pytest.mark.parametrize(
    ("key", "value"), [("NUM_RAYS", 30), ("ASSIGNER", "best"), ("ASSEMBLY", "sequence")]
)
def test_invalid_setting_raises_error_with_key(shapes_directory, key, value):
    with pytest.raises(UserError, match=key):
        build_model(get_config(shapes_directory / "tiny.yaml", [f"{MODEL}.{key}", value]))


def test_class_loss_ignores_crowd_regions(shapes_directory):
    model = build_model(get_config(shapes_directory / "tiny.yaml", ["MODEL.DEVICE", "cpu"]))
    inputs = build_input(size=(64, 64), crowds=[[make_box_polygon(0, 0, 32, 64)]])
    ground_truth = GroundTruth.from_inputs([inputs], model.device)
    maps = model.extract_features(model.batch_images([inputs])).maps
    loss = model.criterion.compute_class_loss(
        maps, ground_truth, assign_dynamic(maps, ground_truth)
    )
    has_gradient = torch.autograd.grad(loss, maps.class_logits)[0][0].ne(0).any(1)
    assert torch.equal(has_gradient, maps.locations.points[:, 0] >= 32)


def test_imagenet_backbone_matches_timm_features():
    import timm

    backbone = build_model(get_config("finetune_R_18", ["MODEL.DEVICE", "cpu"])).backbone
    images = torch.randn(1, 3, 64, 64)
    reference = timm.create_model("resnet18").eval()
    reference.load_state_dict(download_state_dict("timm/resnet18.tv_in1k"))
    expected = reference.forward_features(images)
    assert torch.allclose(backbone(images)["res5"], expected, atol=1e-3)


@needs_gpu
@pytest.mark.skipif(not HAS_CUDA_KERNELS, reason="the CPU fallback kernels synchronize")
def test_losses_and_detection_do_not_synchronize_with_gpu():
    model = build_model(get_config("finetune_R_18", ["MODEL.BACKBONE.PRETRAINED", ""]))
    inputs = build_input(*SEGMENTATIONS)
    ground_truth = GroundTruth.from_inputs([inputs], model.device)
    batch = model.batch_images([inputs])
    sizes = torch.tensor([[90, 64]]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = model.losses(model.extract_features(batch), ground_truth)
        detections = model.instance_decoder.decode_instances(
            model.extract_features(batch), sizes, model.decoder.limits
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(losses.values()).isfinite() and detections.scores.isfinite().all()


@pytest.mark.parametrize("name", ["test_resnet", "mobilenetv3_small_050", "convnext_atto"])
@pytest.mark.parametrize("stage", [2, 4])
def test_freeze_at_freezes_exactly_the_dependencies_of_stage(name, stage):
    backbone = TimmBackbone(name=name, freeze_at=stage, freeze_norm=False)
    is_frozen = [not parameter.requires_grad for parameter in backbone.parameters()]
    backbone.requires_grad_()(torch.rand(2, 3, 64, 64))[f"res{stage}"].sum().backward()
    assert is_frozen == [parameter.grad is not None for parameter in backbone.parameters()]
