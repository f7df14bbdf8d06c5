"""Writes a run's metric plots, and its visualizations of training and validation samples."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.evaluation import inference_context
from detectron2.structures import Instances
from PIL import Image
from torch import Tensor, nn

from ..checkpoint.run_directory import RunDirectory
from ..data import PolarDatasetMapper
from ..data.dataset_dicts import SerializedDataset
from ..data.resizing import get_crop_size
from ..data.transforms import PredictionResize
from ..outputs.visualizer import draw_instances, draw_masks
from ..structures.mask_crop import MaskCrop

_SAMPLE_COUNT = 8
_GRID_COLUMNS = 4
_GRID_MARGIN = 2  # pixels around each image


def plot_metrics(run_directory: RunDirectory) -> None:
    """Plot the training losses and the validation mask AP in metrics.json to curves.png."""
    from matplotlib.figure import Figure  # A slow import that prediction does not need.

    entries = run_directory.read_metrics()
    keys = sorted({key for entry in entries for key in entry})
    loss_keys = [key for key in keys if "loss" in key and "/" not in key]
    ap_keys = [key for key in keys if key.endswith(("segm/AP", "segm/AP50", "segm/AP75"))]
    panels = [("Training loss", "log", loss_keys), ("Validation mask AP", "linear", ap_keys)]
    figure = Figure((11, 4), layout="constrained")
    for axes, (title, y_scale, panel_keys) in zip(figure.subplots(1, 2), panels):
        axes.set(title=title, xlabel="step", yscale=y_scale)
        for key in panel_keys:
            steps = [entry["iteration"] + 1 for entry in entries if key in entry]
            values = [entry[key] for entry in entries if key in entry]
            axes.plot(steps, values, marker=".", label=key)
        if panel_keys:
            axes.legend(fontsize="small", ncols=2)
    figure.savefig(run_directory.curves)


def visualize_training_batch(
    cfg: CfgNode, records: SerializedDataset, run_directory: RunDirectory
) -> None:
    """Write training_batch.jpg: augmented samples of `records`, with their ground truth."""
    mapper = PolarDatasetMapper(cfg, True, mosaic_records=records, instance_mask_format="polygon")
    class_names = cfg.MODEL.MP_POLARMASK.CLASS_NAMES
    samples = [mapper(records[index]) for index in _select_indices(len(records))]
    visualizations = [
        _draw_ground_truth(_convert_to_rgb(cfg, sample["image"]), sample["instances"], class_names)
        for sample in samples
    ]
    _save_image_grid(visualizations, run_directory.training_batch)


def visualize_validation(cfg: CfgNode, model: nn.Module, run_directory: RunDirectory) -> None:
    """Write validation.jpg: for samples of DATASETS.TEST, the ground truth and the prediction."""
    if not cfg.DATASETS.TEST:
        return
    model_cfg = cfg.MODEL.MP_POLARMASK
    records = DatasetCatalog.get(cfg.DATASETS.TEST[0])
    indices = _select_indices(len(records))
    if cfg.INPUT.CROP_ZOOM > 0:  # The objects would be too small to see in a full image.
        resize = PredictionResize(get_crop_size(cfg), get_crop_size(cfg))
        mapper = PolarDatasetMapper(cfg, True, augmentations=[resize], mosaic_records=())
    else:
        mapper = PolarDatasetMapper(cfg, False)
        indices = sorted(set(indices))
    visualizations = []
    for index in indices:
        _, image, annotations = mapper.load_sample(records[index])
        image_tensor = torch.from_numpy(image.copy()).permute(2, 0, 1)
        with inference_context(model), torch.no_grad():
            instances = model([{"image": image_tensor}])[0]["instances"].to("cpu")
        pred_instances = instances[instances.scores > model_cfg.SCORE_THRESH_PREDICT]
        gt_instances = annotations.to_model_input(*image.shape[:2])["instances"]
        rgb_image = _convert_to_rgb(cfg, image_tensor)
        visualizations += [
            _draw_ground_truth(rgb_image, gt_instances, model_cfg.CLASS_NAMES),
            draw_instances(rgb_image, pred_instances, model_cfg.CLASS_NAMES),
        ]
    _save_image_grid(visualizations, run_directory.validation)


def _select_indices(record_count: int) -> list[int]:
    """Return `_SAMPLE_COUNT` evenly spaced indices, which repeat in a smaller dataset."""
    return [index * record_count // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT)]


def _draw_ground_truth(
    rgb_image: np.ndarray, gt_instances: Instances, class_names: Sequence[str]
) -> np.ndarray:
    gt_boxes = gt_instances.gt_boxes.tensor
    pixel_boxes = torch.cat([gt_boxes[:, :2].floor(), gt_boxes[:, 2:].ceil()], 1).long().tolist()
    packed_edges = gt_instances.gt_masks.to_packed_edges()
    edge_counts = packed_edges.offsets.diff().tolist()
    edges_per_instance = packed_edges.edges.split(edge_counts) if pixel_boxes else ()
    labels = [class_names[index] for index in gt_instances.gt_classes.tolist()]
    return draw_masks(rgb_image, map(MaskCrop.from_edges, edges_per_instance, pixel_boxes), labels)


def _save_image_grid(rgb_images: Sequence[np.ndarray], path: Path) -> None:
    cell_height = max(image.shape[0] for image in rgb_images) + 2 * _GRID_MARGIN
    cell_width = max(image.shape[1] for image in rgb_images) + 2 * _GRID_MARGIN
    column_count = min(_GRID_COLUMNS, len(rgb_images))
    row_count = math.ceil(len(rgb_images) / _GRID_COLUMNS)
    grid = Image.new("RGB", (column_count * cell_width, row_count * cell_height), "white")
    for index, image in enumerate(rgb_images):
        row, column = divmod(index, _GRID_COLUMNS)
        top_left = (column * cell_width + _GRID_MARGIN, row * cell_height + _GRID_MARGIN)
        grid.paste(Image.fromarray(image), top_left)
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(path, quality=90)


def _convert_to_rgb(cfg: CfgNode, image: Tensor) -> np.ndarray:
    """Convert a (3, H, W) image in INPUT.FORMAT to an (H, W, 3) RGB array."""
    pixels = image.permute(1, 2, 0).numpy()
    return pixels[:, :, ::-1] if cfg.INPUT.FORMAT == "BGR" else pixels
