import pytest
import torch
from helpers import DEVICES, build_ground_truth, make_box_polygon
from torchvision.ops import batched_nms

from mp_polarmask.ops import HAS_CUDA_KERNELS, apply_batched_nms, extension, get_ray_directions

native = torch.ops.mp_polarmask


def generate_candidates(batch_size, candidate_count):
    """Return random `boxes`, `classes` and `is_valid` for NMS."""
    torch.manual_seed(0)
    shape = batch_size, candidate_count
    corners = torch.rand(*shape, 2) * 50
    boxes = torch.cat([corners, corners + 5 + torch.rand(*shape, 2) * 30], -1)
    return boxes, torch.randint(3, shape), torch.rand(shape) < 0.8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("instance_count", [0, 2])
def test_native_operators_pass_opcheck(device, instance_count):
    targets = build_ground_truth([make_box_polygon(1, 1, 9, 7)], [make_box_polygon(2, 2, 5, 5)])
    edge_arguments = targets.masks.edges, targets.masks.offsets, torch.arange(instance_count)
    polygons = torch.rand(instance_count, 2, 5, 2) * 9
    for operator, arguments in [
        (native.rasterize_polygons, (polygons, 8, 9)),
        (native.compute_mask_boxes, (polygons, 8, 9)),
        (native.rasterize_rois, (*edge_arguments, targets.boxes[:instance_count], 4, 5)),
        (
            native.cast_rays,
            (*edge_arguments, targets.centers[:instance_count], get_ray_directions(8)),
        ),
        (native.apply_batched_nms, (*generate_candidates(instance_count, 6), 0.5, 4)),
    ]:
        on_device = [value.to(device) if torch.is_tensor(value) else value for value in arguments]
        assert set(torch.library.opcheck(operator, on_device).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_detections", [5, 900])
def test_batched_nms_matches_torchvision(device, max_detections):
    boxes, classes, is_valid = generate_candidates(3, 700)
    actual = apply_batched_nms(
        boxes.to(device), classes.to(device), is_valid.to(device), 0.5, max_detections
    ).cpu()
    for image in range(3):
        indices = is_valid[image].nonzero()[:, 0]
        scores = -indices.float()
        expected = indices[batched_nms(boxes[image, indices], scores, classes[image, indices], 0.5)]
        padded = expected.tolist() + [-1] * max_detections
        assert actual[image].tolist() == padded[:max_detections]


@pytest.mark.parametrize("iou_threshold", [0.0, 0.1, 0.7])
def test_batched_nms_matches_torchvision_for_widely_varying_box_sizes(iou_threshold):
    torch.manual_seed(0)
    corners = torch.rand(3000, 2) * 1000
    boxes = torch.cat([corners, corners + 2 * 200 ** torch.rand(3000, 2)], 1)
    classes = torch.zeros(3000, dtype=torch.long)
    scores = -torch.arange(3000.0)
    is_valid = torch.ones(1, 3000, dtype=torch.bool)
    actual = apply_batched_nms(boxes[None], classes[None], is_valid, iou_threshold, 3000)[0]
    assert torch.equal(actual[actual >= 0], batched_nms(boxes, scores, classes, iou_threshold))


def test_cast_rays_error_names_invalid_argument():
    packed_edges = build_ground_truth([make_box_polygon(1, 1, 9, 7)]).masks
    with pytest.raises(ValueError, match=r"origins.*got \[1, 3\]"):
        packed_edges.cast_rays(torch.tensor([0]), torch.zeros(1, 3), 4)
    with pytest.raises(IndexError, match="instance index 4"):
        packed_edges.cast_rays(torch.tensor([4]), torch.zeros(1, 2), 4)


@pytest.mark.skipif(HAS_CUDA_KERNELS, reason="the CUDA kernels are built")
def test_cuda_dispatch_without_cuda_kernels_falls_back_to_cpu_and_warns_once(caplog):
    cuda_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    targets = build_ground_truth([make_box_polygon(1, 1, 9, 7)])
    extension._warn_about_cpu_fallback.cache_clear()
    farthest, _ = native.cast_rays.default.redispatch(
        cuda_keys,
        targets.masks.edges,
        targets.masks.offsets,
        torch.arange(1),
        targets.centers,
        get_ray_directions(4),
    )
    assert farthest.tolist() == [[4, 3, 4, 3]]
    rectangle = torch.tensor(make_box_polygon(1.0, 1, 9, 7)).view(1, 1, 4, 2)
    assert native.rasterize_polygons.default.redispatch(cuda_keys, rectangle, 9, 9).sum() == 48
    assert caplog.text.count("cuda-nvcc") == 1
