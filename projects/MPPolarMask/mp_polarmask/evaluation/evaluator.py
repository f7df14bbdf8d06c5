"""COCO AP for any number of objects per image, with the best F1 and the area errors."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import faster_coco_eval
import numpy as np
import pycocotools.mask as mask_utils
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_dict
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from pycocotools.coco import COCO
from torch import nn

from ..checkpoint.model_loading import ModelArtifact
from ..data.build import build_test_loader
from ..modeling.candidate_selection import DEFAULT_MAX_DETECTIONS
from ..outputs.output_files import OutputFiles
from ..outputs.result_writers import convert_to_coco_results
from .matching import CocoAnnotation
from .partitioning import build_coco_index, partition_dense_images
from .threshold_metrics import ThresholdMetrics, compute_threshold_metrics
from .validation_inference import build_validation_inference, get_detection_limit

# Detectron2's format: one dataset's `DatasetMetrics`, or those of several by dataset name.
EvaluationResults = dict[str, Any]
AP_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl")
GROUND_TRUTH_FILE = "ground_truth.json"
RESULTS_FILE = "coco_instances_results.json"
MODEL_LABELLED_NOTICE = (
    "Model-labelled masks in the ground truth: {:.0f}. For those, mask metrics measure the "
    "agreement with SAM. Box AP is against the true boxes."
)
_PRECISION_SHAPE = (10, 101, 4)  # COCO's IoU thresholds, recall thresholds and area ranges


class DatasetMetrics(ThresholdMetrics, total=False):
    """In percent. Empty for a dataset without annotations, and outside the main process."""

    bbox: dict[str, float]  # as from `compute_average_precisions`
    segm: dict[str, float]
    model_labelled: dict[str, int]  # "masks": their number in the ground truth, if there are any


class PolarEvaluator(DatasetEvaluator):
    """Computes the metrics of `COCOEvaluator`, and stays fast above 100 detections per image.

    It also accepts `pred_rles`, which avoids rasterizing and encoding bitmasks.
    """

    def __init__(
        self, dataset_name: str, max_detections: int, save_json: Callable[[str, Any], None]
    ) -> None:
        """
        Args:
            max_detections: per image and class.
            save_json: called with the name and the content of each output file.
        """
        self.dataset_name = dataset_name
        self.max_detections = max_detections
        self.save_json = save_json
        self.detections: list[CocoAnnotation] = []

    def reset(self) -> None:
        self.detections = []

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for model_input, output in zip(inputs, outputs):
            self.detections += convert_to_coco_results(output["instances"], model_input["image_id"])

    def evaluate(self) -> DatasetMetrics:
        detections = list(chain(*comm.gather(self.detections)))
        if not comm.is_main_process():
            return {}
        coco_gt = load_ground_truth(self.dataset_name)
        detections = map_to_category_ids(self.dataset_name, detections)
        if not MetadataCatalog.get(self.dataset_name).get("json_file"):
            self.save_json(GROUND_TRUTH_FILE, coco_gt.dataset)
        self.save_json(RESULTS_FILE, detections)
        if "annotations" not in coco_gt.dataset:  # A test set.
            return {}
        coco_gt, detections = partition_dense_images(coco_gt, detections)
        metrics: DatasetMetrics = {
            "bbox": compute_average_precisions(coco_gt, detections, "bbox", self.max_detections),
            "segm": compute_average_precisions(coco_gt, detections, "segm", self.max_detections),
            **compute_threshold_metrics(coco_gt, detections),
        }
        if mask_count := count_model_labelled(coco_gt):
            metrics["model_labelled"] = {"masks": mask_count}
        return metrics


def load_ground_truth(dataset_name: str) -> COCO:
    """Read a registered dataset's `json_file`, or else convert its dataset dicts."""
    if path := MetadataCatalog.get(dataset_name).get("json_file"):
        return build_coco_index(json.loads(Path(PathManager.get_local_path(path)).read_bytes()))
    coco_gt = build_coco_index({"annotations": []} | convert_to_coco_dict(dataset_name))
    records = DatasetCatalog.get(dataset_name)
    sources = (item for record in records for item in record.get("annotations", []))
    for annotation, source in zip(coco_gt.anns.values(), sources):
        if "predicted_iou" in source:
            annotation |= {"model_labelled": True, "predicted_iou": source["predicted_iou"]}
        if isinstance(polygons := annotation["segmentation"], list):
            annotation["segmentation"] = [np.ravel(polygon).tolist() for polygon in polygons]
            # The mask's area, unlike the polygons', excludes holes.
            annotation["area"] = float(mask_utils.area(coco_gt.annToRLE(annotation)))
    return coco_gt


def count_model_labelled(coco_gt: COCO) -> int:
    """Count the masks that SAM made, including the poor ones that became ignore regions."""
    return sum("predicted_iou" in item for item in coco_gt.anns.values())


def map_to_category_ids(
    dataset_name: str, detections: list[CocoAnnotation]
) -> list[CocoAnnotation]:
    """Return copies of `detections` with the dataset's category ids instead of contiguous ids."""
    class_ids = MetadataCatalog.get(dataset_name).get("thing_dataset_id_to_contiguous_id") or {}
    category_ids = {class_id: category_id for category_id, class_id in class_ids.items()}
    return [
        item | {"category_id": category_ids.get(item["category_id"], item["category_id"])}
        for item in detections
    ]


