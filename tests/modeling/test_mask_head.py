import re
import shutil

import cv2
import numpy as np
import pycocotools.mask as mask_utils
import pytest
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from helpers import DEVICES, MODEL, build_targets, run_cli
from torchvision.ops import masks_to_boxes

from mp_polarmask import Predictor, get_config
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.modeling import EmbeddingCriterion, EmbeddingMaskHead
from mp_polarmask.modeling.assembly import assemble_dilated_polygons
from mp_polarmask.modeling.feature_locations import generate_box_points
from mp_polarmask.modeling.ground_truth import GroundTruth
from mp_polarmask.modeling.high_resolution_branch import HighResolutionBranch
from mp_polarmask.modeling.label_assignment import Positives
from mp_polarmask.modeling.losses import compute_mask_iou
from mp_polarmask.modeling.polar_contours import PolarContours
from mp_polarmask.modeling.polar_head import Proposals
from mp_polarmask.modeling.semiconv import KERNELS
from mp_polarmask.ops import get_ray_directions, rasterize_polygons

MASK_HEAD_OVERRIDES = [f"{MODEL}.CARVING.ENABLED", "True"]
ZERO_THRESHOLDS = [f"{MODEL}.CANDIDATE_THRESH", 0, f"{MODEL}.SCORE_THRESH_TEST", 0]
BRANCH_PREFIX = "mask_head.high_resolution_branch."


def has_high_resolution_branch(run_directory):
    weights = read_checkpoint(run_directory / "model_final.pth")["model"]
    return any(key.startswith(BRANCH_PREFIX) for key in weights)


