"""With DATASETS.BOX_SUPERVISION, a box supervises class and extent, and never shape."""

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.modeling import build_model
from helpers import DEVICES, MODEL, create_coco_dataset, make_box_polygon, save_json

from mp_polarmask import UserError, get_config
from mp_polarmask.data import register_data
from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.copy_paste import paste_copies
from mp_polarmask.data.transforms import compose_mosaic
from mp_polarmask.modeling.polar_contours import (
    compute_bounding_boxes,
    compute_ray_ends,
    fit_rays_to_boxes,
)

OVERRIDES = ["DATASETS.BOX_SUPERVISION", True, "MODEL.BACKBONE.PRETRAINED", ""]
OVERRIDES += ["MODEL.TIMM.NAME", "test_resnet", f"{MODEL}.NUM_CLASSES", 2]
BOX = {"segmentation": [make_box_polygon(4, 6, 40, 30)], "category_id": 0, "is_box": True}
MASK = {"segmentation": [[40, 35, 60, 40, 45, 60]], "category_id": 1}


def test_fitted_rays_keep_shape_and_reach_scaled_box():
    generator = torch.Generator().manual_seed(0)
    centers = 100 * torch.rand(5, 2, generator=generator)
    rays = 5 + 20 * torch.rand(5, 36, generator=generator)
    boxes = compute_bounding_boxes(compute_ray_ends(centers, 1.5 * rays))
    torch.testing.assert_close(fit_rays_to_boxes(centers, rays, boxes), 1.5 * rays)


def test_fitted_rays_have_one_scale_factor_per_side():
    actual = fit_rays_to_boxes(torch.zeros(2), torch.ones(4), torch.tensor([-2.0, -3, 4, -1]))
    torch.testing.assert_close(actual, torch.tensor([4.0, 1, 2, 3]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("annotation", [BOX, MASK])
def test_box_has_only_class_and_extent_losses(annotation, device):
    torch.manual_seed(0)
    model = build_model(get_config("finetune_mobile", [*OVERRIDES, "MODEL.DEVICE", device]))
    targets = EdgeAnnotations.from_annotations([annotation]).to_model_input(64, 64)
    losses = model([{"image": torch.randint(256, (3, 64, 64), dtype=torch.uint8), **targets}])
    expected = {"loss_cls", "loss_extent"} if annotation is BOX else losses.keys() - {"loss_extent"}
    assert {name for name, loss in losses.items() if loss != 0} == expected


def test_augmentation_keeps_box_flags_and_pastes_no_box():
    np.random.seed(0)
    sample = np.zeros((64, 64, 3), np.uint8), EdgeAnnotations.from_annotations([BOX, MASK])
    copy_count = 0
    for _ in range(5):
        _, annotations = paste_copies(*compose_mosaic([sample] * 4))
        assert np.array_equal(annotations.is_box, annotations.classes == 0)
        assert annotations.is_box.sum() == 4
        copy_count += len(annotations.classes) - 8
    assert copy_count


def test_training_keeps_boxes_and_validation_ignores_them(tmp_path):
    labels = create_coco_dataset(tmp_path, count=20)
    for annotation in list(labels["annotations"]):
        box = {"id": 100 + annotation["id"], "segmentation": [], "bbox": [25, 20, 10, 8]}
        labels["annotations"].append(annotation | box)
    path = save_json(tmp_path / "labels.json", labels)
    cfg = get_config("finetune_mobile", [*OVERRIDES, "DATASETS.TRAIN_JSON", path])
    register_data(cfg, training=True)
    for (name,), expected in [(cfg.DATASETS.TRAIN, (True, 0)), (cfg.DATASETS.TEST, (False, 1))]:
        boxes = [record["annotations"][-1] for record in DatasetCatalog.get(name)]
        assert {("is_box" in box, box["iscrowd"]) for box in boxes} == {expected}


def test_other_mapper_is_rejected():
    model = build_model(get_config("finetune_mobile", OVERRIDES))
    instances = EdgeAnnotations.from_annotations([MASK]).to_model_input(64, 64)["instances"]
    with pytest.raises(UserError, match="needs PolarDatasetMapper"):
        model([{"image": torch.zeros(3, 64, 64), "instances": instances}])


def test_mask_head_is_rejected():
    with pytest.raises(UserError, match="BOX_SUPERVISION needs"):
        build_model(get_config("finetune_R_18_semiconv", OVERRIDES))