def compute_average_precisions(
    coco_gt: COCO, detections: list[CocoAnnotation], iou_type: str, max_detections: int
) -> dict[str, float]:
    """Compute COCO AP one class at a time, because `COCOeval` visits every (image, class) pair.

    Args:
        iou_type: "bbox" or "segm".
        max_detections: per image and class.

    Returns:
        `AP_NAMES`, and "AP-<class name>" if there are several classes, in percent. A value is NaN
        if it covers no object. Without any detections, there are only `AP_NAMES`, all 0.
    """
    if not detections:
        return dict.fromkeys(AP_NAMES, 0.0)
    gt_by_category = _group_by_category(coco_gt.dataset["annotations"])
    detections_by_category = _group_by_category(detections)
    category_ids = sorted(coco_gt.cats)
    class_precisions = [
        _compute_class_precision(
            coco_gt, gt_by_category[key], detections_by_category[key], iou_type, max_detections
        )
        for key in category_ids
    ]
    # Each is (IoU thresholds, recall thresholds, classes).
    all_areas, small, medium, large = np.moveaxis(np.stack(class_precisions, 2), 3, 0)
    precisions = dict(zip(AP_NAMES, [all_areas, all_areas[0], all_areas[5], small, medium, large]))
    if len(category_ids) > 1:
        for index, category_id in enumerate(category_ids):
            precisions[f"AP-{coco_gt.cats[category_id]['name']}"] = all_areas[..., index]
    return {
        name: float(100 * values[values >= 0].mean()) if (values >= 0).any() else math.nan
        for name, values in precisions.items()
    }


def _group_by_category(annotations: list[CocoAnnotation]) -> dict[int, list[CocoAnnotation]]:
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation["category_id"]].append(annotation)
    return groups


def _compute_class_precision(
    coco_gt: COCO,
    annotations: list[CocoAnnotation],
    detections: list[CocoAnnotation],
    iou_type: str,
    max_detections: int,
) -> np.ndarray:
    """Return one class's precision, of `_PRECISION_SHAPE`; -1 for an area range without objects."""
    if not annotations:
        return np.full(_PRECISION_SHAPE, -1.0)
    image_ids = {item["image_id"] for item in annotations + detections}
    dataset = {
        "images": [coco_gt.imgs[image_id] for image_id in image_ids],
        "categories": [coco_gt.cats[annotations[0]["category_id"]]],
    }
    results = []
    for result_id, detection in enumerate(detections, 1):
        if iou_type == "bbox":
            area = math.prod(detection["bbox"][2:])
        else:
            area = mask_utils.area(detection["segmentation"])
        results.append(detection | {"id": result_id, "iscrowd": 0, "area": float(area)})
    annotations = [dict(annotation) for annotation in annotations]  # Evaluation mutates them.
    for annotation in annotations:
        if iou_type == "bbox" and "predicted_iou" in annotation:
            annotation["iscrowd"] = 0  # The box of a poor model-labelled mask is still true.
    class_gt = faster_coco_eval.COCO(dataset | {"annotations": annotations})
    class_dt = faster_coco_eval.COCO(dataset | {"annotations": results})
    coco_eval = faster_coco_eval.COCOeval_faster(class_gt, class_dt, iou_type)
    coco_eval.params.maxDets = [max_detections]
    coco_eval.evaluate()
    coco_eval.accumulate()
    return coco_eval.eval["precision"][:, :, 0, :, 0]


def evaluate_datasets(
    cfg: CfgNode,
    model: nn.Module | ModelArtifact,
    output_directory: Path | None = None,
    overwrite: bool = True,
) -> EvaluationResults:
    """Evaluate `model` on each dataset in DATASETS.TEST.

    Args:
        output_directory: receives the detections and the parsed ground truth. With several
            datasets, each gets a subdirectory.
        overwrite: whether to replace existing files that an evaluation did not write.

    Returns:
        The `DatasetMetrics` of the only dataset, or those of each by name.
    """
    if not cfg.DATASETS.TEST:
        return {}
    output_files = OutputFiles("evaluation", overwrite)
    max_detections = max(get_detection_limit(cfg), DEFAULT_MAX_DETECTIONS)

    def save_json(directory: Path | None, file_name: str, content: Any) -> None:
        if directory:
            with output_files.write_atomically(directory / file_name) as temporary_path:
                temporary_path.write_text(json.dumps(content))

    mapper, predict_inputs = build_validation_inference(cfg, model)
    results = {}
    for name in cfg.DATASETS.TEST:
        directory = None
        if output_directory:
            directory = output_directory / name if len(cfg.DATASETS.TEST) > 1 else output_directory
            for file_name in (GROUND_TRUTH_FILE, RESULTS_FILE):
                output_files.check_writable(directory / file_name)
        evaluator = PolarEvaluator(name, max_detections, partial(save_json, directory))
        loader = build_test_loader(cfg, name, mapper)
        results[name] = inference_on_dataset(predict_inputs, loader, evaluator)
    return next(iter(results.values())) if len(results) == 1 else results