def build_untrained_model(dataset_directory, *overrides):
    torch.manual_seed(0)
    overrides = [*MASK_HEAD_OVERRIDES, *ZERO_THRESHOLDS, "MODEL.DEVICE", "cpu", *overrides]
    model = build_model(get_config(dataset_directory / "tiny.yaml", overrides))
    model.load_state_dict(model.state_dict())  # Inference requires loaded weights.
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("stride", [2, 4])
def test_mask_head_removes_dissimilar_pixels_and_stores_only_box(shapes_directory, stride):
    mask_head = build_untrained_model(
        shapes_directory, f"{MODEL}.CARVING.DETAIL", stride == 2
    ).mask_head
    phi_map = torch.zeros(2, 9, 256, 256)
    phi_map[1, 2, 48:56, 80:92] = 5  # a region with another appearance
    phi_map[1, 8, 48:56, 80:92] = -20  # Its seed logit excludes it from the seed.
    phi_map = phi_map[..., ::stride, ::stride]
    contours = PolarContours(torch.tensor([[[80.0, 50]]]), torch.full((1, 1, 16), 24.0))
    radii = torch.tensor([24.0])
    polygons = contours.compute_vertices()
    seeds = mask_head.compute_seeds(phi_map, torch.tensor([1]), contours, radii, None)
    mask_logits, _ = mask_head.predict_mask_logits(phi_map, seeds, contours, radii, polygons)
    polygon_mask = rasterize_polygons(polygons, 256, 256)[0]
    removed = polygon_mask & ~rasterize_polygons(polygons, 256, 256, mask_logits)[0]
    assert removed[48:56, 80:92].all()
    assert removed.sum() == removed[46:58, 78:94].sum()
    assert len(mask_logits.logits) <= 16 * 14 * (4 // stride) ** 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_mask_head_learns_hole_and_thin_gap_from_pixels(device, kernel):
    torch.manual_seed(0)
    cfg = get_config("finetune_R_18_semiconv", [f"{MODEL}.CARVING.KERNEL", kernel])
    mask_head = EmbeddingMaskHead(cfg).to(device)
    criterion = EmbeddingCriterion(cfg)
    points = generate_box_points(torch.tensor([[0.0, 0, 64, 64]], device=device), 64)
    x, y = (points - 32).unbind(-1)
    ring = ((x.hypot(y) - 21).abs() < 7) & ((x - 0.4 * y).abs() > 1.5)
    pixels = ring.view(1, 1, 64, 64) * torch.tensor([2.0, -1, 1], device=device).view(3, 1, 1)
    fine_map = torch.zeros(1, 32, 16, 16, device=device)
    indices = torch.tensor([0], device=device)
    # A hull's center lies on the object, and its rays are the object's support values.
    centers = points.new_tensor([[[53.0, 32.0]]])
    rays = ((points[ring] - centers[0]) @ get_ray_directions(36, points.device).T).amax(0)[None]
    contours = PolarContours(centers, rays[None])
    polygons = assemble_dilated_polygons(contours)
    head_features = points.new_zeros(1, cfg.MODEL.MP_POLARMASK.HEAD.WIDTH, 8, 8)
    proposals = Proposals(indices, rays, centers, [contours.rays], head_features[:, :, 4, 6])
    rle = mask_utils.encode(np.asfortranarray(ring.view(64, 64).cpu()))
    inputs = build_targets(rle | {"counts": rle["counts"].decode()})
    ground_truth = GroundTruth.from_inputs([inputs], indices.device)
    positives = Positives(indices, indices, indices, indices == 0)

    optimizer = torch.optim.Adam(mask_head.parameters(), 0.003)
    for _ in range(60):
        phi_map = mask_head(fine_map, pixels, head_features)
        iou, losses = criterion(ground_truth, positives, proposals, polygons, mask_head, phi_map)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    with torch.no_grad():
        radii = proposals.mean_radii
        seeds = mask_head.compute_seeds(phi_map, indices, contours, radii, proposals.features)
        mask_logits, _ = mask_head.predict_mask_logits(phi_map, seeds, contours, radii, polygons)
    mask = rasterize_polygons(polygons, 64, 64, mask_logits).flatten(1)
    assert compute_mask_iou(mask, ring) > 0.92
    assert compute_mask_iou(mask, ring).item() == pytest.approx(iou.item(), abs=0.02)
    assert not mask[(x - 0.4 * y).abs() < 0.5].any()


def test_high_resolution_branch_is_invariant_to_pixel_std():
    torch.manual_seed(0)
    torchvision_branch = HighResolutionBranch(4, 3, [57.0] * 3)
    caffe2_branch = HighResolutionBranch(4, 3, [1.0] * 3)
    torch.nn.init.normal_(torchvision_branch.residual_conv.weight)
    caffe2_branch.load_state_dict(torchvision_branch.state_dict())
    coarse_map = torch.zeros(1, 3, 4, 4)
    pixels = torch.randn(1, 3, 16, 16)
    expected = torchvision_branch(coarse_map, None, pixels)
    assert torch.allclose(expected, caffe2_branch(coarse_map, None, 57 * pixels), atol=1e-4)


def test_boxes_and_rles_match_mask_head_output(shapes_directory):
    model = build_untrained_model(shapes_directory)
    model.mask_head.bias.fill_(0.5)
    inputs = [{"image": torch.randint(256, (3, 64, 96)), "height": 100, "width": 170}]
    instances = model(inputs)[0]["instances"]
    masks = instances.pred_masks
    assert 0 < masks.sum() < rasterize_polygons(instances.pred_polygons, 100, 170).sum()
    expected_boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    assert torch.equal(instances.pred_boxes.tensor, expected_boxes)
    rles = model.predict(inputs, model.decoder.limits, "rle")[0]["instances"].pred_rles
    assert np.array_equal(mask_utils.decode(list(rles)), masks.permute(1, 2, 0))
    model.decoder.candidate_threshold = 1
    assert len(model(inputs)[0]["instances"]) == 0


def test_predict_command_draws_embedding_beside_image(train_argv, sample_image_path, tmp_path):
    run_directory = tmp_path / "run"
    output_directory = tmp_path / "visualizations"
    assert run_cli(*train_argv, *MASK_HEAD_OVERRIDES, "OUTPUT_DIR", run_directory) == 0
    assert Predictor(run_directory).compute_embedding(np.zeros((96, 130, 3), np.uint8)).shape == (
        24,
        33,
        8,
    )
    arguments = [
        "--model",
        run_directory,
        "--input",
        sample_image_path,
        "--output",
        output_directory,
    ]
    assert run_cli("predict", *arguments, "--embedding") == 0
    visualization = cv2.imread(str(output_directory / sample_image_path.name))
    assert visualization.shape == (96, 192, 3)
    assert visualization[:, 96:].std() > 20


@pytest.fixture(scope="module")
def version_1_run(tmp_path_factory, train_argv):
    """A run as release 0.1 wrote it: in format version 1, without the high-resolution branch."""
    directory = tmp_path_factory.mktemp("version_1")
    overrides = [*MASK_HEAD_OVERRIDES, f"{MODEL}.CARVING.DETAIL", "False", "OUTPUT_DIR", directory]
    assert run_cli(*train_argv, *overrides) == 0
    config_path = directory / "config.yaml"
    config_path.write_text(re.sub(r".*(DETAIL|FORMAT_VERSION): .*\n", "", config_path.read_text()))
    assert not has_high_resolution_branch(directory)
    return directory


def test_version_1_run_predicts_at_stride_4(version_1_run, sample_image_path):
    overrides = ["MODEL.WEIGHTS", version_1_run / "model_final.pth", *ZERO_THRESHOLDS]
    cfg = get_config(version_1_run / "config.yaml", overrides)
    for predictor in (Predictor(cfg), DefaultPredictor(cfg)):
        assert predictor(cv2.imread(str(sample_image_path)))["instances"].pred_masks.any()
        assert predictor.model.mask_head.stride == 4
    assert Predictor(cfg).compute_embedding(sample_image_path).shape == (24, 24, 8)


def test_version_1_run_resumes_without_high_resolution_branch(version_1_run, tmp_path):
    run_directory = shutil.copytree(version_1_run, tmp_path / "copy")
    assert run_cli("train", "--resume", "OUTPUT_DIR", run_directory, "SOLVER.MAX_ITER", 6) == 0
    states = read_checkpoint(run_directory / "model_last.pth")["optimizer"]["state"].values()
    assert {int(state["step"]) for state in states} == {6}
    assert not has_high_resolution_branch(run_directory)


def test_fine_tuning_version_1_run_adds_high_resolution_branch(version_1_run, train_argv, tmp_path):
    overrides = ["MODEL.WEIGHTS", version_1_run / "model_final.pth", "OUTPUT_DIR", tmp_path]
    assert run_cli(*train_argv, *MASK_HEAD_OVERRIDES, *overrides) == 0
    weights = read_checkpoint(tmp_path / "model_final.pth")["model"]
    assert weights[f"{BRANCH_PREFIX}residual_conv.weight"].any()
